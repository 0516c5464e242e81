"""Run docs/examples/lossy_proxy.py as users do."""

import contextlib
import subprocess
import sys
from types import SimpleNamespace

from tests.support import EXAMPLES


@contextlib.contextmanager
def lossy_proxy(server, fault):
    """In front of `server.url`. It has a `url` and a `base_url`, as a proxy does."""
    script = EXAMPLES / "lossy_proxy.py"
    command = [sys.executable, script, "--upstream", server.url, "--port", "0", "--fault", fault]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
        try:
            base_url = process.stdout.readline().split('"')[1]
            yield SimpleNamespace(base_url=base_url, url=base_url.removesuffix("/backend-api/codex"))
        finally:
            process.terminate()

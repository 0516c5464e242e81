"""Record a client through a mitmdump that has no addon, as people do before they have mitmcodex."""

import contextlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import attrs

from mitmcodex.launch.tools import launcher
from tests.support import eventually


@attrs.frozen
class Mitmdump:
    base_url: str
    """So `connect` and `start_codex` take this in place of a proxy."""


@contextlib.contextmanager
def mitmdump(*arguments):
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "output").open("wb") as output:
        command = [*launcher("mitmdump"), "--listen-host", "127.0.0.1", "--listen-port", "0"]
        command += ["--set", f"confdir={folder}", *map(str, arguments)]
        env = {**os.environ, "PYTHONUNBUFFERED": "1"}
        process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

        def port():
            printed = Path(output.name).read_text(encoding="utf-8", errors="replace")
            assert process.poll() is None, printed
            return re.search(r"listening at 127\.0\.0\.1:(\d+)", printed)

        try:
            yield Mitmdump(f"http://127.0.0.1:{eventually(port, timeout=60)[1]}/backend-api/codex")
        finally:
            process.terminate()
            process.wait(timeout=30)


def stock_mitmdump(server, path):
    """A reverse proxy for `server.url`. The capture at `path` is whole after the `with` block.

    backend.websockets = True  # or leave it off, and real Codex POSTs with zstd
    with stock_mitmdump(backend, path) as stock:
        start_codex(stock).ask("Run echo hi")  # or connect(stock).ask("hi")
    """
    return mitmdump("--mode", f"reverse:{server.url}", "-w", path)

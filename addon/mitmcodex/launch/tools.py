"""How to start mitmproxy with an installed mitmcodex."""

import contextlib
import subprocess
import sys
from pathlib import Path
from typing import Literal, TypedDict

PATH = Path(__file__).with_name("scripts") / "codex.py"
TETHER = Path(__file__).with_name("scripts") / "codex_tether.py"
READY = "Ready for the command of `mitmcodex run`: "
"""What the tether prints once the proxy is up, followed by a `Readiness` as JSON."""
FIRST_TURN = "The command of `mitmcodex run` has sent its first turn."


class Readiness(TypedDict):
    wants_side_requests: bool
    """Whether Codex's usage and workspace checks should come to the proxy too."""
    needs_token: bool
    is_replay: bool
    ca_file: str
    """mitmproxy's certificate, with its key. A user who brings their own CA has no other file."""


def launcher(tool: Literal["mitmdump", "mitmproxy", "mitmweb"]) -> list[str]:
    """The tool from this environment, which may not be on PATH, and is the only one that has our dependencies."""
    code = f"import sys; from mitmproxy.tools.main import {tool}; sys.argv[0] = {tool!r}; sys.exit({tool}())"
    return [sys.executable, "-P", "-c", code]


def wait_or_kill(process: subprocess.Popen[bytes], patience: float) -> int:
    with contextlib.suppress(subprocess.TimeoutExpired):
        return process.wait(timeout=patience)
    process.kill()
    return process.wait()

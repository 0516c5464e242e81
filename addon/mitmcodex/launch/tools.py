"""How to start mitmproxy with an installed mitmcodex."""

import sys
from pathlib import Path
from typing import Literal

PATH = Path(__file__).with_name("scripts") / "codex.py"
TETHER = Path(__file__).with_name("scripts") / "codex_tether.py"


Tool = Literal["mitmdump", "mitmproxy", "mitmweb"]


def launcher(tool: Tool) -> list[str]:
    """Return the command for the bare tool in this environment, which has our dependencies and may not be on PATH."""
    imports = f"import gc, sys; gc.disable(); from mitmproxy.tools.main import {tool}; gc.freeze(); gc.enable()"
    code = f"{imports}; sys.argv[0] = {tool!r}; sys.exit({tool}())"  # collecting during the imports only slows them
    return [sys.executable, "-P", "-c", code]


def with_addon(tool: Tool) -> list[str]:
    """Return the command that starts the tool with mitmcodex, through mitm/internals/launcher.py."""
    return [sys.executable, "-P", "-m", "mitmcodex.mitm.internals.launcher", tool, "-s", str(PATH)]

"""How to start mitmproxy with an installed mitmcodex."""

import sys
from pathlib import Path
from typing import Literal

PATH = Path(__file__).with_name("scripts") / "codex.py"
TETHER = Path(__file__).with_name("scripts") / "codex_tether.py"


def launcher(tool: Literal["mitmdump", "mitmproxy", "mitmweb"]) -> list[str]:
    """The tool from this environment, which may not be on PATH, and is the only one that has our dependencies."""
    code = f"import sys; from mitmproxy.tools.main import {tool}; sys.argv[0] = {tool!r}; sys.exit({tool}())"
    return [sys.executable, "-P", "-c", code]

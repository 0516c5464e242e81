"""Find a program by its name."""

import os
import shutil
import sys
from pathlib import PureWindowsPath


def which(name: str) -> str | None:
    """Return a program's path. A bare name is looked for on PATH alone, as sh and PowerShell do.

    On Windows `shutil.which` tries the working folder first, so a project's own `codex.bat` or `node.exe` would run.
    """
    if sys.platform != "win32" or PureWindowsPath(name).name != name:
        return shutil.which(name)
    candidates = (os.path.join(folder, name) for folder in os.get_exec_path() if folder)  # noqa: PTH118 - keeps `.\`
    return next(filter(None, map(shutil.which, candidates)), None)

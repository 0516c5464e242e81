"""Whether the service of `mitmcodex on` works, and will come back."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from mitmcodex.doctor import Note
from mitmcodex.service import health, managers
from mitmcodex.service.managers.base import import_variables
from mitmcodex.service.settings import Settings

_PATIENCE = 60


def check(codex_home: Path) -> Iterator[Note]:
    found = health.look_closely(codex_home)
    known = found.settings
    if found.state == "off" or found.mend == health.DOCTOR:  # the config check tells of that one
        return
    if known and Path(known.codex_home).resolve() != codex_home.resolve():
        yield Note("warning", f"mitmcodex is on for the Codex in {known.codex_home}, and not for this one.")
    elif known and Path(known.python).exists() and not _can_start(known):
        cause = f"The service's Python, {known.python}, can no longer import mitmcodex"
        yield Note("problem", f"{cause}, so the proxy cannot start. Run `{health.ON}`.")
    elif found.problem or not known:
        yield Note("problem", f"{' '.join(found.problem.split())} Run `{found.mend}`.")
    elif known.manager == "none":
        yield Note("warning", f"It is on, but detached, so it will not survive a reboot. Run `{health.ON}` after one.")
    elif not managers.named(known.manager).is_installed():
        cause = f"It is on, but its {known.manager} entry has gone"
        yield Note("problem", f"{cause}, so it will not survive a reboot. Run `{health.ON}`.")
    else:
        yield Note("ok", f"It is on, and {known.manager} starts it at each login.")


def _can_start(known: Settings) -> bool:
    command = [known.python, "-P", "-c", "import mitmcodex.service.keeper"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | import_variables(known)
    try:
        return not subprocess.run(command, env=environment, capture_output=True, timeout=_PATIENCE).returncode
    except (OSError, subprocess.TimeoutExpired):
        return False

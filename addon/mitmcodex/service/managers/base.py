"""What all service managers share, and what is done without one."""

import os
import subprocess
import zlib

from mitmcodex.accounts.home import default_state_folder, state_folder
from mitmcodex.launch.programs import which
from mitmcodex.service import ServiceError, files
from mitmcodex.service.settings import Settings

KEEPER = "mitmcodex.service.keeper"
STOP_SECONDS = 90
"""How long a manager lets the keeper stop in order."""


class Manager:
    """Starts the keeper as a detached process, which no reboot brings back. The subclasses add that."""

    @property
    def name(self) -> str:
        """The service's name. Each state folder has a service of its own."""
        is_default = state_folder() == default_state_folder()
        return "mitmcodex" if is_default else f"mitmcodex-{zlib.crc32(os.fsencode(state_folder())):08x}"

    def is_available(self) -> bool:
        return True

    def is_installed(self) -> bool:
        return True

    def install(self, settings: Settings) -> None:
        """Have the keeper started at each login. Raises `ServiceError` or `OSError`."""

    def start(self, settings: Settings) -> None:
        """Start the keeper, which is not running. Raises `ServiceError` or `OSError`."""
        subprocess.Popen(
            self.command(settings),
            cwd=files.folder(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
            | getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )

    def uninstall(self) -> None:
        """Undo as much of `install` as there is. Raises `ServiceError` or `OSError`."""

    def command(self, settings: Settings) -> list[str]:
        return [settings.python, "-P", "-m", KEEPER, str(state_folder())]


def import_variables(settings: Settings) -> dict[str, str]:
    """Return what the keeper needs before it can read its settings."""
    return {name: value for name, value in settings.environment.items() if name == "PYTHONPATH"}


def call(program: str, *arguments: str) -> None:
    """Run a service manager's command. Raises `ServiceError` with what it said."""
    shown = " ".join([program, *arguments[:2]])
    try:
        command = [which(program) or program, *arguments]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=STOP_SECONDS + 10)
    except (OSError, subprocess.TimeoutExpired) as error:
        said = getattr(error, "strerror", "it did not end")
    else:
        if not done.returncode:
            return
        said = (done.stderr or done.stdout).decode(errors="replace").strip() or f"status {done.returncode}"
    raise ServiceError(f"`{shown}` failed: {said.rstrip('.')}. To do without a service manager, give --manager none.")


def succeeds(program: str, *arguments: str) -> bool:
    try:
        call(program, *arguments)
    except ServiceError:
        return False
    return True

"""A launchd agent."""

import os
import plistlib
import sys
from pathlib import Path

from mitmcodex.service import files
from mitmcodex.service.managers.base import STOP_SECONDS, Manager, call, import_variables, succeeds
from mitmcodex.service.settings import Settings

if sys.platform == "win32":
    _DOMAIN = "gui"
else:
    _DOMAIN = f"gui/{os.getuid()}"


class Launchd(Manager):
    @property
    def path(self) -> Path:
        return Path.home() / "Library" / "LaunchAgents" / f"{self.name}.plist"

    def is_available(self) -> bool:
        return succeeds("launchctl", "print", _DOMAIN)

    def is_installed(self) -> bool:
        return self.path.exists()

    def install(self, settings: Settings) -> None:
        agent = {
            "Label": self.name,
            "ProgramArguments": self.command(settings),
            "EnvironmentVariables": import_variables(settings),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ExitTimeOut": STOP_SECONDS,
            "ProcessType": "Interactive",  # launchd throttles any other kind, and the user waits for this one
        }
        files.write(self.path, plistlib.dumps(agent))

    def start(self, settings: Settings) -> None:
        succeeds("launchctl", "bootout", f"{_DOMAIN}/{self.name}")  # launchd keeps the file that it read last
        succeeds("launchctl", "enable", f"{_DOMAIN}/{self.name}")
        call("launchctl", "bootstrap", _DOMAIN, str(self.path))

    def uninstall(self) -> None:
        succeeds("launchctl", "bootout", f"{_DOMAIN}/{self.name}")
        self.path.unlink(missing_ok=True)

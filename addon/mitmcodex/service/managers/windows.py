"""A login entry on Windows: a value under the user's `Run` key, which needs no administrator."""

import subprocess
from pathlib import Path

from mitmcodex.service import ServiceError
from mitmcodex.service.managers.base import Manager, call, succeeds
from mitmcodex.service.settings import Settings

_KEY = r"HKCU\Software\Microsoft\Windows\CurrentVersion\Run"
_LONGEST_ENTRY = 260


class LoginEntry(Manager):
    def is_installed(self) -> bool:
        return succeeds("reg", "query", _KEY, "/v", self.name)

    def install(self, settings: Settings) -> None:
        python, *arguments = self.command(settings)
        windowless = Path(python).with_name("pythonw.exe")
        entry = subprocess.list2cmdline([str(windowless) if windowless.exists() else python, *arguments])
        if len(entry) > _LONGEST_ENTRY:
            raise ServiceError(
                f"Windows ignores a login entry of over {_LONGEST_ENTRY} characters, and this one has {len(entry)}. "
                "Give MITMCODEX_HOME a shorter path, or give --manager none."
            )
        call("reg", "add", _KEY, "/v", self.name, "/t", "REG_SZ", "/d", entry, "/f")  # in REG_SZ, % is plain text

    def uninstall(self) -> None:
        if self.is_installed():
            call("reg", "delete", _KEY, "/v", self.name, "/f")

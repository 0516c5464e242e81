"""A systemd user unit."""

import os
import re
from pathlib import Path

from mitmcodex.service import files
from mitmcodex.service.managers.base import STOP_SECONDS, Manager, call, import_variables, succeeds
from mitmcodex.service.settings import Settings

_UNIT = """\
# Written by `mitmcodex on`. `mitmcodex off` removes it.
[Unit]
Description=mitmcodex, the proxy for Codex

[Service]
{environment}ExecStart={command}
Restart=on-failure
RestartSec=2
KillMode=mixed
TimeoutStopSec={stop_seconds}

[Install]
WantedBy=default.target
"""


class Systemd(Manager):
    @property
    def path(self) -> Path:
        config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        return config / "systemd" / "user" / f"{self.name}.service"

    def is_available(self) -> bool:
        return succeeds("systemctl", "--user", "show-environment")

    def is_installed(self) -> bool:
        return self.path.exists()

    def install(self, settings: Settings) -> None:
        command = self.command(settings)
        if re.search(r"""['"\\$\x00-\x1f]""", command[0]):  # systemd refuses these in a program's own path
            command = ["/bin/sh", "-c", 'exec "$0" "$@"', *command]
        variables = import_variables(settings).items()
        unit = _UNIT.format(
            environment="".join(f"Environment={_quoted(f'{name}={value}')}\n" for name, value in variables),
            command=" ".join(_quoted(word.replace("$", "$$")) for word in command),
            stop_seconds=STOP_SECONDS,
        )
        files.write(self.path, os.fsencode(unit))
        self.path.chmod(0o644)  # systemd warns of a unit that is private
        call("systemctl", "--user", "daemon-reload")
        call("systemctl", "--user", "enable", self.path.name)

    def start(self, settings: Settings) -> None:
        succeeds("systemctl", "--user", "reset-failed", self.path.name)
        call("systemctl", "--user", "restart", self.path.name)

    def uninstall(self) -> None:
        succeeds("systemctl", "--user", "disable", "--now", self.path.name)
        # Without a session bus, as over ssh, that has failed. With these two gone the unit is off all the same.
        for path in (self.path.parent / "default.target.wants" / self.path.name, self.path):
            path.unlink(missing_ok=True)
        succeeds("systemctl", "--user", "daemon-reload")


def _quoted(word: str) -> str:
    escaped = re.sub(r'["\\]', r"\\\g<0>", word).replace("%", "%%")
    return '"' + re.sub(r"[\x00-\x1f]", lambda match: f"\\x{ord(match[0]):02x}", escaped) + '"'

"""The ways to have the keeper started now, and again after a reboot. No file or command here gets a credential."""

import sys

from mitmcodex.service.managers.base import Manager
from mitmcodex.service.managers.launchd import Launchd
from mitmcodex.service.managers.systemd import Systemd
from mitmcodex.service.managers.windows import LoginEntry
from mitmcodex.service.settings import ManagerName

_BY_NAME: dict[ManagerName, type[Manager]] = {
    "systemd": Systemd,
    "launchd": Launchd,
    "windows": LoginEntry,
    "none": Manager,
}
_BY_PLATFORM: dict[str, ManagerName] = {"linux": "systemd", "darwin": "launchd", "win32": "windows"}


def named(name: ManagerName) -> Manager:
    return _BY_NAME[name]()


def detect() -> ManagerName:
    """Return this platform's manager if it answers. In a container, none does."""
    name = _BY_PLATFORM.get(sys.platform, "none")
    return name if named(name).is_available() else "none"

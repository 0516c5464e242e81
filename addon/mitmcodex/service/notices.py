"""What the service's proxy has had to tell while it ran, such as that paid use starts.

Nobody watches that proxy, so its notices outlast it and a reboot, until a command has shown them.
"""

import contextlib
import time
from collections.abc import Sequence

import msgspec

from mitmcodex.channel.events import Notice
from mitmcodex.service import files

_KEPT = 50
_RECENT_SECONDS = 24 * 3600
_ALL, _LAST_SHOWN = "notices-v1.json", "notices-shown-v1.json"
"""The keeper writes the first, and the commands the second."""


class Told(msgspec.Struct, frozen=True):
    notice: Notice
    at: float
    is_parting: bool = False
    """It came as the service stopped, as each account's sums do."""

    @property
    def subject(self) -> str:
        return self.notice.topic or self.notice.text

    @property
    def line(self) -> str:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(self.at))
        return f"{when}  {'Warning: ' * self.notice.is_warning}{self.notice.text}"


def load() -> list[Told]:
    return _read(_ALL, list[Told], [])


def add(kept: Sequence[Told], new: Told) -> list[Told]:
    """Save the notices with one more, and return them. It replaces its like, so that repeats push no other out."""
    told = [*(each for each in kept if each.subject != new.subject), new][-_KEPT:]
    _write(_ALL, told)
    return told


def unseen(told: Sequence[Told]) -> list[Told]:
    last_shown = _read(_LAST_SHOWN, float, 0.0)
    return [each for each in told if each.at > last_shown]


def unseen_or_recent(told: Sequence[Told]) -> list[Told]:
    new = unseen(told)
    return [each for each in told if each in new or time.time() - each.at < _RECENT_SECONDS]


def note_shown(told: Sequence[Told]) -> None:
    if new := unseen(told):
        _write(_LAST_SHOWN, max(each.at for each in new))


def forget() -> None:
    for name in (_ALL, _LAST_SHOWN):
        (files.folder() / name).unlink(missing_ok=True)


def _read[T](name: str, kind: type[T], default: T) -> T:
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
        return msgspec.json.decode((files.folder() / name).read_bytes(), type=kind)
    return default


def _write(name: str, value: object) -> None:
    with contextlib.suppress(OSError):  # on a full disk, the keeper still has them
        files.write(files.folder() / name, msgspec.json.encode(value))

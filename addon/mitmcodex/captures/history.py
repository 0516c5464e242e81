"""The folder of recordings that `run` and `serve` keep by themselves. Each file is a session.

Proxies share nothing but the folder. Each holds a lock on its own file, which keeps the others from deleting it.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

import attrs

from mitmcodex.captures.record import CapturedTurn, CaptureError
from mitmcodex.captures.recording.appending import RecordingFile, try_lock
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.text import printable

WANTED = "MITMCODEX_KEEPS_HISTORY"
"""`run` and `serve` set this variable for their proxy. A bare mitmdump writes nothing unasked."""
KEEPS, CANNOT_WRITE = "mitmcodex keeps every conversation in ", "mitmcodex cannot write "
"""How the lines start that `run` repeats from its proxy's log."""
LAST = "last"

_NAME = re.compile(r"\d{8}-\d{6}-([0-9a-f]{8})\.jsonl").fullmatch
_ID = re.compile(r"[0-9a-f]{4,8}").fullmatch
_SMALLEST_PART = 64 * MB
_HOW_TO = "`mitmcodex run` and `mitmcodex serve` keep one, unless codex_history is off"


@attrs.frozen
class Session:
    path: Path
    id: str
    size: int
    changed_at: float


def folder_in(state: Path) -> Path:
    return state / "history"


def sessions(folder: Path) -> list[Session]:
    """The one that changed last comes last. Files that we did not name are not ours to list or to delete."""
    found = []
    for path in folder.glob("*.jsonl"):
        with contextlib.suppress(OSError):  # another proxy has just deleted it
            if (name := _NAME(path.name)) and (status := path.stat()).st_size:
                found.append(Session(path, name[1], status.st_size, status.st_mtime))
    return sorted(found, key=lambda session: (session.changed_at, session.path))


def find(name: str, folder: Callable[[], Path]) -> Path | None:
    """The session that `last` or the start of an id stands for. None for a path, or where a file has that name."""
    if not (name == LAST or _ID(name)) or Path(name).is_file():
        return None
    found = [session for session in sessions(folder()) if name == LAST or session.id.startswith(name)]
    if not found and name == LAST:
        raise CaptureError(printable(f"There is no session in {folder()}. {_HOW_TO}."))
    if not found:
        raise CaptureError(f"Cannot read {name}: no file and no session has that name. See `mitmcodex sessions`.")
    if found[1:] and name != LAST:
        raise CaptureError(f"Several sessions start with {name}: {', '.join(each.id for each in found)}. Give more.")
    return found[-1].path


@attrs.define(repr=False)
class History:
    """One proxy's part in it."""

    folder: Path
    cap: int
    _file: RecordingFile | None = None
    _waiting: list[CapturedTurn] = attrs.field(factory=list)
    _prune_at: int = 0

    def write(self, turn: CapturedTurn) -> None:
        """A session starts with its first real turn, so that a Codex that was only opened does not become `last`."""
        if self._file and (not (status := self._file.status).st_nlink or status.st_size > self._largest):
            self.close()  # the user has deleted it, or the cap could never reach it
        self._waiting = [*self._waiting[-15:], turn]
        if self._file is None and (turn.meta.kind != "turn" or turn.meta.prewarm):
            return
        waiting, self._waiting = self._waiting, []
        self._file = self._file or self._start()
        for each in waiting:
            try:
                self._file.write(each)
            except OSError:
                self._prune()  # it may be our own files that fill the disk
                raise
        if (size := self._file.status.st_size) >= self._prune_at:
            self._prune_at = size + self.cap // 50
            self._prune()

    def close(self) -> None:
        if self._file:
            self._prune()
            self._file.close()
            self._file, self._prune_at = None, 0

    @property
    def _largest(self) -> int:
        return max(self.cap // 4, _SMALLEST_PART)

    def _start(self) -> RecordingFile:
        for folder in (self.folder.parent, self.folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return RecordingFile(self.folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}.jsonl", append=True)

    def _prune(self) -> None:
        found = sessions(self.folder)
        excess = sum(session.size for session in found) - self.cap
        for session in found:
            if (
                excess > 0
                and not (self._file and session.path == self._file.path)
                and _delete_unless_open(session.path)
            ):
                excess -= session.size


def _delete_unless_open(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            if not try_lock(file.fileno()):
                return False
        path.unlink()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True

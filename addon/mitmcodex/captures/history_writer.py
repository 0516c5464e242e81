"""Write one proxy's turns to the history, and delete the oldest recordings when it is over its cap.

Proxies share nothing but the folder. Each holds a lock on its own file, which keeps the others from deleting it.
"""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import attrs

from mitmcodex.captures import history_cap
from mitmcodex.captures.history import sessions
from mitmcodex.captures.locking import try_lock
from mitmcodex.captures.metadata import Unreadable
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.recording.appending import RecordingFile
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.text import counted, size_text

_SMALLEST_PART = 64 * MB


@attrs.define(repr=False)
class HistoryWriter:
    folder: Path
    tell: Callable[[str], None]
    """Gets a line for each deletion."""
    cap: int = attrs.Factory(lambda self: history_cap.first(self.folder), takes_self=True)
    """As it was last read. Another proxy may change it."""
    _file: RecordingFile | None = None
    _waiting: list[CapturedTurn] = attrs.field(factory=list)
    _prune_at: int = 0

    def read_cap(self) -> None:
        """Read the stored cap. Raises `Unreadable`, and then nothing is deleted until the cap is set again."""
        self.cap = history_cap.stored(self.folder) or self.cap

    def set_cap(self, cap: int) -> None:
        """Raises `OSError`."""
        self._make_folder()
        history_cap.store(self.folder, cap)
        self.cap, self._prune_at = cap, 0

    def write(self, turn: CapturedTurn) -> None:
        """Append a turn. The file starts at the first real one, so a Codex that was only opened is not `last`."""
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

    def _make_folder(self) -> None:
        for folder in (self.folder.parent, self.folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _start(self) -> RecordingFile:
        self._make_folder()
        with contextlib.suppress(Unreadable):
            if history_cap.stored(self.folder) is None:
                self.set_cap(self.cap)
        return RecordingFile(self.folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}.jsonl", append=True)

    def _prune(self) -> None:
        try:
            self.read_cap()
        except Unreadable:
            return
        found, deleted = sessions(self.folder), []
        excess = sum(session.size for session in found) - self.cap
        for session in found:
            is_own = self._file and session.path == self._file.path
            if excess > 0 and not is_own and _delete_unless_open(session.path):
                excess -= session.size
                deleted.append(session)
        if deleted:
            what = f"{counted(len(deleted), 'old recording')} ({size_text(sum(each.size for each in deleted))})"
            why = f"to keep the history under {size_text(self.cap)}"
            self.tell(f"mitmcodex deleted {what}, {why}. To keep more, give a larger --set codex_history=SIZE.")


def _delete_unless_open(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            if not try_lock(file.fileno()):
                return False
        path.unlink()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True

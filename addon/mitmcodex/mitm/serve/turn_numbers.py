"""Number each thread's turns, so that they carry on in the next proxy: every `mitmcodex run` starts a new one."""

import sqlite3
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import attrs
from cachetools import LRUCache

from mitmcodex.accounts.login import digest
from mitmcodex.protocol.items import Item

_REMEMBERED = 4096
_SETUP = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS threads (id TEXT PRIMARY KEY, turns INTEGER NOT NULL, used_at REAL NOT NULL) STRICT;
DELETE FROM threads WHERE id IN (SELECT id FROM threads ORDER BY used_at DESC LIMIT -1 OFFSET {_REMEMBERED});
"""
_READ = "SELECT max(turns, :counted) + 1 FROM threads WHERE id = :id"
_COUNT = """
INSERT INTO threads VALUES (:id, :number, :now)
ON CONFLICT DO UPDATE SET turns = max(turns, :counted) + 1, used_at = :now RETURNING turns
"""


@attrs.define(eq=False)
class TurnNumbers:
    """Counts each thread's turns, in a file of hashed ids. Without the file, counts last as long as the proxy."""

    path: Path
    _counts: LRUCache[str, int] = attrs.field(factory=lambda: LRUCache(_REMEMBERED))

    def next(self, thread: str, history: Sequence[Item] = (), *, is_stored: bool = False) -> int:
        """Return the thread's next count. For an unknown thread, it carries on from the answers in `history`."""
        counted = self._counts.get(thread, 0)
        number = (counted or _answers_in(history)) + 1
        if is_stored:
            values = {"id": digest(thread), "counted": counted, "number": number, "now": time.time()}
            if rows := self._execute(_COUNT, values) or self._execute(_READ, values):  # a full disk can still be read
                [(number,)] = rows
        self._counts[thread] = number
        return number

    def _execute(self, statement: str, values: dict[str, object]) -> list[tuple[int]]:
        try:
            return self._database.execute(statement, values).fetchall()
        except (OSError, sqlite3.Error):  # a label is not worth a turn
            return []

    @cached_property
    def _database(self) -> sqlite3.Connection:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.touch(mode=0o600)
        database = sqlite3.connect(self.path, timeout=0.05, isolation_level=None)
        database.executescript(_SETUP)
        return database


def _answers_in(history: Sequence[Item]) -> int:
    marks = [item.is_from_model for item in history]
    return sum(is_answer and not before for before, is_answer in zip([False, *marks], marks, strict=False))

"""Rollouts on the disk: how to know one, where they are, and their lines."""

import codecs
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

import attrs

from mitmcodex.captures.metadata import Unreadable
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.recording.lines import MAX_LINE
from mitmcodex.captures.rollouts.lines import RolloutLine, decoded
from mitmcodex.captures.rollouts.turns import TurnBuilder
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.protocol.quota import number
from mitmcodex.protocol.text import counted, size_text

type Opener = Callable[[Path], AbstractContextManager[BinaryIO]]

LIMITS = (
    "A rollout does not tell the account, headers, plugins' verdicts, failed requests or title requests, "
    "and it has tool definitions only for some models."
)
_ENVELOPE = rb'"type"\s*:\s*"(session_meta|response_item|turn_context|event_msg)"\s*,\s*"payload"'
_SORTED = rb'"payload"\s*:\s*\{\s*"'
_BARE = rb'"id"\s*:\s*"[^"]*"\s*,\s*"timestamp"\s*:\s*"[^"]*"\s*,\s*"instructions"'
is_rollout = re.compile(rb"(\xef\xbb\xbf|\s)*\{[^{\n]*?(%b|%b|%b)" % (_ENVELOPE, _SORTED, _BARE)).match
NAMES = "rollout-*.jsonl*"
_TREES = ("sessions", "archived_sessions")
_IS_ID = re.compile(r"[\w-]{1,100}").fullmatch
_MOST_BASES = 200


def under(folder: Path) -> list[Path]:
    """Oldest first, since a name starts with the time. Codex makes a file before it writes the first line."""
    found = (path for path in folder.rglob(NAMES) if path.is_file() and path.stat().st_size)
    return sorted(found, key=lambda path: path.name)


def read(file: BinaryIO, progress: Callable[[int, int], None], *, path: Path, opened: Opener) -> Iterator[CapturedTurn]:
    """Like Codex, it reads on after a damaged line. It then raises `Unreadable` at the end."""
    size, builder, damaged = file.seek(0, 2), TurnBuilder(), list[int]()
    for index, line in enumerate(_lines(file, damaged)):
        if index == 0:
            _Bases(opened, builder).follow(path, line)
        if turn := builder.take(line):
            progress(file.tell(), size)
            yield turn
    if turn := builder.end():
        yield turn
    if damaged:
        others = f", like {counted(len(damaged) - 1, 'other')}" if damaged[1:] else ""
        raise Unreadable(f"line {damaged[0]} is not one whole JSON object{others}, and was skipped")


def _lines(file: BinaryIO, damaged: list[int]) -> Iterator[RolloutLine]:
    file.seek(0)
    for count, data in enumerate(iter(lambda: file.readline(MAX_LINE + 1), b""), 1):
        if len(data) > MAX_LINE:
            raise Unreadable(f"line {count} is longer than the limit of {size_text(MAX_LINE)}")
        if text := data.removeprefix(codecs.BOM_UTF8).strip():
            if line := decoded(text):
                yield line
            elif data.endswith(b"\n"):  # or else Codex is still writing it
                damaged.append(count)


@attrs.define
class _Bases:
    """After a rewind or a fork, a file continues another from a place in it."""

    opened: Opener
    builder: TurnBuilder
    _visited: set[Path] = attrs.field(factory=set)

    def follow(self, path: Path, first: RolloutLine) -> None:
        base = as_object(jsontext.peek(bytes(first.payload)).get("history_base"))
        if not base:
            return
        self._visited.add(path.absolute())
        found = _find(as_text(base.get("thread_id")), path.absolute())
        if found is None or found in self._visited or len(self._visited) > _MOST_BASES:
            self.builder.complete = False
            return
        end = number(base.get("end_ordinal_exclusive")) or 0
        with self.opened(found) as file:
            for index, line in enumerate(_lines(file, [])):
                if index == 0:
                    self.follow(found, line)
                if line.ordinal >= end:
                    break
                self.builder.take(line)
        self.builder.next_file()


def _find(rollout_id: str, beside: Path) -> Path | None:
    if not _IS_ID(rollout_id):
        return None
    name = f"rollout-*{rollout_id}.jsonl*"
    homes = [folder.parent for folder in beside.parents if folder.name in _TREES][:1]
    places = [beside.parent.glob(name), *((home / tree).rglob(name) for home in homes for tree in _TREES)]
    return next((path for place in places for path in place), None)

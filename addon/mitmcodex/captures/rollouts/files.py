"""Rollouts on the disk: how to know one, where they are, and their lines."""

import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

import msgspec

from mitmcodex.captures.damage import Damage, is_cut_short
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.recording.lines import MAX_LINE
from mitmcodex.captures.rollouts.bookmarks import Bookmark, BookmarkHolder
from mitmcodex.captures.rollouts.lines import RolloutLine, decode_usual, decoded
from mitmcodex.captures.rollouts.turns import TurnBuilder
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.protocol.quota import number
from mitmcodex.protocol.text import size_text, without_bom

type Opener = Callable[[Path], AbstractContextManager[BinaryIO]]

LIMITS = (
    "A rollout does not tell the account, headers, plugins' verdicts, failed requests or title requests, "
    "and it has tool definitions only for some models."
)
_ENVELOPE = rb'"type"\s*:\s*"(session_meta|response_item|turn_context|event_msg)"\s*,\s*"payload"'
_SORTED = rb'"payload"\s*:\s*\{\s*"'
_BARE = rb'"id"\s*:\s*"[^"]*"\s*,\s*"timestamp"\s*:\s*"[^"]*"\s*,\s*"instructions"'
is_rollout = re.compile(rb"\s*\{[^{\n]*?(%b|%b|%b)" % (_ENVELOPE, _SORTED, _BARE)).match
NAMES = "rollout-*.jsonl*"
is_named_so = re.compile(r"(?!.*\.json\Z)" + fnmatch.translate(NAMES)).match  # its baseline may lie beside it
TREES = ("sessions", "archived_sessions")
_IS_ID = re.compile(r"[\w-]{1,100}").fullmatch
_MOST_BASES = 200
_LINE_START = b'{"timestamp":"'
_LEAVES_HISTORY_ALONE = re.compile(rb'[^{]*\{[^{]*"type"\s*:\s*"(?!response_item|compacted)\w+"').match
_FIRST_TIME = re.compile(rb'"timestamp"\s*:\s*"([\w:.+-]+)"').search
_THREAD_IN_NAME = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}").search


def under(folder: Path) -> list[Path]:
    """List the rollouts under a folder, the oldest first. An empty file, which Codex has just made, is left out."""
    return [path for path in map(Path, named_under(folder)) if path.is_file() and path.stat().st_size]


def named_under(folder: Path) -> list[str]:
    """List all that is named as a rollout. The paths are strings, since there may be many thousands."""
    found = [(name, parent) for parent, _, names in os.walk(folder) for name in names if is_named_so(name)]
    return [f"{parent}{os.sep}{name}" for name, parent in sorted(found)]


def thread_in(path: str | Path) -> str:
    """Return the thread's id in a rollout's name, or ""."""
    return found[0] if (found := _THREAD_IN_NAME(str(path).rpartition(os.sep)[2])) else ""


def began_in(head: bytes) -> str:
    """Return when a rollout began, as text that sorts, from its first bytes."""
    return began[1].decode() if (began := _FIRST_TIME(head)) else ""


def read(
    file: BinaryIO,
    progress: Callable[[int, int], None],
    damage: Damage,
    *,
    path: Path,
    opened: Opener,
    holder: BookmarkHolder | None = None,
) -> Iterator[CapturedTurn]:
    """Yield the turns of a rollout. Like Codex, it reads on after a damaged line."""
    size, builder, starts_well = file.seek(0, 2), TurnBuilder(), True
    if bookmark := holder.bookmark if holder else None:
        builder.resume(next(_lines(file, builder, damage, "")), bookmark)
    for index, line in enumerate(_lines(file, builder, damage, "", bookmark)):
        if index == 0 and not bookmark:
            if not (starts_well := line.type == "session_meta") and (thread := thread_in(path)):
                builder.take(RolloutLine("session_meta", payload=msgspec.Raw(jsontext.dumps({"id": thread}))))
            _read_base(line, [path.absolute()], opened, builder, damage)
        if turn := builder.take(line):
            progress(line.offset or file.tell(), size)  # telling takes a system call
            damage.partial_turns += bool(damage.first) and not turn.meta.complete
            yield turn
    if turn := builder.end():
        damage.partial_turns += bool(damage.first) and not turn.meta.complete
        yield turn
    if holder:
        holder.bookmark = builder.bookmark if starts_well else None


def _lines(
    file: BinaryIO, builder: TurnBuilder, damage: Damage, of_file: str, start: Bookmark | None = None
) -> Iterator[RolloutLine]:
    end = file.seek(start.offset if start else 0)
    for count, data in enumerate(iter(functools.partial(file.readline, MAX_LINE + 1), b""), start.line if start else 1):
        end += len(data)
        try:
            usual = decode_usual(data)
        except (ValueError, msgspec.DecodeError, RecursionError):
            usual = None
        if usual and usual.payload and len(data) <= MAX_LINE:
            usual.offset, usual.number = end - len(data), count
            yield usual
            continue
        if not (text := without_bom(data).strip()):
            continue
        place, line = f"line {count}{of_file}", None
        if len(data) > MAX_LINE:
            damage.note(place, f"it is longer than the limit of {size_text(MAX_LINE)}")
            while data and not data.endswith(b"\n"):
                data = file.readline(MAX_LINE)
        elif line := decoded(text):
            yield line
            continue
        elif is_cut_short(data):
            damage.cut = place
            return
        else:
            damage.note(place, "it is not one whole JSON object")
            line = decoded(text[max(0, text.rfind(_LINE_START)) :])  # Codex resumes right behind a line that was cut
        if not _LEAVES_HISTORY_ALONE(text[:200]):
            builder.lose_item()
        if line:
            yield line


def _read_base(first: RolloutLine, visited: list[Path], opened: Opener, builder: TurnBuilder, damage: Damage) -> None:
    """Read the earlier file that the last one in `visited` continues, as one does after a rewind or a fork."""
    base = as_object(jsontext.peek(bytes(first.payload)).get("history_base"))
    if not base:
        return
    found = _find(rollout_id := as_text(base.get("thread_id")), visited[-1])
    builder.bases += (rollout_id,) if _IS_ID(rollout_id) else ()
    if found is None or found in visited or len(visited) > _MOST_BASES:
        builder.complete = False
        return
    end = number(base.get("end_ordinal_exclusive")) or 0
    with opened(found) as file:
        for index, line in enumerate(_lines(file, builder, damage, f" of {found.name}")):
            if index == 0:
                _read_base(line, [*visited, found], opened, builder, damage)
            if line.ordinal >= end:
                break
            builder.take(line)
    builder.next_file()


def _find(rollout_id: str, beside: Path) -> Path | None:
    if not _IS_ID(rollout_id):
        return None
    name = f"rollout-*{rollout_id}.jsonl*"
    homes = [folder.parent for folder in beside.parents if folder.name in TREES][:1]
    places = [beside.parent.glob(name), *((home / tree).rglob(name) for home in homes for tree in TREES)]
    return next((path for place in places for path in place if is_named_so(path.name)), None)

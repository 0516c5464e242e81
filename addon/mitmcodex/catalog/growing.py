"""Read on in a large file that has only grown. Each function gives None where that might not equal reading it anew."""

import contextlib
import zlib
from collections.abc import Callable

import msgspec

from mitmcodex.captures import sources
from mitmcodex.captures.record import CaptureError
from mitmcodex.captures.rollouts.bookmarks import Bookmark
from mitmcodex.catalog import notes as noting
from mitmcodex.catalog.listing import Listed
from mitmcodex.catalog.notes import Facts, Noted, Notes
from mitmcodex.display.listing import thread_of
from mitmcodex.protocol.limits import MB

type _Note = Callable[..., Noted]

LARGE = 4 * MB
"""A smaller file is read anew in a few hundredths of a second."""


def checksums(file: Listed, earlier_size: int) -> tuple[int | None, int | None]:
    """Return the checksums of a large file up to its earlier size and up to its present one."""
    if file.size < LARGE or file.argument or not file.path.endswith(".jsonl"):
        return None, None
    found, checksum = [], 0
    with contextlib.suppress(OSError), file.source.open("rb") as data:
        for end in (min(earlier_size, file.size), file.size):
            while block := data.read(min(MB, end - data.tell())):
                checksum = zlib.crc32(block, checksum)
            found.append(checksum)
        return found[0], found[1]
    return None, None


def read_on(
    file: Listed, before: Notes, known: Facts, flows: sources.TurnSource, progress: sources.Progress, sizes: bool
) -> Noted | None:
    def note(only: Callable[[int], bool] | None = None, bookmark: Bookmark | None = None) -> Noted:
        return noting.note(file, flows, progress, sizes, only, bookmark)

    if before.is_rollout:
        noted = None if sizes else _in_rollout(before, known, note)
    else:
        noted = _in_recording(file, before, known, flows, note) if file.is_in_history else None
    if noted is None or noted.notes.problem:
        return None
    noted.prompts |= {strand.thread: strand.prompt for strand in before.strands if strand.name}
    return noted.sum_up()


def _in_rollout(before: Notes, known: Facts, note: _Note) -> Noted | None:
    """Read from the start of the last response, which may have been unfinished."""
    bookmark = msgspec.json.decode(before.bookmark, type=Bookmark | None)
    if bookmark is None or bookmark.offset >= before.stamp[0] or known.keys() != {bookmark.thread.id}:
        return None
    noted = note(bookmark=bookmark)
    new = noted.facts.get(bookmark.thread.id, [])
    if not all(facts.usage for facts in new):  # a fork's copy of such a turn is known by its history
        return None
    for facts in new:
        facts.number += bookmark.turns
    noted.facts = {bookmark.thread.id: known[bookmark.thread.id][: bookmark.turns] + new}
    noted.notes.bases = before.bases
    return noted


def _in_recording(file: Listed, before: Notes, known: Facts, flows: sources.TurnSource, note: _Note) -> Noted | None:
    """Read the new turns. Their sizes rest on the earlier ones of their threads and parents, so those are read too."""
    last = max((turns[-1] for turns in known.values()), key=lambda facts: facts.number)
    if not 0 < last.offset < before.stamp[0]:
        return None
    try:
        turns = sources.read(file.source, flows, detail="facts", only=lambda offset: offset >= last.offset)
        pending = [name for turn in turns for name in {thread_of(turn.meta), turn.meta.parent_thread or None}]
    except CaptureError:
        return None
    parents, numbers = {strand.thread: strand.parent or None for strand in before.strands}, dict[int, int]()
    while pending:
        if (thread := pending.pop()) is not None and thread in parents:
            numbers |= {facts.offset: facts.number for facts in known[thread]}
            pending.append(parents.pop(thread))
    noted = note(only=lambda offset: offset in numbers or offset > last.offset)
    unread = last.number - len(numbers)
    for facts in (facts for turns in noted.facts.values() for facts in turns):
        facts.number = numbers.get(facts.offset, facts.number + unread)
    noted.facts = known | noted.facts
    return noted

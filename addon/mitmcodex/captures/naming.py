"""Give the turns of any capture their threads' names, kinds and parents."""

import copy
from collections.abc import Iterable, Iterator

import attrs

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.threads import TITLE, Thread, ThreadBook
from mitmcodex.protocol.items import COMPACTIONS

_EDITORS_CONTEXT = ("# Context from my IDE", "# Files mentioned by")
"""Older recordings have names that start so."""


def named(
    turns: Iterable[CapturedTurn], book: ThreadBook | None = None, *, with_titles: bool = True
) -> Iterator[CapturedTurn]:
    """Yield the turns with their threads' facts filled in, from one request of each thread.

    A title names only the turns that come after it. Afterwards, `book` has each thread's last name.
    """
    book = book or ThreadBook()
    settled: tuple[object, ...] = ()  # the last turn's facts, if they needed no change
    for turn in turns:
        meta = turn.meta
        facts = meta.thread, meta.thread_name, meta.thread_kind, meta.parent_thread, meta.titled
        if meta.kind != "turn" or facts == settled:
            yield turn
            continue
        stored = meta.named_thread
        is_whole = stored.kind and (stored.name or meta.prewarm) and not stored.name.startswith(_EDITORS_CONTEXT)
        thread = stored if is_whole else book.get(meta.thread) or _worked_out(turn)
        if turn.origin == "own":  # a copy would give the thread its parent's prompt for good
            thread = book.add(thread)
        if with_titles and thread.kind == TITLE:
            book.take_title(thread, turn.reply.items)
        settled = facts if thread == stored and stored.name and thread.kind != TITLE and turn.origin == "own" else ()
        if thread != stored:
            turn = copy.copy(turn)  # keeps what has been parsed
            vars(turn)["meta"] = meta.in_thread(thread)
        yield turn


def _worked_out(turn: CapturedTurn) -> Thread:
    stored, request = turn.meta.named_thread, turn.request
    if turn.from_rollout and stored.parent:  # its request has no metadata to say that it inherits prompts
        if stored.name or all(item.type in COMPACTIONS for item in turn.output):
            return stored
        request = request.with_headers({"thread-id": stored.id, "x-codex-parent-thread-id": stored.parent})
    found = Thread.of(request)
    return attrs.evolve(stored, name=found.name) if stored.kind else attrs.evolve(found, id=stored.id)

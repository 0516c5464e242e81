"""Give the turns of any capture their threads' names, kinds and parents."""

import copy
from collections.abc import Iterable, Iterator

import attrs

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.threads import TITLE, Thread, ThreadBook


def named(turns: Iterable[CapturedTurn], book: ThreadBook | None = None) -> Iterator[CapturedTurn]:
    """Yield the turns with their threads' facts filled in, from one request of each thread.

    A title names only the turns that come after it. Afterwards, `book` has each thread's last name.
    """
    book = book or ThreadBook()
    for turn in turns:
        meta = turn.meta
        if meta.kind != "turn":
            yield turn
            continue
        stored = meta.named_thread
        is_whole = stored.kind and (stored.name or meta.prewarm)
        thread = book.add(stored if is_whole else book.get(meta.thread) or _worked_out(turn))
        if thread.kind == TITLE:
            book.take_title(thread, turn.reply.items)
        if thread != stored:
            turn = copy.copy(turn)  # keeps what has been parsed
            vars(turn)["meta"] = meta.in_thread(thread)
        yield turn


def _worked_out(turn: CapturedTurn) -> Thread:
    found, stored = Thread.of(turn.request), turn.meta.named_thread
    return attrs.evolve(stored, name=found.name) if stored.kind else attrs.evolve(found, id=stored.id)

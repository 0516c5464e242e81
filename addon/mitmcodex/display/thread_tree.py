"""Turns as a table, under their threads, with each thread under its parent."""

from collections.abc import Iterator, Sequence

import attrs

from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.threads import TITLE, Thread, ThreadBook
from mitmcodex.display import listing, news
from mitmcodex.protocol.text import one_line

_LINE = "{:>4} {:>4} {:>7} {:>7} {:>5}  {}"
_LEGEND = (
    "row: the place in mitmproxy's list. It is not the #N that",
    "`mitmcodex show` takes: `mitmcodex turns` lists those.",
)


@attrs.frozen
class Row:
    place: str
    meta: TurnMetadata
    news: str
    notes: Sequence[str]


def lines(rows: Sequence[Row], width: int) -> list[str]:
    from rich.cells import set_cell_size  # slow to import

    book, by_thread = ThreadBook(), dict[str, list[Row]]()
    for row in rows:
        book.add(row.meta.named_thread)
        by_thread.setdefault(listing.thread_of(row.meta), []).append(row)
    threads = {key: book.get(key) or own[-1].meta.named_thread for key, own in by_thread.items()}
    found = [_LINE.format("row", "turn", "in", "cached", "out", "what is new")]
    for key, depth in _family_order(threads):
        found.append("  " * depth + _heading(threads[key], [row.meta for row in by_thread[key]]))
        found += map(_line, by_thread[key])
    return [set_cell_size(line, width).rstrip() for line in (*found, "", *_LEGEND)]


def _family_order(threads: dict[str, Thread]) -> Iterator[tuple[str, int]]:
    left = dict(threads)
    for root in sorted(threads, key=lambda key: threads[key].parent in threads):
        pending = [(root, 0)]
        while pending:
            key, depth = pending.pop()
            if left.pop(key, None):
                yield key, depth
                pending += [(child, depth + 1) for child in reversed(left) if key and left[child].parent == key]


def _heading(thread: Thread, turns: Sequence[TurnMetadata]) -> str:
    turns = [turn for turn in turns if not turn.first_asked] or turns  # a resend's model is not the thread's
    parent = f" of {news.short_thread(thread.parent)}" if thread.parent else ""
    account = next((f"account {turn.account}" for turn in reversed(turns) if turn.account), "")
    facts = one_line(", ".join(filter(None, [thread.kind + parent, turns[-1].model, account])))
    name = "" if thread.kind == TITLE else one_line(thread.name, 36)
    return " ".join(filter(None, ["==", news.short_thread(thread.id), name, f"({facts})"]))


def _line(row: Row) -> str:
    meta, notes = row.meta, f"[{', '.join(row.notes)}] " if row.notes else ""
    usage = None if meta.prewarm else meta.usage
    tokens = (f"{count:,}" for count in (usage.input, usage.cached, usage.output)) if usage else "---"
    return _LINE.format(
        row.place, meta.number or "-", *tokens, one_line(notes + (row.news or "prewarm" * meta.prewarm))
    )

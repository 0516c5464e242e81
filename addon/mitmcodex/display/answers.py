"""Answers to the same turn, side by side."""

import io
import itertools
from collections.abc import Sequence

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.conversation.retargeting import effort_of
from mitmcodex.display import news, rendering
from mitmcodex.protocol.text import one_line, printable

_NARROWEST = 30


def side_by_side(first: CapturedTurn, others: Sequence[CapturedTurn], width: int) -> str:
    """Tabulate the answers. Those that do not fit go in further tables, each beside the first again."""
    batches = itertools.batched(others, max(1, width // _NARROWEST - 1))
    return "\n\n".join(_table([first, *batch], width) for batch in batches)


def _table(turns: Sequence[CapturedTurn], width: int) -> str:
    from rich import box  # slow to import, and most commands have no use for it
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.ASCII, show_edge=False, pad_edge=False, expand=True)
    for place, turn in enumerate(turns):
        table.add_column("Resent" if place or turn.resent else "First answer", ratio=1, overflow="fold")
    for facts in filter(any, zip(*map(_facts, turns), strict=True)):
        table.add_row(*facts)
    table.add_section()
    if len(set(asked := [news.News.of(turn.meta, turn.request.items).text for turn in turns])) > 1:
        table.add_row(*(f"asked: {text}" for text in asked), end_section=True)
    table.add_row(*map(_answer, turns))
    console = Console(file=(text := io.StringIO()), width=width, color_system=None, markup=False, emoji=False)
    console.print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().rstrip().split("\n"))


def _facts(turn: CapturedTurn) -> list[str]:
    meta, effort = turn.meta, one_line(effort_of(turn.request), 20)
    return [
        ", ".join(filter(None, [meta.models, effort and f"effort {effort}", "edited" * meta.edited])),
        meta.accounts,
        rendering.usage_text(meta.usage) if meta.usage else "",
        meta.outcome + ("" if meta.seconds is None else f" after {meta.seconds:.2f} s"),
    ]


def _answer(turn: CapturedTurn) -> str:
    blocks = rendering.without_sealed(rendering.reply_blocks(turn.events))
    parts = [f"{one_line(block.title)}:\n{block.body}".rstrip(":\n") for block in blocks]
    empty = "no answer yet" if turn.meta.outcome == "running" else "no answer"
    return printable("\n\n".join(filter(None, [*parts, turn.meta.error_message])) or empty).expandtabs(4)

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import attrs
import click

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.cli import output, reading
from mitmcodex.conversation.request_parts import group_of
from mitmcodex.display.listing import thread_of
from mitmcodex.display.news import short_thread
from mitmcodex.protocol.text import one_line
from mitmcodex.usage.windows import Windows

_WIDTH = 50
_LARGEST = 10
# Letters rather than colours, so that a bar reads the same in a pipe. In the order that they are stacked.
_LETTERS = {
    "instructions": "I",
    "tools": "T",
    "compaction": "K",
    "user": "u",
    "assistant": "a",
    "reasoning": "r",
    "tool calls": "c",
    "tool output": "o",
    "images": "#",
    "other": "?",
}


@attrs.frozen
class ContextUse:
    """What fills the model's window in one turn."""

    n: int
    thread: str
    turn: int
    tokens: int
    estimated: bool
    """Whether the total is an estimate."""
    shares: dict[str, int]
    largest: list[dict[str, Any]]
    """The largest tool outputs, tool definitions and blocks of instructions."""

    @classmethod
    def of(cls, number: int, turn: CapturedTurn, windows: Windows) -> "ContextUse":
        meta, (window, _) = turn.meta, windows.take(turn)
        named = heapq.nlargest(
            _LARGEST, (part for part in window.parts if part.name and part.tokens), key=attrgetter("tokens")
        )
        largest = [
            {"kind": part.kind, "name": one_line(part.name, 200), "tokens": part.tokens, "estimated": not part.measured}
            for part in named
        ]
        is_counted = meta.usage and meta.usage.input
        return cls(number, thread_of(meta), meta.number, window.total, not is_counted, window.shares(), largest)

    @property
    def tokens_text(self) -> str:
        return f"{'~' * self.estimated}{self.tokens:,}"


@click.command()
@click.argument("file", type=reading.FILE)
@click.argument("n", type=reading.NUMBER, required=False)
@click.option("--json", "as_json", is_flag=True, help="Print a list with one object for each turn.")
def context(file: Path, n: int | None, as_json: bool) -> None:
    """Show what fills the model's window, turn by turn, or in turn #N."""
    with reading.numbered(file, n) as numbered:
        uses = _uses(numbered, n)
        if as_json:
            output.print_json_list(map(attrs.asdict, uses))
        elif listed := list(uses):  # the bars' scale needs them all
            _print(listed, turn_by_turn=n is None)
        else:
            click.echo("No turn in this capture holds a whole conversation. Name one: context FILE N.", err=True)


def _uses(numbered: Iterable[tuple[int, CapturedTurn]], wanted: int | None) -> Iterator[ContextUse]:
    """Measure the wanted turn, or else each whole one. Sizes come from the growth up to there."""
    windows = Windows()
    for number, turn in numbered:
        if number == wanted or (wanted is None and turn.is_whole):
            yield ContextUse.of(number, turn, windows)
        elif turn.is_whole:
            windows.take(turn)


def _print(uses: Sequence[ContextUse], *, turn_by_turn: bool) -> None:
    if turn_by_turn:
        largest = max(use.tokens for use in uses)
        click.echo(f"{'#':>4}  {'thread':8}  {'turn':>4}  {'tokens':>9}")
        for use in uses:
            place = f"{use.n:>4}  {short_thread(use.thread):8}  {use.turn:>4}"
            click.echo(f"{place}  {use.tokens_text:>9}  {_stack(use, largest)}")
        used = {group_of(kind) for use in uses for kind in use.shares}
        click.echo("\n" + "  ".join(f"{letter} {kind}" for kind, letter in _LETTERS.items() if kind in used) + "\n")
    for use in {use.thread: use for use in uses}.values():
        which = "the last turn" if turn_by_turn else f"turn {use.turn}"
        click.echo(f"#{use.n}, {which} of thread {short_thread(use.thread)}: {use.tokens_text} tokens")
        for kind, tokens in use.shares.items():
            share = tokens / use.tokens
            click.echo(f"  {one_line(kind, 36):36} {output.bar(share, 24)} {share:4.0%} {tokens:>9,}")
            for part in (part for part in use.largest if part["kind"] == kind):
                size = f"{'~' * part['estimated']}{part['tokens']:,}"
                click.echo(f"    {one_line(part['name'], 59):59} {part['tokens'] / use.tokens:4.0%} {size:>9}")
        click.echo()
    click.echo("Totals are the backend's, and sizes come from their growth. ~ marks an estimate from bytes.")


def _stack(use: ContextUse, largest: int) -> str:
    grouped: Counter[str] = Counter()
    for kind, tokens in use.shares.items():
        grouped[group_of(kind)] += tokens
    bar, so_far = "", 0
    for kind, letter in _LETTERS.items():
        so_far += grouped[kind]
        bar = bar.ljust(round(_WIDTH * so_far / max(largest, 1)), letter)
    return bar

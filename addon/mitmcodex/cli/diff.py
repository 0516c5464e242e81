"""`mitmcodex diff`."""

from collections import deque
from pathlib import Path

import click

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.cli import output, rows
from mitmcodex.display import layout
from mitmcodex.display.diff_page import TurnDiff, can_be_previous
from mitmcodex.display.listing import thread_of

_HELD_TURNS = 4


@click.command()
@click.argument("file", type=rows.FILE)
@click.argument("n", type=rows.ROW)
@click.argument("m", type=rows.ROW, required=False)
@click.option("--json", "as_json", is_flag=True, help="Print one object.")
def diff(file: Path, n: int, m: int | None, as_json: bool) -> None:
    """Show what changed between turns, and where the cached prefix broke.

    It goes from turn N to turn M, or without M, from the previous turn of N's thread to N.
    """
    (first, before), (second, after) = (
        _with_previous(file, n) if m is None else zip((n, m), rows.pick(file, n, m), strict=True)
    )
    compared = TurnDiff.between(before, after)
    if as_json:
        output.print_json({"from": first, "to": second, **compared.as_json()})
    else:
        click.echo(layout.as_text(compared.page(f"From row {first} to row {second}")))


def _with_previous(file: Path, wanted: int) -> list[tuple[int, CapturedTurn]]:
    """Only the last few turns are held. A previous turn from further back costs a second pass."""
    latest: dict[str, int] = {}
    recent: deque[tuple[int, CapturedTurn]] = deque(maxlen=_HELD_TURNS)
    with rows.numbered(file) as numbered:
        for row, turn in rows.up_to(file, wanted, numbered):
            recent.append((row, turn))
            if row < wanted and can_be_previous(turn):
                latest[thread_of(turn.meta)] = row
    previous = latest.get(thread_of(turn.meta))
    if previous is None:
        raise output.BadInput(f"No turn of its thread comes before row {wanted} in {file}. Name two: diff FILE N M.")
    held = dict(recent).get(previous)
    if held is None and not file.is_file():
        raise output.BadInput(f"A pipe can be read only once. Name both rows: diff FILE {previous} {wanted}.")
    return [(previous, held or rows.pick(file, previous)[0]), recent[-1]]

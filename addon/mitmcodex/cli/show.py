"""`mitmcodex show` and `diff`."""

from collections import deque
from pathlib import Path
from typing import Any

import click

from mitmcodex.captures.naming import named
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.cli import output, reading
from mitmcodex.display import layout, listing, pages
from mitmcodex.display.diff_page import TurnDiff, can_be_previous
from mitmcodex.protocol import jsontext

_HELD_TURNS = 4


@click.command()
@click.argument("file", type=reading.FILE)
@click.argument("n", type=reading.ROW)
@click.option("--brief", is_flag=True, help="Start with what is new and fold the rest, as mitmproxy's view does.")
@click.option("--markdown", is_flag=True, help="Print Markdown.")
@click.option("--json", "as_json", is_flag=True, help="Print one object, with the request, frame and reply whole.")
def show(file: Path, n: int, brief: bool, markdown: bool, as_json: bool) -> None:
    """Show turn N: what happened to it, what the model saw, and the reply."""
    if as_json and (brief or markdown):
        raise click.UsageError("--json prints everything as JSON, so it goes with neither --brief nor --markdown.")
    turn = named_row(file, n)
    if as_json:
        output.print_json(turn_json(n, turn))
    else:
        page = pages.whole_page(turn, full=not brief)
        click.echo(layout.as_markdown(page) if markdown else layout.as_text(page))


@click.command()
@click.argument("file", type=reading.FILE)
@click.argument("n", type=reading.ROW)
@click.argument("m", type=reading.ROW, required=False)
@click.option("--json", "as_json", is_flag=True, help="Print one object.")
def diff(file: Path, n: int, m: int | None, as_json: bool) -> None:
    """Show what changed between turns, and where the cached prefix broke.

    It goes from turn N to turn M, or without M, from the previous turn of N's thread to N.
    """
    (first, before), (second, after) = (
        _with_previous(file, n) if m is None else zip((n, m), reading.pick(file, n, m), strict=True)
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
    with reading.numbered(file) as numbered:
        for row, turn in reading.up_to(file, wanted, numbered):
            recent.append((row, turn))
            if row < wanted and can_be_previous(turn):
                latest[listing.thread_of(turn.meta)] = row
    previous = latest.get(listing.thread_of(turn.meta))
    if previous is None:
        raise output.BadInput(f"No turn of its thread comes before row {wanted} in {file}. Name two: diff FILE N M.")
    held = dict(recent).get(previous)
    if held is None and not file.is_file():
        raise output.BadInput(f"A pipe can be read only once. Name both rows: diff FILE {previous} {wanted}.")
    return [(previous, held or reading.pick(file, previous)[0]), recent[-1]]


def named_row(file: Path, wanted: int) -> CapturedTurn:
    """A thread's title is in an earlier row."""
    with reading.numbered(file) as numbered:
        [last] = deque(named(turn for _, turn in reading.up_to(file, wanted, numbered)), maxlen=1)
    return last


def turn_json(row: int, turn: CapturedTurn) -> dict[str, Any]:
    return {
        **listing.row_json(row, turn),
        "headers": dict(turn.headers),
        "request": _decoded(turn.body),
        "frame": _decoded(turn.frame),
        "status": turn.status,
        "output": [_decoded(item.raw) for item in turn.reply.items],
    }


def _decoded(data: bytes) -> object:
    try:
        jsontext.check_depth(data)
        return jsontext.loads(data)
    except jsontext.Malformed:
        return data.decode(errors="replace")

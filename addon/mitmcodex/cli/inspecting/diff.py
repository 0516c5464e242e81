"""`mitmcodex diff`: two turns of a capture, or two whole runs."""

import re
from collections import deque
from pathlib import Path
from typing import cast

import click

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.threads import TITLE
from mitmcodex.cli import output, reading
from mitmcodex.display import layout, listing
from mitmcodex.display.diff_page import TurnDiff, can_be_previous
from mitmcodex.playback.cassette import Cassette
from mitmcodex.playback.comparing import RunDiff

_HELD_TURNS = 4
_IS_NUMBER = re.compile(r"[+-]?(\d{1,7}|\d{9,})").fullmatch
"""Eight digits are an id."""


@click.command()
@click.argument("file", type=reading.FILE)
@click.argument("n", metavar="N|NEW")
@click.argument("m", type=reading.NUMBER, required=False)
@click.option("--json", "as_json", is_flag=True, help="Print one object.")
def diff(file: Path, n: str, m: int | None, as_json: bool) -> None:
    """Show what changed between two turns, or between two runs.

    With numbers, it goes from #N to #M, or without M, from the previous turn of #N's thread to #N, and shows where
    the cached prefix broke. With a second capture, it shows where the two runs part, and exits 1 if they do.
    """
    if _IS_NUMBER(n):
        _turns(file, reading.NUMBER(n), m, as_json)
    elif m is None:
        _runs(file, cast(Path, reading.FILE(n)), as_json)
    else:
        raise click.UsageError(
            "Give two captures, or one capture and numbers of turns: diff OLD NEW, or diff FILE N [M]."
        )


def _runs(old: Path, new: Path, as_json: bool) -> None:
    with reading.records_in(old) as before, reading.records_in(new) as after:
        compared = RunDiff.between(Cassette.of(before), Cassette.of(after))
        if as_json:
            output.print_json(compared.as_json())
        else:
            click.echo(layout.as_text(compared.page(f"From {old} to {new}")))
    raise SystemExit(int(bool(compared.changes)))


def _turns(file: Path, n: int, m: int | None, as_json: bool) -> None:
    (first, before), (second, after) = (
        _with_previous(file, n) if m is None else zip((n, m), reading.pick(file, n, m), strict=True)
    )
    compared = TurnDiff.between(before, after)
    if as_json:
        output.print_json({"from": first, "to": second, **compared.as_json()})
    else:
        click.echo(layout.as_text(compared.page(f"From #{first} to #{second}")))


def _with_previous(file: Path, wanted: int) -> list[tuple[int, CapturedTurn]]:
    """Return the turn before `wanted` in its thread, and `wanted`, with their numbers.

    A subagent's or a fork's first turn follows its parent's. A turn from far back costs a second pass.
    """
    earlier: dict[str, list[tuple[int, float]]] = {}
    recent: deque[tuple[int, CapturedTurn]] = deque(maxlen=_HELD_TURNS)
    with reading.numbered(file, wanted, with_names=True) as numbered:
        for number, turn in numbered:
            recent.append((number, turn))
            if number < wanted and can_be_previous(turn):
                earlier.setdefault(listing.thread_of(turn.meta), []).append((number, turn.started_at))
    meta = turn.meta
    inherited = earlier.get(meta.parent_thread, []) if meta.parent_thread and meta.thread_kind != TITLE else []
    candidates = earlier.get(listing.thread_of(meta)) or [each for each in inherited if each[1] <= turn.started_at]
    if not candidates:
        raise output.BadInput(f"No turn of its thread comes before #{wanted} in {file}. Name two: diff FILE N M.")
    held = dict(recent).get(previous := candidates[-1][0])
    if held is None and not file.is_file():
        raise output.BadInput(f"A pipe can be read only once. Name both turns: diff FILE {previous} {wanted}.")
    return [(previous, held or reading.pick(file, previous)[0]), recent[-1]]

"""The numbered rows of a capture, which `turns` prints and the other commands take as N."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.cli.output import BadInput
from mitmcodex.cli.reading import reading
from mitmcodex.protocol.text import counted

FILE = click.Path(path_type=Path, readable=False)
"""The reader says what is wrong with it."""
ROW = click.IntRange(min=1)


@contextlib.contextmanager
def numbered(path: Path) -> Iterator[Iterator[tuple[int, CapturedTurn]]]:
    """In the file's order, prewarms included, and without the calls to sibling routes."""
    with reading(path) as records:
        yield enumerate((record for record in records if record.meta.kind == "turn"), 1)


def up_to(path: Path, last: int, rows: Iterable[tuple[int, CapturedTurn]]) -> Iterator[tuple[int, CapturedTurn]]:
    """Stops reading at that row, so damage further on does no harm."""
    row = 0
    for row, turn in rows:
        yield row, turn
        if row == last:
            return
    raise BadInput(f"{path} has {counted(row, 'row')}, so there is no row {last}. `mitmcodex turns` lists them.")


def pick(path: Path, *wanted: int) -> list[CapturedTurn]:
    with numbered(path) as rows:
        found = {row: turn for row, turn in up_to(path, max(wanted), rows) if row in wanted}
    return [found[row] for row in wanted]

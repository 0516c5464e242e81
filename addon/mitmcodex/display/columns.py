"""Tables that may be long, as plain lines. rich takes a second over a thousand rows."""

import itertools
from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]], sides: str, gap: int) -> list[str]:
    """Return each row as text. A cell may have several lines. `sides` has `<` or `>` for each column."""
    split = [list(itertools.zip_longest(*(cell.split("\n") for cell in row), fillvalue="")) for row in rows]
    widths = [max(map(_width, column)) for column in zip(*itertools.chain(*split), strict=True)]

    def line(cells: Sequence[str]) -> str:
        places = zip(cells, sides, widths, strict=False)
        padded = (f"{cell:{side}{width + len(cell) - _width(cell) or 1}}" for cell, side, width in places)
        return (" " * gap).join(padded).rstrip()

    return ["\n".join(map(line, lines)) for lines in split]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)

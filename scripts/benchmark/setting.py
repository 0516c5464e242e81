"""What a workload is given, and how it prints."""

import contextlib
import math
import random
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import attrs

from benchmark import targets
from benchmark.targets import Target
from mitmcodex.cli import output


@attrs.frozen
class Setting:
    backend: Target
    targets: Sequence[Target]
    """The ones to compare. A scale workload starts its own."""
    length: float
    arguments: Sequence[str]
    wanted: Sequence[str] = ()
    """The names of the targets that were asked for."""

    def count(self, full: int) -> int:
        return max(2, round(full * self.length))

    def mitmcodex(
        self, *arguments: str | Path, tool: Literal["mitmdump", "mitmweb"] = "mitmdump"
    ) -> contextlib.AbstractContextManager[Target]:
        return targets.mitmcodex(self.backend, *self.arguments, *arguments, tool=tool)


def interleaved(names: Sequence[str], rounds: int) -> Iterator[str]:
    chance = random.Random(0)
    for _ in range(rounds):
        yield from chance.sample(names, len(names))


def spread(seconds: Sequence[float]) -> tuple[float, float]:
    """The median and p99, in milliseconds."""
    return statistics.median(seconds) * 1000, sorted(seconds)[math.ceil(len(seconds) * 0.99) - 1] * 1000


def show(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = output.table(*columns)
    for row in rows:
        table.add_row(*(f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row))
    output.console().print(table)

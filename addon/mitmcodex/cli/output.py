"""How commands print. Results go to stdout; errors and progress go to stderr."""

import json
import sys

import click
from rich import box
from rich.console import Console
from rich.table import Table


def console(*, stderr: bool = False) -> Console:
    """Brackets and colons in captured text stay text. A pipe gets lines that are not squeezed."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=None if is_terminal else 200)


def table(*columns: str, show_lines: bool = False) -> Table:
    made = Table(
        box=box.HORIZONTALS if show_lines else box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_lines=show_lines
    )
    for column in columns:
        made.add_column(column, overflow="fold")
    return made


def bar(fraction: float, width: int = 20) -> str:
    filled = round(width * min(max(fraction, 0.0), 1.0))
    full, empty = "█░" if (sys.stdout.encoding or "").lower().startswith("utf") else "#."
    return full * filled + empty * (width - filled)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))

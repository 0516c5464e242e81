"""How commands print and save. Results go to stdout; errors and progress go to stderr."""

import contextlib
import json
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from mitmcodex.captures.saving import Kind, check, replacing
from mitmcodex.cli.paths import UserPath
from mitmcodex.protocol.text import printable

if TYPE_CHECKING:  # rich takes longer to import than a small recording takes to list
    from rich.console import Console
    from rich.table import Table

_PIPE_WIDTH = 200
OUT = UserPath(dir_okay=False, path_type=Path)


class BadInput(click.ClickException):
    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def console(*, stderr: bool = False) -> "Console":
    """Return a console that prints captured text literally, and does not squeeze lines for a pipe."""
    from rich.console import Console

    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr, markup=False, emoji=False, highlight=False, width=None if is_terminal else _PIPE_WIDTH
    )


def width() -> int:
    """How many columns a line may have."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPE_WIDTH


def table(*columns: str, show_lines: bool = False) -> "Table":
    from rich import box
    from rich.table import Table

    made = Table(
        box=box.HORIZONTALS if show_lines else box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_lines=show_lines
    )
    for column in columns:
        made.add_column(column, overflow="fold")
    return made


def bar(fraction: float, width: int) -> str:
    filled = round(width * min(max(fraction, 0.0), 1.0))
    full, empty = "█░" if (sys.stdout.encoding or "").lower().startswith("utf") else "#."
    return full * filled + empty * (width - filled)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_json_list(members: Iterable[object]) -> None:
    """Print a JSON list, each member as it comes."""
    opening = "[\n"
    for member in members:
        click.echo(opening + json.dumps(member), nl=False)
        opening = ",\n"
    click.echo("[]" if opening == "[\n" else "\n]")


@contextlib.contextmanager
def saving(path: Path, kind: Kind, others: Iterable[Path] = (), *, private: bool) -> Iterator[BinaryIO]:
    """Write an output whole, or end the command with the reason why not."""
    with _naming_failure(path), replacing(path, kind, others, private=private) as file:
        yield file


def check_output(path: Path, kind: Kind, others: Iterable[Path] = ()) -> None:
    """End the command before it does any work, if `saving` would refuse the file."""
    with _naming_failure(path):
        check(path, kind, others)


@contextlib.contextmanager
def _naming_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror or error}.") from None

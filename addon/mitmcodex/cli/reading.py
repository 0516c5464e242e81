"""How every command reads a capture, and its numbered rows, which `turns` prints and the others take as N."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import click

from mitmcodex.captures import history, sources
from mitmcodex.captures.damage import Damage
from mitmcodex.captures.record import CapturedTurn, CaptureError, Detail
from mitmcodex.captures.rollouts.files import LIMITS as ROLLOUT_LIMITS
from mitmcodex.cli.output import BadInput, console
from mitmcodex.protocol.text import counted, one_line


class _Capture(click.Path):
    """A path, `last`, or a session's id. The reader says what is wrong with a path."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return history.find(str(value), history_folder) or super().convert(value, param, ctx)
        except CaptureError as error:
            raise BadInput(str(error)) from None


FILE = _Capture(path_type=Path, readable=False)
ROW = click.IntRange(min=1)


def history_folder() -> Path:
    from mitmcodex.mitm.files import places  # slow to import, and most commands get a path

    return places.history_folder()


def read(
    path: Path,
    progress: sources.Progress = lambda done, size: None,
    *,
    detail: Detail = "wire",
    whole: bool = False,
) -> Iterator[CapturedTurn]:
    """Raises `CaptureError`. With `whole`, so does an end that is cut short. Only a flow file loads mitmproxy."""

    def flows(file: BinaryIO, progress: sources.Progress, damage: Damage) -> Iterator[CapturedTurn]:
        from mitmcodex.mitm.files import flowfile

        return flowfile.records(file, progress, damage)

    return sources.read(path, flows, progress, detail=detail, warn=_refuse if whole else _warn)


def _refuse(message: str) -> None:
    raise CaptureError(message)


def _warn(message: str) -> None:
    """Print it once, however often a command reads the file."""
    context = click.get_current_context(silent=True)
    said = context.meta.setdefault(__name__, set()) if context else set()
    if message not in said:
        said.add(message)
        click.echo(f"Warning: {message}", err=True)


@contextlib.contextmanager
def records_in(path: Path, *, whole: bool = False) -> Iterator[Iterator[CapturedTurn]]:
    """The turns and sibling calls in a capture, with a progress bar while stderr is a terminal.

    A damaged file gives the turns that can be read, so that the block can print what it has.
    The command then ends with the reason and status 2. With no turn to print, it ends at once.
    """
    problems: list[CaptureError] = []

    def turns() -> Generator[CapturedTurn]:
        has_turns = False
        try:
            with _printing_afterwards(), progress_bar(path) as progress:
                for record in read(path, progress, whole=whole):
                    if record.from_rollout and not has_turns:
                        click.echo(ROLLOUT_LIMITS, err=True)
                    has_turns |= record.meta.kind == "turn"
                    yield record
        except CaptureError as error:
            problems.append(error)
            if not has_turns:
                raise

    try:
        with contextlib.closing(turns()) as records:
            yield records
    except (CaptureError, click.ClickException, click.exceptions.Exit, SystemExit) as stop:
        if isinstance(stop, CaptureError):
            problems.append(stop)
        elif not problems:
            raise
        elif isinstance(stop, click.ClickException):  # the damage may be its cause, as of a turn that was not found
            stop.show()
    if problems:
        raise BadInput(str(problems[0]))


@contextlib.contextmanager
def numbered(path: Path) -> Iterator[Iterator[tuple[int, CapturedTurn]]]:
    """In the file's order, prewarms included, and without the calls to sibling routes."""
    with records_in(path) as records:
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


@contextlib.contextmanager
def _printing_afterwards() -> Iterator[None]:
    """A progress bar erases lines that reach the terminal beside it, through a pipe too."""
    if not sys.stderr.isatty():
        yield
        return
    with tempfile.TemporaryFile("w+", encoding=sys.stdout.encoding, errors="backslashreplace") as held:
        try:
            with contextlib.redirect_stdout(held):
                yield
        finally:
            held.seek(0)
            shutil.copyfileobj(held, sys.stdout)
            sys.stdout.flush()


@contextlib.contextmanager
def progress_bar(path: Path) -> Iterator[sources.Progress]:
    if not sys.stderr.isatty():
        yield lambda done, size: None
        return
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

    name = TextColumn("{task.description}", markup=False)
    columns = name, BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn()
    bar = Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(one_line(path.name, 40), total=None)
    with bar:
        yield lambda done, size: bar.update(task, completed=done, total=size)

"""How commands read a capture and number its turns. `turns` prints the numbers, and the others take them as N."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import click

from mitmcodex.captures import history, sources
from mitmcodex.captures.damage import Damage
from mitmcodex.captures.naming import named
from mitmcodex.captures.record import CapturedTurn, CaptureError, Detail
from mitmcodex.captures.rollouts.files import LIMITS as ROLLOUT_LIMITS
from mitmcodex.captures.selection import Selection
from mitmcodex.cli.output import BadInput, console
from mitmcodex.cli.paths import UserPath, matches
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.text import one_line, size_text


class _Capture(UserPath):
    """An argument that is a path, `last`, or the id of a conversation or a recording. The reader checks the path."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        name, *others = matches(str(value))
        if others:
            self.fail(one_line(f"{value} matches {len(others) + 1} files. Give one of them.", 500), param, ctx)
        if not history.may_be_id(name):
            return super().convert(name, param, ctx)
        from mitmcodex.catalog.finding import located  # slow to import

        try:
            return located(name, flows, meter, saves=True)
        except CaptureError as error:
            raise BadInput(str(error)) from None


FILE = _Capture(path_type=Path, readable=False)
_LONG_READ = 4 * MB
_VERY_LONG_READ = 100 * MB
NUMBER = click.IntRange(min=1)


def _refuse(message: str) -> None:
    raise CaptureError(message)


def warn_once(message: str) -> None:
    """Print a warning once, however often a command reads the file."""
    context = click.get_current_context(silent=True)
    said = context.meta.setdefault(__name__, set()) if context else set()
    if message not in said:
        said.add(message)
        click.echo(f"Warning: {message}", err=True)


def flows(file: BinaryIO, progress: sources.Progress, damage: Damage) -> Iterator[CapturedTurn]:
    from mitmcodex.mitm.files import flowfile

    return flowfile.records(file, progress, damage)


def read(
    path: Path,
    progress: sources.Progress = lambda done, size: None,
    *,
    detail: Detail = "wire",
    warn: Callable[[str], None] = warn_once,
) -> Iterator[CapturedTurn]:
    """Read a capture. Raises `CaptureError`, and tells `warn` of a cut end."""
    return sources.read(path, flows, progress, detail=detail, warn=warn)


@contextlib.contextmanager
def records_in(path: Path, *, whole: bool = False) -> Iterator[Iterator[CapturedTurn]]:
    """Yield the turns and sibling calls in a capture, with a progress bar while stderr is a terminal.

    A damaged file gives the turns that can be read, so that the block can print what it has.
    The command then ends with the reason and status 2. With no turn to print, it ends at once.
    """
    problems: list[CaptureError] = []

    def turns() -> Generator[CapturedTurn]:
        has_turns = False
        try:
            with _printing_afterwards(), progress_bar(path) as progress:
                for record in read(path, progress, warn=_refuse if whole else warn_once):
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
def numbered(
    path: Path, last: int | None = None, *, with_names: bool = False
) -> Iterator[Iterator[tuple[int, CapturedTurn]]]:
    """Yield a capture's turns with their numbers. Prewarms count, and calls to sibling routes do not.

    Reading stops at number `last`, so later damage does no harm. `with_names` fills in the facts of their threads.
    """
    with records_in(path) as records:
        turns = (record for record in records if record.meta.kind == "turn")
        listed = enumerate(named(turns) if with_names else turns, 1)
        yield _up_to(path, last, listed) if last else listed


def _up_to(path: Path, last: int, turns: Iterable[tuple[int, CapturedTurn]]) -> Iterator[tuple[int, CapturedTurn]]:
    number = 0
    for number, turn in turns:
        yield number, turn
        if number == last:
            return
    extent = f"ends at #{number}" if number else "has no turns"
    raise BadInput(f"{path} {extent}, so there is no #{last}. `mitmcodex turns` lists them.")


def pick(path: Path, *wanted: int, with_names: bool = False) -> list[CapturedTurn]:
    with numbered(path, max(wanted), with_names=with_names) as turns:
        found = {number: turn for number, turn in turns if number in wanted}
    return [found[number] for number in wanted]


@contextlib.contextmanager
def _printing_afterwards() -> Iterator[None]:
    """Hold stdout back until the block ends, since a progress bar erases lines printed beside it."""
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


def meter(size: int) -> contextlib.AbstractContextManager[sources.Progress]:
    """Show the progress of a long read: as a bar in a terminal, and else in one line."""
    if size >= _VERY_LONG_READ and not sys.stderr.isatty():
        click.echo(f"Reading {size_text(size)}...", err=True)
    return progress_bar(Path("Reading")) if size >= _LONG_READ else contextlib.nullcontext(lambda done, size: None)


@contextlib.contextmanager
def progress_bar(path: Path) -> Iterator[sources.Progress]:
    if not sys.stderr.isatty():
        yield lambda done, size: None
        return
    from rich.progress import BarColumn, DownloadColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    name = TextColumn("{task.description}", markup=False)
    amount = MofNCompleteColumn() if isinstance(path, Selection) else DownloadColumn(binary_units=True)
    columns = name, BarColumn(), amount, TimeRemainingColumn()
    bar = Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(one_line(path.name, 40), total=None)
    with bar:
        yield lambda done, size: bar.update(task, completed=done, total=size)

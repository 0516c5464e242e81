"""What `usage`, `report` and `sessions` share: the files that they read, --since and --until."""

import contextlib
import gc
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import date, datetime, timedelta
from pathlib import Path

import attrs
import click

from mitmcodex.captures import history, sources
from mitmcodex.captures.record import CapturedTurn, CaptureError
from mitmcodex.catalog import listing
from mitmcodex.catalog.catalog import Catalog
from mitmcodex.catalog.listing import Listed
from mitmcodex.catalog.notes import Notes
from mitmcodex.cli import reading
from mitmcodex.cli.paths import Files
from mitmcodex.launch.home import codex_home
from mitmcodex.protocol.text import printable
from mitmcodex.usage.ledger import Span

_AGO = re.compile(r"(\d{1,6}(?:\.\d+)?) ?(m|min|minute|h|hour|d|day|w|week)s?(?: ago)?").fullmatch
_IS_DAY = re.compile(r"\d{4}-?\d\d-?\d\d").fullmatch
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
"""Little of what is read forms a cycle, and collecting at Python's own pace takes a tenth of the time."""
_SECONDS = {"m": 60, "h": 3600, "d": 86400, "w": 604800}


def moment(context: click.Context, parameter: click.Parameter, when: str | None) -> float:
    """Read --since or --until as Unix seconds. A day alone is its start for the one, and its end for the other."""
    is_end = parameter.name == "until"
    if when is None:
        return math.inf if is_end else 0.0
    text = when.strip().lower()
    if ago := _AGO(text):
        return time.time() - float(ago[1]) * _SECONDS[ago[2][0]]
    if text in ("today", "yesterday"):
        text = str(date.today() - timedelta(days=text == "yesterday"))
    try:
        return (datetime.fromisoformat(text.upper()) + timedelta(days=is_end and bool(_IS_DAY(text)))).timestamp()
    except (ValueError, OverflowError, OSError):
        raise click.BadParameter(f"{when!r} is not a time. Write 5h, 7d, today or 2026-03-01.") from None


def span_of(since: float, until: float) -> Span:
    if until <= since:
        raise click.UsageError("--until is not later than --since, so no turn could count. Swap them, or drop one.")
    return Span(since, until)


files_argument = click.argument("files", cls=Files, nargs=-1, type=reading.FILE, metavar="[FILE]...")
since_option = click.option(
    "--since", metavar="WHEN", callback=moment, help="Only turns from then on: 30m, 5h, 7d, today, or a date and time."
)
until_option = click.option(
    "--until", metavar="WHEN", callback=moment, help="Only turns up to then. A date includes its whole day."
)


def catalog_of(files: Sequence[Listed]) -> contextlib.AbstractContextManager[Catalog]:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    return Catalog.of(files, reading.flows, reading.meter)


def own_places() -> str:
    return f"the history, {history.history_folder()}, or in Codex's rollouts, under {codex_home()}"


@attrs.define
class Gathered:
    """The captures that a command reads. A damaged one gives what it has, and does not hide the others."""

    files: Sequence[Listed]
    is_named: bool = True
    problems: dict[str, None] = attrs.field(factory=dict)
    faults: dict[str, str] = attrs.field(factory=dict)
    """What is wrong with each file that was not read whole, by its name, in words that quote nothing of it."""

    @classmethod
    def of(cls, arguments: Sequence[Path]) -> "Gathered":
        """Gather the named files, or else the history and Codex's rollouts."""
        return cls(listing.named_files(arguments) if arguments else listing.own_files(), bool(arguments))

    def take_notes(self, found: Sequence[tuple[Listed, Notes]]) -> None:
        """Note what the catalog has found wrong with the files."""
        for file, notes in found:
            if notes.warning:
                self._warn(file, notes.warning)
            if notes.problem:
                self._fail(file, notes.problem, notes.is_empty)

    def in_order(self, since: float) -> list[Listed]:
        """Return the files that may matter since then, in the order that `Ledger` needs."""
        if not self.files[1:]:
            return list(self.files)
        with catalog_of([file for file in self.files if file.stamp]) as catalog:  # a pipe can be read only once
            found = sorted(catalog.since(since), key=lambda each: each[1].order)
        return [file for file in self.files if not file.stamp] + [file for file, _ in found]

    def each(self, files: Sequence[Listed]) -> Iterator[tuple[Listed, Iterator[CapturedTurn]]]:
        done, total = 0, sum(file.size for file in files)
        with reading.progress_bar(Path("Reading")) as progress:
            for file in files:
                yield file, self._turns(file, lambda part, _, done=done: progress(done + part, total))
                done += file.size

    def end(self, has_turns: bool, span: Span) -> None:
        """Report damaged files, with status 2, or say that there was no turn."""
        for problem in self.problems:
            click.echo(f"Error: {problem}", err=True)
        if self.problems:
            raise SystemExit(2)
        if not has_turns:
            when = " in that time" if span.until < math.inf else " since then" * bool(span.since)
            where = "these files" if self.is_named else own_places()
            click.echo(printable(f"There is no turn{when} in {where}."), err=True)

    def _turns(self, file: Listed, progress: Callable[..., None]) -> Iterator[CapturedTurn]:
        try:
            yield from reading.read(file.source, progress, warn=lambda message: self._warn(file, message))
        except CaptureError as error:
            self._fail(file, str(error), isinstance(error, sources.NoTurns))

    def _warn(self, file: Listed, message: str) -> None:
        reading.warn_once(message)
        self.faults[file.name] = "is cut short or was still being written, so its last turn may be missing"

    def _fail(self, file: Listed, message: str, is_empty: bool) -> None:
        if file.argument or not is_empty:
            self.problems[message] = None
            self.faults[file.name] = "is damaged or could not be read, so turns may be missing"

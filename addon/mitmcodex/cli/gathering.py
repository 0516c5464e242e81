"""What `usage` and `report` share: several files, the history by default, --since and --until."""

import contextlib
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import date, datetime, timedelta
from pathlib import Path

import attrs
import click

from mitmcodex.captures import history, sources
from mitmcodex.captures.record import CapturedTurn, CaptureError, Detail
from mitmcodex.captures.rollouts import files as rollouts
from mitmcodex.cli import reading
from mitmcodex.cli.paths import Files
from mitmcodex.launch.home import codex_home
from mitmcodex.protocol.text import printable
from mitmcodex.usage.ledger import Span

_AGO = re.compile(r"(\d{1,6}(?:\.\d+)?) ?(m|min|minute|h|hour|d|day|w|week)s?(?: ago)?").fullmatch
_IS_DAY = re.compile(r"\d{4}-?\d\d-?\d\d").fullmatch
_SECONDS = {"m": 60, "h": 3600, "d": 86400, "w": 604800}


def _moment(context: click.Context, parameter: click.Parameter, when: str | None) -> float:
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
    "--since", metavar="WHEN", callback=_moment, help="Only turns from then on: 30m, 5h, 7d, today, or a date and time."
)
until_option = click.option(
    "--until", metavar="WHEN", callback=_moment, help="Only turns up to then. A date includes its whole day."
)


@attrs.define
class Gathered:
    """The captures that a command reads. A damaged one gives what it has, and does not hide the others."""

    names: dict[Path, str]
    """What to call each file in a command."""
    arguments: Sequence[Path]
    parents: dict[Path, str] = attrs.field(factory=dict)
    """The parent thread of each fork's or subagent's rollout."""
    problems: dict[str, None] = attrs.field(factory=dict)
    faults: dict[Path, str] = attrs.field(factory=dict)
    """What is wrong with each file that was not read whole, in words that quote nothing of it."""

    @classmethod
    def of(cls, arguments: Sequence[Path]) -> "Gathered":
        """Gather the named files, or else the history. They are put in the order that `Ledger` needs."""
        ids = {session.path: session.id for session in history.sessions(history.history_folder())}
        paths = [path for each in arguments for path in _files_in(each)] if arguments else list(ids)
        starts = {path: _start_of(path) for path in paths if sources.format_of(path) == "rollout"}
        paths.sort(key=lambda path: (starts[path][0], bool(starts[path][1])) if path in starts else ())
        parents = {path: parent for path, (_, parent) in starts.items() if parent}
        return cls({path: ids.get(path, printable(str(path))) for path in paths}, arguments, parents)

    def each(self, since: float = 0.0, *, detail: Detail = "wire") -> Iterator[tuple[Path, Iterator[CapturedTurn]]]:
        """Yield each file's turns. One from before `since` is left out, unless a later one may have copied it."""
        changed = {path for path in self.names if _size_if_changed(path, since) is not None}
        parents = {self.parents[path] for path in changed & self.parents.keys()}
        wanted = (path for path in self.names if path in changed or rollouts.thread_in(path) in parents)
        sizes = {path: _size_if_changed(path, 0) or 0 for path in wanted}
        done, total = 0, sum(sizes.values())
        with reading.progress_bar(Path("Reading")) as progress:
            for path, size in sizes.items():
                yield path, self._turns(path, lambda part, _, done=done: progress(done + part, total), detail)
                done += size

    def end(self, has_turns: bool, span: Span) -> None:
        """Report damaged files, with status 2, or say that there was no turn."""
        for problem in self.problems:
            click.echo(f"Error: {problem}", err=True)
        if self.problems:
            raise SystemExit(2)
        if has_turns:
            return
        where = "these files" if self.arguments else f"the history, {history.history_folder()}"
        when = " in that time" if span.until < math.inf else " since then" * bool(span.since)
        click.echo(printable(f"There is no turn{when} in {where}."), err=True)
        if not self.arguments and (own := codex_home() / "sessions").is_dir():
            command = click.get_current_context().command_path
            click.echo(printable(f"Codex keeps a record of its own. To read that: {command} {own}"), err=True)

    def _turns(self, path: Path, progress: Callable[..., None], detail: Detail) -> Iterator[CapturedTurn]:
        def warn(message: str) -> None:
            reading.warn_once(message)
            self.faults[path] = "is cut short or was still being written, so its last turn may be missing"

        try:
            yield from reading.read(path, progress, detail=detail, warn=warn)
        except CaptureError as error:
            if path in self.arguments or not isinstance(error, sources.NoTurns):
                self.problems[str(error)] = None
                self.faults[path] = "is damaged or could not be read, so turns may be missing"


def _start_of(rollout: Path) -> tuple[str, str]:
    with contextlib.suppress(OSError):
        return rollouts.start_in(sources.head_of(rollout, unpacks=True))
    return "", ""


def _files_in(path: Path) -> list[Path]:
    """Return the captures in a folder. An empty one is returned itself, so that the reader says what is wrong."""
    if not path.is_dir():
        return [path]
    others = (file for file in sorted(path.iterdir()) if sources.format_of(file))
    return list(dict.fromkeys([*rollouts.under(path), *others])) or [path]


def _size_if_changed(path: Path, since: float) -> int | None:
    """Return a file's size, or None if it was last written before `since`, and so has no later turn."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return None if status.st_mtime < since and path.is_file() else status.st_size
    return 0

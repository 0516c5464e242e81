import itertools
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import click

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.cli import output, reading
from mitmcodex.display import listing
from mitmcodex.display.endings import Endings, with_endings


@click.command()
@click.argument("file", type=reading.FILE)
@click.option("--thread", default="", metavar="ID", help="Only threads whose id or name has this in it.")
@click.option("--json", "as_json", is_flag=True, help="Print a list with one object for each turn.")
def turns(file: Path, thread: str, as_json: bool) -> None:
    """List the turns in a capture.

    Column # has the number that show, diff, context and resend take as N. The items are the new ones and all of them.
    """
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    columns = listing.columns(width)
    with reading.numbered(file, with_names=True) as captured:
        paired = with_endings(turn for _, turn in captured)
        numbered = ((number, *pair) for number, pair in enumerate(paired, 1))
        if as_json:
            output.print_json_list(_in_threads(thread, numbered, listing.turn_facts))
            return
        count = 0
        for count, line in enumerate(_in_threads(thread, numbered, partial(listing.turn_line, names=columns)), 1):
            if count == 1:
                click.echo(listing.heading(columns))
            click.echo(_fitted(line, width) if width else line)
    if not count:
        click.echo(
            f"{file} has no turns{f' of a thread with {thread!r} in its id or name' if thread else ''}.", err=True
        )


def _in_threads[T](
    wanted: str,
    turns: Iterable[tuple[int, CapturedTurn, Endings | None]],
    formatted: Callable[[int, CapturedTurn, Endings | None], T],
) -> Iterator[T]:
    """Format the turns of the wanted threads. A title renames a thread, so this reads to the end first."""
    if not wanted:
        yield from itertools.starmap(formatted, turns)
        return
    listed, found = [], set()
    for number, turn, endings in turns:
        listed.append((thread := listing.thread_of(turn.meta), formatted(number, turn, endings)))
        if any(wanted.casefold() in name.casefold() for name in (turn.meta.thread, turn.meta.thread_name)):
            found.add(thread)
    yield from (each for thread, each in listed if thread in found)


def _fitted(line: str, width: int) -> str:
    from rich.cells import set_cell_size  # a pipe does not wait for rich

    return set_cell_size(line, width).rstrip()

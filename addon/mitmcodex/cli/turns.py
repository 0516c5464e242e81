"""`mitmcodex turns`."""

import shutil
import sys
from pathlib import Path

import click

from mitmcodex.captures.naming import named
from mitmcodex.cli import output, reading
from mitmcodex.display import listing


@click.command()
@click.argument("file", type=reading.FILE)
@click.option("--thread", default="", metavar="ID", help="Only threads whose id or name has this in it.")
@click.option("--json", "as_json", is_flag=True, help="Print a list with one object for each turn.")
def turns(file: Path, thread: str, as_json: bool) -> None:
    """List the turns in a capture.

    N is the row's number, which show, diff and context take. The items are the new ones and all of them.
    """
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    columns = listing.columns(width)
    with reading.numbered(file) as numbered:
        rows = enumerate(named(turn for _, turn in numbered), 1)
        chosen = ((row, turn) for row, turn in rows if thread in turn.meta.thread or thread in turn.meta.thread_name)
        if as_json:
            output.print_json_list(listing.row_json(row, turn) for row, turn in chosen)
            return
        count = 0
        for count, (row, turn) in enumerate(chosen, 1):
            if count == 1:
                click.echo(listing.heading(columns))
            line = listing.row_text(row, turn, columns)
            click.echo(_fitted(line, width) if width else line)
    if not count:
        click.echo(
            f"{file} has no turns{f' of a thread with {thread!r} in its id or name' if thread else ''}.", err=True
        )


def _fitted(line: str, width: int) -> str:
    from rich.cells import set_cell_size  # a pipe does not wait for rich

    return set_cell_size(line, width).rstrip()

"""`mitmcodex turns` and `mitmcodex show`."""

import shutil
import sys
from pathlib import Path
from typing import Any

import click
from rich.cells import set_cell_size

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.cli import output, rows
from mitmcodex.display import layout, listing, pages
from mitmcodex.protocol import jsontext


@click.command()
@click.argument("file", type=rows.FILE)
@click.option("--thread", default="", metavar="ID", help="Only threads whose id has this in it.")
@click.option("--json", "as_json", is_flag=True, help="Print a list with one object for each turn.")
def turns(file: Path, thread: str, as_json: bool) -> None:
    """List the turns in a capture.

    N is the row's number, which show, diff and context take. The items are the new ones and all of them.
    """
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    columns = listing.columns(width)
    with rows.numbered(file) as numbered:
        chosen = ((row, turn) for row, turn in numbered if thread in turn.meta.thread)
        if as_json:
            with output.json_list() as append:
                for row, turn in chosen:
                    append(listing.row_json(row, turn))
            return
        count = 0
        for count, (row, turn) in enumerate(chosen, 1):
            if count == 1:
                click.echo(listing.heading(columns))
            line = listing.row_text(row, turn, columns)
            click.echo(set_cell_size(line, width).rstrip() if width else line)
    if not count:
        click.echo(f"{file} has no turns{f' of a thread with {thread!r} in its id' if thread else ''}.", err=True)


@click.command()
@click.argument("file", type=rows.FILE)
@click.argument("n", type=rows.ROW)
@click.option("--brief", is_flag=True, help="Clip long items, as mitmproxy's view does.")
@click.option("--markdown", is_flag=True, help="Print Markdown.")
@click.option("--json", "as_json", is_flag=True, help="Print one object, with the request, frame and reply whole.")
def show(file: Path, n: int, brief: bool, markdown: bool, as_json: bool) -> None:
    """Show turn N: what happened to it, what the model saw, and the reply."""
    if as_json and (brief or markdown):
        raise click.UsageError("--json prints everything as JSON, so it goes with neither --brief nor --markdown.")
    [turn] = rows.pick(file, n)
    if as_json:
        output.print_json(_as_json(n, turn))
    else:
        page = pages.whole_page(turn, full=not brief)
        click.echo(layout.as_markdown(page) if markdown else layout.as_text(page))


def _as_json(row: int, turn: CapturedTurn) -> dict[str, Any]:
    return {
        **listing.row_json(row, turn),
        "headers": dict(turn.headers),
        "request": _decoded(turn.body),
        "frame": _decoded(turn.frame),
        "status": turn.status,
        "output": [_decoded(item.raw) for item in turn.reply.items],
    }


def _decoded(data: bytes) -> object:
    try:
        jsontext.check_depth(data)
        return jsontext.loads(data)
    except jsontext.Malformed:
        return data.decode(errors="replace")

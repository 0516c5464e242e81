from pathlib import Path
from typing import Any

import click

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.cli import output, reading
from mitmcodex.display import layout, listing, pages
from mitmcodex.protocol import jsontext


@click.command()
@click.argument("file", type=reading.FILE)
@click.argument("n", type=reading.NUMBER)
@click.option("--brief", is_flag=True, help="Start with what is new and fold the rest, as mitmproxy's view does.")
@click.option("--markdown", is_flag=True, help="Print Markdown.")
@click.option("--json", "as_json", is_flag=True, help="Print one object, with the request, frame and reply whole.")
def show(file: Path, n: int, brief: bool, markdown: bool, as_json: bool) -> None:
    """Show turn #N: what happened to it, what the model saw, and the reply."""
    if as_json and (brief or markdown):
        raise click.UsageError("--json prints everything as JSON, so it goes with neither --brief nor --markdown.")
    turn = named_turn(file, n)
    if as_json:
        output.print_json(turn_json(n, turn))
    else:
        page = pages.whole_page(turn, full=not brief, number=n)
        click.echo(layout.as_markdown(page) if markdown else layout.as_text(page))


def named_turn(file: Path, wanted: int) -> CapturedTurn:
    """Return the turn with this number, and with its thread's title, which an earlier turn holds."""
    return reading.pick(file, wanted, with_names=True)[0]


def turn_json(number: int, turn: CapturedTurn) -> dict[str, Any]:
    return {
        **listing.turn_facts(number, turn),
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

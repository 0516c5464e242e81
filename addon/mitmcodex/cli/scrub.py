"""`mitmcodex scrub`: make a capture fit to commit."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from mitmcodex.captures.record import CapturedTurn, CaptureError
from mitmcodex.cli import reading
from mitmcodex.cli.output import BadInput, saving
from mitmcodex.mitm.files import flowfile, scrubbing
from mitmcodex.protocol.text import printable
from mitmcodex.secrets.scrubber import Scrubber


@click.command()
@click.argument("source", metavar="IN", type=reading.FILE)
@click.argument("target", metavar="OUT", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--secret", "secrets", multiple=True, metavar="TEXT", help="Give this text a fake too.")
@click.option("--replace", "renames", multiple=True, nargs=2, metavar="OLD NEW", help="Put NEW wherever OLD is.")
def scrub(source: Path, target: Path, secrets: Sequence[str], renames: Sequence[tuple[str, str]]) -> None:
    """Copy a capture with fakes in place of its secrets, emails, account ids and home paths."""
    if not all([*secrets, *(old for old, _ in renames)]):
        raise click.UsageError("--secret and --replace need a text to look for, and one is empty.")
    if source.is_fifo():
        raise click.UsageError("IN is read more than once, so it cannot be a pipe. Save it to a file first.")
    with reading.records_in(source) as capture:  # a damaged file is refused before anything is written
        outline = _outline(capture)
    scrubber = Scrubber(secrets, dict(renames))
    try:
        with saving(target) as file:
            counts = scrubbing.scrub(source, file, scrubber)
            file.flush()
            if (draft := Path(file.name)).is_file() and not counts.emptied and not _has_outline(draft, outline):
                raise BadInput(
                    "Nothing was written: the copy would no longer replay, because a replaced text is also part of "
                    "the protocol. Give --secret and --replace longer texts, such as a whole path."
                )
    except CaptureError as error:
        raise BadInput(str(error)) from None
    replaced = ", ".join(f"{kind}: {count}" for kind, count in scrubber.counts().items())
    click.echo(printable(f"Wrote {counts.written} flows to {target}. Replaced {replaced}."))
    for text in scrubber.unmet():  # a secret is not printed
        given = f"--secret number {secrets.index(text) + 1}" if text in secrets else f"--replace {printable(text)}"
        click.echo(f"Warning: {given} matched nothing. Check its spelling and case.", err=True)
    if counts.left_out:
        click.echo(f"Flows left out, because they are not Codex's: {counts.left_out}.")
    if counts.emptied:
        click.echo(f"Bodies left empty, because they cannot be decompressed: {counts.emptied}.")
    click.echo("Only known forms are found. Read it before you commit it, with `mitmcodex show`.", err=True)


def _outline(capture: Iterable[CapturedTurn]) -> list[tuple[str, ...]]:
    """What a replay leans on, and scrubbing must not change."""
    return [
        (turn.meta.outcome, *(item.type for item in turn.reply.items)) for turn in capture if turn.meta.kind == "turn"
    ]


def _has_outline(path: Path, outline: list[tuple[str, ...]]) -> bool:
    try:
        return _outline(flowfile.read(path)) == outline
    except CaptureError:
        return False

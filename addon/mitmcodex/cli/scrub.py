"""`mitmcodex scrub`: make a capture fit to commit."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

import click

from mitmcodex.captures import scrubbing, sources
from mitmcodex.captures.record import CapturedTurn, CaptureError
from mitmcodex.cli import reading
from mitmcodex.cli.convert import OUT, is_recording, write
from mitmcodex.cli.output import BadInput, saving
from mitmcodex.protocol.text import counted, printable
from mitmcodex.secrets.scrubber import Scrubber


@click.command()
@click.argument("source", metavar="IN", type=reading.FILE)
@click.argument("target", metavar="OUT", type=OUT)
@click.option("--secret", "secrets", multiple=True, metavar="TEXT", help="Give this text a fake too.")
@click.option("--replace", "renames", multiple=True, nargs=2, metavar="OLD NEW", help="Put NEW wherever OLD is.")
def scrub(source: Path, target: Path, secrets: Sequence[str], renames: Sequence[tuple[str, str]]) -> None:
    """Copy a capture with fakes in place of its secrets, emails, account ids and home paths.

    OUT is a recording if it ends in .jsonl, and else a flow file.
    """
    if not all([*secrets, *(old for old, _ in renames)]):
        raise click.UsageError("--secret and --replace need a text to look for, and one is empty.")
    if source.is_fifo():
        raise click.UsageError("IN is read more than once, so it cannot be a pipe. Save it to a file first.")
    with reading.records_in(source) as capture:  # a damaged file is refused before anything is written
        outline = _outline(capture)
    scrubber, as_recording = Scrubber(secrets, dict(renames)), is_recording(target)
    try:
        with saving(target) as file:
            counts = _copy(source, file, scrubber, as_recording=as_recording)
            file.flush()
            if (draft := Path(file.name)).is_file() and not counts.emptied and not _has_outline(draft, outline):
                raise BadInput(
                    "Nothing was written: the copy would no longer replay, because a replaced text is also part of "
                    "the protocol. Give --secret and --replace longer texts, such as a whole path."
                )
    except CaptureError as error:
        raise BadInput(str(error)) from None
    written = counted(len(outline), "turn") if as_recording else f"{counts.written} flows"
    replaced = ", ".join(f"{kind}: {count}" for kind, count in scrubber.counts().items())
    click.echo(printable(f"Wrote {written} to {target}. Replaced {replaced}."))
    for text in scrubber.unmet():  # a secret is not printed
        given = f"--secret number {secrets.index(text) + 1}" if text in secrets else f"--replace {printable(text)}"
        click.echo(f"Warning: {given} matched nothing. Check its spelling and case.", err=True)
    if counts.left_out:
        click.echo(f"Flows left out, because they are not Codex's: {counts.left_out}.")
    if counts.emptied:
        click.echo(f"Bodies left empty, because they cannot be decompressed: {counts.emptied}.")
    click.echo("Only known forms are found. Read it before you commit it, with `mitmcodex show`.", err=True)


def _copy(source: Path, target: BinaryIO, scrubber: Scrubber, *, as_recording: bool) -> scrubbing.ScrubCounts:
    if sources.format_of(source) == "flows":
        from mitmcodex.mitm.files import scrubbing as flows  # a recording needs no mitmproxy

        if not as_recording:
            return flows.scrub(source, target, scrubber)
        flows.study(source, scrubber)
    scrubbing.study(reading.read(source), scrubber)
    written = write(scrubbing.scrubbed(reading.read(source), scrubber), target, as_recording=as_recording)
    return scrubbing.ScrubCounts(written.total())


def _outline(capture: Iterable[CapturedTurn]) -> list[tuple[str, ...]]:
    """What a replay leans on, and scrubbing must not change."""
    return [
        (turn.meta.outcome, *(item.type for item in turn.reply.items)) for turn in capture if turn.meta.kind == "turn"
    ]


def _has_outline(path: Path, outline: list[tuple[str, ...]]) -> bool:
    try:
        return _outline(reading.read(path)) == outline
    except CaptureError:
        return False

"""`mitmcodex scrub`: make a capture fit to commit."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import click

from mitmcodex.captures import scrubbing, sources
from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import CapturedTurn, CaptureError
from mitmcodex.captures.saving import FLOWS, RECORDING
from mitmcodex.cli import reading
from mitmcodex.cli.convert import OUT, is_recording, write
from mitmcodex.cli.output import BadInput, saving
from mitmcodex.playback import writing
from mitmcodex.playback.cassette import Cassette
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.text import counted, printable
from mitmcodex.secrets.scrubber import Scrubber


@click.command()
@click.argument("source", metavar="IN", type=reading.FILE)
@click.argument("target", metavar="OUT", type=OUT)
@click.option("--secret", "secrets", multiple=True, metavar="TEXT", help="Give this text a fake too.")
@click.option("--replace", "renames", multiple=True, nargs=2, metavar="OLD NEW", help="Put NEW wherever OLD is.")
@click.option("--full", is_flag=True, help="Keep the base prompt, tools, settings, folder and date in a cassette.")
def scrub(source: Path, target: Path, secrets: Sequence[str], renames: Sequence[tuple[str, str]], full: bool) -> None:
    """Copy a capture with fakes in place of its secrets, emails, account ids and home paths.

    If OUT ends in .jsonl it is a cassette, which also lacks all that changes from run to run. Else it is a flow file.
    """
    if not all([*secrets, *(old for old, _ in renames)]):
        raise click.UsageError("--secret and --replace need a text to look for, and one is empty.")
    if source.is_fifo():
        raise click.UsageError("IN is read more than once, so it cannot be a pipe. Save it to a file first.")
    scrubber, as_cassette = Scrubber(secrets, dict(renames)), is_recording(target)
    with reading.records_in(source) as capture:  # damage is named at the end, once the rest is written
        cassette = Cassette.of(capture, full=full) if as_cassette else None
        outline = [_outlined(step.meta, step.output) for step in cassette.turns] if cassette else _outline(capture)
        if not outline:
            raise BadInput(printable(f"Nothing was written: {source} has no turn that could be replayed."))
        counts = _write(source, target, scrubber, cassette, outline)
        written = counted(len(outline), "turn") if cassette else f"{counts.written} flows"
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


def _write(
    source: Path, target: Path, scrubber: Scrubber, cassette: Cassette | None, outline: list[tuple[str, ...]]
) -> scrubbing.ScrubCounts:
    try:
        with saving(target, RECORDING if cassette else FLOWS, [source], private=False) as file:
            counts = _copy(source, file, scrubber, cassette)
            file.flush()
            if (draft := Path(file.name)).is_file() and not counts.emptied and not _has_outline(draft, outline):
                raise BadInput(
                    "Nothing was written: the copy would no longer replay, because a replaced text is also part of "
                    "the protocol. Give --secret and --replace longer texts, such as a whole path."
                )
    except CaptureError as error:
        raise BadInput(str(error)) from None
    return counts


def _copy(source: Path, target: BinaryIO, scrubber: Scrubber, cassette: Cassette | None) -> scrubbing.ScrubCounts:
    if sources.format_of(source) == "flows":
        from mitmcodex.mitm.files import flowfile  # a recording needs no mitmproxy
        from mitmcodex.mitm.files import scrubbing as flows

        with tempfile.TemporaryDirectory(prefix="mitmcodex-") as folder:
            with (sound := Path(folder, source.name)).open("wb") as file:
                flowfile.copy_sound_flows(source, file)
            if not cassette:
                return flows.scrub(sound, target, scrubber)
            flows.study(sound, scrubber)
    scrubbing.study(_readable(source), scrubber)
    if cassette:
        target.writelines(writing.written(cassette, scrubber))
        return scrubbing.ScrubCounts()
    written = write(scrubbing.scrubbed(_readable(source), scrubber), target, as_recording=False)
    return scrubbing.ScrubCounts(written.total())


def _readable(source: Path) -> Iterator[CapturedTurn]:
    """The first pass has met any damage, and will name it."""
    with contextlib.suppress(CaptureError):
        yield from reading.read(source)


def _outline(capture: Iterable[CapturedTurn]) -> list[tuple[str, ...]]:
    return [_outlined(turn.meta, turn.reply.items) for turn in capture if turn.meta.kind == "turn"]


def _outlined(meta: TurnMetadata, output: Iterable[Item]) -> tuple[str, ...]:
    """What a replay leans on, and scrubbing must not change."""
    return meta.outcome, *(item.type for item in output)


def _has_outline(path: Path, outline: list[tuple[str, ...]]) -> bool:
    try:
        return _outline(reading.read(path)) == outline
    except CaptureError:
        return False

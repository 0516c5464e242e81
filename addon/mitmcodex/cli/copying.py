"""Copy a capture: `mitmcodex convert` into another format, and `mitmcodex scrub` to make it fit to commit."""

from collections.abc import Sequence
from pathlib import Path

import click

from mitmcodex.captures.record import CaptureError
from mitmcodex.captures.recording import lines
from mitmcodex.captures.saving import FLOWS, RECORDING
from mitmcodex.cli import reading
from mitmcodex.cli.output import OUT, BadInput, saving
from mitmcodex.mitm.files import copying
from mitmcodex.playback import settings
from mitmcodex.playback.cassette import Cassette
from mitmcodex.playback.matching import Matcher
from mitmcodex.protocol.text import counted, printable
from mitmcodex.secrets.scrubber import Scrubber


@click.command()
@click.argument("source", metavar="IN", type=reading.FILE)
@click.argument("target", metavar="OUT", type=OUT)
def convert(source: Path, target: Path) -> None:
    """Copy a capture's turns into a recording if OUT ends in .jsonl, and else into a flow file.

    From a damaged file, all that can be read is copied, and the exit status is 2.
    """
    as_recording = _is_recording(target)
    with reading.records_in(source) as turns:
        with saving(target, RECORDING if as_recording else FLOWS, [source], private=True) as file:
            written = copying.write(turns, file, as_recording=as_recording)
        others = f" and {counted(written['sibling'], 'other call')}" if written["sibling"] else ""
        click.echo(printable(f"Wrote {counted(written['turn'], 'turn')}{others} to {target}."), err=True)


@click.command()
@click.argument("source", metavar="IN", type=reading.FILE)
@click.argument("target", metavar="OUT", type=OUT)
@click.option("--secret", "secrets", multiple=True, metavar="TEXT", help="Give this text a fake too.")
@click.option("--replace", "renames", multiple=True, nargs=2, metavar="OLD NEW", help="Put NEW wherever OLD is.")
@click.option("--full", is_flag=True, help="Keep the base prompt, tools, settings, folder and date in a cassette.")
@click.option("--keep-counts", is_flag=True, help="Keep the token counts, tier and times in a cassette, for `usage`.")
def scrub(
    source: Path,
    target: Path,
    secrets: Sequence[str],
    renames: Sequence[tuple[str, str]],
    full: bool,
    keep_counts: bool,
) -> None:
    """Copy a capture with fakes in place of its secrets, emails, account ids and home paths.

    If OUT ends in .jsonl it is a cassette, which also lacks all that changes from run to run. Else it is a flow file.
    """
    if not all([*secrets, *(old for old, _ in renames)]):
        raise click.UsageError("--secret and --replace need a text to look for, and one is empty.")
    if source.is_fifo():
        raise click.UsageError("IN is read more than once, so it cannot be a pipe. Save it to a file first.")
    scrubber, as_cassette = Scrubber(secrets, dict(renames)), _is_recording(target)
    with reading.records_in(source) as capture:  # damage is named at the end, once the rest is written
        kept = _kept_settings(source, full) if as_cassette else None
        cassette = Cassette.of(capture, full=full, keeps_counts=keep_counts, matcher=kept) if as_cassette else None
        outline = copying.outline_of(cassette or capture)
        if not outline:
            raise BadInput(f"Nothing was written: {source} has no turn that could be replayed.")
        try:
            with saving(target, RECORDING if cassette else FLOWS, [source], private=False) as file:
                counts = copying.ScrubbedCopy(source, reading.read, scrubber, cassette).write(file, outline)
        except CaptureError as error:
            raise BadInput(str(error)) from None
        written = counted(len(outline), "turn") if cassette else f"{counts.written} flows"
        replaced = ", ".join(f"{kind}: {count}" for kind, count in scrubber.counts().items())
        click.echo(printable(f"Wrote {written} to {target}. Replaced {replaced}."))
        for text in scrubber.unmet():  # a secret is not printed
            flag = f"--secret number {secrets.index(text) + 1}" if text in secrets else f"--replace {printable(text)}"
            click.echo(f"Warning: {flag} matched nothing. Check its spelling and case.", err=True)
        if counts.left_out:
            click.echo(f"Flows left out, because they are not Codex's: {counts.left_out}.")
        if counts.emptied:
            click.echo(f"Bodies left empty, because they cannot be decompressed: {counts.emptied}.")
        click.echo("Only known forms are found. Read it before you commit it, with `mitmcodex show`.", err=True)


def _kept_settings(source: Path, full: bool) -> Matcher:
    stored = settings.stored_in(source) or Matcher()
    return Matcher(stored.strict and full, stored.ignored, stored.outputs)


def _is_recording(target: Path) -> bool:
    name = target.name.lower()
    if name.endswith((f"{lines.SUFFIX}.gz", f"{lines.SUFFIX}.zst")):
        raise click.UsageError(f"OUT is written as plain text. End its name in {lines.SUFFIX}, and compress it then.")
    return name.endswith(lines.SUFFIX)

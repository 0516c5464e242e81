"""`mitmcodex convert`: a flow file to a recording, and back."""

from pathlib import Path

import click

from mitmcodex.captures.recording import lines
from mitmcodex.captures.saving import FLOWS, RECORDING
from mitmcodex.cli import reading
from mitmcodex.cli.output import OUT, saving
from mitmcodex.mitm.files import copying
from mitmcodex.protocol.text import counted, printable


@click.command()
@click.argument("source", metavar="IN", type=reading.FILE)
@click.argument("target", metavar="OUT", type=OUT)
def convert(source: Path, target: Path) -> None:
    """Copy a capture's turns into a recording if OUT ends in .jsonl, and else into a flow file.

    From a damaged file, all that can be read is copied, and the exit status is 2.
    """
    as_recording = is_recording(target)
    with reading.records_in(source) as turns:
        with saving(target, RECORDING if as_recording else FLOWS, [source], private=True) as file:
            written = copying.write(turns, file, as_recording=as_recording)
        others = f" and {counted(written['sibling'], 'other call')}" if written["sibling"] else ""
        click.echo(printable(f"Wrote {counted(written['turn'], 'turn')}{others} to {target}."), err=True)


def is_recording(target: Path) -> bool:
    name = target.name.lower()
    if name.endswith((f"{lines.SUFFIX}.gz", f"{lines.SUFFIX}.zst")):
        raise click.UsageError(f"OUT is written as plain text. End its name in {lines.SUFFIX}, and compress it then.")
    return name.endswith(lines.SUFFIX)

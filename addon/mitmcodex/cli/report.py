import webbrowser
from collections.abc import Sequence
from pathlib import Path

import click

from mitmcodex.captures import saving, scrubbing
from mitmcodex.cli import output
from mitmcodex.cli.gathering import Gathered, files_argument, since_option, span_of, until_option
from mitmcodex.protocol.text import counted, printable, size_text
from mitmcodex.report import html
from mitmcodex.report.contents import Contents, PageTooLarge
from mitmcodex.report.items import ItemTable
from mitmcodex.secrets.scrubber import Scrubber
from mitmcodex.usage.ledger import Ledger, Span

_ALWAYS = Span()


@click.command()
@files_argument
@click.option(
    "-o",
    "--output",
    "target",
    metavar="OUT.html",
    type=output.OUT,
    default="mitmcodex-report.html",
    show_default=True,
    help="Where to write it.",
)
@since_option
@until_option
@click.option("--open", "opens", is_flag=True, help="Open it in the browser.")
@click.option("--scrub", is_flag=True, help="Put fakes for secrets, emails and home paths, and leave out images.")
@click.option("--secret", "secrets", multiple=True, metavar="TEXT", help="Scrub, and give this text a fake too.")
def report(
    files: Sequence[Path], target: Path, since: float, until: float, opens: bool, scrub: bool, secrets: Sequence[str]
) -> None:
    """Write one HTML page with the totals, a chart and every conversation. It opens offline.

    FILE is as for `usage`. Without one, it reads the history and all of Codex's rollouts.
    """
    if not all(secrets):
        raise click.UsageError("--secret needs a text to look for, and one is empty.")
    gathered, scrubber = Gathered.of(files), Scrubber(secrets) if scrub or secrets else None
    if scrubber and any(path.is_fifo() for path in files):
        raise click.UsageError("--scrub reads each FILE twice, so it cannot be a pipe. Save it to a file first.")
    contents = write(gathered, target, span := span_of(since, until), scrubber)
    if contents.turns:
        size = size_text(target.stat().st_size)
        click.echo(
            printable(f"Wrote {counted(len(contents.turns), 'turn')} to {target} ({size})."), err=not target.is_file()
        )
        click.echo(_what_it_holds(contents, scrubber), err=True)
        if opens and not webbrowser.open(target.resolve().as_uri()):
            click.echo("No browser was found. Open the file by hand.", err=True)
    gathered.end(bool(contents.turns), span)
    if not contents.turns:
        raise output.BadInput("No page was written.")


def write(gathered: Gathered, target: Path, span: Span = _ALWAYS, scrubber: Scrubber | None = None) -> Contents:
    """Write the report, unless there is no turn, and return its contents."""
    sources = [file.source for file in gathered.files]
    output.check_output(target, saving.REPORT, sources)
    files = gathered.in_order(span.since)
    if scrubber:
        for _, turns in gathered.each(files):
            scrubbing.study(turns, scrubber)
    contents = Contents(Ledger(span), ItemTable(keeps_images=not scrubber))
    try:
        for listed, turns in gathered.each(files):
            name = Path(listed.name).name
            contents.take(*((scrubber.text(name), scrubbing.scrubbed(turns, scrubber)) if scrubber else (name, turns)))
    except PageTooLarge as error:
        raise output.BadInput(f"{error}. Name one conversation or fewer files, or give --since.") from None
    faults = [f"{Path(name).name} {fault}." for name, fault in gathered.faults.items()]
    facts = {"scrubbed": bool(scrubber), "damage": list(map(scrubber.text, faults)) if scrubber else faults}
    if contents.turns:
        with output.saving(target, saving.REPORT, sources, private=not scrubber) as file:
            file.write(html.page(contents.data() | facts))
    return contents


def _what_it_holds(contents: Contents, scrubber: Scrubber | None) -> str:
    images = counted(len(contents.table.images), "image")
    if not scrubber:
        return (
            f"It holds the conversations whole: prompts, commands, their output, {images}, account names, "
            "and any secret in those. Use --scrub for a page to share."
        )
    replaced = ", ".join(f"{kind}: {count}" for kind, count in scrubber.counts().items())
    unmet = f" {counted(len(scrubber.unmet()), '--secret text')} matched nothing." if scrubber.unmet() else ""
    return f"Replaced {replaced}. Left out {images}.{unmet} Only known forms are found: read it before you share it."

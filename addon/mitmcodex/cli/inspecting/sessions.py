"""`mitmcodex sessions`: every conversation, from the history and from Codex's rollouts."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click

from mitmcodex.captures.record import CaptureError
from mitmcodex.catalog import finding, listing
from mitmcodex.catalog.catalog import Catalog
from mitmcodex.catalog.conversations import Conversation, conversations_in, of_project
from mitmcodex.cli import gathering, output, reading
from mitmcodex.display import sessions as lines
from mitmcodex.protocol.text import printable


@click.command()
@click.option("--since", metavar="WHEN", callback=gathering.moment, help="Only those active from then on, such as 7d.")
@click.option("--until", metavar="WHEN", callback=gathering.moment, help="Only those active up to then.")
@click.option("--project", metavar="NAME", help="Only those in this repository or folder.")
@click.option("--file", "path", metavar="PATH", help="Only those that changed this file, or one in this folder.")
@click.option("--grep", "text", metavar="TEXT", help="Only those with TEXT, in any case, and the lines that have it.")
@click.option("--json", "as_json", is_flag=True, help="Print a list with one object for each conversation.")
def sessions(
    since: float, until: float, project: str | None, path: str | None, text: str | None, as_json: bool
) -> None:
    """List the conversations in the history and in Codex's own rollouts, the latest last.

    Wherever a command takes FILE, it also takes one of these ids, or `last`. With --grep, the exit status is 1 if
    TEXT is in none.
    """
    for option, value in {"--grep": text, "--project": project, "--file": path}.items():
        if value == "":
            raise click.UsageError(f"{option} needs a text to look for, and it is empty.")
    span = gathering.span_of(since, until)
    with gathering.catalog_of(listing.own_files()) as catalog:
        found = every = conversations_in(catalog)
        for _, notes in catalog.notes(catalog.files):  # damage is only a warning, so that it does not hide the others
            if message := notes.warning if notes.is_empty else notes.problem or notes.warning:
                reading.warn_once(message)
        found = of_project(found, project) if project else found
        found = [each for each in found if each.was_active(span) and (not path or each.has_changed(path))]
        rows = _matching(catalog, found, text) if text else (each.row() for each in found)
        count = _print(rows, as_json, has_matches=bool(text))
    if not (count or as_json):
        which = " with that text" if text else " that fits" if every else ""
        click.echo(printable(f"There is no conversation{which} in {gathering.own_places()}."), err=True)
    raise SystemExit(1 if text and not count else 0)


def _matching(catalog: Catalog, conversations: Sequence[Conversation], text: str) -> Iterator[dict[str, Any]]:
    from mitmcodex.catalog.searching import Search  # a listing needs none of what it loads

    search, may_have = Search(text), dict[str, bool]()
    for conversation in conversations:
        may_have |= {file.path: search.may_be_in(file) for file in conversation.files if file.path not in may_have}
        if any(may_have[file.path] for file in conversation.files):
            hits: list[dict[str, Any]] = []
            chosen = finding.selection(catalog, conversation.family, conversation.id)
            with contextlib.suppress(CaptureError):  # it has been named
                hits += search.hits(reading.read(chosen))
            if hits:
                yield conversation.row() | {"match": hits[0], "matches": hits}


def _print(rows: Iterable[dict[str, Any]], as_json: bool, *, has_matches: bool) -> int:
    """Print the rows, and return how many there were."""
    count = 0

    def counting() -> Iterator[dict[str, Any]]:
        nonlocal count
        for row in rows:
            count += 1
            yield row

    if as_json:
        output.print_json_list(counting())
    elif has_matches:
        for row in counting():
            click.echo("\n".join(lines.matches(row)))
    elif table := lines.table(counting(), output.width()):
        click.echo("\n".join(table))
    return count

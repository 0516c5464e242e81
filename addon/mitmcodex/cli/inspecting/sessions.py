"""`mitmcodex sessions`: what is in the history."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import click

from mitmcodex.captures import history, sources
from mitmcodex.captures.history import Session
from mitmcodex.captures.record import CapturedTurn, CaptureError, Detail
from mitmcodex.cli import output, reading
from mitmcodex.display import sessions as summaries
from mitmcodex.protocol.text import one_line, printable


@click.command()
@click.option("--grep", "text", metavar="TEXT", help="Only recordings with TEXT, and the first turn that has it.")
@click.option("--json", "as_json", is_flag=True, help="Print a list with one object for each recording.")
def sessions(text: str | None, as_json: bool) -> None:
    """List the history: the recordings that run and serve keep, the newest last.

    Wherever a command takes FILE, it also takes one of these ids, or `last`. With --grep, the exit status is 1 if
    TEXT is in none.
    """
    if text == "":
        raise click.UsageError("--grep needs a text to look for, and it is empty.")
    folder = history.history_folder()
    listed = [summary for session in history.sessions(folder) if (summary := _summary(session, text))]
    if as_json:
        output.print_json_list(listed)
    elif listed:
        (_print_matches if text else _print_sessions)(listed)
    else:
        click.echo(printable(f"There is no recording{' with that text' if text else ''} in {folder}."), err=True)
    raise SystemExit(1 if text and not listed else 0)


def _summary(session: Session, text: str | None) -> dict[str, Any] | None:
    """Summarise one recording. Damage is only a warning, so that it does not hide the others."""
    problems: list[CaptureError] = []

    def turns(detail: Detail = "wire") -> Iterator[CapturedTurn]:
        try:
            yield from (turn for turn in reading.read(session.path, detail=detail) if turn.meta.kind == "turn")
        except sources.NoTurns:  # its proxy is writing the first, or was killed then
            return
        except CaptureError as error:
            problems.append(error)

    summary = None
    match = {"match": summaries.first_match(turns(), text)} if text else {}
    if all(match.values()) and (totals := summaries.totals(turns("facts"))):
        place = {"id": session.id, "path": str(session.path), "bytes": session.size}
        summary = place | summaries.opening(turns()) | totals | match
    if problems:
        click.echo(f"Warning: {problems[0]}", err=True)
    return summary


def _print_sessions(listed: list[dict[str, Any]]) -> None:
    table = output.table("id", "started", "folder", "turns", "in", "out", "accounts", "first prompt")
    table.columns[0].no_wrap = table.columns[1].no_wrap = True
    for summary in listed:
        counts = (f"{count:,}" for count in (summary["turns"], summary["usage"]["input"], summary["usage"]["output"]))
        accounts, prompt = one_line(", ".join(summary["accounts"]), 40), one_line(summary["first_prompt"], 60)
        table.add_row(
            summary["id"], _when(summary), one_line(summary["folder"] or "-", 80), *counts, accounts or "-", prompt
        )
    output.console().print(table)


def _print_matches(listed: list[dict[str, Any]]) -> None:
    for summary in listed:
        match = summary["match"]
        click.echo(f"{summary['id']}  {_when(match)}  #{match['n']}, turn {match['turn']}: {match['where']}")
        click.echo(f"    {match['text']}")
        click.echo(f"    mitmcodex show {summary['id']} {match['n']}")


def _when(summary: dict[str, Any]) -> str:
    return f"{datetime.fromisoformat(summary['started_at']).astimezone():%Y-%m-%d %H:%M}"

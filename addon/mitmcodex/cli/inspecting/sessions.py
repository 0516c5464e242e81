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
@click.option("--grep", "text", metavar="TEXT", help="Only sessions with TEXT, and the turn where it first appeared.")
@click.option("--json", "as_json", is_flag=True, help="Print a list with one object for each session.")
def sessions(text: str | None, as_json: bool) -> None:
    """List the sessions that run and serve have recorded, the newest last.

    Wherever a command takes FILE, it also takes a session's id, or `last`. With --grep, the exit status is 1 if
    TEXT is in none.
    """
    if text == "":
        raise click.UsageError("--grep needs a text to look for, and it is empty.")
    folder = reading.history_folder()
    rows = [row for session in history.sessions(folder) if (row := _row(session, text))]
    if as_json:
        output.print_json_list(rows)
    elif rows:
        (_print_matches if text else _print_sessions)(rows)
    else:
        click.echo(printable(f"There is no session{' with that text' if text else ''} in {folder}."), err=True)
    raise SystemExit(1 if text and not rows else 0)


def _row(session: Session, text: str | None) -> dict[str, Any] | None:
    """One damaged file must not hide the others."""
    problems: list[CaptureError] = []

    def turns(detail: Detail = "wire") -> Iterator[CapturedTurn]:
        try:
            yield from (turn for turn in reading.read(session.path, detail=detail) if turn.meta.kind == "turn")
        except sources.NoTurns:  # its proxy is writing the first, or was killed then
            return
        except CaptureError as error:
            problems.append(error)

    row = None
    match = {"match": summaries.first_match(turns(), text)} if text else {}
    if all(match.values()) and (totals := summaries.totals(turns("facts"))):
        place = {"id": session.id, "path": str(session.path), "bytes": session.size}
        row = place | summaries.opening(turns()) | totals | match
    if problems:
        click.echo(f"Warning: {problems[0]}", err=True)
    return row


def _print_sessions(rows: list[dict[str, Any]]) -> None:
    table = output.table("id", "started", "folder", "turns", "in", "out", "accounts", "first prompt")
    table.columns[0].no_wrap = table.columns[1].no_wrap = True
    for row in rows:
        counts = (f"{count:,}" for count in (row["turns"], row["usage"]["input"], row["usage"]["output"]))
        accounts, prompt = one_line(", ".join(row["accounts"]), 40), one_line(row["first_prompt"], 60)
        table.add_row(row["id"], _when(row), one_line(row["folder"] or "-", 80), *counts, accounts or "-", prompt)
    output.console().print(table)


def _print_matches(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        match = row["match"]
        click.echo(f"{row['id']}  {_when(match)}  row {match['n']}, turn {match['turn']}: {match['where']}")
        click.echo(f"    {match['text']}")
        click.echo(f"    mitmcodex show {row['id']} {match['n']}")


def _when(row: dict[str, Any]) -> str:
    return f"{datetime.fromisoformat(row['started_at']).astimezone():%Y-%m-%d %H:%M}"

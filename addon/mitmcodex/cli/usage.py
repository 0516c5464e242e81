import gc
import textwrap
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from mitmcodex.cli import output
from mitmcodex.cli.gathering import Gathered, files_argument, since_option
from mitmcodex.conversation.request_parts import INSTRUCTIONS, TOOL_OUTPUT, TOOLS
from mitmcodex.display.news import short_thread
from mitmcodex.protocol.text import counted, one_line, printable
from mitmcodex.usage.entry import UNKNOWN, Entry
from mitmcodex.usage.ledger import Ledger
from mitmcodex.usage.totals import KEYS, Row, Totals, quota_texts

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
"""Nearly all that a turn leaves behind stays, and collecting at Python's own pace takes a tenth of the time."""
_WIDE, _FIGURES = 140, 52
"""Columns: of a terminal that has room for the whole table, and of the figures in a narrower one."""
_HEADINGS = {TOOL_OUTPUT: "Tool output, by command", TOOLS: "Tool definitions", INSTRUCTIONS: "Instructions"}


@click.command()
@files_argument
@since_option
@click.option("--by", type=click.Choice(list(KEYS), case_sensitive=False), help="Give the totals for each of these.")
@click.option("--top", default=5, show_default=True, type=click.IntRange(min=0), help="How many of each ranking.")
@click.option("--json", "as_json", is_flag=True, help="Print a list with one object for each line of totals.")
def usage(files: Sequence[Path], since: float, by: str | None, top: int, as_json: bool) -> None:
    """Say where the tokens went: totals, the costliest things, and cache misses.

    FILE is a capture, an id that `sessions` lists, or a folder such as ~/.codex/sessions.
    Without one, it reads the history.
    """
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gathered, ledger = Gathered.of(files), Ledger(since)
    for path, turns in gathered.each(since, detail="items"):
        deque(ledger.take(gathered.names[path], turns), maxlen=0)
    ledger.close()
    totals = Totals(ledger)
    if as_json:
        output.print_json_list(totals.by(by) if by else [totals.overall(top, _place)] * bool(ledger.entries))
    elif ledger.entries:
        overall = totals.overall(top, _place)
        _print_totals(by, totals.by(by) if by else [], overall)
        if by != "thread":
            _print_conversations(totals.by("thread"), overall, top)
        _print_costs(overall)
        if overall["input"]:
            _print_misses(overall, len(ledger.misses))
    for note in totals.notes():
        click.echo(note, err=True)
    gathered.end(bool(ledger.entries), since)


def _place(entry: Entry) -> Row:
    return {"file": entry.file, "n": entry.number, "thread": entry.thread, "turn": entry.turn}


def _print_totals(by: str | None, rows: Sequence[Row], overall: Row) -> None:
    """Print the table of totals. A narrow terminal gets the quota under each name, so that no figure is cut."""
    console = output.console()
    is_wide, room = console.width >= _WIDE, max(12, console.width - _FIGURES)
    ending = ("hit rate", "out", "at API prices", "quota used") if is_wide else ("hit\nrate", "out", "at API\nprices")
    table = output.table(by or "", "turns", "in", "cached", *ending)
    table.padding = 0, int(is_wide), 0, 1
    for column in table.columns[1:7]:
        column.justify, column.no_wrap = "right", True

    def add(name: str, row: Row, style: str = "") -> None:
        *cells, quota = _cells(row)
        if is_wide:
            table.add_row(name, *cells, quota or "-", style=style)
        else:
            name = name if len(name) <= room else f"{name[: room - 3]}..."
            table.add_row(f"{name}\n{textwrap.indent(quota, '    ')}".rstrip(), *cells, style=style)

    for row in rows:
        add(_thread(row) if by == "thread" else one_line(row["key"], 60), row)
        for thread in row["threads"] if [each["key"] for each in row.get("threads", [row])] != [row["key"]] else []:
            add(f"  {_thread(thread, is_apart=True)}", thread, "dim")
    add("total", overall, "bold")
    console.print(table)
    if overall["unpriced_models"]:
        click.echo(f"No price is known for {one_line(', '.join(overall['unpriced_models']))}.")


def _thread(row: Row, is_apart: bool = False) -> str:
    kind = f"{row['kind']}: " if row["kind"] and (is_apart or row["kind"] != "main") else ""
    return f"{short_thread(row['key'])} {one_line(kind + row['name'], 44)}"


def _cells(row: Row) -> Iterable[str]:
    cost = f"${row['priced_cost']:,.2f}" if not 0 < row["priced_cost"] < 0.01 else "<$0.01"
    if row["cost"] is None:
        cost = f"{cost} + unknown" if row["priced_cost"] else "unknown"
    elif not (row["input"] or row["output"]):
        cost = "-"
    quota = (one_line(f"{account}: {rises}".removeprefix(f"{UNKNOWN}: ")) for account, rises in quota_texts(row))
    rate = "-" if row["hit_rate"] is None else f"{row['hit_rate']:.0%}"
    counts = [f"{row[key]:,}" for key in ("turns", "input", "cached", "output")]
    return *counts[:3], rate, counts[3], cost, "\n".join(quota)


def _print_conversations(rows: Sequence[Row], overall: Row, top: int) -> None:
    if not (rows[1:] and top and overall["input"]):
        return
    click.secho(f"\nConversations: {len(rows):,}\n{'tokens':>13} {'share':>5} {'cached':>8} {'turns':>6}", bold=True)
    for row in rows[:top]:
        figures = f"{row['input']:>13,} {row['input'] / overall['input']:5.0%} {row['hit_rate'] or 0:8.0%}"
        click.echo(f"{figures} {row['turns']:>6,}  {_thread(row)}")


def _print_costs(overall: Row) -> None:
    if not (whole := sum(overall["shares"].values())):
        return
    click.secho("\nWhere the input went", bold=True)
    for group, tokens in overall["shares"].items():
        if tokens >= whole / 200:
            click.echo(f"  {group:13} {output.bar(tokens / whole, 24)} {tokens / whole:4.0%} {tokens:>13,}")
    for group, heading in _HEADINGS.items():
        if ranked := [row for row in overall["costliest"] if row["kind"] == group]:
            click.secho(f"\n{heading}\n{'tokens':>13} {'share':>5} {'size':>8} {'sent':>6}", bold=True)
        for row in ranked:
            tokens, size = (f"{'~' * row['estimated']}{row[key]:,}" for key in ("tokens", "size"))
            figures = f"{tokens:>13} {row['tokens'] / whole:5.0%} {size:>8} {row['turns']:>6,}"
            click.echo(f"{figures}  {one_line(row['name'], 80)}")
    if overall["costliest"]:
        click.echo("\nA thing is paid for in each turn that carries it. ~ marks an estimate.")


def _print_misses(overall: Row, count: int) -> None:
    if not count:
        click.echo("\nNo cache miss.")
        return
    click.secho(f"\nCache misses: {count:,}, which lost {counted(sum(overall['lost'].values()), 'token')}", bold=True)
    if count > len(overall["misses"]):
        click.echo("  " + ", ".join(f"{cause}: {lost:,}" for cause, lost in overall["lost"].items()))
    for miss in overall["misses"]:
        click.echo(printable(f"{miss['lost']:>13,}  {miss['cause']}: {miss['detail']}\n{'':15}{miss['command']}"))

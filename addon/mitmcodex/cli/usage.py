import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from mitmcodex.cli import output
from mitmcodex.cli.gathering import Gathered, catalog_of, files_argument, since_option, span_of, until_option
from mitmcodex.conversation.request_parts import INSTRUCTIONS, TOOL_OUTPUT, TOOLS
from mitmcodex.display import columns
from mitmcodex.display.news import short_thread
from mitmcodex.display.sessions import dollars
from mitmcodex.protocol.text import counted, one_line, printable
from mitmcodex.usage.entry import Spot
from mitmcodex.usage.totals import KEYS, PERIODS, Row, Totals, quota_texts
from mitmcodex.usage.weights import OUTPUT

_TOP = 5
_WIDE, _FIGURES = 140, 52
"""Columns: of a terminal that has room for the whole table, and of the figures in a narrower one."""
_COLUMNS = f"{'cost':>10} {'share':>5} {'tokens':>13}"
_KINDS = {"reasoning": "earlier reasoning", "assistant": "earlier answers"}
"""These are paid for as input, apart from the output that they once were."""
_HEADINGS = {
    TOOL_OUTPUT: "Tool output, by command",
    OUTPUT: "The model's output",
    TOOLS: "Tool definitions",
    INSTRUCTIONS: "Instructions",
}


@click.command()
@files_argument
@since_option
@until_option
@click.option("--by", type=click.Choice(list(KEYS), case_sensitive=False), help="Give the totals for each of these.")
@click.option("--top", type=click.IntRange(min=0), help="How many of each ranking.  [default: 5; no ranking by period]")
@click.option("--json", "as_json", is_flag=True, help="Print a list with one object for each line of totals.")
def usage(files: Sequence[Path], since: float, until: float, by: str | None, top: int | None, as_json: bool) -> None:
    """Say where the tokens went: totals, the costliest things, and cache misses.

    FILE is a capture, an id that `sessions` lists, or a folder such as ~/.codex/sessions.
    Without one, it reads the history and all of Codex's rollouts.
    """
    gathered, span = Gathered.of(files), span_of(since, until)
    ranks, top = not (by and as_json) and (by not in PERIODS or top is not None), _TOP if top is None else top
    with catalog_of(gathered.files) as catalog:
        catalog.ranks = ranks
        gathered.take_notes(found := catalog.since(since))
        totals = Totals(catalog.tallies(found, span))
    if as_json:
        output.print_json_list(totals.by(by) if by else [totals.overall(top, _place)] * bool(totals.batches))
    elif totals.batches:
        overall = totals.overall(top, _place)
        _print_totals(by, totals.by(by) if by else [], overall)
        if ranks:
            if by != "thread":
                _print_conversations(*totals.conversations(top), overall)
            _print_costs(overall)
            _print_misses(overall)
        else:
            click.echo("\nFor what cost most, and the cache misses, add --top 5.", err=True)
    for note in totals.notes():
        click.echo(note, err=True)
    gathered.end(bool(totals.batches), span)


def _place(spot: Spot) -> Row:
    return {"file": spot.file, "n": spot.n, "thread": spot.thread, "turn": spot.turn}


def _print_totals(by: str | None, rows: Sequence[Row], overall: Row) -> None:
    """Print the table of totals. A narrow terminal gets the quota under each name, so that no figure is cut."""
    width = output.width()
    is_wide, room = width >= _WIDE, max(12, width - _FIGURES)
    ending = ("hit rate", "out", "at API prices", "quota used") if is_wide else ("hit\nrate", "out", "at API\nprices")
    table: list[Sequence[str]] = [(by or "", "turns", "in", "cached", *ending)]

    def add(name: str, row: Row) -> None:
        *cells, quota = _cells(row)
        if is_wide:
            table.append((name, *cells, quota or "-"))
        else:
            if len(name) > room:
                name = f"...{name[3 - room :]}" if by == "project" else f"{name[: room - 3]}..."
            under = (part for line in quota.splitlines() for part in textwrap.wrap(line, room - 4))
            table.append(("\n    ".join([name, *under]), *cells))

    for row in rows:
        add(_thread(row) if by == "thread" else one_line(row["key"], 200 if by == "project" else 60), row)
        for thread in row["threads"] if [each["key"] for each in row.get("threads", [row])] != [row["key"]] else []:
            add(f"  {_thread(thread, is_apart=True)}", thread)
    add("total", overall)
    heading, *body, total = columns.aligned(table, "<>>>>>><", gap=3 if is_wide else 1)
    click.echo("\n".join([click.style(heading, bold=True), *body, click.style(total, bold=True)]))
    if elsewhere := "; ".join(quota_texts(overall["quota_elsewhere"])):
        click.echo(f"Of that quota, used elsewhere while no turn ran here: {elsewhere}.")
    if overall["unpriced_models"]:
        click.echo(f"No price is known for {one_line(', '.join(overall['unpriced_models']))}.")


def _thread(row: Row, is_apart: bool = False) -> str:
    kind = f"{row['kind']}: " if row["kind"] and (is_apart or row["kind"] != "main") else ""
    return f"{short_thread(row['key'])} {one_line(kind + row['name'], 44)}"


def _cells(row: Row) -> Iterable[str]:
    cost = dollars(row["cost"]) if row["input"] or row["output"] else "-"
    cost += " + unknown" * bool(row["unpriced_models"] and row["cost"] is not None)
    rate = "-" if row["hit_rate"] is None else f"{row['hit_rate']:.0%}"
    counts = [f"{row[key]:,}" for key in ("turns", "input", "cached", "output")]
    return *counts[:3], rate, counts[3], cost, "\n".join(quota_texts(row["quota"]))


def _share(cost: float | None, overall: Row) -> str:
    """Return the columns `cost` and `share`."""
    share = f"{cost / overall['cost']:.0%}" if cost is not None and overall["cost"] else "-"
    return f"{dollars(cost):>10} {share:>5}"


def _print_conversations(rows: Sequence[Row], count: int, overall: Row) -> None:
    if not (count > 1 and rows and overall["input"]):
        return
    click.secho(f"\nConversations: {count:,}\n{_COLUMNS} {'cached':>8} {'turns':>6}", bold=True)
    for row in rows:
        figures = f"{_share(row['cost'], overall)} {row['input']:>13,} {row['hit_rate'] or 0:8.0%}"
        click.echo(f"{figures} {row['turns']:>6,}  {_thread(row)}")


def _print_costs(overall: Row) -> None:
    if not overall["shares"]:
        return
    tokens = overall["shares"] | {OUTPUT: overall["output"]}
    weights = overall["costs"] or tokens
    click.secho(f"\nWhere it went\n{_COLUMNS}", bold=True)
    for group, weight in weights.items():
        if (share := weight / sum(weights.values())) >= 0.005:
            figures = f"{_share(overall['costs'].get(group), overall)} {tokens[group]:>13,}"
            click.echo(f"{figures}  {_KINDS.get(group, group):17} {output.bar(share, 24)}")
    for group, heading in _HEADINGS.items():
        if ranked := [row for row in overall["costliest"] if row["kind"] == group]:
            click.secho(f"\n{heading}\n{_COLUMNS} {'size':>8} {'sent':>6}", bold=True)
        for row in ranked:
            carried, size = (f"{'~' * row['estimated']}{row[key]:,}" for key in ("tokens", "size"))
            figures = f"{_share(row['cost'], overall)} {carried:>13} {size:>8} {row['turns']:>6,}"
            click.echo(f"{figures}  {one_line(row['name'], 80)}")
    if overall["costliest"]:
        click.echo("\nA thing is paid for in each turn that carries it, and less when cached. ~ marks an estimate.")


def _print_misses(overall: Row) -> None:
    if not overall["input"]:
        return
    if not (count := overall["miss_count"]):
        click.echo("\nNo cache miss.")
        return
    tokens = counted(sum(overall["lost"].values()), "token")
    cost = f" and cost {dollars(overall['miss_cost'])}" if overall["miss_cost"] else ""
    click.secho(f"\nCache misses: {count:,}, which lost {tokens}{cost}", bold=True)
    if count > len(overall["misses"]):
        click.echo("  " + ", ".join(f"{cause}: {lost:,}" for cause, lost in overall["lost"].items()))
    for miss in overall["misses"]:
        figures = f"{dollars(miss['cost']):>10} {miss['lost']:>9,}"
        click.echo(printable(f"{figures}  {miss['cause']}: {miss['detail']}\n{'':22}{miss['command']}"))

"""Conversations as the lines of `mitmcodex sessions`."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

from mitmcodex.display import columns
from mitmcodex.protocol.quoting import command_line
from mitmcodex.protocol.text import one_line

_HEADINGS = ("id", "last active", "project", "turns", "tokens", "cost", "files", "title")
_ALIGNMENTS = "<<<>>>><"
_NARROW = 120
_LEAST_TITLE = 16


def table(rows: Iterable[dict[str, Any]], width: int) -> list[str]:
    """Return a line for each conversation under the headings, or none if there is no conversation."""
    cells = [_HEADINGS, *(_cells(row, is_narrow=width < _NARROW) for row in rows)]
    starts = columns.aligned([(*each[:-1], "|") for each in cells], _ALIGNMENTS, gap=1 if width < _NARROW else 2)
    room = max(_LEAST_TITLE, width - len(starts[0]) + 1)
    lines = [f"{start[:-1]}{one_line(each[-1], room)}".rstrip() for start, each in zip(starts, cells, strict=True)]
    return lines if cells[1:] else []


def matches(row: dict[str, Any]) -> Iterator[str]:
    name = row["id"][-8:]
    yield "  ".join([name, _when(row), one_line(row["project"] or "-", 60), row["title"]])
    for hit in row["matches"]:
        yield f"    #{hit['n']}, {hit['where']}: {hit['text']}"
    yield f"    {command_line(['mitmcodex', 'show', name, str(row['match']['n'])])}"


def dollars(cost: float | None) -> str:
    return "unknown" if cost is None else "<$0.01" if 0 < cost < 0.01 else f"${cost:,.2f}"


def _cells(row: dict[str, Any], is_narrow: bool) -> tuple[str, ...]:
    tokens, project = row["usage"]["input"] + row["usage"]["output"], row["project"] or "-"
    if is_narrow:
        project = one_line(project.replace("\\", "/").rstrip("/").rpartition("/")[2] or project, 12)
    return (
        row["id"][-8:],
        _when(row)[5 * is_narrow :],
        project if len(project) <= 44 else f"...{project[-41:]}",
        f"{row['turns']:,}",
        _rounded(tokens) if is_narrow else f"{tokens:,}",
        dollars(row["cost"]) + "+" * bool(row["unpriced_models"] and row["cost"]) if tokens else "-",
        f"{len(row['files']):,}",
        row["title"] if row["kind"] == "main" else f"{row['kind']}: {row['title']}",
    )


def _rounded(tokens: int) -> str:
    return f"{tokens / 1e6:.1f}M" if tokens >= 10**6 else f"{tokens / 1e3:.0f}k" if tokens >= 10**4 else f"{tokens:,}"


def _when(row: dict[str, Any]) -> str:
    return datetime.fromisoformat(row["last_active_at"]).astimezone().isoformat(" ", "minutes")[:16]

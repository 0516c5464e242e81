"""A turn as one row of a list."""

from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

import attrs

from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.display import rendering
from mitmcodex.protocol.items import tools_by_call
from mitmcodex.protocol.text import one_line

_CALL_WITHIN = 32
"""How far back an output's call is looked for. Decoding every item of every turn would slow a listing."""
_COLUMNS = {
    "N": ">4",
    "started": "14",
    "thread": "8",
    "turn": ">4",
    "model": "12",
    "account": "10",
    "items": ">7",
    "in": ">7",
    "cached": ">7",
    "out": ">6",
    "outcome": "11",
    "last item": "",
}
_FIRST_TO_GO = ("out", "model", "started", "items", "cached", "account", "in", "turn")
_LEAST_OF_LAST_ITEM = 16


def columns(width: int | None = None, without: Collection[str] = ()) -> list[str]:
    """As many as leave a line of `width` room to say what its turn was about."""
    names = [name for name in _COLUMNS if name not in without]
    for name in _FIRST_TO_GO:
        if width is not None and heading(names).index("last item") + _LEAST_OF_LAST_ITEM > width:
            names = [kept for kept in names if kept != name]
    return names


def heading(names: Iterable[str] = _COLUMNS) -> str:
    return _line(names, {name: name for name in _COLUMNS})


def thread_of(meta: TurnMetadata) -> str:
    """A client that names no thread has one for each socket."""
    return meta.thread or meta.socket or ""


def short_thread(thread: str) -> str:
    """Codex's ids start with the time, so it is their ends that differ."""
    return one_line(thread[-8:], 8) or "-"


def row_text(row: int, turn: CapturedTurn, names: Iterable[str] = _COLUMNS) -> str:
    meta = turn.meta
    usage = None if meta.prewarm else meta.usage
    cells = (
        row,
        f"{_started(turn).astimezone():%m-%d %H:%M:%S}",
        short_thread(meta.thread),
        "-" if meta.prewarm else meta.number,
        one_line(meta.model, 24) or "-",
        one_line(meta.account or "-", 24),
        f"{meta.new_items}/{meta.items}",
        *((usage.input, usage.cached, usage.output) if usage else "---"),
        "prewarm" if meta.prewarm and meta.outcome == "completed" else meta.outcome,
        _last_item(turn, 60),
    )
    return _line(names, dict(zip(_COLUMNS, cells, strict=True)))


def row_json(row: int, turn: CapturedTurn) -> dict[str, Any]:
    meta = turn.meta
    failed = meta.error_code or meta.error_message
    return {
        "n": row,
        "started_at": started_text(turn),
        "thread": meta.thread,
        "turn": meta.number,
        "prewarm": meta.prewarm,
        "model": meta.model,
        "account": meta.account,
        "socket": meta.socket,
        "incremental": meta.incremental,
        "complete": meta.complete,
        "rebuilt": turn.rebuilt,
        "edited": meta.edited,
        "items": meta.items,
        "new_items": meta.new_items,
        "last_item": _last_item(turn, 200),
        "request_bytes": turn.body_size,
        "outcome": meta.outcome,
        "error": {"code": meta.error_code, "message": meta.error_message} if failed else None,
        "response_id": meta.response_id,
        "usage": attrs.asdict(meta.usage) if meta.usage else None,
        "seconds": meta.seconds,
        "first_output": meta.first_output,
        "attempts": [attrs.asdict(attempt) for attempt in meta.attempts],
        "verdicts": [attrs.asdict(verdict) for verdict in meta.verdicts],
    }


def started_text(turn: CapturedTurn) -> str:
    return _started(turn).isoformat(timespec="milliseconds")


def _line(names: Iterable[str], cells: Mapping[str, object]) -> str:
    return "  ".join(format(cells[name], _COLUMNS[name]) for name in names).rstrip()


def _started(turn: CapturedTurn) -> datetime:
    return datetime.fromtimestamp(turn.started_at, UTC)


def _last_item(turn: CapturedTurn, width: int) -> str:
    items = turn.request.items
    if not items:
        return ""
    tool = tools_by_call(items[-_CALL_WITHIN:]).get(items[-1].call_id, "")
    return rendering.headline(rendering.item_block(items[-1], tool), width)

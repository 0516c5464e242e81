"""A turn as one line of `mitmcodex turns`, or one object of its JSON."""

from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

import attrs

from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.display import news, rendering
from mitmcodex.display.endings import Endings
from mitmcodex.display.news import News, short_thread
from mitmcodex.protocol.items import tools_by_call
from mitmcodex.protocol.text import one_line

_CALL_WITHIN = 32
"""How far back an output's call is looked for. Decoding every item of every turn would slow a listing."""
_NEWS = "what is new"
_COLUMNS = {
    "#": ">4",
    "started": "14",
    "thread": "8",
    "parent": "8",
    "name": "22",
    "turn": ">4",
    "model": "13",
    "account": "10",
    "items": ">7",
    "in": ">7",
    "cached": ">7",
    "out": ">6",
    "outcome": "9",
    _NEWS: "",
}
_FIRST_TO_GO = ("items", "started", "parent", "model", "cached", "account", "out", "name", "in", "turn")
_LEAST_OF_NEWS = 38


def columns(width: int | None = None) -> list[str]:
    """Choose as many columns as leave room in `width` for what is new."""
    names = list(_COLUMNS)
    for name in _FIRST_TO_GO:
        if width is not None and heading(names).index(_NEWS) + _LEAST_OF_NEWS > width:
            names = [kept for kept in names if kept != name]
    return names


def heading(names: Iterable[str]) -> str:
    return _line(names, {name: name for name in _COLUMNS})


def thread_of(meta: TurnMetadata) -> str:
    """Return the turn's thread id, or its socket's id if the client names no thread."""
    return meta.thread or meta.socket or ""


def turn_line(
    number: int, turn: CapturedTurn, endings: Endings | None = None, names: Collection[str] = _COLUMNS
) -> str:
    meta, told = turn.meta, _news(turn, endings)
    usage = None if meta.prewarm else meta.usage
    notes = [note for note in news.notes_on(meta, turn.resent, has_failure=told.has_failure) if note != meta.outcome]
    notes += [f"answered by {one_line(meta.answered_by, 40)}"] * bool(meta.answered_by)
    cells = (
        number,
        f"{_started(turn).astimezone():%m-%d %H:%M:%S}" if turn.started_at else "-",
        short_thread(meta.thread),
        short_thread(meta.parent_thread),
        news.thread_label(meta.named_thread, 22) or "-",
        "-" if meta.prewarm else meta.number,
        one_line(meta.model, 24) or "-",
        one_line(meta.account or "-", 24),
        f"{meta.new_items}/{meta.items}",
        *((usage.input, usage.cached, usage.output) if usage else "---"),
        "prewarm" if meta.prewarm and meta.outcome == "completed" else meta.outcome,
        f"[{one_line(', '.join(notes))}] " * bool(notes) + one_line(told.text, 80),
    )
    return _line(names, dict(zip(_COLUMNS, cells, strict=True)))


def turn_facts(number: int, turn: CapturedTurn, endings: Endings | None = None) -> dict[str, Any]:
    meta, told = turn.meta, _news(turn, endings)
    failed = meta.error_code or meta.error_message
    return {
        "n": number,
        "started_at": started_text(turn),
        "thread": meta.thread,
        "thread_name": meta.thread_name,
        "thread_kind": meta.thread_kind,
        "parent_thread": meta.parent_thread or None,
        "turn": meta.number,
        "prewarm": meta.prewarm,
        "model": meta.model,
        "answered_by": meta.answered_by or None,
        "account": meta.account,
        "moved": meta.has_moved,
        "socket": meta.socket,
        "incremental": meta.incremental,
        "complete": meta.complete,
        "rebuilt": turn.rebuilt,
        "edited": meta.edited,
        "resent": turn.resent,
        "items": meta.items,
        "new_items": meta.new_items,
        "last_item": _last_item(turn),
        "news": told.text,
        "action_failed": told.has_failure,
        "request_bytes": turn.body_size,
        "outcome": meta.outcome,
        "error": {"code": meta.error_code, "message": meta.error_message} if failed else None,
        "response_id": meta.response_id,
        "usage": attrs.asdict(meta.usage) if meta.usage else None,
        "seconds": meta.seconds,
        "first_output": meta.first_output,
        "held": meta.held,
        "attempts": [attrs.asdict(attempt) for attempt in meta.attempts],
        "verdicts": [attrs.asdict(verdict) for verdict in meta.verdicts],
    }


def started_text(turn: CapturedTurn) -> str:
    return _started(turn).isoformat(timespec="milliseconds")


def _news(turn: CapturedTurn, endings: Endings | None) -> News:
    return News.of(turn.meta, turn.request.items, endings or Endings.in_turn(turn))


def _line(names: Iterable[str], cells: Mapping[str, object]) -> str:
    return "  ".join(format(cells[name], _COLUMNS[name]) for name in names).rstrip()


def _started(turn: CapturedTurn) -> datetime:
    return datetime.fromtimestamp(turn.started_at, UTC)


def _last_item(turn: CapturedTurn) -> str:
    items = turn.request.items
    if not items:
        return ""
    tool = tools_by_call(items[-_CALL_WITHIN:]).get(items[-1].call_id, "")
    return rendering.headline(rendering.item_block(items[-1], tool), 200)

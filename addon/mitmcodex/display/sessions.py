"""A capture in one line: when and where it was, what was asked, what it used, and where a text first shows."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
from cachetools import LRUCache

from mitmcodex.actions.labels import commands_in
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.threads import TITLE, thread_kind
from mitmcodex.conversation.reply import Usage
from mitmcodex.display import listing, rendering
from mitmcodex.protocol.items import Item, Items, folders_in, is_typed, typed_text
from mitmcodex.protocol.jsontext import as_text
from mitmcodex.protocol.text import one_line

_THREADS = 8
_AROUND = 50
_PROMPT_WITHIN = 50


def totals(turns: Iterable[CapturedTurn]) -> dict[str, Any] | None:
    """Sum a capture's turns, tokens and accounts without reading contents. Returns None if it has no turn."""
    started_at, count, usage, accounts = "", 0, Counter(attrs.asdict(Usage())), dict[str, None]()
    for turn in turns:
        started_at, meta = started_at or listing.started_text(turn), turn.meta
        if not meta.prewarm:
            count += 1
            usage.update(attrs.asdict(meta.usage or Usage()))
            accounts |= dict.fromkeys(each.account for each in meta.attempts if each.account and each.status == 200)
    if not started_at:
        return None
    return {"started_at": started_at, "turns": count, "usage": dict(usage), "accounts": list(accounts)}


def opening(turns: Iterable[CapturedTurn]) -> dict[str, Any]:
    """Find a capture's folder and first prompt, passing over Codex's own request for a title."""
    for turn in itertools.islice(turns, _PROMPT_WITHIN):
        items = turn.request.items
        if thread_kind(turn.request.turn_metadata) != TITLE and (typed := next(filter(is_typed, items), None)):
            folder = next(reversed(folders_in(items)), None)
            return {"folder": folder, "first_prompt": one_line(typed_text(typed), 200)}
    return {"folder": None, "first_prompt": ""}


def first_match(turns: Iterable[CapturedTurn], wanted: str) -> dict[str, Any] | None:
    seen: LRUCache[str, Items] = LRUCache(_THREADS)
    for number, turn in enumerate(turns, 1):
        if turn.meta.prewarm:
            continue
        items, before = turn.request.items, seen.get(turn.meta.thread, ())
        seen[turn.meta.thread] = items
        for where, text in _texts(turn, items[len(before) :] if items[: len(before)] == before else items):
            if (start := text.find(wanted)) >= 0:
                return {
                    "n": number,
                    "turn": turn.meta.number,
                    "thread": turn.meta.thread,
                    "started_at": listing.started_text(turn),
                    "where": where if isinstance(where, str) else one_line(rendering.item_block(where).title, 80),
                    "text": one_line(text[max(0, start - _AROUND) : start + len(wanted) + _AROUND]),
                }
    return None


def _texts(turn: CapturedTurn, new: Items) -> Iterator[tuple[Item | str, str]]:
    """Yield a turn's new texts with their places, decoded so that quotes and escapes match as they read."""
    yield "instructions", as_text(turn.request.get("instructions"))
    for item in (*new, *turn.reply.items):
        yield from ((item, text) for text in (item.text, *commands_in(item)))
    if turn.meta.outcome != "completed":
        pieces = (as_text(event.json().get("delta")) for event in turn.events if event.is_delta)
        yield "unfinished reply", "".join(pieces)
    yield "error", turn.meta.error_message

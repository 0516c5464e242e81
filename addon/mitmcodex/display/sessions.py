"""A whole capture in one row: when and where it was, what was asked, what it used, and where a text first shows."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import attrs
from cachetools import LRUCache

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.conversation.reply import Usage
from mitmcodex.display import listing, rendering
from mitmcodex.protocol.items import Item, Items, Source, commands_of, folders_in, is_typed, parts_of
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.protocol.text import one_line

_THREADS = 8
_AROUND = 50


@attrs.define(repr=False)
class Summary:
    """Give it the turns in the file's order."""

    wanted: str | None = None
    rows: int = 0
    match: dict[str, Any] | None = None
    _started_at: str = ""
    _folder: str | None = None
    _prompt: str = ""
    _turns: int = 0
    _usage: Counter[str] = attrs.field(factory=lambda: Counter(attrs.asdict(Usage())))
    _accounts: dict[str, None] = attrs.field(factory=dict)
    _seen: LRUCache[str, Items] = attrs.field(factory=lambda: LRUCache(_THREADS))

    def add(self, turn: CapturedTurn) -> None:
        self.rows += 1
        self._started_at = self._started_at or listing.started_text(turn)
        meta = turn.meta
        if meta.prewarm:
            return
        self._turns += 1
        self._usage.update(attrs.asdict(meta.usage or Usage()))
        self._accounts |= dict.fromkeys(attempt.account for attempt in meta.attempts if attempt.account)
        is_searching = self.wanted and not self.match
        if is_searching or not (self._prompt and self._folder):
            new = self._unseen(turn)
            self._folder = self._folder or next(reversed(folders_in(new)), None)
            self._prompt = self._prompt or next(map(_typed_text, filter(is_typed, new)), "")
            if is_searching:
                self.match = self._search(turn, new)

    def as_json(self) -> dict[str, Any]:
        return {
            "started_at": self._started_at,
            "folder": self._folder,
            "first_prompt": one_line(self._prompt, 200),
            "turns": self._turns,
            "usage": dict(self._usage),
            "accounts": list(self._accounts),
            **({"match": self.match} if self.wanted else {}),
        }

    def _unseen(self, turn: CapturedTurn) -> Items:
        items, before = turn.request.items, self._seen.get(turn.meta.thread, ())
        self._seen[turn.meta.thread] = items
        return items[len(before) :] if items[: len(before)] == before else items

    def _search(self, turn: CapturedTurn, new: Items) -> dict[str, Any] | None:
        assert self.wanted
        for where, text in _texts(turn, new):
            if (start := text.find(self.wanted)) >= 0:
                return {
                    "n": self.rows,
                    "turn": turn.meta.number,
                    "thread": turn.meta.thread,
                    "started_at": listing.started_text(turn),
                    "where": where if isinstance(where, str) else one_line(rendering.item_block(where).title, 80),
                    "text": one_line(text[max(0, start - _AROUND) : start + len(self.wanted) + _AROUND]),
                }
        return None


def _texts(turn: CapturedTurn, new: Items) -> Iterator[tuple[Item | str, str]]:
    """Decoded, so that quotes, line breaks and escapes match as they read."""
    yield "instructions", as_text(turn.request.get("instructions"))
    for item in (*new, *turn.reply.items):
        yield from ((item, text) for text in (item.text, *commands_of(item)))
    if turn.meta.outcome != "completed":
        pieces = (as_text(event.json().get("delta")) for event in turn.events if event.is_delta)
        yield "unfinished reply", "".join(pieces)
    yield "error", turn.meta.error_message


def _typed_text(item: Item) -> str:
    parts = (part for source, part in parts_of(item) if source is Source.TYPED)
    return " ".join(as_text(part) or as_text(as_object(part).get("text")) for part in parts).strip()

"""Find a text in conversations, as a person reads them. Only an item whose bytes may hold it is decoded."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
from cachetools import LRUCache

from mitmcodex.actions import outputs
from mitmcodex.actions.labels import commands_in
from mitmcodex.captures.metadata import Unreadable
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.threads import TITLE
from mitmcodex.catalog import scanning
from mitmcodex.catalog.listing import Listed
from mitmcodex.conversation.sameness import kept_items
from mitmcodex.display import listing, rendering
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item, Items, strings_in, tools_by_call
from mitmcodex.protocol.jsontext import as_text
from mitmcodex.protocol.text import one_line, without_colours
from mitmcodex.usage.windows import request_of

_THREADS = 64
_AROUND = 80


@attrs.define
class Search:
    text: str
    _sieve: scanning.Sieve = attrs.Factory(lambda self: scanning.Sieve.of(self.text), takes_self=True)
    _pattern: re.Pattern[str] = attrs.Factory(lambda self: re.compile(re.escape(self.text), re.I), takes_self=True)

    def may_be_in(self, file: Listed) -> bool:
        with contextlib.suppress(OSError, Unreadable):  # the catalog names the damage
            return any(map(self._sieve.passes, scanning.blocks_of(file.source)))
        return False

    def hits(self, turns: Iterable[CapturedTurn]) -> Iterator[dict[str, Any]]:
        """Yield each line of a conversation that has the text, where it first appears."""
        lines: set[str] = set()
        seen: LRUCache[str, tuple[Items, bytes]] = LRUCache(_THREADS)
        for number, turn in enumerate((turn for turn in turns if turn.meta.kind == "turn"), 1):
            if turn.meta.prewarm or turn.meta.thread_kind == TITLE:
                continue
            request = request_of(turn)
            before, told = seen.get(turn.meta.thread, ((), b""))
            seen[turn.meta.thread] = request.items, (instructions := request.fields.get("instructions", b""))
            new = request.items[kept_items(before, request.items) :]
            for where, text in self._texts(turn, new, b"" if instructions == told else instructions):
                for line in self._lines(text):
                    if line not in lines:
                        lines.add(line)
                        yield _hit(number, turn, request.items, where, line)

    def _texts(self, turn: CapturedTurn, new: Items, instructions: bytes) -> Iterator[tuple[Item | str, str]]:
        if self._sieve.passes(instructions):
            yield "instructions", as_text(jsontext.loads(instructions))
        for item in (*new, *turn.output):
            if self._sieve.passes(item.raw):
                yield from ((item, text) for text in _readable(item))
        if turn.meta.outcome != "completed" and not turn.from_rollout:
            pieces = (as_text(event.json().get("delta")) for event in turn.events if event.is_delta)
            yield "unfinished reply", "".join(pieces)
        yield "error", turn.meta.error_message

    def _lines(self, text: str) -> Iterator[str]:
        text, end = without_colours(text), 0
        while found := self._pattern.search(text, end):
            start = max(text.rfind("\n", 0, found.start()) + 1, found.start() - _AROUND)
            end = len(text) if (newline := text.find("\n", found.end())) < 0 else newline
            end = min(end, found.end() + _AROUND)
            yield one_line(text[start:end], end - start + 100)


def _readable(item: Item) -> Iterator[str]:
    """Yield an item's texts. Of one that is JSON, such as a call's arguments, only the values are text."""
    yield from (commands := commands_in(item))
    text = item.text
    if item.is_tool_call and (arguments := jsontext.peek(text.encode(errors="replace"))):
        yield from (value for value in strings_in(arguments) if value not in commands)
    elif item.is_tool_output and text.startswith("{"):
        yield outputs.body_of(item)
    else:
        yield text


def _hit(number: int, turn: CapturedTurn, items: Items, where: Item | str, line: str) -> dict[str, Any]:
    if isinstance(where, Item):
        calls = [item for item in items if item.call_id == where.call_id] if where.is_tool_output else []
        where = one_line(rendering.item_block(where, tools_by_call(calls).get(where.call_id, "")).title, 80)
    return {
        "n": number,
        "turn": turn.meta.number,
        "thread": turn.meta.thread,
        "started_at": listing.started_text(turn),
        "where": where,
        "text": line,
    }

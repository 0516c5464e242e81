"""What fills the model's window.

The backend gives one total for a request. Between two turns of a thread, the total grows by what was added: the model's
last answer, which the backend has counted too, and the client's new items. If one new part is left, its size is
measured. Several share the growth by their bytes, and are estimates. A part keeps its size for as long as it stays.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from mitmcodex.conversation.reply import Usage
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import (
    COMPACTIONS,
    Item,
    Items,
    Source,
    action_of,
    parts_of,
    tool_name,
    tool_of,
    tools_in,
)
from mitmcodex.protocol.jsontext import as_list, as_object, as_text
from mitmcodex.protocol.request import Request

BYTES_PER_TOKEN = 4
"""A rule of thumb."""
IMAGE_TOKENS = 1500
"""Another. An image costs by its pixels, which the model's side scales down, and not by its bytes."""
OUTPUT = "output of "
"""Followed by a tool's name, it is a kind of part."""
TOOL_OUTPUT, TOOLS, INSTRUCTIONS = "tool output", "tools", "instructions"
BASE_PROMPT, UNLISTED_TOOLS = "Codex's base prompt", "(not in the rollout)"

_FROM_MODEL = ("reasoning", "tool calls", "assistant")
_OPENING = re.compile(r"\s*(?:<([\w -]{1,60})>|#* ?([^\n]{0,200}))").match


@attrs.define(eq=False)
class Part:
    """A piece of a request that has a size of its own: an item, a tool's definition or a block of instructions."""

    kind: str
    name: str
    """The command, the tool or the block. Empty for other kinds."""
    size: int
    """In bytes."""
    place: int = -1
    """Its item's index, or -1 in a field."""
    tokens: int = 0
    measured: bool = False

    @property
    def group(self) -> str:
        return TOOL_OUTPUT if self.kind.startswith(OUTPUT) else self.kind


@attrs.define(repr=False)
class TokenEstimator:
    """Give one the turns of one thread, in order. The work for a turn follows what it adds."""

    parts: list[Part] = attrs.field(factory=list)
    """Those of the last request. One whose size changes is replaced."""
    total: int = 0
    items: Items = ()
    kept_items: int = 0
    """How many of the last request's first items the one before had too."""
    changed_fields: bool = False
    _fields: tuple[bytes, ...] = ()
    _usage: Usage | None = None
    _calls: dict[str, tuple[str, str]] = attrs.field(factory=dict)

    def copy(self) -> "TokenEstimator":
        """For a thread that starts from this one's history."""
        return attrs.evolve(self, parts=list(self.parts), usage=None, calls=dict(self._calls))

    def shares(self, request: Request | None = None, total: int = 0) -> dict[str, int]:
        """Tokens by kind, largest first: of the last request, or of this next one and the backend's `total` for it."""
        if request:
            self.take(request, Usage(total))
        tokens: Counter[str] = Counter()
        for part in self.parts:
            tokens[part.kind] += part.tokens
        return dict((+tokens).most_common())

    def take(self, request: Request, usage: Usage | None = None, *, may_lack_tools: bool = False) -> int:
        """Size the next request. Returns how many of the first parts stayed as they were."""
        items, fields = request.items, tuple(request.fields.get(name, b"null") for name in (INSTRUCTIONS, TOOLS))
        self.changed_fields, self.kept_items = fields != self._fields, _shared_start(self.items, items)
        extends = not self.changed_fields and self.kept_items == len(self.items)
        if extends:
            kept = len(self.parts)
            new = [part for place in range(self.kept_items, len(items)) for part in self._parts_of(items[place], place)]
            self.parts += new
            known = self.total
        else:
            kept, new = 0, self._rebuild(items, fields, may_lack_tools)
            known = sum(part.tokens for part in self.parts)
        if not (usage and usage.input):
            usage = None
            self.total = known + _estimate(new)
        elif new and usage.input - known >= len(new):
            self._share_growth(new, usage.input - known, self._usage if extends else None)
            self.total = usage.input
        else:
            self.total, kept = usage.input, 0
            self._refit(usage.input - known - _estimate(new))
        self.items, self._fields, self._usage = items, fields, usage
        return kept

    def _share_growth(self, new: list[Part], growth: int, before: Usage | None) -> None:
        if unlisted := next((part for part in new if part.name == UNLISTED_TOOLS), None):
            if growth > (listed := _estimate(new)):
                unlisted.tokens = growth - listed
                return
        answer = [part for part in new if part.kind in _FROM_MODEL]
        asked = [part for part in new if part.kind not in _FROM_MODEL]
        if before and answer and asked:
            has_reasoning = any(part.kind == "reasoning" for part in answer)
            answered = before.output - (0 if has_reasoning else before.reasoning)
            if 0 < answered < growth:
                _spread(answer, answered)
                new, growth = asked, growth - answered
        _spread(new, growth)
        new[0].measured = bool(before) and len(new) == 1

    def _refit(self, excess: int) -> None:
        """The total is not the sum of what is known. Most often the backend has dropped earlier reasoning."""
        self.parts = [attrs.evolve(part) for part in self.parts]
        reasoning = [part for part in self.parts if part.kind == "reasoning" and excess < 0]
        for pool in (reasoning, [part for part in self.parts if not part.measured], self.parts):
            if (held := sum(part.tokens for part in pool)) and held + excess >= 0:
                _spread(pool, held + excess, [part.tokens for part in pool])
                return

    def _rebuild(self, items: Items, fields: tuple[bytes, ...], may_lack_tools: bool) -> list[Part]:
        """Parts that were there before keep their sizes. Returns the others."""
        by_place: dict[int, list[Part]] = {}
        for part in self.parts:
            by_place.setdefault(part.place, []).append(part)
        known = {item.raw: by_place.get(place, []) for place, item in enumerate(self.items)}
        new = list(_field_parts(*fields)) if self.changed_fields else []
        if may_lack_tools and self.changed_fields and not (items and items[0].type == "additional_tools"):
            new.append(Part(TOOLS, UNLISTED_TOOLS, 0))
        self.parts = list(new) if self.changed_fields else [attrs.evolve(part) for part in by_place.get(-1, [])]
        for place, item in enumerate(items):
            if item.raw in known:
                self.parts += [attrs.evolve(part, place=place) for part in known[item.raw]]
            else:
                added = self._parts_of(item, place)
                self.parts += added
                new += added
        return new

    def _parts_of(self, item: Item, place: int) -> list[Part]:
        if item.is_tool_call:
            self._calls[item.call_id] = tool_of(item), action_of(item)[:400]
            return [Part("tool calls", "", _size(item.text), place)]
        data = item.json()
        if item.type == "additional_tools":
            return list(_tool_parts(data.get("tools"), place))
        if item.type == "image_generation_call":
            return [Part("images", "", IMAGE_TOKENS * BYTES_PER_TOKEN, place)]
        pieces = [data, *map(as_object, as_list(data.get("content")) or as_list(data.get("output")))]
        if item.role in ("developer", "system", "user"):
            parts = list(_message_parts(item, place))
        else:
            kind, name = self._kind(item)
            parts = [Part(kind, name, _content_size(item, kind, pieces), place)]
        if images := sum(piece.get("type") == "input_image" for piece in pieces):
            parts.append(Part("images", "", images * IMAGE_TOKENS * BYTES_PER_TOKEN, place))
        return parts

    def _kind(self, item: Item) -> tuple[str, str]:
        if item.is_tool_output:
            tool, action = self._calls.get(item.call_id) or (item.name or "an unknown tool",) * 2
            return OUTPUT + (item.name or tool), action
        kinds = {"reasoning": "reasoning", "agent_message": "user"} | dict.fromkeys(COMPACTIONS, "compaction")
        return kinds.get(item.type, "assistant" if item.role == "assistant" else "other"), ""


def block_name(text: str, is_first: bool = False) -> str:
    """A block of instructions goes by its tag, or else by its first line."""
    opening = _OPENING(text)
    assert opening
    return opening[1] or (BASE_PROMPT if is_first else opening[2].strip()) or INSTRUCTIONS


def _shared_start(before: Items, after: Items) -> int:
    if after[: len(before)] == before:
        return len(before)
    return next((n for n, (old, new) in enumerate(zip(before, after, strict=False)) if old != new), len(after))


def _field_parts(instructions: bytes, tools: bytes) -> Iterator[Part]:
    if prompt := as_text(jsontext.loads(instructions)):
        yield Part(INSTRUCTIONS, "the instructions field", _size(prompt))
    yield from _tool_parts(jsontext.loads(tools), -1)


def _tool_parts(listed: object, place: int) -> Iterator[Part]:
    for namespace, tool in tools_in(listed):
        name = f"{namespace}.{tool_name(tool)}".removeprefix("functions.").lstrip(".")
        yield Part(TOOLS, name, len(jsontext.dumps(tool)), place)


def _message_parts(message: Item, place: int) -> Iterator[Part]:
    typed = []
    for source, piece in parts_of(message, is_first=place < 2):
        text = as_text(piece) or as_text(as_object(piece).get("text"))
        if source is Source.TYPED:
            typed.append(text)
        elif text:
            yield Part(INSTRUCTIONS, block_name(text, source is Source.BUILT_IN), _size(text), place)
    if typed:
        yield Part("user", "", sum(map(_size, typed)), place)


def _content_size(item: Item, kind: str, pieces: list[dict[str, Any]]) -> int:
    if kind == "other" or "tools" in pieces[0]:
        return len(jsontext.dumps(pieces[0].get("tools", pieces[0])))
    sealed = sum(len(as_text(piece.get("encrypted_content"))) for piece in pieces) * 3 // 4  # it is base64
    return _size(item.text) + sealed


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _estimate(parts: Iterable[Part]) -> int:
    total = 0
    for part in parts:
        part.tokens = -(-part.size // BYTES_PER_TOKEN)
        total += part.tokens
    return total


def _spread(parts: Sequence[Part], tokens: int, weights: Sequence[int] = ()) -> None:
    """By their bytes, unless `weights` are given. Nothing is lost to rounding."""
    weights = weights or [part.size + 1 for part in parts]
    whole, so_far, given = sum(weights), 0, 0
    for part, weight in zip(parts, weights, strict=True):
        so_far += weight
        part.tokens, part.measured = tokens * so_far // whole - given, False
        given += part.tokens

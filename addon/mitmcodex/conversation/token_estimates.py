"""What fills the model's window.

The backend gives one total for a request. Between two turns of a thread, the total grows by what was added: the model's
last answer, which the backend has counted too, and the client's new items. If one new part is left, its size is
measured. Several share the growth by their bytes, and are estimates. A part keeps its size for as long as it stays.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import attrs

from mitmcodex.actions.labels import OutputOwners
from mitmcodex.conversation.reply import Usage
from mitmcodex.conversation.request_parts import (
    BYTES_PER_TOKEN,
    INSTRUCTIONS,
    OUTPUT,
    TOOLS,
    Part,
    field_parts,
    item_parts,
)
from mitmcodex.conversation.sameness import item_key, kept_items, same_json
from mitmcodex.protocol.items import Items
from mitmcodex.protocol.request import Request

_UNLISTED_TOOLS = "(not in the rollout)"
_SEARCH_RESULTS = OUTPUT + "web_search"
_FROM_MODEL = ("reasoning", "tool calls", "assistant")


@attrs.define(repr=False)
class TokenEstimator:
    """Sizes the parts of one thread's requests, which it must get in order. It reads only what a turn adds."""

    parts: list[Part] = attrs.field(factory=list)
    """Those of the last request. One whose size changes is replaced."""
    total: int = 0
    items: Items = ()
    kept_items: int = 0
    """How many of the last request's first items the one before had too."""
    changed_fields: bool = False
    _fields: tuple[bytes, ...] = ()
    _usage: Usage | None = None
    _has_results: bool = False
    """Whether the last part is the results of the backend's own web search, which count in one turn only."""
    _owners: OutputOwners = attrs.field(factory=OutputOwners)

    @property
    def sent_parts(self) -> list[Part]:
        """The parts without any search results, which no request holds."""
        return self.parts[:-1] if self._has_results else self.parts

    def copy(self) -> "TokenEstimator":
        """Return an estimator for a thread that starts from this one's history."""
        return attrs.evolve(self, parts=list(self.parts), usage=None, owners=self._owners.copy())

    def shares(self, request: Request | None = None, total: int = 0) -> dict[str, int]:
        """Return tokens by kind, largest first, for the last request, or for `request` with its `total`."""
        if request:
            self.take(request, Usage(total))
        tokens: Counter[str] = Counter()
        for part in self.parts:
            tokens[part.kind] += part.tokens
        return dict((+tokens).most_common())

    def take(
        self, request: Request, usage: Usage | None = None, *, may_lack_tools: bool = False, searched: bool = False
    ) -> int:
        """Size the next request. Returns how many of the first parts stayed as they were."""
        items, fields = request.items, (request.fields.get(INSTRUCTIONS, b"null"), request.fields.get(TOOLS, b"null"))
        self.changed_fields = not (self._fields and all(map(same_json, fields, self._fields)))
        self.kept_items = kept_items(self.items, items)
        extends = not self.changed_fields and self.kept_items == len(self.items)
        follows_search, self._has_results = self._has_results, False
        if follows_search:
            self.total -= self.parts.pop().tokens
        if extends:
            kept = len(self.parts)
            new = [
                part
                for place in range(self.kept_items, len(items))
                for part in item_parts(items[place], place, self._owners)
            ]
            self.parts += new
            known = self.total
        else:
            kept, new = 0, self._rebuild(items, fields, may_lack_tools)
            known = sum(part.tokens for part in self.parts)
        if not (usage and usage.input):
            usage = None
            self.total = known + _estimate(new)
        elif searched and (results := usage.input - known - _estimate(new)) > 0:
            self.parts.append(Part(_SEARCH_RESULTS, "web search", 0, len(items), results))
            self.total, self._has_results = usage.input, True
        elif new and usage.input >= known and not follows_search:
            self._share_growth(new, usage.input - known, self._usage if extends else None)
            self.total = usage.input
        else:
            self.total = usage.input
            if excess := usage.input - known - _estimate(new):
                kept = 0
                self._refit(excess)
        self.items, self._fields, self._usage = items, fields, usage
        return kept

    def _share_growth(self, new: list[Part], growth: int, before: Usage | None) -> None:
        if self.changed_fields and (unlisted := next((part for part in new if part.name == _UNLISTED_TOOLS), None)):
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
        """Spread `excess` over the known parts. Most often the backend has dropped earlier reasoning."""
        self.parts = [part.at(part.place) for part in self.parts]
        unlisted = next((part for part in self.parts if part.name == _UNLISTED_TOOLS), None)
        if unlisted and not unlisted.tokens and excess > 0:  # a search in the first turn hid their size
            unlisted.tokens = excess
            return
        reasoning = [part for part in self.parts if part.kind == "reasoning" and excess < 0]
        for pool in (reasoning, [part for part in self.parts if not part.measured], self.parts):
            if (held := sum(part.tokens for part in pool)) and held + excess >= 0:
                _spread(pool, held + excess, [part.tokens for part in pool])
                return

    def _rebuild(self, items: Items, fields: tuple[bytes, ...], may_lack_tools: bool) -> list[Part]:
        """List the parts anew after the history has changed, and return the new ones. The others keep their sizes."""
        by_place: dict[int, list[Part]] = {}
        for part in self.parts:
            by_place.setdefault(part.place, []).append(part)
        old_places = {item_key(self.items[place]): place for place in range(self.kept_items, len(self.items))}
        new = list(field_parts(*fields)) if self.changed_fields else []
        if may_lack_tools and self.changed_fields and not (items and items[0].type == "additional_tools"):
            new.append(Part(TOOLS, _UNLISTED_TOOLS, 0))
        self.parts = list(new) if self.changed_fields else [part.at(-1) for part in by_place.get(-1, [])]
        for place, item in enumerate(items):
            old_place = place if place < self.kept_items else old_places.get(item_key(item))
            if old_place is not None:
                self.parts += [part.at(place) for part in by_place.get(old_place, [])]
            else:
                added = item_parts(item, place, self._owners)
                self.parts += added
                new += added
        return new


def _estimate(parts: Iterable[Part]) -> int:
    total = 0
    for part in parts:
        part.tokens = -(-part.size // BYTES_PER_TOKEN)
        total += part.tokens
    return total


def _spread(parts: Sequence[Part], tokens: int, weights: Sequence[int] = ()) -> None:
    """Share `tokens` among the parts by `weights`, or else by their bytes, and lose none to rounding."""
    weights = weights or [part.size + 1 for part in parts]
    whole, so_far, shared_out = sum(weights), 0, 0
    for part, weight in zip(parts, weights, strict=True):
        so_far += weight
        part.tokens, part.measured = tokens * so_far // whole - shared_out, False
        shared_out += part.tokens

"""What each thing in the context cost, in all the turns that carried it, and what the model's output cost.

The cache serves the start of a request, so a turn's uncached tokens are its last ones.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence

import attrs
import msgspec

from mitmcodex.conversation.prices import Rates
from mitmcodex.conversation.request_parts import INSTRUCTIONS, TOOL_OUTPUT, TOOLS
from mitmcodex.usage.entry import Entry, Spot
from mitmcodex.usage.facts import Piece

OUTPUT = "output"
RANKED = (TOOL_OUTPUT, OUTPUT, TOOLS, INSTRUCTIONS)
TYPICAL = Rates(fresh=2e-6, cached=2e-7, cache_write=2e-6, output=14e-6)
"""They place a model with no price in the ranking, and are never shown."""


class Weight(msgspec.Struct, array_like=True, gc=False):
    """All outputs of like commands, or one tool's definition, one block of instructions, or one kind of output."""

    group: str
    family: str
    largest: str
    """The name of the largest of them."""
    spot: Spot
    """Where that first shows."""
    size: int = -1
    is_mixed: bool = False
    """Whether they have several names."""
    turns: int = 0
    """One that has two outputs of a command counts twice."""
    tokens: int = 0
    cost: float | None = None
    """Of the turns that have a price."""
    rank: float = 0.0
    measured: bool = True

    @property
    def name(self) -> str:
        return f"{self.family} ..." if self.is_mixed else self.largest


@attrs.define
class Weights:
    _found: dict[tuple[str, str], Weight] = attrs.field(factory=dict)

    @property
    def all(self) -> list[Weight]:
        return list(self._found.values())

    def merge(self, others: Iterable[Weight]) -> None:
        """Add the weights of other turns. They are not copied, and may change."""
        for other in others:
            weight = self._found.setdefault((other.group, other.family), other)
            if weight is other:
                continue
            weight.is_mixed = weight.is_mixed or other.is_mixed or other.largest != weight.largest
            if other.size > weight.size:
                weight.size, weight.largest, weight.spot = other.size, other.largest, other.spot
            weight.turns += other.turns
            weight.tokens += other.tokens
            weight.rank += other.rank
            weight.measured &= other.measured
            if other.cost is not None:
                weight.cost = (weight.cost or 0.0) + other.cost

    def add(self, piece: Piece, turns: int, dollars: float, first: Entry) -> None:
        """Add what a piece cost in some turns, which all have a price if the first has."""
        key = piece.group, piece.family or piece.name
        weight = self._found.get(key) or self._found.setdefault(key, Weight(*key, piece.name, first.spot))
        weight.is_mixed |= piece.name != weight.largest
        if piece.tokens > weight.size:
            weight.size, weight.largest, weight.spot = piece.tokens, piece.name, first.spot
        weight.turns += turns
        weight.tokens += piece.tokens * turns
        weight.rank += dollars
        weight.measured &= piece.measured
        if first.rates:
            weight.cost = (weight.cost or 0.0) + dollars

    def add_output(self, entry: Entry) -> None:
        if usage := entry.usage:
            reasoning = min(usage.reasoning, usage.output)
            for name, tokens in (("reasoning", reasoning), ("answers and tool calls", usage.output - reasoning)):
                if tokens:
                    self.add(Piece(OUTPUT, name, "", tokens, True), 1, tokens * (entry.rates or TYPICAL).output, entry)

    def tokens_by_group(self) -> dict[str, int]:
        """Total the tokens of each group of the input. Together they are the input of all whole turns."""
        tokens: Counter[str] = Counter()
        for weight in self._found.values():
            tokens[weight.group] += weight.tokens * (weight.group != OUTPUT)
        return dict((+tokens).most_common())

    def costs_by_group(self) -> dict[str, float]:
        costs: dict[str, float] = {}
        for weight in self._found.values():
            if weight.cost:
                costs[weight.group] = costs.get(weight.group, 0.0) + weight.cost
        return {group: round(costs[group], 9) for group in sorted(costs, key=lambda group: -costs[group])}

    def costliest(self, count: int) -> list[Weight]:
        """Return the `count` costliest of each ranked group, all in one order."""
        found: list[Weight] = []
        for group in RANKED:
            own = (weight for weight in self._found.values() if weight.group == group and weight.tokens)
            found += heapq.nlargest(count, own, key=lambda weight: weight.rank)
        return sorted(found, key=lambda weight: -weight.rank)


@attrs.define
class _Held:
    piece: Piece
    since: int
    """The first turn that carried it."""
    surcharge: float = 0.0
    """What it cost beyond the cached rate."""


@attrs.define
class Carried:
    """The pieces in one thread's window. Each is weighed once, as it leaves, so a turn costs only what it changes."""

    weights: Weights
    _held: list[_Held] = attrs.field(factory=list)
    _turns: list[Entry] = attrs.field(factory=list)
    _cached_rates: list[float] = attrs.field(factory=lambda: [0.0])
    """For each count of the first turns, the sum of their cached rates."""

    def follow(self, kept: int, added: Sequence[Piece], billed: Entry | None) -> None:
        if billed and self._turns and bool(billed.rates) != bool(self._turns[-1].rates):
            kept, added = 0, [*(held.piece for held in self._held[:kept]), *added]
        self.release(kept)
        self._held += [_Held(piece, len(self._turns)) for piece in added]
        if not (billed and billed.usage):
            return
        rates, usage = billed.rates or TYPICAL, billed.usage
        self._turns.append(billed)
        self._cached_rates.append(self._cached_rates[-1] + rates.cached)
        uncached, surcharge = usage.input - usage.cached, rates.of_uncached(usage) - rates.cached
        for held in reversed(self._held):
            if uncached <= 0:
                break
            held.surcharge += min(uncached, held.piece.tokens) * surcharge
            uncached -= held.piece.tokens

    def release(self, kept: int = 0) -> None:
        for held in self._held[kept:]:
            if turns := len(self._turns) - held.since:
                cached = held.piece.tokens * (self._cached_rates[-1] - self._cached_rates[held.since])
                self.weights.add(held.piece, turns, cached + held.surcharge, self._turns[held.since])
        del self._held[kept:]

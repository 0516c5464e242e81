"""What each thing in the context cost: its size, times the turns that carried it."""

import heapq
from collections import Counter
from collections.abc import Sequence

import attrs

from mitmcodex.conversation.request_parts import INSTRUCTIONS, TOOL_OUTPUT, TOOLS, Part
from mitmcodex.usage.entry import Entry

RANKED = (TOOL_OUTPUT, TOOLS, INSTRUCTIONS)


@attrs.define
class Weight:
    """All outputs of one command, or one tool's definition, or one block of instructions."""

    group: str
    name: str
    entry: Entry
    """Where the largest of them first shows."""
    size: int = -1
    """Of the largest."""
    turns: int = 0
    """One that has two outputs of a command counts twice."""
    tokens: int = 0
    measured: bool = True


@attrs.define
class Weights:
    _found: dict[tuple[str, str], Weight] = attrs.field(factory=dict)

    def add(self, part: Part, turns: int, first: Entry) -> None:
        key = part.group, part.name
        weight = self._found.get(key) or self._found.setdefault(key, Weight(*key, first))
        if part.tokens > weight.size:
            weight.size, weight.entry = part.tokens, first
        weight.turns += turns
        weight.tokens += part.tokens * turns
        weight.measured &= part.measured

    def by_group(self) -> dict[str, int]:
        """Total the tokens of each group. Together they are the input of all whole turns."""
        tokens: Counter[str] = Counter()
        for weight in self._found.values():
            tokens[weight.group] += weight.tokens
        return dict((+tokens).most_common())

    def costliest(self, group: str, count: int) -> list[Weight]:
        found = (weight for weight in self._found.values() if weight.group == group and weight.tokens)
        return heapq.nlargest(count, found, key=lambda weight: weight.tokens)


@attrs.define
class Carried:
    """The parts in one thread's window. Each is weighed once, as it leaves, so a turn costs only what it changes."""

    weights: Weights
    _parts: list[tuple[Part, int]] = attrs.field(factory=list)
    _turns: list[Entry] = attrs.field(factory=list)

    def follow(self, parts: Sequence[Part], kept: int, counted: Entry | None) -> None:
        self.release(kept)
        self._parts += [(part, len(self._turns)) for part in parts[len(self._parts) :]]
        if counted:
            self._turns.append(counted)

    def release(self, kept: int = 0) -> None:
        for part, since in self._parts[kept:]:
            if turns := len(self._turns) - since:
                self.weights.add(part, turns, self._turns[since])
        del self._parts[kept:]

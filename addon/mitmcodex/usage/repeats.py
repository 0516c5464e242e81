"""A response counts once, though it is in two sources, or a fork has copied it."""

from collections import defaultdict
from operator import attrgetter

import attrs

from mitmcodex.usage.facts import TurnFacts

_COUNTS = attrgetter("input", "cached", "output", "reasoning")
_SAME_START = 10.0
"""Seconds."""


@attrs.define(repr=False)
class Repeats:
    """A response's id alone will not do. Older rollouts have none, and a scrubbed capture or a mock numbers them."""

    count: int = 0
    _file: int = 0
    _copies: set[tuple[object, ...]] = attrs.field(factory=set)
    _first_file: dict[tuple[object, ...], int] = attrs.field(factory=dict)
    _uncounted: dict[str, list[float]] = attrs.field(factory=dict)
    """When each thread's captured turns without counts began. After Esc, a rollout has only its clock to match."""

    def next_file(self) -> None:
        self._file += 1

    def has(self, facts: TurnFacts) -> bool:
        """Whether an earlier turn was the same response. This one is remembered."""
        response_id, counts = facts.response_id, (facts.thread, facts.usage and _COUNTS(facts.usage))
        copy = (*counts, facts.at, facts.turn, response_id)
        found = bool(facts.at) and copy in self._copies
        self._copies.add(copy)
        if facts.usage:
            by_counts = self._first_file.setdefault(counts, self._file)
            by_id = self._first_file.setdefault((*counts, response_id), self._file)
            first = by_id if response_id else by_counts if facts.from_rollout else self._file
            found |= first != self._file
        elif facts.from_rollout:
            found |= any(abs(at - facts.at) < _SAME_START for at in self._uncounted.get(facts.thread, ()))
        else:
            self._uncounted.setdefault(facts.thread, []).append(facts.at)
        self.count += found
        return found


@attrs.define(repr=False)
class ForkCopies:
    """Finds the turns that a fork or a subagent copied, by matching them with those of its parent, which came first.

    The copy ends at the first turn that the parent lacks. Without the parent's rollout, the file's own guess stands.
    """

    _marks: dict[str, set[object]] = attrs.field(factory=lambda: defaultdict(set))
    """Of each thread's turns, its copies included."""
    _with_rollouts: set[str] = attrs.field(factory=set)
    _past_their_copy: set[str] = attrs.field(factory=set)

    def has(self, facts: TurnFacts) -> bool:
        mark = _COUNTS(facts.usage) if facts.usage else facts.context and (facts.context.items, facts.context.last_item)
        thread, parent = facts.thread, facts.described.parent
        self._marks[thread].add(mark)
        if facts.from_rollout:
            self._with_rollouts.add(thread)
        if facts.origin == "own" or thread in self._past_their_copy or thread == parent:
            return False
        is_guessed = facts.origin == "likely a copy" and not (parent in self._with_rollouts and facts.usage)
        if mark in self._marks.get(parent, ()) or is_guessed:
            return True
        self._past_their_copy.add(thread)
        return False

"""A response counts once, though it is in two sources, or a fork has copied it."""

from collections import defaultdict
from operator import attrgetter

import attrs

from mitmcodex.usage.entry import Entry
from mitmcodex.usage.facts import TurnFacts

_COUNTS = attrgetter("input", "cached", "output", "reasoning")
_SAME_START = 10.0
"""Seconds."""


@attrs.define(repr=False)
class Repeats:
    """A response's id alone will not do. Older rollouts have none, and a scrubbed capture or a mock numbers them."""

    count: int = 0
    _file: int = 0
    _copies: dict[tuple[object, ...], Entry] = attrs.field(factory=dict)
    _firsts: dict[tuple[object, ...], tuple[int, Entry]] = attrs.field(factory=dict)
    """Each with its file."""
    _uncounted: dict[str, list[Entry]] = attrs.field(factory=dict)
    """Each thread's captured turns without counts. After Esc, a rollout has only its clock to match."""

    def next_file(self) -> None:
        self._file += 1

    def first_of(self, entry: Entry) -> Entry | None:
        """Return the earlier turn that was the same response, if any. This one is remembered."""
        facts = entry.facts
        response_id, counts = facts.response_id, (facts.thread, facts.usage and _COUNTS(facts.usage))
        found = self._copies.setdefault((counts, facts.at, facts.turn, response_id), entry) if facts.at else entry
        if facts.usage:
            own = self._file, entry
            by_counts, by_id = self._firsts.setdefault(counts, own), self._firsts.setdefault((counts, response_id), own)
            file, first = by_id if response_id else by_counts if facts.from_rollout else own
            found = found if file == self._file else first
        elif facts.from_rollout:
            earlier = self._uncounted.get(facts.thread, ())
            found = next((each for each in earlier if abs(each.facts.at - facts.at) < _SAME_START), found)
        else:
            self._uncounted.setdefault(facts.thread, []).append(entry)
        self.count += found is not entry
        return None if found is entry else found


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
        mark = _COUNTS(facts.usage) if facts.usage else facts.mark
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

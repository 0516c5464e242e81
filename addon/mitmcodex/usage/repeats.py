"""A response that is in two sources counts once.

Its id alone will not do. Older rollouts have none, and a scrubbed capture or a mock numbers them from 1.
"""

from operator import attrgetter

import attrs

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.usage.entry import Entry

_COUNTS = attrgetter("input", "cached", "output", "reasoning")
_SAME_START = 10.0
"""Seconds."""


@attrs.define(repr=False)
class Repeats:
    count: int = 0
    _file: int = 0
    _copies: set[tuple[object, ...]] = attrs.field(factory=set)
    _first_file: dict[tuple[object, ...], int] = attrs.field(factory=dict)
    _uncounted: dict[str, list[float]] = attrs.field(factory=dict)
    """When each thread's captured turns without counts began. After Esc, a rollout has only its clock to match."""

    def next_file(self) -> None:
        self._file += 1

    def has(self, turn: CapturedTurn, entry: Entry) -> bool:
        """Whether an earlier turn was the same response. This one is remembered."""
        response_id, counts = turn.meta.response_id, (entry.thread, entry.usage and _COUNTS(entry.usage))
        copy = (*counts, entry.at, entry.turn, response_id)
        found = bool(entry.at) and copy in self._copies
        self._copies.add(copy)
        if entry.usage:
            by_counts = self._first_file.setdefault(counts, self._file)
            by_id = self._first_file.setdefault((*counts, response_id), self._file)
            first = by_id if response_id else by_counts if turn.from_rollout else self._file
            found |= first != self._file
        elif turn.from_rollout:
            found |= any(abs(at - entry.at) < _SAME_START for at in self._uncounted.get(entry.thread, ()))
        else:
            self._uncounted.setdefault(entry.thread, []).append(entry.at)
        self.count += found
        return found

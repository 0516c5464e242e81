"""What a fork's or a subagent's own file shows about the copy of its parent's lines that it may start with.

Nothing marks where the copy ends, and Codex may give it new times. Where the file leaves a doubt, `usage/repeats.py`
settles it by matching the parent.
"""

import re
from typing import Any, Literal

import attrs

from mitmcodex.captures.record import Origin
from mitmcodex.captures.rollouts.lines import RolloutLine
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.protocol.quota import number

_TIMED_ID = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-7[0-9a-f]{3}-").match
_SAME_MOMENT = 60.0
_COPYING_SECONDS, _BETWEEN_COPIED_LINES = 1.0, 0.1
"""A copy most often lasts that long, and then until the first pause."""


def parent_in(session: dict[str, Any]) -> str:
    """Return the thread that a `session_meta` names as its parent, in any version's way."""
    spawn = as_object(as_object(as_object(session.get("source")).get("subagent")).get("thread_spawn"))
    return as_text(session.get("parent_thread_id") or spawn.get("parent_thread_id") or session.get("forked_from_id"))


@attrs.define
class CopyClues:
    parent: str = ""
    may_copy: bool = False
    _own_from: float = 0.0
    """The first line of the thread's own, if the file says so."""
    _started_at: float = 0.0
    _made_at: float = 0.0
    """The time in the thread's id, if it has one."""
    _prompted_at: float = 0.0
    """The time in the id of the prompt at hand."""
    _burst_until: float = 0.0
    _has_parents_start: bool = False

    @classmethod
    def of(cls, session: dict[str, Any], at: float) -> "CopyClues":
        parent, made_at = parent_in(session), _time_in(session.get("id"))
        return cls(
            parent,
            may_copy=bool(parent) and not session.get("history_base"),
            own_from=number(session.get("subagent_history_start_ordinal")) or 0,
            started_at=at,
            made_at=made_at if abs(made_at - at) < _SAME_MOMENT else 0.0,
            burst_until=at + _COPYING_SECONDS,
        )

    @property
    def is_settled(self) -> bool:
        """Whether the session's first line is all that it takes to judge each later response."""
        return bool(self._own_from) or not self.may_copy

    def take_other_start(self, thread: str) -> None:
        """Note another thread's `session_meta`, which only a copy brings."""
        self.parent, self.may_copy, self._has_parents_start = self.parent or thread, True, True

    def take_prompt(self, turn_id: object) -> None:
        self._prompted_at = _time_in(turn_id)

    def take_line(self, line: RolloutLine) -> None:
        """Note a line for as long as the thread `may_copy`."""
        if (at := line.at) < self._burst_until:
            self._burst_until = max(self._burst_until, at + _BETWEEN_COPIED_LINES)

    def origin(self, line: RolloutLine) -> Origin | Literal["copy"]:
        """Judge the response that starts at this line."""
        if self._own_from:
            return "own" if line.ordinal >= self._own_from else "copy"
        if not self.may_copy:
            return "own"
        at = line.at
        if at and at < self._started_at - _SAME_MOMENT:
            return "copy"
        is_in_burst = bool(at) and at < self._burst_until
        if not (self._made_at and self._prompted_at):
            return "likely a copy" if is_in_burst else "likely own"
        if self._prompted_at >= self._made_at:
            self.may_copy = False
            return "own"
        return "copy" if is_in_burst or self._has_parents_start else "likely a copy"


def _time_in(written: object) -> float:
    """Return the Unix seconds in one of Codex's ids, which are version 7 UUIDs, or 0."""
    found = _TIMED_ID(as_text(written))
    return int(found[1] + found[2], 16) / 1000 if found else 0.0

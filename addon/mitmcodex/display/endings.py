"""Find the actions whose endings a turn brings: in its new outputs, in a plugin's denial, or in a rollout's notes."""

from collections.abc import Iterable, Iterator, Sequence

import attrs

from mitmcodex.actions import executions, outputs
from mitmcodex.actions.action import Action
from mitmcodex.actions.executions import Execution
from mitmcodex.actions.tracker import Entry, Tracker, answered_from, find
from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.protocol.items import Item, first_unanswered


@attrs.frozen
class Endings:
    answered: Sequence[Action] = ()
    denied: Sequence[Action] = ()
    """Those in the turn's own answer that a plugin kept from Codex."""
    has_failure: bool = False

    @classmethod
    def of(
        cls, meta: TurnMetadata, items: Sequence[Item], reply: Sequence[Item] = (), noted: Sequence[Execution] = ()
    ) -> "Endings":
        """Read a turn's new outputs and their calls. `reply` matters only if the turn was denied."""
        if meta.prewarm:
            return cls()
        start = new_from(meta, items)
        answered = answered_from(items, start, noted)
        denied = find(reply[meta.delivered_items :]) if meta.outcome == "denied" else []
        # An output whose call is missing, or far back, still has its wrapping.
        results = (result for item in items[start:] if item.is_tool_output for result in outputs.results_of(item))
        has_failure = bool(denied) or _any_failed(answered) or any(result.status == "failed" for result in results)
        return cls(answered, denied, has_failure)

    @classmethod
    def in_turn(cls, turn: CapturedTurn, noted: Sequence[Execution] = ()) -> "Endings":
        return cls.of(turn.meta, turn.request.items, turn.reply.items if turn.meta.outcome == "denied" else (), noted)


def new_from(meta: TurnMetadata, items: Sequence[Item]) -> int:
    """Return the index of the first new item, also where a plugin or an edit has added or removed items."""
    unanswered = first_unanswered(items)
    return max(unanswered, len(items) - meta.new_items) if len(items) == meta.items else unanswered


def with_endings(turns: Iterable[CapturedTurn]) -> Iterator[tuple[CapturedTurn, Endings | None]]:
    """Pair each turn with its endings, where Codex's rollout has notes on them. Any other turn gets None.

    What ended after a rollout's last turn counts for that turn, so each is held until the next has been read.
    """
    rollout: _Rollout | None = None
    noted: dict[str, list[Execution]] = {}  # by thread: what a conversation's rollout adds to its last recorded turn
    try:
        for turn in turns:
            if rollout and turn.from_rollout and turn.meta.thread == rollout.turn.meta.thread:
                yield rollout.advance(turn)
                continue
            if ended := rollout:
                rollout = None
                yield ended.last()
            if turn.from_rollout:
                rollout = _Rollout(turn, Endings.in_turn(turn))
            elif turn.is_whole and not turn.resent:
                before, noted[turn.meta.thread] = noted.get(turn.meta.thread), executions.read(turn.executions)
                yield turn, Endings.in_turn(turn, before) if before else None
            else:
                yield turn, None
    except Exception:  # a damaged file still gives all that was read
        if rollout:
            yield rollout.last()
        raise
    if rollout:
        yield rollout.last()


@attrs.define
class _Rollout:
    turn: CapturedTurn
    endings: Endings
    _tracker: Tracker = attrs.field(factory=Tracker)

    def advance(self, following: CapturedTurn) -> tuple[CapturedTurn, Endings]:
        held, ended = (self.turn, self.endings), self._ended_since()
        self.turn, self.endings = following, Endings(ended, has_failure=_any_failed(ended))
        return held

    def last(self) -> tuple[CapturedTurn, Endings]:
        failed = [action for action in self._ended_since() if action.status == "failed"]
        return self.turn, Endings([*self.endings.answered, *failed], (), self.endings.has_failure or bool(failed))

    def _ended_since(self) -> list[Action]:
        """Take in the held turn's calls, and return the actions that were heard of before the next turn."""
        tracker, turn, entries = self._tracker, self.turn, list[Entry]()
        for item in turn.reply.items:
            tracker.take(item)
        for execution in executions.read(turn.executions):
            entries += tracker.note(execution)
        for item in turn.later_outputs:
            entries += tracker.take(item)
        return [entry.action for entry in dict.fromkeys(entries)]


def _any_failed(actions: Iterable[Action]) -> bool:
    return any(action.status == "failed" for action in actions)

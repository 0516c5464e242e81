"""Subagents' answers reach their parent between the same two turns as in the cassette, however fast the replay is.

A cassette has no times, but the parent's history shows where each answer came. So the answer waits until the parent's
turn before it has given its output, and that turn's ending waits for the answer.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Sequence

import attrs

from mitmcodex.playback.recorded import RecordedTurn
from mitmcodex.playback.subagents import MESSAGE, Report
from mitmcodex.protocol import events
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.items import COMPACTIONS

type _Entries = tuple[str, ...]

_SETTLING = 0.5
"""Seconds for Codex to take in what one thread was sent. Nothing on the wire says that it has."""


@attrs.define(eq=False, repr=False)
class Ordering:
    recorded: Sequence[RecordedTurn]
    _due_after: dict[_Entries, list[Report]] = attrs.field(factory=dict, init=False)
    _overtaken: set[_Entries] = attrs.field(factory=set, init=False)
    """Turns in which answers came before the parent's own. Codex then asks again, with no prompt or tool output."""
    _last_of_thread: dict[str, _Entries] = attrs.field(factory=dict, init=False)
    _played: set[_Entries] = attrs.field(factory=set, init=False)
    _allowed: Counter[Report] = attrs.field(factory=Counter, init=False)
    _delivered: Counter[Report] = attrs.field(factory=Counter, init=False)
    _is_abandoned: bool = attrs.field(default=False, init=False)
    _changed: asyncio.Event = attrs.field(factory=asyncio.Event, init=False)

    def __attrs_post_init__(self) -> None:
        turns = [turn for turn in self.recorded if turn.route.is_turn]
        self._last_of_thread = {turn.thread: turn.key.entries for turn in turns}
        asked, answers = {turn.key.entries for turn in turns}, [turn.report for turn in turns if turn.report]
        for turn in (turn for turn in turns if turn.heard):
            entries = turn.key.entries
            known = next((size for size in range(len(entries) - 1, 0, -1) if entries[:size] in asked), 0)
            kinds = [entry.partition(":")[0] for entry in entries[known:]]
            if known and (count := kinds.count(MESSAGE)) and COMPACTIONS.isdisjoint(kinds):
                if due := [answer for heard in turn.heard[-count:] if (answer := _quoted_in(heard, answers))]:
                    self._due_after[entries[:known]] = due
                    if set(kinds) <= {"assistant", MESSAGE}:
                        self._overtaken.add(entries[:known])

    def abandon(self) -> None:
        """Stop all waiting. Once the run has left the cassette, an awaited turn may never come."""
        self._is_abandoned = True
        self._changed.set()

    def pause_in(self, turn: RecordedTurn, stream: Sequence[Event]) -> int:
        """Return the index of the event before which `at_pause` is due. As a rule that is the ending."""
        kinds = (events.ITEM_ADDED,) if turn.key.entries in self._overtaken else events.TERMINAL
        return next((place for place, event in enumerate(stream) if event.type in kinds), len(stream))

    async def before_output(self, turn: RecordedTurn, timeout: float) -> None:
        if not (report := turn.report):
            return
        if any(report in due for due in self._due_after.values()):
            await self._until(lambda: self._allowed[report] > self._delivered[report], timeout)
            self._delivered[report] += 1
            self._changed.set()
        elif last := self._last_of_thread.get(turn.parent_thread):
            if not any(heard.author == report.author for other in self.recorded for heard in other.heard):
                await self._until(lambda: last in self._played, timeout)  # the parent ended without it

    async def at_pause(self, turn: RecordedTurn, timeout: float) -> None:
        due = self._due_after.get(turn.key.entries, [])
        for report in due:
            await self._let_through(report, timeout)
        if due and not self._is_abandoned:
            await asyncio.sleep(_SETTLING)
        self._played.add(turn.key.entries)
        self._changed.set()

    async def _let_through(self, report: Report, timeout: float) -> None:
        await asyncio.sleep(0 if self._is_abandoned else _SETTLING)
        self._allowed[report] += 1
        self._changed.set()
        await self._until(lambda: self._delivered[report] >= self._allowed[report], timeout)

    async def _until(self, is_met: Callable[[], bool], timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not (self._is_abandoned or is_met()):
                    self._changed.clear()
                    await self._changed.wait()


def _quoted_in(heard: Report, answers: list[Report]) -> Report | None:
    """Find the subagent's answer that a message quotes, after the heading that Codex adds."""
    quoted = (each for each in answers if each.author == heard.author and heard.text.endswith(f"\n{each.text}"))
    return max(quoted, key=lambda each: len(each.text), default=None)

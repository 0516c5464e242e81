"""A subagent's answer is held until its parent waits for it, so that it never comes sooner than it was recorded."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Sequence

import attrs

from mitmcodex.playback import subagents
from mitmcodex.playback.recorded import RecordedTurn
from mitmcodex.playback.subagents import Report
from mitmcodex.protocol.items import Item


@attrs.define(eq=False, repr=False)
class Ordering:
    recorded: Sequence[RecordedTurn]
    _quoted: dict[Item, Report] = attrs.field(factory=dict, init=False)
    """The subagent's answer behind each message that a parent got."""
    _last_of_thread: dict[str, RecordedTurn] = attrs.field(factory=dict, init=False)
    _played: set[RecordedTurn] = attrs.field(factory=set, init=False)
    _asked_for: set[object] = attrs.field(factory=set, init=False)
    _allowed: Counter[Report] = attrs.field(factory=Counter, init=False)
    _is_abandoned: bool = attrs.field(default=False, init=False)
    _changed: asyncio.Event = attrs.field(factory=asyncio.Event, init=False)

    def __attrs_post_init__(self) -> None:
        turns = [turn for turn in self.recorded if turn.route.is_turn]
        self._last_of_thread = {turn.thread: turn for turn in turns}
        answers = [turn.report for turn in turns if turn.report]
        mail = {item for turn in turns for items in turn.history.mail.values() for item in items}
        self._quoted = {item: answer for item in mail if (answer := _quoted_in(item, answers))}

    def abandon(self) -> None:
        """Stop all waiting. Once the run has left the cassette, an awaited turn may never come."""
        self._is_abandoned = True
        self._changed.set()

    def release(self, message: Item, occasion: object) -> None:
        """Let the subagent behind a recorded message answer. It counts once for each `occasion`."""
        if (report := self._quoted.get(message)) and occasion not in self._asked_for:
            self._asked_for.add(occasion)
            self._allowed[report] += 1
            self._changed.set()

    def note_played(self, turn: RecordedTurn) -> None:
        self._played.add(turn)
        self._changed.set()

    async def before_output(self, turn: RecordedTurn, timeout: float) -> None:
        if not (report := turn.report):
            return
        if report in self._quoted.values():
            await self._until(lambda: self._allowed[report] > 0, timeout)
            self._allowed[report] = max(0, self._allowed[report] - 1)
        elif last := self._last_of_thread.get(turn.parent_thread):
            if not any(report.author in other.history.mail for other in self.recorded):
                await self._until(lambda: last in self._played, timeout)  # the parent ended without it

    async def _until(self, is_met: Callable[[], bool], timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not (self._is_abandoned or is_met()):
                    self._changed.clear()
                    await self._changed.wait()


def _quoted_in(message: Item, answers: list[Report]) -> Report | None:
    """Find the subagent's answer that a message quotes, after the heading that Codex adds."""
    author, text = subagents.author(message), message.text
    quoted = (each for each in answers if each.author == author and text.endswith(f"\n{each.text}"))
    return max(quoted, key=lambda each: len(each.text), default=None)

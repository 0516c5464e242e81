"""An upstream that answers from a capture, and from nothing else.

`choosing` decides what a request gets. Here a recorded response is reworded for the live run, and is played.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import attrs

from mitmcodex.channel.events import Drift
from mitmcodex.conversation.rewording import reword
from mitmcodex.pipeline.answer import Answer, Download
from mitmcodex.playback import misses, subagents, timing, waiting
from mitmcodex.playback.carrying import Translation
from mitmcodex.playback.choosing import DEFAULT_LIMIT, Choice, Chooser, Miss
from mitmcodex.playback.finding import Finder
from mitmcodex.playback.matching import Matcher
from mitmcodex.playback.ordering import Ordering
from mitmcodex.playback.recorded import RecordedTurn
from mitmcodex.protocol import errors, events, routes, sse, workspaces
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.headers import JSON
from mitmcodex.protocol.jsontext import as_object
from mitmcodex.protocol.request import Request

_LISTED = 20
_SOCKET_ONLY = events.interrupt_accepted("").type


@attrs.define(eq=False, repr=False)
class Playback:
    matcher: Matcher
    recorded: Sequence[RecordedTurn]
    speed: float | None = None
    """How many times as fast as they were recorded the events come. None sends them at once."""
    timeout: float = 300.0
    """The longest stall."""
    advice: str = "Record it again."
    patience: float = 10.0
    """Seconds to wait for the client to stop a response that it stopped in the capture."""
    limit: float = DEFAULT_LIMIT
    """Seconds to wait for a command, a script or a subagent that had ended in the capture."""
    on_miss: Callable[[str], None] = lambda message: None
    on_drift: Callable[[Drift], None] = lambda drift: None
    drift: list[Drift] = attrs.field(factory=list, init=False)
    _drifted: set[tuple[object, ...]] = attrs.field(factory=set, init=False)
    _used: set[RecordedTurn] = attrs.field(factory=set, init=False)
    _passed: set[RecordedTurn] = attrs.field(factory=set, init=False)
    _chooser: Chooser = attrs.field(init=False)
    _ordering: Ordering = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self._ordering = Ordering(self.recorded)
        self._chooser = Chooser(Finder(self.matcher, self.recorded), self._used)

    @property
    def turns(self) -> list[RecordedTurn]:
        return [turn for turn in self.recorded if turn.route.is_turn]

    def summary(self, missed: list[str]) -> Iterator[str]:
        total = len(self.turns)
        unused = [f"{turn.name} ({misses.last_entry(turn.key)})" for turn in self.turns if turn not in self._used]
        counts = f"{total - len(unused)} of {total} turns used, {len(unused)} unused, {len(missed)} missed"
        passed = f". {len(self._passed)} only waited, and could be passed over" if self._passed else ""
        yield f"mitmcodex replay: {counts}{passed}"
        for label, lines in (("missed", missed), ("unused", unused)):
            yield from (f"  {label}: {line}" for line in lines[:_LISTED])
            if len(lines) > _LISTED:
                yield f"  {label}: {len(lines) - _LISTED} more"

    def holds(self, request: Request) -> bool:
        """Whether a recorded turn matches the request. If none does, the caller sends it to the backend."""
        try:
            self._choose(request)
        except Miss:
            self._ordering.abandon()
            return False
        return True

    async def respond(self, request: Request, credentials: Credentials) -> Answer:
        if (choice := self._take(request)) is None:
            return Answer.of(waiting.response_of())
        fit, turn = choice.fit, choice.fit.turn
        if choice.wait:
            call = self._chooser.clock.start(request.thread, choice.wait, self._chooser.limit_of(choice.wait))
            self._release(choice)
            return Answer.of(waiting.response_of(call))
        if turn.status != 200:
            raise errors.from_response(turn.status, turn.headers, turn.body)
        stream = waiting.with_ending(waiting.without_items(sse.decode(turn.body), choice.dropped), _unspent)
        if choice.asks_again:
            stream = waiting.with_ending(stream, lambda response: response | {"end_turn": False})
        hasty = timing.hasty_scripts(fit, self._chooser.finder)
        if translation := Translation.of(fit.pairings, turn.said, timing.ended_sessions(fit), hasty):
            stream = reword(stream, translation)
        return Answer(turn.headers, self._play(choice, stream))

    async def fetch(self, request: Request, credentials: Credentials) -> Download:
        """Answer a sibling call. Only a route with text can miss, since Codex asks the others at any time."""
        route = request.route
        if route.name == workspaces.ROUTE:  # a recorded answer would name the workspace of whoever recorded it
            return Download.of(200, JSON, workspaces.listing(credentials.headers.get("chatgpt-account-id", "")))
        if route.carries_text or self._chooser.finder.on_route(route):
            choice = self._take(request if route.carries_text else Request(route=route))
            assert choice
            return Download.of(choice.fit.turn.status, choice.fit.turn.headers, choice.fit.turn.body)
        if route.name == routes.MODELS:
            return Download.of(200, JSON, b'{"models":[]}')  # Codex then uses the list that it was built with
        return Download.of(404, JSON, errors.failure(404, "not_recorded", "this route was not recorded.").as_body())

    def _choose(self, request: Request) -> Choice | None:
        self._chooser.limit, self._chooser.patience = self.limit, self.patience
        return self._chooser.choose(request)

    def _take(self, request: Request) -> Choice | None:
        """Choose what a request gets, and note the turns that this uses and the outputs that have drifted."""
        try:
            choice = self._choose(request)
        except Miss as miss:
            raise self._miss(f"{miss}\n{self.advice}") from None
        if choice is None:
            return None
        self._used.update(choice.passed)
        self._passed.update(choice.passed)
        if choice.wait is None:
            self._used.add(choice.fit.turn)
            self._chooser.note_given(request, choice.fit)
            for outcome in (outcome for outcome in choice.fit.outcomes if outcome.has_drifted):
                if (seen := (outcome.live.call.call_id, *outcome.texts)) not in self._drifted:
                    self._drifted.add(seen)
                    self.drift.append(drift := misses.drift_of(outcome))
                    self.on_drift(drift)
        return choice

    def _release(self, choice: Choice) -> None:
        """Let the subagent answer that Codex is about to wait for."""
        if message := choice.awaited:
            live, author = choice.fit.pairing.live, subagents.author(message)
            self._ordering.release(message, (live.request.thread, message, len(live.mail.get(author, ()))))

    async def _play(self, choice: Choice, stream: list[Event]) -> AsyncGenerator[list[Event]]:
        started, turn = time.monotonic(), choice.fit.turn
        await self._ordering.before_output(turn, self.timeout)
        ending = next((place for place, event in enumerate(stream) if event.type in events.TERMINAL), len(stream))
        async for batch in self._paced(turn, stream[:ending], 0, started):
            yield batch
        self._release(choice)  # nothing is read after the ending
        self._ordering.note_played(turn)
        async for batch in self._paced(turn, stream, ending, started):
            yield batch
        if turn.stall:
            await asyncio.sleep(seconds := min(turn.stall / (self.speed or 1), self.timeout))
            raise errors.failure(504, "upstream_timeout", f"the backend sent nothing for {seconds:g} s.")
        if turn.stopped:  # the client's interrupt or hang-up cancels this wait
            await asyncio.sleep(self.patience)
            raise self._miss(
                f"{turn.name} was recorded with the client steering or stopping it here, and this client did neither "
                f"in {self.patience:g} s (codex_replay_wait). If that was an accident, record it afresh."
            )

    async def _paced(
        self, turn: RecordedTurn, stream: list[Event], start: int, started: float
    ) -> AsyncIterator[list[Event]]:
        skipped = {_SOCKET_ONLY, *(events.TERMINAL if turn.stopped else ())}
        steps = turn.pacing if self.speed and turn.pacing else [(0, 0)]
        for (milliseconds, first), (_, last) in pairwise([*steps, (0, len(stream))]):
            if part := stream[max(first, start) : last]:
                if milliseconds:
                    await asyncio.sleep(started + milliseconds / 1000 / (self.speed or 1) - time.monotonic())
                if batch := [event for event in part if event.type not in skipped]:
                    yield batch

    def _miss(self, message: str) -> Failure:
        self._ordering.abandon()
        self.on_miss(message)
        return errors.stop(f"replay miss: {message}")


def _unspent(response: dict[str, Any]) -> dict[str, Any]:
    """Zero a response's token counts, since nothing was spent. The total stays, because Codex compacts by it."""
    if not (usage := as_object(response.get("usage"))):
        return response
    return response | {"usage": _zeroed(usage) | {"total_tokens": usage.get("total_tokens", 0)}}


def _zeroed(counts: dict[str, Any]) -> dict[str, Any]:
    """Keep the details' keys, since a client that read them in the recorded run reads them again."""
    return {
        key: _zeroed(value) if isinstance(value, dict) else 0 if isinstance(value, int | float) else value
        for key, value in counts.items()
    }

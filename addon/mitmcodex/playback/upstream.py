"""An upstream that answers from a capture, and from nothing else.

Recorded turns are indexed by their `MatchKey`, and a live request is looked up by its own. Failing that, each is tried
with its fakes as wildcards. The answer is reworded for the live run's folders and ids. A miss shows the nearest turn.
"""

import asyncio
import difflib
import functools
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from itertools import pairwise

import attrs

from mitmcodex.conversation.rewording import reword
from mitmcodex.conversation.sameness import shared_start
from mitmcodex.display.diff import text_diff
from mitmcodex.pipeline.answer import Answer, Download
from mitmcodex.playback.matching import Matcher, MatchKey, Translation, background, without_open_outputs
from mitmcodex.playback.ordering import Ordering
from mitmcodex.playback.recorded import RecordedTurn
from mitmcodex.protocol import errors, events, routes, sse, workspaces
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.headers import JSON
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route
from mitmcodex.protocol.text import one_line
from mitmcodex.secrets.fakes import FAKE_MARK
from mitmcodex.secrets.patterns import masked
from mitmcodex.secrets.restoring import originals
from mitmcodex.secrets.scrubber import blurred

_LISTED = 20
_SOCKET_ONLY = events.interrupt_accepted("").type

type _Index = dict[tuple[str, ...], list[RecordedTurn]]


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
    on_miss: Callable[[str], None] = lambda message: None
    _used: set[RecordedTurn] = attrs.field(factory=set, init=False)
    _by_route: dict[tuple[str, str], _Index] = attrs.field(init=False)
    _ordering: Ordering = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self._ordering = Ordering(self.recorded)
        self._by_route = defaultdict(dict)
        for turn in self.recorded:
            self._by_route[_route_key(turn.route)].setdefault(turn.key.entries, []).append(turn)

    @property
    def turns(self) -> list[RecordedTurn]:
        return [turn for turn in self.recorded if turn.route.is_turn]

    def summary(self, misses: list[str]) -> Iterator[str]:
        total = len(self.turns)
        unused = [f"{turn.name} ({self._ending(turn.key)})" for turn in self.turns if turn not in self._used]
        used = total - len(unused)
        yield f"mitmcodex replay: {used} of {total} turns used, {len(unused)} unused, {len(misses)} missed"
        for label, lines in (("missed", misses), ("unused", unused)):
            yield from (f"  {label}: {line}" for line in lines[:_LISTED])
            if len(lines) > _LISTED:
                yield f"  {label}: {len(lines) - _LISTED} more"

    def holds(self, request: Request) -> bool:
        """Whether a recorded turn matches the request. If none does, the caller sends it to the backend."""
        if not (matches := self._matches(request, self.matcher.key(request))):
            self._ordering.abandon()
        return bool(matches)

    async def respond(self, request: Request, credentials: Credentials) -> Answer:
        key = self.matcher.key(request)
        turn = self._find(request, key)
        if turn.status != 200:
            raise errors.from_response(turn.status, turn.headers, turn.body)
        stream = sse.decode(turn.body)
        if translation := Translation.between(turn.key, key):
            stream = reword(stream, translation)
        return Answer(turn.headers, self._play(turn, stream))

    async def fetch(self, request: Request, credentials: Credentials) -> Download:
        """Answer a sibling call. Only a route with text can miss, since Codex asks the others at any time."""
        route = request.route
        if route.name == workspaces.ROUTE:  # a recorded answer would name the workspace of whoever recorded it
            return Download.of(200, JSON, workspaces.listing(credentials.headers.get("chatgpt-account-id", "")))
        if route.carries_text or self._by_route.get(_route_key(route)):
            turn = self._find(request, self.matcher.key(request) if route.carries_text else MatchKey(()))
            return Download.of(turn.status, turn.headers, turn.body)
        if route.name == routes.MODELS:
            return Download.of(200, JSON, b'{"models":[]}')  # Codex then uses the list that it was built with
        return Download.of(404, JSON, errors.failure(404, "not_recorded", "this route was not recorded.").as_body())

    def _find(self, request: Request, key: MatchKey) -> RecordedTurn:
        """Pick a request's recorded turn. Equal requests get theirs in order, and then the last one again."""
        if not (equal := self._matches(request, key)):
            recorded = self._by_route.get(_route_key(request.route), {})
            raise self._miss(self._explain(request.route, key, [turns[0] for turns in recorded.values()]))
        equal = _nearest(request, [turn for turn in equal if turn.model in ("", request.model)] or equal)
        turn = next((turn for turn in equal if turn not in self._used), equal[-1])
        self._used.add(turn)
        return turn

    def _matches(self, request: Request, key: MatchKey) -> list[RecordedTurn]:
        recorded = self._by_route.get(_route_key(request.route), {})
        return recorded.get(key.entries) or list(self._nearly_equal(request, key, recorded))

    def _nearly_equal(self, request: Request, key: MatchKey, recorded: _Index) -> Iterator[RecordedTurn]:
        """Yield turns that match once fakes, missing outputs and the recorded run's date are allowed for."""
        on_days = {days: self.matcher.key(request, days) for days in {t[0].key.days for t in recorded.values()}}
        for entries, turns in recorded.items():
            lives = (without_open_outputs(entries, live.entries) for live in (key, on_days[turns[0].key.days]))
            if any(originals(entries, live) is not None for live in lives):
                yield from turns

    async def _play(self, turn: RecordedTurn, stream: list[Event]) -> AsyncGenerator[list[Event]]:
        started, pause = time.monotonic(), self._ordering.pause_in(turn, stream)
        await self._ordering.before_output(turn, self.timeout)
        async for batch in self._paced(turn, stream[:pause], 0, started):
            yield batch
        await self._ordering.at_pause(turn, self.timeout)
        async for batch in self._paced(turn, stream, pause, started):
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

    def _explain(self, route: Route, key: MatchKey, candidates: list[RecordedTurn]) -> str:
        if not candidates:
            return f"the capture has no request to {one_line(route.name)}. {self.advice}"
        is_scrubbed = any(FAKE_MARK in entry.lower() for entry in {e for turn in candidates for e in turn.key.entries})
        shown = functools.cache(blurred if is_scrubbed else masked)  # what a fake stands for did not cause the miss
        sides = {
            turn: [list(map(shown, each)) for each in (entries, without_open_outputs(entries, key.entries))]
            for turn in candidates
            for entries in [turn.key.entries]
        }
        shared = {turn: shared_start(recorded, live) for turn, (recorded, live) in sides.items()}
        most = max(shared.values())

        def nearness(turn: RecordedTurn) -> tuple[float, int, bool]:
            old, new = ("\n".join(entries[most:])[:2000] for entries in sides[turn])
            gap = abs(len(sides[turn][0]) - len(sides[turn][1]))
            return -gap, round(100 * difflib.SequenceMatcher(None, old, new).quick_ratio()), turn not in self._used

        nearest = max((turn for turn in candidates if shared[turn] == most), key=nearness)
        recorded, live = map("\n".join, sides[nearest])
        return (
            f"no recorded turn matches the request that ends in ({self._ending(key)}).\n"
            f"The nearest is {nearest.name}:\n{text_diff(recorded, live, ('recorded', 'live'))}\n"
            f"If that may differ, add a codex_replay_ignore pattern. {self.advice}"
        )

    def _ending(self, key: MatchKey) -> str:
        return one_line(masked(key.entries[-1]), 80) if key.entries else "nothing"

    def _miss(self, message: str) -> Failure:
        self._ordering.abandon()
        self.on_miss(message)
        return errors.stop(f"replay miss: {message}")


def _nearest(request: Request, equal: list[RecordedTurn]) -> list[RecordedTurn]:
    """Return the turns that differ least from the request in what matching ignores."""
    if not equal[1:]:
        return equal
    live = background(request)
    distances = {turn: len(background(turn.opening) ^ live) for turn in equal if turn.opening}
    least = min(distances.values(), default=0)
    return [turn for turn in equal if distances.get(turn, least) == least]


def _route_key(route: Route) -> tuple[str, str]:
    return route.method, route.name or route.target.partition("?")[0]

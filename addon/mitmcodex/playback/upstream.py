"""An upstream that answers from a recording, and from nothing else."""

import asyncio
import difflib
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from itertools import pairwise

import attrs

from mitmcodex.conversation.rewording import reword
from mitmcodex.display.text_diff import shared_start, text_diff
from mitmcodex.playback.matching import Gist, Matcher, Translation, originals
from mitmcodex.protocol import errors, events, routes, sse, workspaces
from mitmcodex.protocol.answer import Answer, Download
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route
from mitmcodex.protocol.text import one_line

_JSON = {"content-type": "application/json"}
_SOCKET_ONLY = events.interrupt_accepted("").type


@attrs.frozen(eq=False, kw_only=True, repr=False)
class Take:
    """One recorded request and its response."""

    name: str
    route: Route
    model: str
    gist: Gist
    status: int
    headers: Headers
    body: bytes
    stopped: bool = False
    """Whether the client ended the response, by steering or by hanging up."""
    pacing: Sequence[tuple[int, int]] = ()


type _Index = dict[tuple[str, ...], list[Take]]


@attrs.define(eq=False, repr=False)
class Recording:
    matcher: Matcher
    takes: Sequence[Take]
    paced: bool = False
    patience: float = 10.0
    """Seconds to wait for the client to stop a response that it stopped in the recording."""
    on_miss: Callable[[str], None] = lambda message: None
    mask: Callable[[str], str] = lambda text: text
    """Takes secrets out of what a miss quotes."""
    _used: set[Take] = attrs.field(factory=set, init=False)
    _by_route: dict[tuple[str, str], _Index] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self._by_route = defaultdict(dict)
        for take in self.takes:
            self._by_route[_key(take.route)].setdefault(take.gist.entries, []).append(take)

    @property
    def turns(self) -> list[Take]:
        return [take for take in self.takes if take.route.is_turn]

    @property
    def unused(self) -> list[str]:
        return [f"{take.name} ({self._ending(take.gist)})" for take in self.turns if take not in self._used]

    async def respond(self, request: Request, credentials: Credentials) -> Answer:
        gist = self.matcher.gist(request)
        take = self._find(request, gist)
        if take.status != 200:
            raise errors.from_response(take.status, take.headers, take.body)
        stream = sse.decode(take.body)
        if translation := Translation.between(take.gist, gist):
            stream = reword(stream, translation)
        return Answer(take.headers, self._play(take, stream))

    async def fetch(self, request: Request, credentials: Credentials) -> Download:
        """Codex asks for models, usage and settings whenever it likes, so only a route with text can miss."""
        route = request.route
        if route.name == workspaces.ROUTE:  # a recorded answer would name the workspace of whoever recorded it
            return Download.of(200, _JSON, workspaces.listing(credentials.headers.get("chatgpt-account-id", "")))
        if route.carries_text or self._by_route.get(_key(route)):
            take = self._find(request, self.matcher.gist(request) if route.carries_text else Gist(()))
            return Download.of(take.status, take.headers, take.body)
        if route.name == routes.MODELS:
            return Download.of(200, _JSON, b'{"models":[]}')  # Codex then uses the list that it was built with
        return Download.of(404, _JSON, errors.failure(404, "not_recorded", "this route was not recorded.").as_body())

    def _find(self, request: Request, gist: Gist) -> Take:
        """Equal requests get their answers in the recorded order, and after that the last one again."""
        recorded = self._by_route.get(_key(request.route), {})
        equal = recorded.get(gist.entries) or list(self._nearly_equal(request, gist, recorded))
        if not equal:
            raise self._miss(self._explain(request.route, gist, [takes[0] for takes in recorded.values()]))
        equal = [take for take in equal if take.model == request.model] or equal
        take = next((take for take in equal if take not in self._used), equal[-1])
        self._used.add(take)
        return take

    def _nearly_equal(self, request: Request, gist: Gist, recorded: _Index) -> Iterator[Take]:
        """The recording may be scrubbed, or a prompt may name a fixed date that happens to be the day of one run."""
        on_days = {days: self.matcher.gist(request, days) for days in {t[0].gist.days for t in recorded.values()}}
        for entries, takes in recorded.items():
            if any(originals(entries, live.entries) is not None for live in (gist, on_days[takes[0].gist.days])):
                yield from takes

    async def _play(self, take: Take, stream: list[Event]) -> AsyncGenerator[list[Event]]:
        started = time.monotonic()
        skipped = {_SOCKET_ONLY, *(events.TERMINAL if take.stopped else ())}
        steps = take.pacing if self.paced and take.pacing else [(0, 0)]
        for (milliseconds, first), (_, last) in pairwise([*steps, (0, len(stream))]):
            if milliseconds:
                await asyncio.sleep(started + milliseconds / 1000 - time.monotonic())
            if batch := [event for event in stream[first:last] if event.type not in skipped]:
                yield batch
        if take.stopped:  # the client's interrupt or hang-up cancels this wait
            await asyncio.sleep(self.patience)
            raise self._miss(
                f"{take.name} was recorded with the client steering or stopping it here, and this client did neither "
                f"in {self.patience:g} s (codex_replay_wait)."
            )

    def _explain(self, route: Route, gist: Gist, candidates: list[Take]) -> str:
        if not candidates:
            return f"the recording has no request to {one_line(route.name)}. Record it again."
        shared = {take: shared_start(take.gist.entries, gist.entries) for take in candidates}
        most = max(shared.values())

        def nearness(take: Take) -> tuple[float, int, bool]:
            old, new = ("\n".join(entries[most:])[:2000] for entries in (take.gist.entries, gist.entries))
            gap = abs(len(take.gist.entries) - len(gist.entries))
            return -gap, round(100 * difflib.SequenceMatcher(None, old, new).quick_ratio()), take not in self._used

        nearest = max((take for take in candidates if shared[take] == most), key=nearness)
        recorded, live = (self.mask("\n".join(side.entries)) for side in (nearest.gist, gist))
        return (
            f"no recorded turn matches the request that ends in ({self._ending(gist)}).\n"
            f"The nearest is {nearest.name}:\n{text_diff(recorded, live, ('recorded', 'live'))}\n"
            "Record it again, or add a codex_replay_ignore pattern for what may differ."
        )

    def _ending(self, gist: Gist) -> str:
        return one_line(self.mask(gist.entries[-1]), 80) if gist.entries else "nothing"

    def _miss(self, message: str) -> Failure:
        self.on_miss(message)
        return errors.stop(f"replay miss: {message}")


def _key(route: Route) -> tuple[str, str]:
    return route.method, route.name or route.target.partition("?")[0]

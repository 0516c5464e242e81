"""mitmproxy's own replay of a flow (`r`, `replay.client`, `-C`), sent through the plugins and the pool."""

import time

import attrs
from mitmproxy import http

from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.conversation.turn import Turn
from mitmcodex.mitm.messages import header_items, make_response, take_credentials
from mitmcodex.mitm.serve.turn_flows import metadata_of, record_turn, recorded_stream
from mitmcodex.mitm.services import Services
from mitmcodex.pipeline.cancellation import CancelScope
from mitmcodex.pipeline.interfaces import Client, Watcher
from mitmcodex.protocol import errors, headers
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.routes import Route
from mitmcodex.upstream.base import Upstream


@attrs.define(eq=False)
class Resend:
    """mitmproxy's replay bypasses the seam, and would dial with no credentials and no policy."""

    services: Services
    name: str = "codex-resend"

    async def request(self, flow: http.HTTPFlow) -> None:
        before = metadata_of(flow) if flow.live and flow.is_replay == "request" else None
        if before is None or before.kind not in ("turn", "sibling"):
            return
        # Should anything below raise, mitmproxy carries on, and this keeps it from dialling.
        flow.response = http.Response.make(500, errors.stop("the replay failed. See the log.").as_body())
        request, backends = flow.request, self.services.settings.backends
        known = backends.route_to(request.method, request.url)
        route = known or Route(request.method, before.target)
        own = Credentials(take_credentials(request), is_api_key=route.on_api_path)
        kept = headers.forwardable(header_items(request))
        turn = Turn.posted(route, kept, request.get_content(strict=False) or b"")
        turn.prewarm = before.prewarm
        if before.socket and not before.complete:
            turn.failure = errors.stop("this turn was refused before its history was rebuilt, so it cannot be sent.")
        watcher = Watcher() if known else _Elsewhere(self.services, request.url)
        flow.response = await (self._turn if route.is_turn else self._sibling)(turn, own, watcher)
        flow.response.timestamp_end = time.time()
        request.content = turn.sent.body
        record_turn(flow, TurnMetadata.of(turn, before.number))

    async def _turn(self, turn: Turn, own: Credentials, watcher: Watcher) -> http.Response:
        await self.services.pipeline().run(turn, own, Client(), watcher, CancelScope())
        if turn.failure and not turn.failure.stream and not turn.reply.received:
            return _failed(turn, turn.failure)
        return make_response(200, {**turn.reply.headers, "content-type": "text/event-stream"}, recorded_stream(turn))

    async def _sibling(self, turn: Turn, own: Credentials, watcher: Watcher) -> http.Response:
        if download := await self.services.pipeline().fetch(turn, own, watcher, CancelScope()):
            return make_response(
                download.status, download.headers, await download.read(self.services.settings.limits.body)
            )
        assert turn.failure
        return _failed(turn, turn.failure)


def _failed(turn: Turn, failure: errors.Failure) -> http.Response:
    if failure.status == 401 and turn.account is None:
        message = "no flow holds a login, so a replay needs the pool. Run `mitmcodex accounts login NAME`."
        failure = turn.failure = errors.failure(401, "no_login", message)
    return make_response(failure.status, {**failure.headers, "content-type": "application/json"}, failure.as_body())


@attrs.frozen
class _Elsewhere(Watcher):
    services: Services
    url: str

    async def review(self, turn: Turn) -> Upstream:
        return self.services.recording or attrs.evolve(self.services.https, url=self.url)

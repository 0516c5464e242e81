"""Resend a flow (mitmproxy's `r`, `replay.client` and `-C`) through the plugins and the pool."""

import time
from collections.abc import Callable

import attrs
from mitmproxy import http

from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import recorded_response
from mitmcodex.conversation.turn import Turn
from mitmcodex.mitm.flows import forwardable, metadata_of, record_turn, take_credentials
from mitmcodex.mitm.internals.messages import make_response
from mitmcodex.mitm.serve.outbound import Outbound
from mitmcodex.pipeline.cancellation import CancelScope
from mitmcodex.protocol import errors
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.routes import Route


@attrs.define(eq=False)
class Resend:
    """mitmproxy's replay bypasses the seam, and would dial with no credentials and no policy."""

    outbound: Callable[[], Outbound]
    keep: Callable[[Turn, http.HTTPFlow, TurnMetadata], None]
    name: str = "codex-resend"

    async def request(self, flow: http.HTTPFlow) -> None:
        before = metadata_of(flow) if flow.live and flow.is_replay == "request" else None
        if before is None or before.kind not in ("turn", "sibling"):
            return
        # Should anything below raise, mitmproxy carries on, and this keeps it from dialling.
        flow.response = http.Response.make(500, errors.stop("the replay failed. See the log.").as_body())
        request, outbound = flow.request, self.outbound()
        known = outbound.settings.backends.route_to(request.method, request.url)
        route = known or Route(request.method, before.target)
        own = Credentials(take_credentials(request), is_api_key=route.on_api_path)
        turn = Turn.posted(route, forwardable(request), request.get_content(strict=False) or b"")
        turn = attrs.evolve(turn, prewarm=before.prewarm)
        if before.socket and not before.complete:
            turn.fail(errors.stop("this turn was refused before its history was rebuilt, so it cannot be sent."))
        pipeline = outbound.pipeline
        if not known and outbound.https:
            upstream, payer = outbound.detour(request.url)
            pipeline = attrs.evolve(pipeline, upstream=upstream, payer=payer)
        if route.is_turn:
            await pipeline.run(turn, own, CancelScope(), None, None)
        elif (download := await pipeline.fetch(turn, own, CancelScope(), None)) and not turn.failure:
            flow.response = make_response(download.status, download.headers, await download.read(pipeline.limits.body))
        was_refused = turn.failure and turn.failure.status == 401 and not (turn.failure.stream or turn.reply.received)
        if was_refused and turn.account is None:
            message = "no flow holds a login, so a replay needs the pool. Run `mitmcodex accounts login NAME`."
            turn = attrs.evolve(turn, failure=errors.failure(401, "no_login", message))
        if route.is_turn or turn.failure:
            flow.response = make_response(*recorded_response(turn))
        flow.response.timestamp_end = time.time()
        request.content = turn.sent.body
        record_turn(flow, after := TurnMetadata.of(turn, before.number))
        self.keep(turn, flow, after)

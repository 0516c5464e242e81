"""A turn as an HTTP flow, which other addons and the user can see, edit, hold and kill."""

import time

import attrs
from mitmproxy import connection, http
from mitmproxy import flow as flows
from mitmproxy.proxy.layers import http as h

from mitmcodex.captures import metadata
from mitmcodex.captures.metadata import TurnMetadata, UnreadableMetadata
from mitmcodex.conversation.turn import Turn
from mitmcodex.mitm.internals import hooks
from mitmcodex.mitm.messages import header_items, make_request, make_response, take_credentials
from mitmcodex.mitm.serve import offload
from mitmcodex.mitm.services import Services
from mitmcodex.pipeline.cancellation import CancelScope
from mitmcodex.pipeline.interfaces import Watcher
from mitmcodex.protocol import errors, events, headers, sse
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.headers import Headers
from mitmcodex.upstream.base import Upstream
from mitmcodex.upstream.canned import Canned

running: set["TurnFlow"] = set()


@attrs.define(eq=False)
class TurnFlow(Watcher):
    services: Services
    turn: Turn
    own: Credentials
    flow: http.HTTPFlow
    scope: CancelScope = attrs.field(factory=CancelScope)
    redirected_to: str | None = None
    """Where an addon sent a POST in its `requestheaders` hook."""
    _number: int = 0
    _shown_destination: tuple[object, ...] = ()
    _shown_headers: tuple[tuple[bytes, bytes], ...] = ()
    _reviewed: bool = False
    _edited: bool = False

    @classmethod
    def on_socket(cls, services: Services, turn: Turn, own: Credentials, client: connection.Client) -> "TurnFlow":
        return cls(services, turn, own, http.HTTPFlow(client, connection.Server(address=None), live=True))

    async def started(self, turn: Turn) -> None:
        running.add(self)
        if turn.request.route.is_turn and not turn.prewarm:
            self._number = self.services.next_turn_number(turn.request.thread or turn.socket or "")
        url = self.services.settings.backends.url(turn.request.route, is_api_key=self.own.is_api_key)
        self.flow.request = make_request(turn.request.route.method, url, turn.request.headers)
        self._shown_destination = _destination(self.flow.request)
        self._shown_headers = self.flow.request.headers.fields
        if self.redirected_to:
            self.flow.request.url = self.redirected_to
        self.record()
        hooks.on_kill(self.flow, lambda: self.scope.cancel(errors.stop("this turn was killed in mitmproxy.")))
        if turn.socket:
            await hooks.run(h.HttpRequestHeadersHook(self.flow))

    async def review(self, turn: Turn) -> Upstream | None:
        await self._show_request(may_pause=True)
        request = self.flow.request
        if request.data.content is not turn.sent.body:
            self._take_body(request.get_content(strict=False) or b"")
        added_credentials = {}
        if request.headers.fields != self._shown_headers:
            added_credentials = take_credentials(request)
            turn.sent, self._edited = turn.sent.with_headers(headers.forwardable(header_items(request))), True
        if answer := self.flow.response:
            self.flow.response = None
            kept = headers.forwardable(header_items(answer))
            return Canned(answer.status_code, kept, answer.get_content(strict=False) or b"")
        if _destination(request) == self._shown_destination:
            return None
        self._edited = True
        if route := self.services.settings.backends.route_to(request.method, request.url):
            turn.sent = attrs.evolve(turn.sent, route=route)
            return None
        if self.services.recording:
            raise errors.stop("the request was sent elsewhere, and with codex_replay nothing is dialled.")
        turn.sent = turn.sent.with_headers({**turn.sent.headers, **added_credentials})
        return attrs.evolve(self.services.https, url=request.url)

    async def answering(self, turn: Turn) -> None:
        await self.show_head(200, {**turn.reply.headers, "content-type": "text/event-stream"})

    async def ended(self, turn: Turn) -> None:
        if turn.failure and not turn.failure.stream and not turn.reply.received:
            failure = turn.failure
            await self.show_head(failure.status, {**failure.headers, "content-type": "application/json"})
            await self.finish(failure.as_body())
            return
        if self.flow.response is None and not turn.cancelled:
            await self.answering(turn)
        await self.finish(recorded_stream(turn))

    async def show_head(self, status: int, response_headers: Headers) -> None:
        if not self._reviewed:
            await self._show_request(may_pause=False)  # nothing will be sent, so there is nothing to hold
        self.flow.response = make_response(status, response_headers)
        self.flow.response.stream = True  # tells other addons that the body is not theirs to change
        await hooks.run(h.HttpResponseHeadersHook(self.flow), may_pause=False)

    async def finish(self, body: bytes) -> None:
        flow, turn = self.flow, self.turn
        try:
            if not self._reviewed:
                await self._show_request(may_pause=False)
            if flow.response:
                flow.response.data.content, flow.response.timestamp_end = body, time.time()
            self.record()
            for observe in self.services.observers:
                observe(turn)
            if turn.cancelled:
                flow.error = flow.error or flows.Error("Client disconnected.")
            if flow.error:
                await hooks.run(h.HttpErrorHook(flow), may_pause=False)
            else:
                await hooks.run(h.HttpResponseHook(flow), may_pause=bool(turn.attempts))
            if flow.error and isinstance(self.scope.reason, errors.Failure):
                turn.failure = self.scope.reason
            elif flow.error and not (turn.failure or turn.cancelled or turn.prewarm):
                turn.failure = errors.stop(flow.error.msg)
        finally:
            flow.live = False
            hooks.forget_kill(flow)
            running.discard(self)

    def cut_short(self) -> None:
        """mitmproxy is exiting, and saves the flow as it is now."""
        self.turn.cancelled = True
        self.flow.error = flows.Error("The proxy stopped.")
        if self.flow.response:
            self.flow.response.data.content = recorded_stream(self.turn)
        self.record()

    def record(self) -> None:
        record_turn(self.flow, TurnMetadata.of(self.turn, self._number, edited=self._edited))

    async def _show_request(self, may_pause: bool) -> None:
        body = await offload.if_large(len(self.turn.frame), lambda: self.turn.sent.body)
        self._reviewed, self.flow.request.data.content = True, body
        self.flow.request.timestamp_end = time.time()
        if body:
            length = (b"content-length", b"%d" % len(body))
            self.flow.request.headers.fields += (length,)
            self._shown_headers += (length,)
        if self.turn.verdicts:
            self.record()
        await hooks.run(h.HttpRequestHook(self.flow), may_pause=may_pause)

    def _take_body(self, body: bytes) -> None:
        if body == self.turn.sent.body:
            return
        limit = self.services.settings.limits.body
        if len(body) > limit:
            raise errors.too_large("the edited request", limit, "codex_max_body")
        edited = Turn.posted(self.turn.sent.route, self.turn.sent.headers, body)
        if edited.failure:
            raise errors.stop(f"after the edit in mitmproxy, {edited.failure.message.partition(': ')[2]}")
        self.turn.sent, self._edited = edited.sent, True


def record_turn(flow: http.HTTPFlow, known: TurnMetadata) -> None:
    before = flow.metadata.get(metadata.KEY, {}).get("comment", "")
    flow.metadata[metadata.KEY] = stored = known.dump()
    if known.kind == "turn":
        stored["comment"] = known.summary()
        if flow.comment == before:  # a comment by the user or an addon stays
            flow.comment = stored["comment"]


def metadata_of(flow: flows.Flow) -> TurnMetadata | None:
    """None for a flow that is not Codex's, or whose record cannot be read."""
    try:
        return TurnMetadata.load(flow.metadata[metadata.KEY]) if metadata.KEY in flow.metadata else None
    except UnreadableMetadata:
        return None


def kind_of(flow: flows.Flow) -> str | None:
    """`metadata_of(flow).kind`, but cheap enough for every hook."""
    stored = flow.metadata.get(metadata.KEY)
    return stored.get("kind") if isinstance(stored, dict) else None


def recorded_stream(turn: Turn) -> bytes:
    """Every event from the backend, withheld ones too, and then our own error if we ended the turn."""
    stream, failure = turn.reply.received, turn.failure
    if failure and not stream:
        return sse.encode(failure.stream)
    if failure and stream[-1].type not in (events.ERROR, events.FAILED):
        return sse.encode([*stream, failure.as_frame()])
    return sse.encode(stream)


def _destination(request: http.Request) -> tuple[object, ...]:
    data = request.data
    return data.method, data.scheme, data.host, data.port, data.path

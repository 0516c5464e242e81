"""The way into mitmproxy: answer chosen flows from a coroutine, with no server connection.

mitmproxy's public API can do this only by injecting messages, which corrupts large non-ASCII frames,
or through a second local server, which is slow. So `install` swaps the class of each connection's HTTP layer. Its
streams ask `claim` about a request before any hook runs. For a `Serve`, they collect the body and start the coroutine,
whose `ClientStream` injects the response as events, which the layer hands straight to the client's connection.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import attrs
from mitmproxy import connection, ctx, http
from mitmproxy.proxy import commands, events, layer, mode_specs
from mitmproxy.proxy.layers import http as h

from mitmcodex.mitm.internals.messages import make_response

logger = logging.getLogger(__name__)

type _Commands = layer.CommandGenerator[None]


@attrs.frozen
class Arrival:
    """The facts about a request that mitmproxy overwrites before any hook runs."""

    direct: bool
    """The client took the proxy for the server."""
    host_header: str


@attrs.frozen
class Serve:
    """The decision that a coroutine answers. It runs every hook after `requestheaders` itself."""

    coroutine: Callable[[http.HTTPFlow, "ClientStream"], Awaitable[None]]
    max_body: int = 0
    is_private: bool = False
    """Whether the flow goes without its body, should an addon answer before the coroutine has screened it."""


@attrs.frozen
class Forward:
    """The decision that mitmproxy answers as usual, with a login added on the wire that no flow shows."""

    add_login: Callable[[http.Request], None]
    mask: Callable[[bytes], bytes]
    """For the headers, and the body of a refusal, before any addon sees it."""


class Hide:
    """The decision that mitmproxy answers as usual, and runs no hook."""


type Claim = Callable[[http.HTTPFlow, Arrival], Serve | Forward | Hide | None]


class ClientStream:
    """The coroutine's end of one flow."""

    def __init__(self, stream: "_Stream", body: bytes | None) -> None:
        self.body = body
        """None when it was over the limit."""
        self.incoming: asyncio.Queue[bytes] = asyncio.Queue()
        """The client's bytes, after a 101."""
        self.backlog = 0
        self.responded = self.upgraded = self.ended = False
        self._stream = stream
        self._request = stream.flow.request
        self._handler = ctx.master.addons.get("proxyserver").connections[stream.context.client.id]
        self._h2 = getattr(stream.parent.connections[stream.context.client], "h2_conn", None)
        self._has_body = True
        self._raw: asyncio.StreamWriter | None = None

    async def respond(self, status: int, headers: Mapping[str, str], body: bytes | None = None) -> None:
        """Send the response: whole if there is a body, and else only its head, for `write` and `end` to follow."""
        response = make_response(status, headers)
        self.responded, self.upgraded = True, status == 101
        self._has_body = self._request.method != "HEAD" and status not in (204, 304)
        if body is not None:
            response.headers["content-length"] = str(len(body))
        elif self._request.is_http11 and self._has_body and not self.upgraded:
            response.headers["transfer-encoding"] = "chunked"
        await self._send(h.ResponseHeaders(self._stream.stream_id, response, end_stream=False))
        if self.upgraded:
            await self._send(h.ResponseEndOfMessage(self._stream.stream_id))
            self._raw = self._plain_writer()
        elif body is not None:
            await self.write(body)
            await self.end()

    async def write(self, data: bytes) -> None:
        """Send part of the body. It waits for a slow client, which in turn slows the read from the upstream."""
        if self._raw:
            if not self._raw.is_closing():
                self._raw.write(data)
            if self._raw.transport.get_write_buffer_size():
                await self._handler.drain_writers()
        elif data and self._has_body:
            await self._send(h.ResponseData(self._stream.stream_id, data))
            await self._handler.drain_writers()
            while self._h2 and self._h2.stream_buffers.get(self._stream.stream_id):  # noqa: ASYNC110 - no event exists
                await asyncio.sleep(0.005)

    async def read(self) -> bytes:
        data = await self.incoming.get()
        self.backlog -= len(data)
        return data

    async def end(self) -> None:
        self.ended = True
        await self._send(h.ResponseEndOfMessage(self._stream.stream_id), last=True)

    async def hang_up(self) -> None:
        if not self.ended:
            self.ended = True
            await self._send(h.ResponseProtocolError(self._stream.stream_id, "closed", h.ErrorCode.KILL), last=True)

    def stay_awake(self) -> None:
        """Keep `tcp_timeout` from closing an idle socket, or a turn that waits for its model or its user."""
        if not self.ended:
            watchdog = self._handler.timeout_watchdog
            watchdog.register_activity()
            self.wake_up = asyncio.get_running_loop().call_later(watchdog.timeout / 2, self.stay_awake)

    def _plain_writer(self) -> asyncio.StreamWriter | None:
        """Return the socket's own writer if it has no TLS. After a 101, the layers only add a third to the cost."""
        client = self._stream.context.client
        writer = getattr(self._handler.transports.get(client), "writer", None)
        return writer if isinstance(writer, asyncio.StreamWriter) and not client.tls else None

    async def _send(self, event: h.HttpEvent, last: bool = False) -> None:
        await self._handler.server_event(_Reply(self._stream.flow, event, self._stream, last))


@dataclass
class _Reply(events.MessageInjected[h.HttpEvent]):
    """An HTTP event on its way to the client."""

    stream: "_Stream"
    last: bool


class _Stream(h.HttpStream):
    parent: "_Layer"
    claimed: Serve | Forward | Hide | None = None
    client_stream: ClientStream | None = None
    _task: asyncio.Task[None] | None = None
    _tasks: ClassVar[set[asyncio.Task[None]]] = set()  # the event loop holds tasks only weakly

    def _handle_event(self, event: events.Event) -> _Commands:
        if self.client_stream:
            return self._inbound(self.client_stream, event)
        if isinstance(event, h.RequestHeaders):
            mode = self.context.client.proxy_mode
            direct = isinstance(mode, mode_specs.ReverseMode) or (
                self.mode is not h.HTTPMode.transparent and not event.request.host
            )
            self._arrival = Arrival(direct, event.request.host_header or "")
        return self._filtered(super()._handle_event(event))

    def _filtered(self, source: layer.CommandGenerator[Any]) -> _Commands:
        reply = None
        while True:
            try:
                command = source.send(reply)
            except StopIteration:
                return
            if isinstance(command, h.HttpRequestHeadersHook):
                self.claimed = self.parent.claim(self.flow, self._arrival)  # before any addon sees the flow
            if isinstance(self.claimed, Forward) and isinstance(command, h.SendHttp):
                if isinstance(command.event, h.RequestHeaders):
                    command.event.request = command.event.request.copy()
                    self.claimed.add_login(command.event.request)
            elif isinstance(self.claimed, Forward) and isinstance(command, h.HttpResponseHook):
                if (response := self.flow.response) and (body := response.get_content(strict=False)):
                    response.content = self.claimed.mask(body)
            elif isinstance(self.claimed, Forward) and isinstance(command, h.HttpResponseHeadersHook):
                if response := self.flow.response:
                    response.headers.fields = tuple((n, self.claimed.mask(v)) for n, v in response.headers.fields)
            elif isinstance(self.claimed, Hide) and isinstance(command, commands.StartHook):
                reply = None
                continue
            reply = yield command

    def check_body_size(self, request: bool) -> layer.CommandGenerator[bool]:
        if isinstance(self.claimed, Serve):  # stream_large_bodies would hand us a request without its body
            return False
        return (yield from super().check_body_size(request))

    def start_request_stream(self) -> _Commands:
        if not isinstance(self.claimed, Serve):
            return (yield from super().start_request_stream())
        self.client_state = self.state_consume_request_body

    def state_consume_request_body(self, event: events.Event) -> _Commands:
        serve = self.claimed
        if not isinstance(serve, Serve) or self.flow.response:
            if not (isinstance(serve, Serve) and serve.is_private and isinstance(event, h.RequestData)):
                yield from super().state_consume_request_body(event)
        elif isinstance(event, h.RequestData):
            self.request_body_buf += event.data
            declared = self.flow.request.headers.get("content-length", "")
            if max(len(self.request_body_buf), int(declared) if declared.isdecimal() else 0) > serve.max_body:
                self._start(serve, None)
        elif isinstance(event, h.RequestEndOfMessage):
            self._start(serve, bytes(self.request_body_buf))

    def _start(self, serve: Serve, body: bytes | None) -> None:
        self.request_body_buf.clear()
        self.flow.request.timestamp_end = time.time()
        self.flow.server_conn = connection.Server(address=None)
        self.client_stream = ClientStream(self, body)
        self._task = asyncio.create_task(self._run(serve, self.client_stream))
        self._tasks.add(self._task)
        self._task.add_done_callback(self._tasks.discard)

    async def _run(self, serve: Serve, client_stream: ClientStream) -> None:
        """Run the serving coroutine, and end the client's stream however that ends."""
        client_stream.stay_awake()
        try:
            await asyncio.sleep(0)  # tasks start eagerly, and this is inside the layer's generator
            await serve.coroutine(self.flow, client_stream)
        except Exception:
            logger.exception("A request failed on a bug in mitmcodex. Please report it.")
        finally:
            client_stream.wake_up.cancel()
            self.flow.live = False
            await client_stream.hang_up()
            # Streams are in reference cycles, and a flow can be megabytes: do not wait for the collector.
            self.client_stream = self.claimed = self._task = None
            del self.flow, client_stream.body

    def _inbound(self, client_stream: ClientStream, event: events.Event) -> _Commands:
        assert isinstance(self.claimed, Serve)
        left = isinstance(event, h.RequestProtocolError)
        if client_stream.upgraded and isinstance(event, h.RequestData):
            client_stream.incoming.put_nowait(event.data)
            client_stream.backlog += len(event.data)
            left = client_stream.backlog > 2 * self.claimed.max_body + 2**20  # it floods a socket that is not read
        elif client_stream.upgraded:
            left = True
        if left and self._task and not self._task.cancelling():
            self._task.cancel()
        yield from ()


class _Layer(h.HttpLayer):
    claim: Claim

    def make_stream(self, stream_id: int) -> _Commands:
        stream = self.streams[stream_id] = _Stream(self.context.fork(), stream_id)
        stream.parent = self
        yield from self.event_to_child(stream, events.Start())

    def _handle_event(self, event: events.Event) -> _Commands:
        if not (isinstance(event, _Reply) and event.stream.parent is self):
            yield from super()._handle_event(event)  # an outer CONNECT layer passes a reply inward
        elif event.stream.stream_id in self.streams:
            if event.last:
                del self.streams[event.stream.stream_id]
            yield from self.event_to_child(self.connections[self.context.client], event.message)


def install(nextlayer: layer.NextLayer, claim: Claim) -> None:
    """Replace a connection's HTTP layer. Call it from `next_layer`, where it first asks for mitmproxy's choice."""
    ctx.master.addons.get("nextlayer").next_layer(nextlayer)
    innermost = nextlayer.context.layers[-1]  # in reverse:https mode, nextlayer.layer is the TLS layer above it
    if type(innermost) is h.HttpLayer:
        innermost.__class__ = _Layer
        assert isinstance(innermost, _Layer)
        innermost.claim = claim

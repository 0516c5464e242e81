"""Serve Codex's plain HTTP requests: turns that are POSTed, and the sibling routes."""

import asyncio
import contextlib
import time
from functools import partial

import attrs
from mitmproxy import flow as flows
from mitmproxy import http
from mitmproxy.proxy.layers import http as h

from mitmcodex.conversation.turn import Turn
from mitmcodex.mitm.internals import hooks
from mitmcodex.mitm.internals.seam import ClientStream
from mitmcodex.mitm.messages import header_items
from mitmcodex.mitm.serve import offload
from mitmcodex.mitm.serve.heartbeat import Heartbeat
from mitmcodex.mitm.serve.turn_flows import TurnFlow
from mitmcodex.mitm.services import Services
from mitmcodex.pipeline.interfaces import Client
from mitmcodex.protocol import errors, events, headers, jsontext, sse, workspaces
from mitmcodex.protocol.answer import Download
from mitmcodex.protocol.compression import decompress
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route

_JSON = {"content-type": "application/json"}
_STREAM = {"content-type": "text/event-stream"}
_MAX_SHOWN_DOWNLOAD = 32 * MB


async def serve(
    services: Services, own: Credentials, arrived_at: str, flow: http.HTTPFlow, stream: ClientStream
) -> None:
    turn = await _read_turn(flow.request, stream.body, services.settings.limits.body)
    watcher = TurnFlow(
        services, turn, own, flow, redirected_to=None if flow.request.url == arrived_at else flow.request.url
    )
    if not turn.request.route.is_turn:
        await _serve_sibling(services, watcher, stream, is_plain=arrived_at.startswith("http:"))
        return
    client = _Stream(stream, services.settings.keepalive) if turn.request.get("stream") is True else _Document(stream)
    with contextlib.closing(client):
        await services.pipeline().run(turn, own, client, watcher, watcher.scope)
    offload.reclaim_if_large(len(turn.frame))


async def refuse(failure: Failure, flow: http.HTTPFlow, stream: ClientStream) -> None:
    flow.request.data.content = b""
    await hooks.run(h.HttpRequestHook(flow), may_pause=False)
    flow.response = http.Response.make(failure.status, failure.as_body(), _JSON)
    await send_response(flow, stream)


async def send_response(flow: http.HTTPFlow, stream: ClientStream) -> None:
    assert flow.response
    await hooks.run(h.HttpResponseHeadersHook(flow), may_pause=False)
    await hooks.run(h.HttpResponseHook(flow), may_pause=False)
    kept = headers.forwardable(header_items(flow.response))
    await stream.respond(flow.response.status_code, kept, flow.response.get_content(strict=False) or b"")


async def _read_turn(request: http.Request, body: bytes | None, limit: int) -> Turn:
    route, kept = Route(request.method, request.path), headers.forwardable(header_items(request))
    encoding = request.headers.get("content-encoding", "")
    try:
        if body is None:
            raise errors.too_large("the request", limit, "codex_max_body")
        if encoding:  # a few kilobytes can unpack to the whole limit, and other streams should not wait for that
            body = await asyncio.to_thread(decompress, body, encoding, limit)
    except Failure as failure:
        return Turn(Request(route, kept, opaque=b""), complete=False, failure=failure)
    return await offload.if_large(len(body), partial(Turn.posted, route, kept, body))


async def _send_failure(stream: ClientStream, failure: Failure) -> None:
    await stream.respond(failure.status, {**failure.headers, **_JSON}, failure.as_body())


@attrs.define
class _Stream(Client):
    """The status waits for the first output, so that a failure before then gets its own."""

    stream: ClientStream
    keepalive: float
    _heartbeat: Heartbeat = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        stream = self.stream
        self._heartbeat = Heartbeat(lambda: stream.write(sse.encode([events.KEEPALIVE])))

    async def begin(self, turn: Turn) -> None:
        await self.stream.respond(200, {**turn.reply.headers, **_STREAM})
        self._heartbeat.start(self.keepalive)

    async def send(self, batch: list[Event]) -> list[Event]:
        self._heartbeat.heard()
        await self.stream.write(sse.encode(batch))
        return batch

    async def end(self, turn: Turn) -> None:
        self.close()
        failure = turn.failure
        if failure and not self.stream.responded:
            if failure.stream:
                await self.stream.respond(200, {**failure.headers, **_STREAM}, sse.encode(failure.stream))
            else:
                await _send_failure(self.stream, failure)
            return
        ending = (failure.stream or [failure.as_failed_response(turn.reply.id)])[-1] if failure else turn.reply.terminal
        assert ending
        await self.stream.write(sse.encode([ending]))
        await self.stream.end()

    def close(self) -> None:
        self._heartbeat.stop()


@attrs.define
class _Document(Client):
    """A client that did not ask for a stream gets the finished response, with its output filled in."""

    stream: ClientStream

    async def end(self, turn: Turn) -> None:
        if turn.failure:
            await _send_failure(self.stream, turn.failure)
            return
        assert turn.reply.terminal
        response = jsontext.members(jsontext.members(turn.reply.terminal.data)["response"])
        response["output"] = jsontext.join_elements(item.raw for item in turn.reply.items)
        await self.stream.respond(200, {**turn.reply.headers, **_JSON}, jsontext.join_members(response))

    def close(self) -> None:
        pass


async def _serve_sibling(services: Services, watcher: TurnFlow, stream: ClientStream, is_plain: bool) -> None:
    turn, shown = watcher.turn, bytearray()
    try:
        download = await services.pipeline().fetch(turn, watcher.own, watcher, watcher.scope)
        if download is None:
            assert turn.failure
            download = Download.of(turn.failure.status, {**turn.failure.headers, **_JSON}, turn.failure.as_body())
        elif is_plain and turn.request.route.name == workspaces.ROUTE:
            body = workspaces.with_origin(await download.read(MB), services.settings.backends.chatgpt)
            download = Download.of(download.status, download.headers, body)
        async with contextlib.aclosing(download.chunks):
            await watcher.show_head(download.status, download.headers)
            await stream.respond(download.status, download.headers)
            async for chunk in download.chunks:
                await stream.write(chunk)
                if len(shown) < _MAX_SHOWN_DOWNLOAD:
                    shown += chunk
                if watcher.flow.error and not turn.failure:  # killed
                    break
    except Failure as failure:
        turn.failure, watcher.flow.error = failure, flows.Error(failure.message)
    except asyncio.CancelledError:
        turn.cancelled = True
        raise
    finally:
        turn.seconds = time.time() - turn.started_at
        await watcher.finish(bytes(shown))
    if not watcher.flow.error:  # else the connection is dropped, which is how HTTP says that a body is cut
        await stream.end()

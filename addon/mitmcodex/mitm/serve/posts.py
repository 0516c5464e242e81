"""Serve Codex's plain HTTP requests: turns that are POSTed, and the sibling routes."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import attrs
from mitmproxy import flow as flows
from mitmproxy import http

from mitmcodex.conversation.turn import Turn
from mitmcodex.mitm.flows import forwardable
from mitmcodex.mitm.internals import hooks
from mitmcodex.mitm.internals.seam import ClientStream
from mitmcodex.mitm.serve import offload, sibling_bodies
from mitmcodex.mitm.serve.heartbeat import Heartbeat
from mitmcodex.mitm.serve.outbound import Outbound
from mitmcodex.mitm.serve.turn_flows import TurnFlow, TurnRegister
from mitmcodex.mitm.serve.unseen_flows import flow_class
from mitmcodex.pipeline import steps
from mitmcodex.pipeline.answer import Download
from mitmcodex.protocol import errors, events, frames, jsontext, routes, sse, workspaces
from mitmcodex.protocol.compression import decompress
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.headers import JSON, is_from_codex
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route

_MAX_SHOWN_DOWNLOAD = 32 * MB
_BEATS_BEFORE_STATUS = 5
"""Under a minute by default, which is how long many clients and gateways wait for a status."""
_unpacker = ThreadPoolExecutor(1, "mitmcodex-unpack")  # one at a time, since each may take the whole limit


@attrs.frozen
class PostServer:
    outbound: Callable[[], Outbound]
    register: TurnRegister

    async def serve(self, own: Credentials, arrived_at: str, flow: http.HTTPFlow, stream: ClientStream) -> None:
        async with self.register.in_flight:
            await self._serve(own, arrived_at, flow, stream)

    async def _serve(self, own: Credentials, arrived_at: str, flow: http.HTTPFlow, stream: ClientStream) -> None:
        turn = await _read_turn(flow.request, stream.body, own, self.outbound().settings.limits.body)
        outbound, redirected_to = self.outbound(), None if flow.request.url == arrived_at else flow.request.url
        watcher = flow_class(turn)(turn, own, flow, outbound, self.register, redirected_to=redirected_to)
        is_codex = is_from_codex(turn.client_headers)
        if not turn.request.route.is_turn:
            await _serve_sibling(watcher, stream, is_plain=arrived_at.startswith("http:"))
        elif turn.request.get("stream") is True:
            with contextlib.closing(_Stream(stream, outbound.settings.keepalive, is_codex)) as client:
                await outbound.pipeline.run(turn, own, watcher.scope, client, watcher)
        else:
            await outbound.pipeline.run(turn, own, watcher.scope, _Document(stream), watcher)


async def refuse(failure: Failure, flow: http.HTTPFlow, stream: ClientStream) -> None:
    flow.request.raw_content = b""
    await hooks.run("request", flow, may_pause=False)
    flow.response = http.Response.make(failure.status, failure.as_body(), JSON)
    await send_response(flow, stream)


async def send_response(flow: http.HTTPFlow, stream: ClientStream) -> None:
    assert flow.response
    await hooks.run("responseheaders", flow, may_pause=False)
    await hooks.run("response", flow, may_pause=False)
    await stream.respond(
        flow.response.status_code, forwardable(flow.response), flow.response.get_content(strict=False) or b""
    )


async def _read_turn(request: http.Request, body: bytes | None, own: Credentials, limit: int) -> Turn:
    route, kept = Route(request.method, request.path), forwardable(request)
    encoding = request.headers.get("content-encoding", "")
    try:
        if body is None:
            raise errors.too_large("the request", limit, "codex_max_body")
        if encoding:  # a few kilobytes can unpack to the whole limit, and other streams should not wait for that
            body = await asyncio.get_running_loop().run_in_executor(_unpacker, decompress, body, encoding, limit)
        body = await offload.if_large(len(body), partial(own.hide_in_metadata, body))
        return await offload.if_large(len(body), partial(Turn.posted, route, kept, body))
    except MemoryError:
        refusal = errors.failure(413, "request_too_large", "the request does not fit in memory. Lower codex_max_body.")
    except Failure as failure:
        refusal = failure.with_traceback(None)
    return Turn(Request(route, kept, opaque=b""), complete=False, failure=refusal)


class _Stream:
    """Answers a POST with events. It holds the status for a while, so that an early failure gets its own."""

    def __init__(self, stream: ClientStream, keepalive: float, is_codex: bool) -> None:
        self.stream, self.is_codex = stream, is_codex
        self._beats_held = 0
        self._heartbeat = Heartbeat(self._beat)
        self._heartbeat.start(keepalive)

    async def _beat(self) -> None:
        if not self.stream.responded:
            self._beats_held += 1
            if self._beats_held < _BEATS_BEFORE_STATUS:
                return
            await self.stream.respond(200, sse.HEADERS)
        # Only an event resets Codex's idle timer. Other clients would hand an unknown one to their caller.
        await self.stream.write(sse.encode([events.KEEPALIVE]) if self.is_codex else b":\n\n")

    async def begin(self, turn: Turn) -> None:
        self._heartbeat.heard()
        if not self.stream.responded:
            await self.stream.respond(200, {**turn.reply.headers, **sse.HEADERS})
        elif self.is_codex:
            await self.stream.write(sse.encode(frames.header_events(turn.reply.headers)))

    async def send(self, batch: list[Event]) -> list[Event]:
        self._heartbeat.heard()
        await self.stream.write(sse.encode(batch))
        return batch

    async def end(self, turn: Turn, ending: Failure | Event) -> None:
        self.close()
        if isinstance(ending, Event) or self.stream.responded:
            if isinstance(ending, Failure):
                ending = (ending.stream or [ending.as_failed_response(turn.reply.id)])[-1]
            elif not self.is_codex:
                ending = turn.reply.with_output(ending)
            await self.stream.write(sse.encode([ending]))
            await self.stream.end()
        elif ending.stream:
            await self.stream.respond(200, {**ending.headers, **sse.HEADERS}, sse.encode(ending.stream))
        else:
            await self.stream.respond(ending.status, ending.http_headers, ending.as_body())

    def close(self) -> None:
        self._heartbeat.stop()


@attrs.define
class _Document:
    """Answers a client that asked for no stream with the finished response, its output filled in."""

    stream: ClientStream

    async def begin(self, turn: Turn) -> None:
        pass

    async def send(self, batch: list[Event]) -> list[Event]:
        return batch

    async def end(self, turn: Turn, ending: Failure | Event) -> None:
        if isinstance(ending, Failure):
            await self.stream.respond(ending.status, ending.http_headers, ending.as_body())
            return
        response = jsontext.members(turn.reply.with_output(ending).data)["response"]
        await self.stream.respond(200, {**turn.reply.headers, **JSON}, response)


async def _serve_sibling(watcher: TurnFlow, stream: ClientStream, is_plain: bool) -> None:
    turn, flow, shown, is_sent = watcher.turn, watcher.flow, bytearray(), False
    try:
        with steps.ending(turn):
            download = await watcher.outbound.pipeline.fetch(turn, watcher.own, watcher.scope, watcher)
            if is_plain and turn.request.route.name == workspaces.ROUTE:
                body = workspaces.with_origin(await download.read(MB), watcher.outbound.settings.backends.chatgpt)
                download = Download.of(download.status, download.headers, body)
            elif turn.request.route.name == routes.MODELS and not is_from_codex(turn.client_headers):
                body = _as_api_models(await download.read(_MAX_SHOWN_DOWNLOAD))
                download = Download.of(download.status, download.headers, body)
            async with contextlib.aclosing(download.chunks):
                await watcher.show_head(download.status, download.headers)
                await stream.respond(download.status, download.headers)
                async for chunk in download.chunks:
                    await stream.write(chunk)
                    if len(shown) < _MAX_SHOWN_DOWNLOAD:
                        shown += chunk
                    if flow.error and not turn.failure:  # killed
                        break
            is_sent = True
        if turn.failure and not is_sent:
            flow.error = flows.Error(turn.failure.message)
    finally:
        turn.stop_clock(time.time())
        body = bytes(shown)
        if sibling_bodies.may_bring_a_credential(turn.request.route):
            body = sibling_bodies.masked(body, watcher.own)
        elif turn.cover and turn.failure and not turn.attempts and (failure := turn.kept.failure):
            body = failure.as_body()
        await watcher.finish(body)
    if not flow.error:  # else the connection is dropped, which is how HTTP says that a body is cut
        await stream.end()


def _as_api_models(body: bytes) -> bytes:
    """Add the `data` list that an SDK expects to ChatGPT's list of `models`."""
    listing = jsontext.peek(body)
    if "data" in listing or not isinstance(listing.get("models"), list):
        return body
    data = [{"id": jsontext.as_object(model).get("slug"), "object": "model"} for model in listing["models"]]
    return jsontext.dumps({**listing, "object": "list", "data": data})

"""Serve Codex's Responses WebSocket: one transcript, and one turn at a time.

A session has three tasks. One reads the socket, so that pings and interrupts are seen while a turn streams, and queues
the requests. One runs them through the pipeline in order, as its `Client`. One closes the socket when it is long idle.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

import attrs
from mitmproxy import connection, http
from mitmproxy.websocket import WebSocketData
from wsproto.frame_protocol import CloseReason
from wsproto.utilities import generate_accept_token

from mitmcodex.captures import metadata
from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.conversation.transcript import Budget, Transcript
from mitmcodex.conversation.turn import Turn
from mitmcodex.mitm.flows import forwardable, header_items, socket_comment
from mitmcodex.mitm.internals import hooks
from mitmcodex.mitm.internals.messages import make_response
from mitmcodex.mitm.internals.seam import ClientStream
from mitmcodex.mitm.serve import offload, posts
from mitmcodex.mitm.serve.client_socket import ClientSocket
from mitmcodex.mitm.serve.handshake import HandshakeMemory
from mitmcodex.mitm.serve.heartbeat import Heartbeat
from mitmcodex.mitm.serve.outbound import Outbound
from mitmcodex.mitm.serve.turn_flows import TurnFlow, TurnRegister
from mitmcodex.mitm.serve.unseen_flows import flow_class
from mitmcodex.pipeline.cancellation import Interrupted
from mitmcodex.protocol import errors, events, frames
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.headers import is_from_codex
from mitmcodex.protocol.jsontext import as_text
from mitmcodex.protocol.text import one_line
from mitmcodex.upstream.relay import Relay

logger = logging.getLogger(__name__)

MAX_WAITING_FRAMES = 64
IDLE_LIMIT = 2 * 3600
"""Codex opens a new socket, unasked and unharmed, when it finds an idle one closed."""


@attrs.frozen
class SocketServer:
    outbound: Callable[[], Outbound]
    register: TurnRegister
    budget: Budget
    memory: HandshakeMemory

    async def serve(self, own: Credentials, flow: http.HTTPFlow, stream: ClientStream) -> None:
        request = flow.request
        key = request.headers.get("sec-websocket-key")
        if not key or request.method != "GET" or request.headers.get("sec-websocket-version") != "13":
            await posts.refuse(errors.stop("this is not a WebSocket handshake of version 13."), flow, stream)
            return
        thread = one_line(request.headers.get("thread-id", ""))
        flow.metadata[metadata.KEY] = TurnMetadata(kind="socket", thread=thread).dump()
        flow.comment = flow.comment or socket_comment(flow)
        request.raw_content = b""
        task = asyncio.current_task()
        assert task
        hooks.on_kill(flow, task.cancel)
        try:
            await hooks.run("request", flow)
            if flow.response:  # another addon has answered
                await posts.send_response(flow, stream)
            else:
                await self._upgrade(own, flow, stream, key)
        finally:
            hooks.forget_kill(flow)

    async def _upgrade(self, own: Credentials, flow: http.HTTPFlow, stream: ClientStream, key: str) -> None:
        token = generate_accept_token(key.encode(errors="replace")).decode()
        accept = {"upgrade": "websocket", "connection": "Upgrade", "sec-websocket-accept": token}
        memory = self.memory if self.outbound().https else None  # playback leaves the user's state alone
        flow.response = make_response(101, accept | (memory.headers() if memory else {}), b"")
        flow.response.timestamp_end = time.time()
        flow.websocket = WebSocketData()
        socket = ClientSocket(self.outbound, flow, stream, flow.websocket, own)
        handshake = forwardable(flow.request)
        transcript = Transcript(flow.id, handshake, flow.request.path, self.budget, own.is_api_key)
        try:
            await hooks.run("responseheaders", flow)
            await hooks.run("response", flow)
            await stream.respond(101, dict(header_items(flow.response)))
            await hooks.run("websocket_start", flow)
            await OpenSocket(self.register, socket, transcript, memory).run()
        finally:
            await socket.show_end()


@attrs.define(eq=False)
class OpenSocket:
    register: TurnRegister
    socket: ClientSocket
    transcript: Transcript
    memory: HandshakeMemory | None
    _waiting: asyncio.Queue[bytes | Failure] = attrs.field(factory=asyncio.Queue)
    _waiting_bytes: int = 0
    _running: TurnFlow | None = None
    _unsent: list[Event] = attrs.field(factory=list)
    """These go out in one write with whatever comes next."""
    _relay: Relay = attrs.field(factory=Relay)
    _server: connection.Server = attrs.field(factory=lambda: connection.Server(address=None))
    """For the turns' flows, which mitmproxy never dials."""
    _heartbeat: Heartbeat = attrs.field(init=False)
    _is_codex: bool = attrs.field(init=False)

    async def run(self) -> None:
        self._is_codex = is_from_codex(self.transcript.handshake)
        self._heartbeat = Heartbeat(
            partial(self.socket.write, [events.KEEPALIVE]) if self._is_codex else self.socket.ping
        )
        tasks = [asyncio.create_task(work) for work in (self._read(), self._work(), self._close_when_idle())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            self._heartbeat.stop()
            self.transcript.close()
            self._relay.hang_up()
            await asyncio.wait(tasks)

    async def begin(self, turn: Turn) -> None:
        if self._is_codex:
            self._unsent += frames.header_events(turn.reply.headers)
        if self.memory and not turn.prewarm:
            self.memory.learn(turn.reply.headers)

    async def send(self, batch: list[Event]) -> list[Event]:
        self._heartbeat.heard()
        unsent, self._unsent = self._unsent, []
        return await self.socket.send(unsent + batch)

    async def end(self, turn: Turn, ending: Failure | Event) -> None:
        self._heartbeat.pause()
        self._running = None
        self.transcript.end(turn)
        if isinstance(ending, Failure):
            if ending.stream and self._is_codex:  # a refusal inside a 200, whose headers Codex reads as well
                self._unsent += frames.header_events(ending.headers)
            await self.send(list(ending.stream) or [ending.as_frame()])
        else:
            await self.send([ending if self._is_codex else turn.reply.with_output(ending)])

    async def _read(self) -> None:
        async for message in self.socket.messages():
            frame = Event.parse(message) if isinstance(message, bytes) else None
            if frame is None or frame.type in (frames.CREATE, ""):
                self._waiting_bytes += len(frame.data) if frame else 0
                too_much = self._waiting_bytes > self.socket.outbound().settings.limits.body
                if too_much or self._waiting.qsize() >= MAX_WAITING_FRAMES:
                    await self.socket.close(
                        CloseReason.POLICY_VIOLATION, "Too many requests are waiting on this socket."
                    )
                    return
                self._waiting.put_nowait(message)
            elif frame.type == frames.INTERRUPT:
                await self._interrupt(as_text(frame.json().get("response_id")))
            elif frame.type in (frames.STEER, frames.INJECT):
                await self.socket.send([frames.refusal_of(frame)])
            elif not (self._is_codex or self._running):  # it would wait for ever for an answer
                await self.socket.send([errors.stop(f"{one_line(frame.type, 60)} is not supported.").as_frame()])

    async def _interrupt(self, response_id: str) -> None:
        running = self._running
        if running and running.turn.reply.id in (response_id, "") and response_id != self.transcript.response_id:
            self._unsent.append(events.interrupt_accepted(response_id))
            running.scope.cancel(Interrupted(response_id))
        else:  # it has ended already, and the client still waits to hear back
            await self.socket.send([events.interrupt_accepted(response_id)])

    async def _close_when_idle(self) -> None:
        while self._running or self._heartbeat.silence < IDLE_LIMIT:  # noqa: ASYNC110 - it waits for time alone
            await asyncio.sleep(IDLE_LIMIT / 20)
        await self.socket.close(CloseReason.NORMAL_CLOSURE, "Idle.")

    async def _work(self) -> None:
        while True:
            message = await self._waiting.get()
            try:
                async with self.register.in_flight:
                    await self._serve(message)
            except Exception as error:
                logger.exception("A turn failed on a bug in mitmcodex. Please report it.")
                await self.socket.write([errors.bug(error).as_frame()])
            finally:
                self._heartbeat.pause()
                self._running = None
                del message  # it may be megabytes, and the socket may now be idle for an hour

    async def _serve(self, message: bytes | Failure) -> None:
        if isinstance(message, Failure):
            turn = self.transcript.refuse(b"", message)
        else:
            self._waiting_bytes -= len(message)
            turn, parent = await offload.if_large(len(message), lambda: self.transcript.read(message))
            turn = self.transcript.complete(turn, parent)
        flow = http.HTTPFlow(self.socket.flow.client_conn, self._server, live=True)
        watcher = self._running = flow_class(turn)(
            turn, self.socket.own, flow, outbound := self.socket.outbound(), self.register
        )
        self._heartbeat.start(outbound.settings.keepalive)
        await outbound.over(self._relay).run(turn, watcher.own, watcher.scope, self, watcher)
        self.socket.reveal(turn)

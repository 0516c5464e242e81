"""The client's WebSocket: messages in and out, each shown to other addons on its way."""

import asyncio
import struct
import time
from collections.abc import AsyncIterator, Callable

import attrs
import wsproto
from mitmproxy import http
from mitmproxy.websocket import WebSocketData, WebSocketMessage
from wsproto import events as ws
from wsproto.frame_protocol import CloseReason, Opcode

from mitmcodex.conversation.turn import Turn
from mitmcodex.mitm.internals import hooks
from mitmcodex.mitm.internals.seam import ClientStream
from mitmcodex.mitm.serve import offload
from mitmcodex.mitm.serve.outbound import Outbound
from mitmcodex.protocol import errors, frames
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event

# The socket's flow keeps only its latest messages. The turns' flows have everything.
KEPT_MESSAGES = 100
KEPT_BYTES = 256 * 1024
_FRAGMENT = 1024 * 1024
"""Codex drops a socket over a frame of 16 MiB, and takes a message of four times that."""
_FINAL = 0x80
_WHOLE_TEXT = _FINAL | Opcode.TEXT


@attrs.define
class ClientSocket:
    outbound: Callable[[], Outbound]
    flow: http.HTTPFlow
    stream: ClientStream
    log: WebSocketData
    own: Credentials
    _unrevealed: list[tuple[WebSocketMessage, bytes]] = attrs.field(factory=list)
    """Under guards, a message keeps only its type in the flow, until `reveal` gives what a record may have."""
    _connection: wsproto.Connection = attrs.field(factory=lambda: wsproto.Connection(wsproto.ConnectionType.SERVER))
    _hook_order: asyncio.Lock = attrs.field(factory=asyncio.Lock)
    _parts: list[bytes] = attrs.field(factory=list)
    _size: int = 0
    _kept_bytes: int = 0

    async def messages(self) -> AsyncIterator[bytes | Failure]:
        """Yield the client's messages until it closes, and a `Failure` for each that cannot be served."""
        while True:
            self._connection.receive_data(await self.stream.read())
            for event in self._connection.events():
                if isinstance(event, ws.TextMessage | ws.BytesMessage):
                    if (message := await self._assemble(event)) is not None:
                        yield message
                elif isinstance(event, ws.Ping):
                    await self.stream.write(self._connection.send(event.response()))
                elif isinstance(event, ws.CloseConnection):
                    await self.close(event.code, event.reason or "", by_client=True)
                    return

    async def send(self, batch: list[Event]) -> list[Event]:
        """Return the events as they went out."""
        if not hooks.listeners.has_audience():
            await self.write(batch)
            return batch
        every_event = self.outbound().settings.delta_hooks
        sent = []
        for event in batch:
            if event.is_delta and not every_event:
                sent.append(event)
            elif (data := await self._show(event.data, from_client=False)) is not None:
                sent.append(event if data is event.data else Event.parse(data.decode(errors="replace").encode()))
        await self.write(sent)
        return sent

    def reveal(self, turn: Turn) -> None:
        """Fill in the messages of a turn that has ended."""
        if not self._unrevealed:
            return
        answers = [(message, data) for message, data in self._unrevealed if not message.from_client]
        stream = [Event.parse(data) for _, data in answers]
        for (message, _), event in zip(answers, turn.cover.events(stream) if turn.cover else stream, strict=True):
            if not event.type.startswith((frames.STEER, frames.INJECT)):  # their refusals quote unscreened input
                message.content = event.data
        waiting = [(message, data) for message, data in self._unrevealed if message.from_client]
        for message, data in waiting:
            if data is turn.frame:
                message.content = turn.kept.frame
        self._unrevealed = [(message, data) for message, data in waiting if data is not turn.frame]
        self._kept_bytes = sum(len(message.content) for message in self.log.messages)
        self._trim(0)

    async def write(self, batch: list[Event]) -> None:
        await self.stream.write(b"".join([_text_frame(event.data) for event in batch]))

    async def ping(self) -> None:
        await self.stream.write(self._connection.send(ws.Ping()))

    async def close(self, code: int, reason: str = "", by_client: bool = False) -> None:
        self.log.close_code, self.log.close_reason, self.log.closed_by_client = int(code), reason, by_client
        await self.stream.write(self._connection.send(ws.CloseConnection(code, reason)))
        await self.stream.hang_up()  # now, or the client's own hang-up would cancel the tidying that follows

    async def show_end(self) -> None:
        if self.log.close_code is None:  # Codex drops its socket without a goodbye
            self.log.close_code, self.log.closed_by_client = int(CloseReason.ABNORMAL_CLOSURE), not self.flow.error
        self.log.timestamp_end = time.time()
        await hooks.run("websocket_end", self.flow, may_pause=False)

    async def _assemble(self, piece: ws.TextMessage | ws.BytesMessage) -> bytes | Failure | None:
        limit = self.outbound().settings.limits.body
        data = piece.data.encode() if isinstance(piece.data, str) else bytes(piece.data)
        before, size = self._size, self._size + len(data)
        self._size = 0 if piece.message_finished else size
        if size > limit:  # refuse at once, and let the rest of it go by
            self._parts.clear()
            return errors.too_large("the frame", limit, "codex_max_body") if before <= limit else None
        self._parts.append(data)
        if not piece.message_finished:
            return None
        parts, self._parts = self._parts, []
        message = await offload.if_large(size, lambda: self.own.hide_in_metadata(b"".join(parts)))
        if not isinstance(piece, ws.TextMessage):
            return errors.stop("binary frames are not part of this protocol. Send JSON as text.")
        return await self._show(message, from_client=True) if hooks.listeners.has_audience() else message

    async def _show(self, data: bytes, from_client: bool) -> bytes | None:
        message = WebSocketMessage(Opcode.TEXT, from_client, data)
        is_guarded = self.outbound().has_guards
        async with self._hook_order:  # addons find their message at the end of the list
            self.log.messages.append(message)
            try:
                await hooks.run("websocket_message", self.flow, skipping=hooks.REPORTING if is_guarded else frozenset())
            finally:
                data = message.content
                if is_guarded:
                    self._withhold(message)
            self._trim(len(message.content))
        return None if message.dropped else data

    def _withhold(self, message: WebSocketMessage) -> None:
        kind = Event.parse(message.content).type
        if kind == frames.INTERRUPT:
            return
        if not message.dropped and (not message.from_client or kind == frames.CREATE):
            self._unrevealed = [*self._unrevealed[-KEPT_MESSAGES:], (message, message.content)]
        message.content = Event.make(kind, withheld=True).data

    def _trim(self, added: int) -> None:
        messages = self.log.messages
        self._kept_bytes += added
        while messages and (len(messages) > KEPT_MESSAGES or self._kept_bytes > KEPT_BYTES):
            self._kept_bytes -= len(messages.pop(0).content)
        if not messages:
            self._kept_bytes = 0


def _text_frame(payload: bytes) -> bytes:
    """Frame bytes as a text message. wsproto takes only `str`, which makes a small turn 4% slower."""
    if len(payload) <= _FRAGMENT:
        return _frame(_WHOLE_TEXT, payload)
    first, *middle, last = (payload[start : start + _FRAGMENT] for start in range(0, len(payload), _FRAGMENT))
    following = (_frame(Opcode.CONTINUATION, piece) for piece in middle)
    return b"".join([_frame(Opcode.TEXT, first), *following, _frame(_FINAL | Opcode.CONTINUATION, last)])


def _frame(head: int, payload: bytes) -> bytes:
    size = len(payload)
    if size < 126:
        return b"%c%c%b" % (head, size, payload)
    return (struct.pack("!BBH", head, 126, size) if size < 65536 else struct.pack("!BBQ", head, 127, size)) + payload

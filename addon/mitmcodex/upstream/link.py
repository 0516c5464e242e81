"""One WebSocket to the backend."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Literal, Self

import aiohttp
import attrs
from aiohttp import WSMsgType
from aiohttp.http_websocket import WSMessageTextBytes
from yarl import URL

from mitmcodex.upstream.connections import CONNECT_TIMEOUT, Connections

type Message = aiohttp.WSMessage | WSMessageTextBytes

_PONG_TIMEOUT = 3.0
_GOODBYE_TIMEOUT = 0.1
_open: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly


class Declined(Exception):
    """The backend answered the upgrade with another status."""

    def __init__(self, status: int) -> None:
        self.status = status


@attrs.define(eq=False)
class Link:
    """An open socket, with a task that keeps reading it so that pings are answered and a close is seen while idle."""

    socket: "aiohttp.ClientWebSocketResponse[Literal[False]]"
    inbox: asyncio.Queue[Message] = attrs.field(factory=lambda: asyncio.Queue(maxsize=64))
    """Text messages, and last whatever ended the socket."""
    heard_at: float = attrs.field(factory=time.monotonic)
    is_open: bool = True
    """False once the socket has ended. Until then, the inbox holds only text."""
    _stirred: asyncio.Event = attrs.field(factory=asyncio.Event)
    _reader: asyncio.Task[None] = attrs.field(init=False)

    @classmethod
    async def open(
        cls,
        connections: Connections,
        url: URL,
        headers: Mapping[str, str],
        max_event: int,
        on_response: Callable[[aiohttp.ClientResponse], None],
    ) -> Self:
        """Connect. Raises `Declined`, `Failure` if it cannot dial, or one of `faults.BREAKS` in the handshake."""

        async def upgrade(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
            on_response(response := await send(request))
            if response.status != 101:  # aiohttp would follow a redirect, with the account's headers
                response.close()
                raise Declined(response.status)
            return response

        session = connections.session(upgrade)
        try:
            async with asyncio.timeout(2 * CONNECT_TIMEOUT):
                socket = await session.ws_connect(
                    url, headers=headers, compress=15, max_msg_size=max_event, autoping=False, decode_text=False
                )
        except BaseException:
            await session.close()
            raise
        link = cls(socket)
        link._reader = asyncio.Task(link._read(session), loop=asyncio.get_running_loop(), eager_start=True)
        _open.add(link._reader)
        link._reader.add_done_callback(_open.discard)
        return link

    async def answers_ping(self) -> bool:
        """Ping the backend, and say whether the socket is usable. Call it only between responses, when it reads."""
        self._stirred.clear()
        try:
            async with asyncio.timeout(_PONG_TIMEOUT):
                await self.socket.ping()
                await self._stirred.wait()
        except (OSError, aiohttp.ClientError):
            return False
        return self.is_open and self.inbox.empty()

    def close(self) -> None:
        """Have the reading task close the socket. This does not wait, so no cancellation can leave it half done."""
        if not self._reader.cancelling():
            self._reader.cancel()

    async def _receive(self) -> Message:
        try:
            return await self.socket.receive()
        except TimeoutError as error:  # the kernel's, which aiohttp takes for its own and raises
            return aiohttp.WSMessage(WSMsgType.ERROR, error, None)

    async def _read(self, session: aiohttp.ClientSession) -> None:
        async with session:
            try:
                while (message := await self._receive()).type in (WSMsgType.TEXT, WSMsgType.PING, WSMsgType.PONG):
                    if message.type is WSMsgType.TEXT:
                        await self.inbox.put(message)
                    elif message.type is WSMsgType.PING:
                        with contextlib.suppress(OSError):  # the next read says what is wrong
                            await self.socket.pong(message.data)
                    else:
                        self._stirred.set()
                    self.heard_at = time.monotonic()
                self.is_open = False
                await self.inbox.put(message)
            finally:
                self._stirred.set()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_GOODBYE_TIMEOUT):
                        await self.socket.close()

"""The relay upstream: a WebSocket to the backend that carries only what is new, for slow uplinks.

It remembers what the backend holds on that socket. A request that extends this, with the same settings, goes as a
delta, and any other goes whole. After anything but a completed response it hangs up, since nothing is then known.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Mapping
from urllib.parse import urlsplit

import aiohttp
import attrs

from mitmcodex.conversation.reply import AssembledReply
from mitmcodex.protocol import errors, events, frames, headers
from mitmcodex.protocol.answer import Answer, Download
from mitmcodex.protocol.codex_edits import as_sent_back
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.items import Items
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.request import Request
from mitmcodex.upstream.https import Https, network_failure
from mitmcodex.upstream.network import CONNECT_TIMEOUT, Network

logger = logging.getLogger(__name__)

MAX_FRAME = 16 * MB
"""The backend's socket refuses larger frames."""
_CONNECTION_LOST = "upstream_socket_closed"
_NEEDS_NEW_SOCKET = (errors.UNKNOWN_PARENT, "websocket_connection_limit_reached", _CONNECTION_LOST)
# With these the account is at fault, not the socket. HTTPS then gets the same refusal, with its reason.
_PASSING_REFUSALS = (401, 429)


@attrs.frozen
class _Held:
    """What the backend remembers on its socket."""

    response_id: str
    settings: Mapping[str, bytes]
    items: Items


@attrs.define
class _Link:
    """An open socket. A task keeps reading it, so that pings are answered and a close is seen while idle."""

    socket: aiohttp.ClientWebSocketResponse
    credentials: Credentials
    inbox: asyncio.Queue[aiohttp.WSMessage] = attrs.field(factory=lambda: asyncio.Queue(maxsize=64))
    held: _Held | None = None
    reader: asyncio.Task[None] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.reader = asyncio.create_task(self._read())

    async def _read(self) -> None:
        while True:
            message = await self.socket.receive()
            await self.inbox.put(message)
            if message.type is not aiohttp.WSMsgType.TEXT:
                return

    async def aclose(self) -> None:
        self.reader.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.1):  # a busy backend's goodbye is not worth a wait
                await self.socket.close()


@attrs.define
class Relay:
    """One for each client socket. It is given whole requests, and works out the delta itself."""

    https: Https
    network: Network
    _session: aiohttp.ClientSession | None = None
    _link: _Link | None = None
    _declined: bool = False

    async def respond(self, request: Request, credentials: Credentials) -> Answer:
        # Anything left in the inbox is a close, or a late event that would pass for this request's answer.
        if self._link and (self._link.credentials != credentials or not self._link.inbox.empty()):
            await self._hang_up()
        if self._link:
            try:
                return await self._send(self._link, request, credentials)
            except Failure as failure:
                if not failure.is_a(*_NEEDS_NEW_SOCKET):
                    raise
        self._link = None if self._declined else await self._connect(request, credentials)
        if self._link is None:
            return await self.https.respond(request, credentials)
        return await self._send(self._link, request, credentials)

    async def fetch(self, request: Request, credentials: Credentials) -> Download:
        return await self.https.fetch(request, credentials)

    async def aclose(self) -> None:
        await self._hang_up()
        if self._session:
            await self._session.close()

    async def _connect(self, request: Request, credentials: Credentials) -> _Link | None:
        self._session = self._session or aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar())
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                socket = await self._session.ws_connect(
                    self.https.backends.url(request.route, is_api_key=credentials.is_api_key),
                    headers={**frames.handshake_for(request), **credentials.headers},
                    proxy=self.network.proxy,
                    ssl=self.network.ssl_context,
                    compress=15,
                    max_msg_size=self.https.limits.event,
                )
        except aiohttp.WSServerHandshakeError as refusal:
            self._declined = refusal.status not in _PASSING_REFUSALS
            logger.info(f"The backend answered {refusal.status} to a WebSocket, so this turn goes over HTTPS.")
        except (aiohttp.ClientError, TimeoutError) as cause:
            self._declined = not isinstance(cause, aiohttp.ClientConnectorError)
            logger.info(f"No WebSocket to the backend ({type(cause).__name__}), so this turn goes over HTTPS.")
        else:
            return _Link(socket, credentials)
        return None

    async def _send(self, link: _Link, request: Request, credentials: Credentials) -> Answer:
        held = link.held
        if held and held.settings == _settings(request) and request.items[: len(held.items)] == held.items:
            frame = frames.write_create(request, held.response_id, request.items[len(held.items) :])
        else:
            frame = frames.write_create(request, None, request.items)
        if len(frame) > MAX_FRAME:
            return await self.https.respond(request, credentials)
        return await Answer({}, self._exchange(link, request, frame)).until_output()

    async def _exchange(self, link: _Link, request: Request, frame: bytes) -> AsyncGenerator[list[Event]]:
        reply = AssembledReply()
        link.held = None
        try:
            async with asyncio.timeout(self.https.timeout):
                await link.socket.send_frame(frame, aiohttp.WSMsgType.TEXT)
            while reply.terminal is None:
                batch = [link.credentials.mask_error(await self._next_event(link))]
                reply.deliver(reply.receive(batch))
                if reply.terminal and reply.terminal.type == events.COMPLETED:
                    output = tuple(as_sent_back(item, request.turn_id) for item in reply.items)
                    link.held = _Held(reply.id, _settings(request), request.items + output)
                yield batch
        except TimeoutError as cause:
            host = urlsplit(self.https.backends.url(request.route, is_api_key=link.credentials.is_api_key)).hostname
            raise network_failure(cause, host or "", self.https.timeout) from None
        except (aiohttp.ClientError, ConnectionError):
            # With no event yet, the socket had gone stale. After one, the backend has begun to work, and to bill.
            code = "upstream_error" if reply.received else _CONNECTION_LOST
            raise errors.failure(502, code, "the backend closed its socket before the response was complete.") from None
        finally:
            if link.held is None:  # closing is the one sure way to stop a response and to know what is held
                await self._hang_up()

    async def _next_event(self, link: _Link) -> Event:
        async with asyncio.timeout(self.https.timeout):
            message = await link.inbox.get()
        if message.type is aiohttp.WSMsgType.TEXT:
            return Event.parse(message.data.encode())
        if getattr(message.data, "code", None) == aiohttp.WSCloseCode.MESSAGE_TOO_BIG:
            raise errors.too_large("an event from the backend", self.https.limits.event, "codex_max_event")
        raise ConnectionError

    async def _hang_up(self) -> None:
        link, self._link = self._link, None
        if link:
            await link.aclose()


def _settings(request: Request) -> dict[str, bytes]:
    """What must be unchanged for the backend to take a delta."""
    settings = {name: value for name, value in request.fields.items() if name != "client_metadata"}
    return settings | {headers.LITE: request.headers.get(headers.LITE, "").encode()}

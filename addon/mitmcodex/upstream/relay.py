"""The relay upstream: a WebSocket to the backend that carries only what is new, for slow uplinks.

It remembers what the backend holds on that socket. A request that extends this, with the same settings, goes as a
delta, and any other goes whole. After anything but a completed response it hangs up, since nothing is then known.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Mapping
from functools import partial
from typing import Self

import aiohttp
import attrs

from mitmcodex.channel import sender
from mitmcodex.channel.events import Relayed
from mitmcodex.conversation.reply import AssembledReply
from mitmcodex.pipeline.answer import Answer, Download
from mitmcodex.protocol import errors, events, frames, headers, sse
from mitmcodex.protocol.codex_edits import as_sent_back
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.items import Items
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.request import Request
from mitmcodex.upstream import faults
from mitmcodex.upstream.connections import TRUSTED_IDLE, Connections, as_yarl
from mitmcodex.upstream.https import Https
from mitmcodex.upstream.link import Declined, Link, Message

logger = logging.getLogger(__name__)

MAX_FRAME = 16 * MB
"""The backend's socket refuses larger frames."""
# The backend has refused these outright, so sending again pays for nothing twice.
_NEEDS_NEW_SOCKET = (errors.UNKNOWN_PARENT, "websocket_connection_limit_reached")
# With these the account or the moment is at fault, not the socket. HTTPS then gets the refusal, with its reason.
_PASSING_REFUSALS = (401, 429, 500, 502, 503, 504)
_LASTING_HEADERS = (headers.REASONING_INCLUDED, "openai-model")


@attrs.frozen
class _Held:
    """What the backend remembers on its socket."""

    response_id: str
    settings: Mapping[str, bytes]
    items: Items


@attrs.define
class Relay:
    """The upstream of one client socket, for one turn at a time. It takes whole requests, and works out the delta."""

    _https: Https | None = None
    _link: Link | None = None
    _credentials: Credentials | None = None
    _handshake: Headers = attrs.field(factory=dict)
    """The headers of the backend's 101."""
    _held: _Held | None = None
    _declined: bool = False

    def beside(self, https: Https) -> Self:
        """Use the settings of `https` from now on, and hang up a socket that was opened under other ones."""
        if (old := self._https) and old is not https:
            if (old.transport, old.backends, old.limits) != (https.transport, https.backends, https.limits):
                self.hang_up()
                self._declined = False
        self._https = https
        return self

    @property
    def https(self) -> Https:
        assert self._https
        return self._https

    @property
    def _connections(self) -> Connections:
        assert isinstance(self.https.transport, Connections)
        return self.https.transport

    async def respond(self, request: Request, credentials: Credentials) -> Answer:
        if self._link and self._credentials == credentials and await self._is_alive(self._link):
            try:
                return await self._send(self._link, request, credentials)
            except Failure as failure:
                if not failure.is_a(*_NEEDS_NEW_SOCKET):
                    raise
        self.hang_up()
        if not self._declined:
            await faults.redial(partial(self._connect, request, credentials), self.https.reconnect)
        if self._link is None:
            return await self._post(request, credentials)
        return await self._send(self._link, request, credentials)

    async def fetch(self, request: Request, credentials: Credentials) -> Download:
        return await self.https.fetch(request, credentials)

    def hang_up(self) -> None:
        if self._link:
            self._link.close()
        self._link = self._held = None

    async def _is_alive(self, link: Link) -> bool:
        if not link.inbox.empty():  # a close, or a late event that would pass for this request's answer
            return False
        trusted_since = max(time.monotonic() - TRUSTED_IDLE, self._connections.last_fault)
        if link.heard_at > trusted_since or await link.answers_ping():
            return True
        self._connections.note_fault()
        return False

    async def _connect(self, request: Request, credentials: Credentials) -> None:
        https, url = self.https, self.https.url_of(request, credentials)

        def learn(response: aiohttp.ClientResponse) -> None:
            https.cookies.learn(credentials, url, response.headers.getall("set-cookie", ()))
            self._handshake = headers.forwardable(response.headers.items())

        handshake = frames.handshake_for(request) | https.cookies.headers(credentials, url)
        try:
            self._link = await Link.open(self._connections, as_yarl(url), handshake, https.limits.event, learn)
            self._credentials = credentials
        except Declined as refusal:
            self._declined = refusal.status not in _PASSING_REFUSALS
            logger.info(f"The backend answered {refusal.status} to a WebSocket, so this turn goes over HTTPS.")
        except faults.BREAKS as cause:
            self._declined = True
            logger.info(f"No WebSocket to the backend ({type(cause).__name__}), so this turn goes over HTTPS.")

    async def _post(self, request: Request, credentials: Credentials) -> Answer:
        sender.send_once(Relayed(is_on_socket=False))
        return await self.https.respond(request, credentials)

    async def _send(self, link: Link, request: Request, credentials: Credentials) -> Answer:
        held = self._held
        if held and held.settings == _settings(request) and request.items[: len(held.items)] == held.items:
            frame = frames.write_create(request, held.response_id, request.items[len(held.items) :])
        else:
            frame = frames.write_create(request, None, request.items)
        if len(frame) > MAX_FRAME:
            return await self._post(request, credentials)
        sender.send_once(Relayed(is_on_socket=True))
        # Quota and turn state in the handshake are stale after its first response.
        shown = {name: value for name, value in self._handshake.items() if not held or name in _LASTING_HEADERS}
        host = self.https.url_of(request, credentials).host
        return await Answer(shown, self._exchange(link, request, frame, host)).until_output()

    async def _exchange(self, link: Link, request: Request, frame: bytes, host: str) -> AsyncGenerator[list[Event]]:
        reply, connections, timeout = AssembledReply(), self._connections, self.https.timeout
        self._held = held = None
        try:
            async with asyncio.timeout(timeout):
                await link.socket.send_frame(frame, aiohttp.WSMsgType.TEXT)
                message = await link.inbox.get()
            while True:
                batch = [self._event_in(message)]
                while batch[-1].type not in events.TERMINAL and link.is_open and not link.inbox.empty():
                    batch.append(self._event_in(link.inbox.get_nowait()))
                reply.deliver(reply.receive(batch))
                if reply.terminal and reply.terminal.type == events.COMPLETED:
                    output = tuple(as_sent_back(item, request.turn_id) for item in reply.items)
                    self._held = held = _Held(reply.id, _settings(request), request.items + output)
                yield batch
                if reply.terminal:
                    return
                async with asyncio.timeout(timeout):
                    message = await link.inbox.get()
        except faults.BREAKS as cause:
            raise connections.broken(cause, host, timeout) from None
        finally:
            if held is None and self._link is link:  # the one sure way to stop a response and to know what is held
                self.hang_up()

    def _event_in(self, message: Message) -> Event:
        if message.type is aiohttp.WSMsgType.TEXT:
            return Event.parse(sse.valid_utf8(message.data))
        if getattr(message.data, "code", None) == aiohttp.WSCloseCode.MESSAGE_TOO_BIG:
            raise errors.too_large("an event from the backend", self.https.limits.event, "codex_max_event")
        raise aiohttp.ServerDisconnectedError


def _settings(request: Request) -> dict[str, bytes]:
    """Return the parts of a request that must be unchanged for the backend to take a delta."""
    settings = {name: value for name, value in request.fields.items() if name != "client_metadata"}
    return settings | {headers.LITE: request.headers.get(headers.LITE, "").encode()}

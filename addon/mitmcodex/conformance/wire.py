"""Codex's side of the connection to the proxy: one socket, or a POST for each request."""

import asyncio
import contextlib
import io
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import aiohttp

from mitmcodex.conformance import endings
from mitmcodex.conformance.endings import Ending
from mitmcodex.protocol import errors, sse
from mitmcodex.protocol.compression import zstd
from mitmcodex.protocol.jsontext import dumps, peek
from mitmcodex.protocol.text import one_line
from mitmcodex.testing.replies import Json

_LARGEST_EVENT = 64 * 1024 * 1024
_BROKEN = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, errors.Failure)


class Wire:
    """Each method that talks to the proxy may wait for ever, so its caller sets the limit."""

    def __init__(self, base_url: str, headers: Mapping[str, str]) -> None:
        self.url, self.headers = f"{base_url}/responses", headers
        self.response_headers: Mapping[str, str] = {}
        """Those of the latest handshake or POST."""
        self.sockets = 0
        self._session: aiohttp.ClientSession | None = None
        self._socket: aiohttp.ClientWebSocketResponse | None = None

    @property
    def is_open(self) -> bool:
        return self._socket is not None

    async def connect(self) -> Ending | None:
        """Open a socket. Return how the upgrade was refused, if it was."""
        headers = {**self.headers, "openai-beta": "responses_websockets=2026-02-06"}
        try:
            self._socket = await self._client().ws_connect(self.url, headers=headers, max_msg_size=_LARGEST_EVENT)
        except aiohttp.WSServerHandshakeError as refusal:
            return Ending("retry", f"HTTP {refusal.status} for its upgrade", status=refusal.status)
        except _BROKEN as error:
            return _broken(error)
        self.sockets += 1
        return None

    async def send(self, frame: Json) -> None:
        assert self._socket
        with contextlib.suppress(*_BROKEN):  # the next read tells how the socket ended
            await self._socket.send_frame(dumps(frame), aiohttp.WSMsgType.TEXT)

    async def frames(self) -> AsyncGenerator[Json | Ending]:
        """Yield the socket's events, and then how it broke. What is not a JSON object comes as an empty one."""
        assert self._socket
        while (message := await self._socket.receive()).type is aiohttp.WSMsgType.TEXT:
            yield peek(message.data.encode())
        if message.type is aiohttp.WSMsgType.BINARY:
            yield Ending("retry", "a binary frame, where it reads only text")
        else:
            yield Ending("retry", f"a closed socket (code {self._socket.close_code or message.data})")

    async def post(self, body: Json, headers: Mapping[str, str], compresses: bool) -> AsyncGenerator[Json | Ending]:
        """Yield the events of a POST's response, and then how it ended if no event said so."""
        headers = {**self.headers, **headers, "accept": "text/event-stream", "content-type": "application/json"}
        data = dumps(body)
        if compresses:
            data, headers["content-encoding"] = zstd.compress(data), "zstd"
        try:
            payload = aiohttp.BytesIOPayload(io.BytesIO(data))
            async with self._client().post(self.url, data=payload, headers=headers) as response:
                if response.status >= 300:
                    try:
                        start = await response.content.readexactly(65536)
                    except asyncio.IncompleteReadError as whole:
                        start = whole.partial
                    yield endings.of_http_error(response.status, response.headers, start)
                    return
                decoder = sse.Decoder(_LARGEST_EVENT)
                async for chunk in response.content.iter_any():
                    for event in decoder.feed(chunk):
                        yield event.json()
            yield Ending("retry", "a stream that ended before response.completed")
        except _BROKEN as error:
            yield _broken(error)

    async def drop(self) -> None:
        """Drop every connection with no closing handshake, as Codex does."""
        session, self._session, self._socket = self._session, None, None
        if session:
            await session.close()

    def _client(self) -> aiohttp.ClientSession:
        if self._session is None:
            trace = aiohttp.TraceConfig()
            trace.on_request_end.append(self._keep_headers)
            trace.on_request_redirect.append(_refuse_redirect)
            self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), trace_configs=[trace])
        return self._session

    async def _keep_headers(self, _session: object, _context: object, end: Any) -> None:
        self.response_headers = end.response.headers


async def _refuse_redirect(_session: object, _context: object, redirect: Any) -> None:
    """Keep every request at the URL that the user gave."""
    raise aiohttp.ClientError(f"a redirect to {redirect.response.headers.get('location')}, which is not followed")


def _broken(error: Exception) -> Ending:
    if isinstance(error, aiohttp.ClientConnectorError):
        return Ending("retry", f"no connection to the proxy ({one_line(str(error.os_error), 200)})")
    return Ending("retry", f"a broken connection ({one_line(str(error), 200) or type(error).__name__})")

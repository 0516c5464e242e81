"""The default upstream: one HTTPS request for each turn."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from functools import lru_cache, partial
from typing import cast

import attrs
import httpx

from mitmcodex.pipeline.answer import Answer, Download
from mitmcodex.protocol import errors, events, headers, sse
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.limits import Limits
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Backends
from mitmcodex.upstream import faults
from mitmcodex.upstream.cookies import Cookies
from mitmcodex.upstream.uploads import Uploads

_DRAIN_TIMEOUT = 5.0
_SLICE = 256 * 1024
_parse_url = lru_cache(maxsize=64)(httpx.URL)
_draining: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly


@attrs.frozen
class Https:
    transport: httpx.AsyncBaseTransport
    backends: Backends
    limits: Limits = attrs.field(factory=Limits)
    timeout: float = 300.0
    """How long the backend may stay silent."""
    reconnect: float = 0.0
    """How long to keep dialling for a request that carries the conversation. Any other is tried once."""
    url: str | None = None
    """Where every request goes instead. Credentials never follow it there."""
    cookies: Cookies = attrs.field(factory=Cookies)
    uploads: Uploads = attrs.field(factory=Uploads)

    async def respond(self, request: Request, credentials: Credentials) -> Answer:
        download = await self.fetch(request, credentials)
        return Answer(download.headers, _batches(await download.event_stream(), self.limits))

    async def fetch(self, request: Request, credentials: Credentials) -> Download:
        plain_headers, body = dict(request.headers), request.body
        if request.route.is_turn and not (credentials.is_api_key or self.url):  # where Codex compresses
            plain_headers["content-encoding"], body = "zstd", await self.uploads.compress(request)
        if body:
            plain_headers["content-length"] = str(len(body))
        url, sent = self.url_of(request, credentials), Credentials(is_api_key=True) if self.url else credentials
        attempt = partial(self._send, request, url, sent, plain_headers, body)
        return await faults.redial(attempt, self.reconnect if request.route.carries_text else 0)

    def url_of(self, request: Request, credentials: Credentials) -> httpx.URL:
        try:
            return _parse_url(self.url or self.backends.url(request.route, is_api_key=credentials.is_api_key))
        except httpx.InvalidURL as cause:
            raise errors.stop(f"the request's URL is not valid ({cause}).") from None

    async def _send(
        self, request: Request, url: httpx.URL, credentials: Credentials, plain_headers: dict[str, str], body: bytes
    ) -> Download:
        all_headers = plain_headers | self.cookies.headers(credentials, url)
        outgoing = httpx.Request(
            request.route.method,
            url,
            headers=[(name.encode(), value.encode(errors="replace")) for name, value in all_headers.items()],
            stream=_Slices(body) if len(body) > 2 * _SLICE else httpx.ByteStream(body),
            extensions={"timeout": {"read": self.timeout}},
        )
        response = await self.transport.handle_async_request(outgoing)
        received = response.headers.multi_items()
        self.cookies.learn(credentials, url, [value for name, value in received if name == "set-cookie"])
        chunks = aiter(cast(httpx.AsyncByteStream, response.stream))
        return Download(response.status_code, headers.forwardable(received), cast(AsyncGenerator[bytes], chunks))


@attrs.frozen
class _Slices(httpx.AsyncByteStream):
    """A large body, sent in slices. Sent whole, it is copied twice more and encrypted while other streams wait."""

    body: bytes

    async def __aiter__(self) -> AsyncGenerator[bytes]:
        whole = memoryview(self.body)
        for start in range(0, len(whole), _SLICE):
            yield cast(bytes, whole[start : start + _SLICE])
            await asyncio.sleep(0)


async def _batches(chunks: AsyncGenerator[bytes], limits: Limits) -> AsyncGenerator[list[Event]]:
    decoder = sse.Decoder(limits.event)
    ended = False
    try:
        async for chunk in chunks:
            if batch := decoder.feed(chunk):
                ended = batch[-1].type in events.TERMINAL
                yield batch
        if batch := decoder.close():
            yield batch
    finally:
        if ended:
            task = asyncio.Task(_drain(chunks))  # not eagerly, so that the client gets its ending first
            _draining.add(task)
            task.add_done_callback(_draining.discard)
        else:
            await chunks.aclose()


async def _drain(chunks: AsyncGenerator[bytes]) -> None:
    """Read the end of the body, so that the next turn can use the connection and skip a TLS handshake."""
    with contextlib.suppress(Failure, TimeoutError, RuntimeError):  # aiohttp raises the last once it has been closed
        async with contextlib.aclosing(chunks), asyncio.timeout(_DRAIN_TIMEOUT):
            async for _ in chunks:
                pass

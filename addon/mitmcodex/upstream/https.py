"""The default upstream: one HTTPS request for each turn."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from functools import lru_cache
from typing import cast

import aiohttp
import attrs
import httpx

from mitmcodex.protocol import errors, events, headers, sse
from mitmcodex.protocol.answer import Answer, Download
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.limits import MB, Limits
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Backends
from mitmcodex.upstream.network import CONNECT_TIMEOUT

_NETWORK_ERRORS = (httpx.HTTPError, aiohttp.ClientError, TimeoutError)
_NEVER_DELIVERED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)
_DRAIN_TIMEOUT = 5.0
_SLICE = 256 * 1024
_draining: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly
_parse_url = lru_cache(maxsize=64)(httpx.URL)


@attrs.frozen
class Https:
    transport: httpx.AsyncBaseTransport
    backends: Backends
    limits: Limits = attrs.field(factory=Limits)
    timeout: float = 300.0
    """How long the backend may stay silent."""
    url: str | None = None
    """Where every request goes instead. Credentials never follow it there."""

    async def respond(self, request: Request, credentials: Credentials) -> Answer:
        download = await self.fetch(request, credentials)
        await download.raise_unless_stream()
        return Answer(download.headers, _batches(download.chunks, credentials, self.limits))

    async def fetch(self, request: Request, credentials: Credentials) -> Download:
        try:
            url = _parse_url(self.url or self.backends.url(request.route, is_api_key=credentials.is_api_key))
        except httpx.InvalidURL as cause:
            raise errors.stop(f"the request's URL is not valid ({cause}).") from None
        given = {**request.headers, **({} if self.url else credentials.headers)}
        if body := request.body:
            given["content-length"] = str(len(body))
        outgoing = httpx.Request(
            request.route.method,
            url,
            headers=[(name.encode(), value.encode(errors="replace")) for name, value in given.items()],
            content=_slices(body) if len(body) > _SLICE else body,
            extensions={"timeout": {"connect": CONNECT_TIMEOUT, "read": self.timeout}},
        )
        try:
            async with asyncio.timeout(self.timeout):  # the read timeout does not cover a stalled upload
                response = await self.transport.handle_async_request(outgoing)
        except _NETWORK_ERRORS as cause:
            raise network_failure(cause, url.host, self.timeout) from None
        response.request = outgoing
        kept = headers.forwardable(response.headers.multi_items())
        if response.status_code < 400:
            return Download(response.status_code, kept, self._chunks(response))
        body = await Download(response.status_code, kept, self._chunks(response)).read(MB)
        return Download.of(response.status_code, kept, credentials.mask(body))

    async def _chunks(self, response: httpx.Response) -> AsyncGenerator[bytes]:
        assert isinstance(response.stream, httpx.AsyncByteStream)
        source = response.aiter_bytes() if "content-encoding" in response.headers else response.stream
        try:
            async for chunk in source:
                yield chunk
        except _NETWORK_ERRORS as cause:
            raise network_failure(cause, response.request.url.host, self.timeout) from None
        finally:
            await response.aclose()


def network_failure(cause: BaseException, host: str, timeout: float) -> Failure:
    """Names the kind of fault only: the libraries' own messages can quote headers and proxy passwords."""
    origin = cause.__cause__ if isinstance(cause, httpx.HTTPError) else cause
    if isinstance(origin, aiohttp.ClientConnectorCertificateError):
        return errors.stop(f"the certificate of {host} is not trusted. Behind a company proxy, set codex_upstream_ca.")
    if isinstance(origin, aiohttp.ClientHttpProxyError):
        return errors.unreachable(f"codex_upstream_proxy answered {origin.status} when asked for {host}.")
    if isinstance(origin, _NEVER_DELIVERED):
        reason = getattr(origin, "strerror", None) or "no answer"
        return errors.unreachable(f"cannot connect to {host} ({reason}). Check the network and codex_upstream.")
    if isinstance(origin, TimeoutError):
        return errors.failure(504, "upstream_timeout", f"{host} sent nothing for {timeout:g} s (codex_timeout).")
    return errors.bad_gateway(f"the connection to {host} broke ({type(origin or cause).__name__}).")


async def _slices(body: bytes) -> AsyncGenerator[bytes]:
    """Given whole, a body is copied twice more and encrypted in one go, while other streams wait."""
    whole = memoryview(body)
    for start in range(0, len(body), _SLICE):
        yield cast(bytes, whole[start : start + _SLICE])
        await asyncio.sleep(0)


async def _batches(
    chunks: AsyncGenerator[bytes], credentials: Credentials, limits: Limits
) -> AsyncGenerator[list[Event]]:
    decoder = sse.Decoder(limits.event)
    ended = False
    try:
        async for chunk in chunks:
            if batch := decoder.feed(chunk):
                ended = not events.TERMINAL.isdisjoint([event.type for event in batch])
                yield [credentials.mask_error(event) for event in batch] if ended else batch
        if batch := decoder.close():
            yield [credentials.mask_error(event) for event in batch]
    finally:
        if ended:
            task = asyncio.create_task(_drain(chunks))
            _draining.add(task)
            task.add_done_callback(_draining.discard)
        else:
            await chunks.aclose()


async def _drain(chunks: AsyncGenerator[bytes]) -> None:
    """Read the end of the body, so that the next turn can use the connection and skip a TLS handshake."""
    with contextlib.suppress(Failure, TimeoutError):
        async with contextlib.aclosing(chunks), asyncio.timeout(_DRAIN_TIMEOUT):
            async for _ in chunks:
                pass

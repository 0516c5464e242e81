"""Open connections to the backend, keep idle ones, and notice those that have died.

A fault while dialling becomes a `Failure` here, before a byte of the request is written. That is how the rest knows
what is safe to send again.

A router that forgets a connection tells nobody. The kernel finds that out by its probes, and the other idle connections
took the same path, so none of them is used again. Behind something that acknowledges in the backend's place, such as a
proxy, a dead connection looks like a backend that is thinking. So there a connection is not reused once it has sat
idle, and silence alone never ends a request before its timeout.
"""

import asyncio
import base64
import contextlib
import ipaddress
import socket
import ssl
import time
import weakref
from collections.abc import AsyncGenerator, Callable
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import aiohttp
import aiohttp_socks
import attrs
import httpx
from aiohttp.connector import Connection
from yarl import URL

from mitmcodex.protocol import errors
from mitmcodex.protocol.routes import Backends
from mitmcodex.upstream import faults

CONNECT_TIMEOUT = 10.0
_IDLE_LIMIT = 30.0
TRUSTED_IDLE = 1.0
"""The seconds for which an idle connection is taken to be alive, where the kernel cannot vouch for the whole path."""
_MAX_HEADER = 400 * 1024
"""About what Codex takes. aiohttp would stop at 8 kB, which a content security policy can pass."""
# The kernel gives up after 20 s without an acknowledgement. Each system has some of these names.
_PROBES = {"TCP_KEEPIDLE": 5, "TCP_KEEPALIVE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 20_000}


_start_clock: ContextVar[Callable[[], None] | None] = ContextVar("start_clock", default=None)
"""Starts a request's timeout once it has a connection. aiohttp passes nothing of ours on to its connector."""


class Connections(httpx.AsyncBaseTransport):
    """The transport of every request, and the source of the relay's sockets. It raises only `Failure`.

    A request's extensions give `timeout.read`.
    """

    def __init__(self, tls: ssl.SSLContext, proxy: URL | None) -> None:
        self.last_fault = 0.0
        """When a connection was last found dead, on the monotonic clock."""
        self._tls, self._via = tls, proxy
        self._known_hosts = {URL(Backends().chatgpt).host, URL(Backends().api).host}
        self._first_use: weakref.WeakKeyDictionary[object, float] = weakref.WeakKeyDictionary()
        self._last_use: weakref.WeakKeyDictionary[object, float] = weakref.WeakKeyDictionary()
        self._pool: aiohttp.ClientSession | None = None

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        self._pool = self._pool or self.session()
        host, timeout = request.url.host, request.extensions["timeout"]["read"]
        headers = dict(request.headers.multi_items())
        deadline = asyncio.timeout(None)
        body = request.read() if isinstance(request.stream, httpx.ByteStream) else request.stream
        token = _start_clock.set(lambda: deadline.reschedule(asyncio.get_running_loop().time() + timeout))
        try:
            async with deadline:
                response = await self._pool.request(
                    request.method,
                    as_yarl(request.url),
                    headers=headers,
                    skip_auto_headers=("User-Agent", "Accept", "Accept-Encoding", "Content-Type"),
                    data=body or None,
                    allow_redirects=False,
                )
        except faults.BREAKS as cause:
            raise self.broken(cause, host, timeout) from None
        finally:
            _start_clock.reset(token)
        stream = _Body(self, response, timeout)
        return httpx.Response(response.status, headers=response.raw_headers, stream=stream)

    async def aclose(self) -> None:
        if self._pool:
            await self._pool.close()

    def session(self, *middlewares: aiohttp.ClientMiddlewareType) -> aiohttp.ClientSession:
        """Make an aiohttp session with a connection pool of its own."""
        pool: dict[str, Any] = {"ssl": self._tls, "limit": 0, "keepalive_timeout": _IDLE_LIMIT}
        connector: _Direct
        if (via := self._via) and via.scheme.startswith("socks"):
            connector = _Socks(via.host or "", via.port or 1080, username=via.user, password=via.password, **pool)
        else:
            connector = _Direct(**pool)
        connector.owner = self
        return aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            middlewares=middlewares,
            timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT),
            max_field_size=_MAX_HEADER,
        )

    def note_fault(self) -> None:
        self.last_fault = time.monotonic()

    def broken(self, cause: Exception, host: str, timeout: float) -> errors.Failure:
        self.note_fault()
        return faults.of_break(cause, host, timeout)

    def route(self, request: aiohttp.ClientRequest) -> None:
        """Send the request through the HTTP proxy, if any. The password goes in a header: aiohttp logs the URL."""
        if (via := self._via) and via.scheme.startswith("http"):
            login = base64.b64encode(f"{via.user or ''}:{via.password or ''}".encode()).decode()
            header = {"Proxy-Authorization": f"Basic {login}"} if via.user or via.password else {}
            request.update_proxy(via.origin(), None, header if request.is_ssl() else None)
            if not request.is_ssl():  # there is no CONNECT to carry it
                request.headers.update(header)

    def admit(self, connection: Connection, request: aiohttp.ClientRequest) -> bool:
        """Say whether the request may use this connection, and start the request's timeout if so."""
        protocol = connection.protocol
        first_use = self._first_use.get(protocol)
        if first_use is None:
            self._first_use[protocol] = time.monotonic()
            self._known_hosts.add((self._via or request.url).host)
            _ask_for_probes(connection)
        elif first_use < self.last_fault or self._is_doubtful(connection):
            return False
        connection.add_callback(lambda: self._last_use.update({protocol: time.monotonic()}))
        if start_clock := _start_clock.get():
            start_clock()
        return True

    def _is_doubtful(self, connection: Connection) -> bool:
        """Whether a connection has sat idle behind a proxy or a private address, where it may have died unseen."""
        peer = connection.transport and connection.transport.get_extra_info("peername")
        is_direct = peer and not self._via and _is_public(peer[0])
        return not is_direct and time.monotonic() - self._last_use.get(connection.protocol, 0.0) > TRUSTED_IDLE

    def explain(self, cause: Exception, url: URL) -> errors.Failure:
        is_known = (self._via or url).host in self._known_hosts
        return faults.of_dialling(cause, url.host or "", is_known=is_known, is_proxied=bool(self._via))


@attrs.define
class _Body(httpx.AsyncByteStream):
    """A response body that times out on silence. It uses one timer, where aiohttp would set one for every event."""

    owner: Connections
    response: aiohttp.ClientResponse
    timeout: float
    _waiting_since: float | None = None
    _timer: asyncio.TimerHandle = attrs.field(init=False)

    async def __aiter__(self) -> AsyncGenerator[bytes]:
        self._check_silence()
        try:
            while True:
                self._waiting_since = time.monotonic()
                if not (chunk := await self.response.content.readany()):
                    break
                self._waiting_since = None  # a client that reads slowly is not the backend's silence
                yield chunk
        except faults.BREAKS as cause:
            raise self.owner.broken(cause, self.response.url.host or "", self.timeout) from None
        finally:
            self._timer.cancel()
            self.response.release()

    def _check_silence(self) -> None:
        silence = time.monotonic() - self._waiting_since if self._waiting_since else 0
        if silence < self.timeout:
            self._timer = asyncio.get_running_loop().call_later(self.timeout - silence, self._check_silence)
        else:
            self.response.content.set_exception(TimeoutError())


@lru_cache(maxsize=64)
def as_yarl(url: httpx.URL) -> URL:
    try:
        return URL(str(url), encoded=True)
    except ValueError as cause:
        raise errors.stop(f"the request's URL is not valid ({cause}).") from None


class _Direct(aiohttp.TCPConnector):
    owner: Connections

    async def connect(self, req: aiohttp.ClientRequest, traces: Any, timeout: aiohttp.ClientTimeout) -> Connection:
        self.owner.route(req)
        try:
            while not self.owner.admit(connection := await super().connect(req, traces, timeout), req):
                connection.close()
        except faults.DIAL_ERRORS as cause:
            self.clear_dns_cache()
            raise self.owner.explain(cause, req.url) from None
        return connection


class _Socks(_Direct, aiohttp_socks.ProxyConnector):
    """Connects through a SOCKS proxy, which also resolves names."""


@lru_cache(maxsize=64)
def _is_public(address: str) -> bool:
    return ipaddress.ip_address(address).is_global


def _ask_for_probes(connection: Connection) -> None:
    if connection.transport and (tcp := connection.transport.get_extra_info("socket")):
        with contextlib.suppress(OSError):  # it has closed already, which the request will report
            tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in filter(vars(socket).__contains__, _PROBES):
                tcp.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _PROBES[name])

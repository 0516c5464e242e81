"""Open connections to the backend, keep idle ones, and notice those that have died.

A fault while dialling becomes a `Failure` here, before a byte of the request is written. That is how the rest knows
what is safe to send again.

A router that forgets a connection tells nobody. The kernel finds that out by its probes. Behind something that
acknowledges in the backend's place, such as a proxy, the only sign is that a connection which sat idle gives no
answer. Either way the other idle connections took the same path, so none of them is used again.
"""

import asyncio
import base64
import contextlib
import ipaddress
import socket
import ssl
import time
import weakref
from collections.abc import AsyncGenerator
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
PATIENCE = 10.0
"""The least time, in seconds, that a connection which sat idle gets to begin its answer."""
_DIRECT_PATIENCE = 60.0
"""The same with nothing in between. The kernel is then the better judge, and a slow backend is the likelier cause."""
_SLOWEST_UPLINK = 32_000
"""Bytes a second. The kernel takes an upload long before the backend has it."""
_IDLE_LIMIT = 30.0
_MAX_HEADER = 400 * 1024
"""About what Codex takes. aiohttp would stop at 8 kB, which a content security policy can pass."""
# The kernel gives up after 20 s without an acknowledgement. Each system has some of these names.
_PROBES = {"TCP_KEEPIDLE": 5, "TCP_KEEPALIVE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 20_000}


@attrs.define
class _Wait:
    """A request's wait for the head of its response. The clock starts once it has a connection."""

    deadline: asyncio.Timeout
    timeout: float
    size: int | None
    """Of the upload. None if even a live backend may be silent for long."""
    started: float = 0.0
    is_suspect: bool = False

    def start(self, patience: float) -> None:
        self.started, self.is_suspect = time.monotonic(), patience < self.timeout
        self.deadline.reschedule(asyncio.get_running_loop().time() + min(patience, self.timeout))


_wait: ContextVar[_Wait | None] = ContextVar("wait", default=None)
"""aiohttp passes nothing of ours from a request to its connector."""


class Connections(httpx.AsyncBaseTransport):
    """The transport of every request, and the source of the relay's sockets. It raises only `Failure`.

    A request's extensions give `timeout.read`, and `is_prompt` if a live backend begins to answer it at once.
    """

    def __init__(self, tls: ssl.SSLContext, proxy: URL | None) -> None:
        self.last_fault = 0.0
        """When a connection was last found dead, on the monotonic clock."""
        self._tls, self._via = tls, proxy
        self._known_hosts = {URL(Backends().chatgpt).host, URL(Backends().api).host}
        self._first_use: weakref.WeakKeyDictionary[object, float] = weakref.WeakKeyDictionary()
        self._slowest_answer = 0.0
        self._pool: aiohttp.ClientSession | None = None

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        self._pool = self._pool or self.session()
        host, timeout = request.url.host, request.extensions["timeout"]["read"]
        headers = dict(request.headers.multi_items())
        size = int(headers.get("content-length", 0)) if request.extensions["is_prompt"] else None
        wait = _Wait(asyncio.timeout(None), timeout, size)
        body = request.read() if isinstance(request.stream, httpx.ByteStream) else request.stream
        token = _wait.set(wait)
        try:
            async with wait.deadline:
                response = await self._pool.request(
                    request.method,
                    as_yarl(request.url),
                    headers=headers,
                    skip_auto_headers=("User-Agent", "Accept", "Accept-Encoding", "Content-Type"),
                    data=body or None,
                    allow_redirects=False,
                )
        except faults.BREAKS as cause:
            raise self.broken(cause, host, timeout, was_idle=wait.is_suspect) from None
        finally:
            _wait.reset(token)
        self.note_answer(time.monotonic() - wait.started)
        stream = _Body(self, response, timeout)
        return httpx.Response(response.status, headers=response.raw_headers, stream=stream)

    async def aclose(self) -> None:
        if self._pool:
            await self._pool.close()

    def session(self, *middlewares: aiohttp.ClientMiddlewareType) -> aiohttp.ClientSession:
        """With a pool of its own."""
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

    def patience(self, size: int, peer: tuple[str, int] | None) -> float:
        """For an answer to `size` bytes on a connection that sat idle. A backend that has been slow gets longer."""
        is_direct = peer and not self._via and _is_public(peer[0])
        return max(_DIRECT_PATIENCE if is_direct else PATIENCE, 3 * self._slowest_answer) + size / _SLOWEST_UPLINK

    def note_answer(self, seconds: float) -> None:
        self._slowest_answer = max(seconds, 0.9 * self._slowest_answer)

    def broken(self, cause: Exception, host: str, timeout: float, *, was_idle: bool = False) -> errors.Failure:
        self.note_fault()
        if was_idle and isinstance(cause, TimeoutError):
            return errors.bad_gateway(f"the connection to {host} died while it was idle.")
        return faults.of_break(cause, host, timeout)

    def route(self, request: aiohttp.ClientRequest) -> None:
        """aiohttp prints a proxy's URL in its warnings, so the password goes in a header."""
        if (via := self._via) and via.scheme.startswith("http"):
            login = base64.b64encode(f"{via.user or ''}:{via.password or ''}".encode()).decode()
            header = {"Proxy-Authorization": f"Basic {login}"} if via.user or via.password else {}
            request.update_proxy(via.origin(), None, header if request.is_ssl() else None)
            if not request.is_ssl():  # there is no CONNECT to carry it
                request.headers.update(header)

    def admit(self, connection: Connection, request: aiohttp.ClientRequest) -> bool:
        """Whether the request may use this connection."""
        first_use = self._first_use.get(connection.protocol)
        if first_use is None:
            self._first_use[connection.protocol] = time.monotonic()
            self._known_hosts.add((self._via or request.url).host)
            _ask_for_probes(connection)
        elif first_use < self.last_fault:
            return False
        if wait := _wait.get():
            if first_use is None or wait.size is None or connection.transport is None:
                wait.start(wait.timeout)
            else:
                wait.start(self.patience(wait.size, connection.transport.get_extra_info("peername")))
        return True

    def explain(self, cause: Exception, url: URL) -> errors.Failure:
        is_known = (self._via or url).host in self._known_hosts
        return faults.of_dialling(cause, url.host or "", is_known=is_known, is_proxied=bool(self._via))


@attrs.define
class _Body(httpx.AsyncByteStream):
    """aiohttp's own read timeout would set a new timer for every event. This one only looks at the clock."""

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
    """The proxy resolves names."""


@lru_cache(maxsize=64)
def _is_public(address: str) -> bool:
    return ipaddress.ip_address(address).is_global


def _ask_for_probes(connection: Connection) -> None:
    if connection.transport and (tcp := connection.transport.get_extra_info("socket")):
        with contextlib.suppress(OSError):  # it has closed already, which the request will report
            tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in filter(vars(socket).__contains__, _PROBES):
                tcp.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _PROBES[name])

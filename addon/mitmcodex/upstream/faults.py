"""What a network fault means for a turn: wait, stop, or fail once.

Messages name the kind of fault only, since the libraries' own can quote headers and proxy passwords.
"""

import asyncio
import ctypes
import logging
import os
import socket
import ssl
import sys
import time
from collections.abc import Awaitable, Callable

import aiohttp.http
import aiohttp_socks

from mitmcodex.protocol import errors
from mitmcodex.protocol.errors import Failure, ProxyFailure

logger = logging.getLogger(__name__)

BREAKS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_SOCKS_ERRORS = (aiohttp_socks.ProxyError, aiohttp_socks.ProxyConnectionError, aiohttp_socks.ProxyTimeoutError)
DIAL_ERRORS = (*BREAKS, *_SOCKS_ERRORS, UnicodeError)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 4.0
_SOCKS_NOT_ALLOWED = 2


async def redial[T](attempt: Callable[[], Awaitable[T]], seconds: float) -> T:
    """Repeat an attempt while the backend cannot be reached, for up to `seconds`."""
    started, pause = time.monotonic(), 0.0
    while True:
        try:
            result = await attempt()
        except ProxyFailure as failure:
            if not (seconds and failure.is_a(errors.UNREACHABLE)):
                raise
            left = started + seconds - time.monotonic()
            if left <= 0:
                cause = failure.message.removeprefix("mitmcodex: ")
                raise errors.unreachable(f"{cause} Gave up after {seconds:g} s (codex_reconnect).") from None
            if not pause:
                logger.warning(f"{failure.message} Waiting for it, for up to {seconds:g} s (codex_reconnect).")
        else:
            if pause:
                logger.warning(f"mitmcodex: connected again after {time.monotonic() - started:.0f} s.")
            return result
        pause = min(pause * 2 or _FIRST_PAUSE, _LONGEST_PAUSE)
        await asyncio.sleep(min(pause, left))


def of_dialling(cause: Exception, host: str, *, is_known: bool, is_proxied: bool) -> Failure:
    """Turn a fault in connecting into a failure: `unreachable` if waiting may mend it, and else a stop.

    `is_known` says that the first hop's name is known to exist.
    """
    origin = cause.os_error if isinstance(cause, aiohttp.ClientConnectorError) else cause
    options = "codex_upstream_proxy" if is_proxied else "codex_upstream"
    if isinstance(cause, UnicodeError | aiohttp.InvalidURL):
        return errors.stop(f"the host in {options} is not a valid name.")
    if isinstance(cause, ssl.CertificateError):
        return errors.stop(f"the certificate of {host} is not trusted. Behind a company proxy, set codex_upstream_ca.")
    if isinstance(origin, ssl.SSLError) and not isinstance(origin, ssl.SSLEOFError | ssl.SSLZeroReturnError):
        reason = getattr(origin, "reason", "the system refused it")  # truststore's errors have none
        return errors.stop(f"no TLS with {host} ({reason}). Check the scheme and port of {options}.")
    # Some systems give one answer for a name that does not exist and for having no network.
    if isinstance(origin, socket.gaierror) and origin.errno != socket.EAI_AGAIN and not is_known:
        return errors.stop(f"the host in {options} cannot be found. Check its spelling.")
    if isinstance(cause, aiohttp.ClientResponseError):
        refusal = f"codex_upstream_proxy answered {cause.status} when asked for {host}."
        is_passing = cause.status >= 500 or cause.status in (408, 429)
        return errors.unreachable(refusal) if is_passing else errors.stop(f"{refusal} Check its URL and password.")
    if isinstance(cause, aiohttp_socks.ProxyError):
        if cause.error_code == _SOCKS_NOT_ALLOWED or "authentication" in str(cause) or "version" in str(cause):
            return errors.stop(f"codex_upstream_proxy refused SOCKS5 to {host}. Check its URL and password.")
    way = " through the proxy" if is_proxied else ""
    return errors.unreachable(f"cannot connect to {host}{way} ({_reason(origin)}). Check the network and {options}.")


def of_break(cause: BaseException, host: str, timeout: float) -> Failure:
    """Turn a broken connection into a failure that only the client retries, since the request may be billed."""
    if isinstance(cause, TimeoutError) and not cause.errno:  # with a number, it is the kernel that gave up
        return errors.failure(504, "upstream_timeout", f"{host} sent nothing for {timeout:g} s (codex_timeout).")
    return errors.bad_gateway(f"the connection to {host} broke ({type(cause).__name__}).")


def _reason(origin: Exception) -> str:
    if isinstance(origin, socket.gaierror):
        return "its name does not resolve"
    if isinstance(origin, ConnectionRefusedError):
        return "Connection refused"
    if isinstance(origin, OSError) and not isinstance(origin, ssl.SSLError) and origin.errno:
        if sys.platform == "win32":  # where errno is EINVAL for most faults of the network
            return ctypes.FormatError(origin.winerror).rstrip(".") if origin.winerror else "no answer"
        return os.strerror(origin.errno)
    return "no answer"

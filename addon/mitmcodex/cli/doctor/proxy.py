"""Whether the proxy answers, and whether Codex would trust its certificates."""

import contextlib
import os
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path

import httpx
from yarl import URL

from mitmcodex.cli.doctor import Note
from mitmcodex.cli.doctor.config import BASE_PATH
from mitmcodex.launch.codex import CA_VARIABLES
from mitmcodex.protocol.jsontext import as_object, as_text, peek
from mitmcodex.protocol.routes import Route

_TIMEOUT = 5
_CA_ADVICE = (
    f"Set CODEX_CA_CERTIFICATE to mitmproxy-ca-cert.pem in mitmproxy's confdir, by default {Path('~/.mitmproxy')}."
)


def check(base: URL | None, forward: URL | None) -> Iterator[Note]:
    url = base or (forward and forward.with_path(BASE_PATH))
    if url is None:
        yield Note("ok", "None is configured, so nothing was dialled.")
        return
    try:
        is_served = Route("POST", (url / "responses").path).is_turn
        status, refusal = _knock(url if is_served else url.with_path(BASE_PATH))
        if refusal and not is_served:
            yield Note("problem", f"mitmcodex serves nothing at {url}. End the base URL in {BASE_PATH}.")
        elif not refusal:
            advice = "If that is not what you intend, start mitmproxy with mitmcodex's script."
            yield Note("warning", f"{url.origin()} answers ({status}), but not as mitmcodex does. {advice}")
        else:
            yield Note("ok", f"mitmcodex answers at {url.origin()}{', and declines WebSockets' * (status == 426)}.")
            if status == 403:
                yield Note("warning", f"It refuses a request with no credentials: {refusal}")
    except httpx.TimeoutException:
        yield Note(
            "problem", f"{url.origin()} did not answer in {_TIMEOUT} s. Check the address, and restart the proxy."
        )
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError):
        yield Note("problem", f"Nothing answers at {url.origin()}. Start the proxy there: `mitmcodex serve`.")


def check_ca(base: URL | None, forward: URL | None) -> Iterator[Note]:
    name = next((name for name in CA_VARIABLES if os.environ.get(name)), None)
    trusted = f"{name} ({os.environ[name]})" if name else "the system's certificates"
    context = ssl.create_default_context()
    try:
        if name:
            context.load_verify_locations(os.environ[name])
    except OSError as error:
        reason = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        yield Note("problem", f"Cannot use {trusted}: {reason}. {_CA_ADVICE}")
        return
    # A tunnel to the proxy's own address gets a certificate from its CA, and dials nothing else.
    tunnel = None if base else forward
    url = tunnel.with_port(tunnel.port).with_scheme("https").with_path(BASE_PATH) if tunnel else base
    if url is None or url.scheme == "http":
        yield Note("ok", "None is needed: Codex reaches no proxy over TLS.")
        return
    try:
        _knock(url, context, tunnel)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            yield Note("problem", f"The proxy's certificate is not trusted by {trusted}. {_CA_ADVICE}")
        else:
            yield Note("warning", "It could not be checked, because the proxy made no TLS connection.")
    else:
        yield Note("ok", f"The proxy's certificate is trusted by {trusted}.")


def is_listening(url: URL) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((url.host, url.port or 0), _TIMEOUT):
        return True
    return False


def _knock(url: URL, trust: ssl.SSLContext | None = None, tunnel: URL | None = None) -> tuple[int, str]:
    """The status, and mitmcodex's message if it is mitmcodex that answers.

    This is half a WebSocket handshake, with no credentials. mitmcodex refuses it without asking the backend.
    """
    proxy = str(tunnel) if tunnel else None
    with (
        httpx.Client(verify=trust or False, proxy=proxy, trust_env=False, timeout=_TIMEOUT) as client,
        client.stream("GET", str(url / "responses"), headers={"upgrade": "websocket"}) as response,
    ):
        body = next(response.iter_raw(4096), b"") if response.status_code >= 400 else b""
    signature, _, message = as_text(as_object(peek(body).get("error")).get("message")).partition(": ")
    return response.status_code, message if signature == "mitmcodex" else ""

"""Whether the proxy answers, and whether Codex would trust its certificates."""

import contextlib
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path

import httpx
from yarl import URL

from mitmcodex.doctor import Note
from mitmcodex.launch.knocking import FAILURES, TIMEOUT, knock
from mitmcodex.launch.variables import NetworkVariables
from mitmcodex.protocol.errors import is_caused_by
from mitmcodex.protocol.routes import BASE_PATH, Route

_CA_ADVICE = (
    f"Set CODEX_CA_CERTIFICATE to mitmproxy-ca-cert.pem in mitmproxy's confdir, by default {Path('~/.mitmproxy')}."
)


def check(base: URL | None, forward: URL | None, starter: str = "mitmcodex serve") -> Iterator[Note]:
    url = base or (forward and forward.with_path(BASE_PATH))
    if url is None:
        yield Note("ok", "None is configured, so nothing was dialled.")
        return
    try:
        is_served = Route("POST", (url / "responses").path).is_turn
        status, refusal = knock(url if is_served else url.with_path(BASE_PATH))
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
            "problem", f"{url.origin()} did not answer in {TIMEOUT} s. Check the address, and restart the proxy."
        )
    except FAILURES:
        yield Note("problem", f"Nothing answers at {url.origin()}. Start the proxy there: `{starter}`.")


def check_ca(base: URL | None, forward: URL | None, variables: NetworkVariables) -> Iterator[Note]:
    name = variables.ca_variable
    trusted = f"{name} ({variables.ca_file})" if name else "the system's certificates"
    context = ssl.create_default_context()
    try:
        if name:
            context.load_verify_locations(variables.ca_file)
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
        knock(url, context, tunnel)
    except FAILURES as error:
        if is_caused_by(error, ssl.SSLCertVerificationError):
            yield Note("problem", f"The proxy's certificate is not trusted by {trusted}. {_CA_ADVICE}")
        else:
            yield Note("warning", "It could not be checked, because the proxy made no TLS connection.")
    else:
        yield Note("ok", f"The proxy's certificate is trusted by {trusted}.")


def is_listening(url: URL) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((url.host, url.port or 0), TIMEOUT):
        return True
    return False

"""How the proxy reaches the outside: through which proxy, and trusting whom."""

import logging
import ssl
import sys
from functools import cached_property
from pathlib import Path

import attrs
import certifi
import httpx
import truststore
from yarl import URL

from mitmcodex.protocol.text import decode_saved
from mitmcodex.upstream.connections import CONNECT_TIMEOUT, Connections

# They log every request, and at debug level its headers, into mitmproxy's log.
logging.getLogger("httpx").setLevel(logging.WARNING)
logging.getLogger("httpcore").setLevel(logging.WARNING)


@attrs.frozen(slots=False)
class Network:
    """The outgoing proxy and CA. The environment's proxy variables are ignored: they may point at this very proxy."""

    proxy: str | None = attrs.field(default=None, repr=False)
    ca_file: str | None = None

    @cached_property
    def ssl_context(self) -> ssl.SSLContext:
        """A context that trusts the system's CAs, public ones and `ca_file`. Raises `OSError` for a bad file."""
        context = _system_context()
        context.load_verify_locations(certifi.where())  # a container may have no store
        if self.ca_file:
            context.load_verify_locations(cadata=_certificates(Path(self.ca_file).expanduser().read_bytes()))
        return context

    def transport(self) -> Connections:
        return Connections(self.ssl_context, URL(self.proxy) if self.proxy else None)

    def blocking_client(self) -> httpx.Client:
        timeout = httpx.Timeout(30, connect=CONNECT_TIMEOUT)
        proxy: httpx.Proxy | str | None = self.proxy
        if self.proxy and URL(self.proxy).scheme == "https":  # `verify` covers only what lies beyond it
            proxy = httpx.Proxy(self.proxy, ssl_context=self.ssl_context)
        return httpx.Client(verify=self.ssl_context, proxy=proxy, timeout=timeout, trust_env=False)


def _system_context() -> ssl.SSLContext:
    if sys.platform in ("darwin", "win32"):
        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # Here truststore would read the whole store again for each connection, while every stream waits 26 ms.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_default_certs()
    context.load_verify_locations(capath="/etc/ssl/certs")  # the defaults of conda's Python are its own
    return context


def _certificates(saved: bytes) -> str | bytes:
    """Return a CA file as `cadata`: text for PEM, and else the bytes, which are taken for DER."""
    try:
        text = decode_saved(saved)
    except UnicodeDecodeError:
        return saved
    if "BEGIN" not in text:
        raise ssl.SSLError("it holds no certificate")
    return text.encode("ascii", "ignore").decode()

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

    def transport(self) -> Connections:
        """Raises `OSError` for a bad `ca_file`."""
        return Connections(self._new_context(), URL(self.proxy) if self.proxy else None)

    def blocking_client(self) -> httpx.Client:
        """Return a client with a TLS context of its own: truststore locks a context through a blocking handshake."""
        timeout, context = httpx.Timeout(30, connect=CONNECT_TIMEOUT), self._new_context()
        proxy: httpx.Proxy | str | None = self.proxy
        if self.proxy and URL(self.proxy).scheme == "https":  # `verify` covers only what lies beyond it
            proxy = httpx.Proxy(self.proxy, ssl_context=context)
        return httpx.Client(verify=context, proxy=proxy, timeout=timeout, trust_env=False)

    def _new_context(self) -> ssl.SSLContext:
        """Return a context that trusts the system's CAs, public ones and `ca_file`."""
        context = _system_context()
        context.load_verify_locations(certifi.where())  # a container may have no store
        if self._extra_certificates:
            context.load_verify_locations(cadata=self._extra_certificates)
        return context

    @cached_property
    def _extra_certificates(self) -> str | bytes | None:
        return _certificates(Path(self.ca_file).expanduser().read_bytes()) if self.ca_file else None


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

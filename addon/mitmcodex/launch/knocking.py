"""Find out whether it is mitmcodex that answers at a base URL, without a login and without a turn."""

import ssl

import httpx
from yarl import URL

from mitmcodex.protocol.jsontext import as_object, as_text, peek

TIMEOUT = 5
FAILURES = (httpx.HTTPError, httpx.InvalidURL, UnicodeError)


def knock(
    url: URL, trust: ssl.SSLContext | None = None, tunnel: URL | None = None, timeout: float = TIMEOUT
) -> tuple[int, str]:
    """Return the status of the answer, and its message if it is mitmcodex's. Raises one of `FAILURES`.

    The request is half a WebSocket handshake, which mitmcodex refuses without asking the backend.
    """
    proxy = str(tunnel) if tunnel else None
    with (
        httpx.Client(verify=trust or False, proxy=proxy, trust_env=False, timeout=timeout) as client,
        client.stream("GET", str(url / "responses"), headers={"upgrade": "websocket"}) as response,
    ):
        body = next(response.iter_raw(4096), b"") if response.status_code >= 400 else b""
    signature, _, message = as_text(as_object(peek(body).get("error")).get("message")).partition(": ")
    return response.status_code, message if signature == "mitmcodex" else ""

"""mitmproxy's HTTP messages, to and from plain values."""

import time
from collections.abc import Iterator
from functools import lru_cache
from urllib.parse import urlsplit

from mitmproxy import http

from mitmcodex.protocol import headers
from mitmcodex.protocol.headers import Headers

_SECRET_HEADERS = headers.CREDENTIALS | {headers.CLIENT_TOKEN}


def make_request(method: str, url: str, request_headers: Headers) -> http.Request:
    scheme, host, port, authority, path = _split(url)
    line = {"method": method.encode(), "scheme": scheme, "host": host, "port": port, "authority": b"", "path": path}
    data = _unchecked(http.RequestData, **line, **_common({"host": authority, **request_headers}, None))
    return _unchecked(http.Request, data=data)


def make_response(status: int, response_headers: Headers, body: bytes | None = None) -> http.Response:
    reason = http.status_codes.RESPONSES.get(status, "").encode()
    data = _unchecked(http.ResponseData, status_code=status, reason=reason, **_common(response_headers, body))
    return _unchecked(http.Response, data=data)


def header_items(message: http.Message) -> Iterator[tuple[str, str]]:
    for name, value in message.headers.fields:
        yield name.decode("latin-1").lower(), value.decode(errors="replace")


def take_credentials(request: http.Request) -> dict[str, str]:
    taken = {name: value for name, value in header_items(request) if name in _SECRET_HEADERS}
    for name in taken:
        del request.headers[name]
    return taken


def _unchecked[T](kind: type[T], **fields: object) -> T:
    """mitmproxy's constructors check types by catching errors.

    That is slow, and the tracebacks are reference cycles that keep the caller's turn, megabytes and all,
    until the next collection.
    """
    made = object.__new__(kind)
    vars(made).update(fields)
    return made


def _common(given: Headers, body: bytes | None) -> dict[str, object]:
    encoded = [(name.encode(), value.encode(errors="replace")) for name, value in given.items()]
    times = {"timestamp_start": time.time(), "timestamp_end": None}
    return {"http_version": b"HTTP/1.1", "headers": http.Headers(encoded), "content": body, "trailers": None, **times}


@lru_cache(maxsize=16)
def _split(url: str) -> tuple[bytes, str, int, str, bytes]:
    parts = urlsplit(url)
    path = url.partition(parts.netloc)[2].encode(errors="surrogateescape")
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return parts.scheme.encode(), parts.hostname or "", port, parts.netloc, path

"""Build mitmproxy's HTTP messages without their constructors.

Those check types by catching errors. The tracebacks are reference cycles, which keep the caller's turn, megabytes and
all, until the next collection.
"""

import time
from functools import lru_cache
from urllib.parse import urlsplit

from mitmproxy import http
from yarl import URL

from mitmcodex.protocol.headers import Headers


def make_request(method: str, url: str, request_headers: Headers) -> http.Request:
    scheme, host, port, authority, path = _split(url)
    line = {"method": method.encode(), "scheme": scheme, "host": host, "port": port, "authority": b"", "path": path}
    data = _unchecked(http.RequestData, **line, **_common({"host": authority, **request_headers}, None))
    return _unchecked(http.Request, data=data)


def make_response(status: int, response_headers: Headers, body: bytes | None = None) -> http.Response:
    reason = http.status_codes.RESPONSES.get(status, "").encode()
    data = _unchecked(http.ResponseData, status_code=status, reason=reason, **_common(response_headers, body))
    return _unchecked(http.Response, data=data)


def _unchecked[T](kind: type[T], **fields: object) -> T:
    made = object.__new__(kind)
    vars(made).update(fields)
    return made


def _common(headers: Headers, body: bytes | None) -> dict[str, object]:
    encoded = [(name.encode(), value.encode(errors="replace")) for name, value in headers.items()]
    times = {"timestamp_start": time.time(), "timestamp_end": None}
    return {"http_version": b"HTTP/1.1", "headers": http.Headers(encoded), "content": body, "trailers": None, **times}


@lru_cache(maxsize=16)
def _split(url: str) -> tuple[bytes, str, int, str, bytes]:
    parts = URL(url, encoded=True)
    authority = urlsplit(url).netloc
    path = url.partition(authority)[2].encode(errors="surrogateescape")
    return parts.scheme.encode(), parts.raw_host or "", parts.port or 0, authority, path

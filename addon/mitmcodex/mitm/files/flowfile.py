"""Read flow files, ours and stock mitmdump's, into plain records. One turn is in memory at a time."""

import contextlib
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import attrs
from mitmproxy import http, version

from mitmcodex.captures import metadata, stock
from mitmcodex.captures.metadata import TurnMetadata, Unreadable
from mitmcodex.captures.record import CapturedTurn, CaptureError
from mitmcodex.mitm.flows import forwardable, header_items
from mitmcodex.mitm.internals.flow_format import Cut, Span, message_in, with_bodies, without_bulk
from mitmcodex.protocol.compression import decompress
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.limits import Limits
from mitmcodex.protocol.routes import Route
from mitmcodex.protocol.text import counted, printable, size_text

type Progress = Callable[[int, int], None]
"""Gets the bytes that have been read, and the file's size."""

_STARTS_AS_FLOW = re.compile(rb"\d{1,12}:\d{1,2}:[a-z_]+;").match
_SAVE_ONE = "Save one with `mitmdump -w FILE`"
_OTHER_FORMATS = {
    re.compile(rb"\x1f\x8b|\x28\xb5\x2f\xfd|PK\x03\x04"): "it is compressed. Unpack it first",
    re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]"): f"it is JSON or HAR, not a mitmproxy capture. {_SAVE_ONE}",
}
# mitmproxy checks a flow's state only by using it, so damage can raise any of these.
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, AssertionError, ArithmeticError, RecursionError)


def read(path: Path, progress: Progress = lambda done, size: None) -> Iterator[CapturedTurn]:
    """Turns and sibling calls in the file's order. Raises `CaptureError` after yielding what could be read.

    A file with no turn in it is an error too.
    """
    turns = 0
    try:
        with _seekable(path) as file:
            reader = _Reader(Span(file, 0, file.seek(0, os.SEEK_END)), progress)
            for record in reader.records():
                turns += record.meta.kind == "turn"
                yield record
    except OSError as error:
        reason = error.strerror or str(error)
    except Unreadable as error:
        reason = str(error)
    else:
        if turns:
            return
        reason = (
            f"it has {counted(reader.flows, 'flow')}, but no Codex turn. "
            "Check that Codex goes through the proxy. A stock mitmdump saves a socket only when it closes"
        )
    salvaged = f" {counted(turns, 'turn')} before that could be read." if turns else ""
    raise CaptureError(printable(f"Cannot read {path}: {reason}.{salvaged}"))


def is_capture(path: Path) -> bool:
    try:
        if not path.is_file():  # a pipe must not be read
            return False
        with path.open("rb") as file:
            return bool(_STARTS_AS_FLOW(file.read(64)))
    except OSError:
        return False


def record_of(flow: http.HTTPFlow, known: TurnMetadata) -> CapturedTurn:
    """For one of our own flows."""
    request, response = flow.request, flow.response
    return CapturedTurn(
        meta=known,
        started_at=_time(request.timestamp_start),
        method=request.method,
        headers=forwardable(request),
        body=_content(request) or b"",
        status=int(response.status_code) if response else None,
        response_headers=forwardable(response) if response else {},
        response_body=(_content(response) or b"") if response else b"",
        resent=flow.is_replay == "request",
    )


@attrs.define
class _Reader:
    whole: Span
    progress: Progress
    flows: int = 0
    _position: int = 0
    _stock: stock.StockReader = attrs.field(factory=stock.StockReader)

    def records(self) -> Iterator[CapturedTurn]:
        self._check_format()
        try:
            for span in self.whole.children():
                yield from self._records_in(span)
                self.flows, self._position = self.flows + 1, span.end + 1
                self.progress(self._position, self.whole.end)
        except _DAMAGE as error:
            place = f"flow {self.flows + 1}, after {size_text(self._position)} of {size_text(self.whole.end)}"
            if isinstance(error, Cut):
                raise Unreadable(f"it is cut short, or still being written, in {place}") from None
            raise Unreadable(f"it is damaged in {place}") from None  # the error's own text may quote a header

    def _check_format(self) -> None:
        self.whole.file.seek(0)
        head = self.whole.file.read(64)
        if not head:
            raise Unreadable("it is empty. A turn is saved when it ends; check that Codex goes through the proxy")
        if not _STARTS_AS_FLOW(head):
            reasons = (reason for start, reason in _OTHER_FORMATS.items() if start.match(head))
            raise Unreadable(next(reasons, f"it is not a mitmproxy capture. {_SAVE_ONE}"))

    def _records_in(self, span: Span) -> Iterator[CapturedTurn]:
        members = span.members()
        if members["type"].name() != "http":
            return
        if members["version"].load() > version.FLOW_FORMAT_VERSION:
            raise Unreadable(f"it was written by a newer mitmproxy than {version.VERSION}. Upgrade mitmproxy")
        flow, bulk = without_bulk(members)
        if metadata.KEY in flow.metadata:
            known = TurnMetadata.load(flow.metadata[metadata.KEY])
            if known.kind in ("turn", "sibling"):
                yield record_of(with_bodies(flow, bulk), known)
            return
        request = flow.request
        route = stock.route_of(request.method, request.path, (name for name, _ in header_items(request)))
        if route and "websocket" in bulk:
            yield from self._stock.socket(_saved_flow(flow, route), self._frames(bulk["websocket"]))
        elif route and route.is_pooled:
            yield self._stock.posted(_saved_flow(with_bodies(flow, bulk), route))

    def _frames(self, messages: Span) -> Iterator[stock.Frame]:
        for span in messages.children():
            message = message_in(span)
            if message.from_client:
                self.progress(span.end, self.whole.end)
            if not message.dropped:
                yield stock.Frame(message.from_client, _bytes(message.content), _time(message.timestamp))


def _saved_flow(flow: http.HTTPFlow, route: Route) -> stock.SavedFlow:
    request, response, socket = flow.request, flow.response, flow.websocket
    error = str(flow.error.msg) if flow.error else ""
    ending = socket or response
    return stock.SavedFlow(
        id=str(flow.id),
        route=route,
        headers=list(header_items(request)),
        body=_content(request) or b"",
        started_at=_time(request.timestamp_start),
        ended_at=_time(flow.error.timestamp if flow.error else (ending and ending.timestamp_end) or 0),
        status=int(response.status_code) if response else None,
        response_headers=list(header_items(response)) if response else [],
        response_body=_content(response) if response else None,
        client_left=socket.closed_by_client is not False if socket else error.startswith("Client disconnected"),
        error=error,
        resent=flow.is_replay == "request",
    )


def _content(message: http.Message) -> bytes | None:
    """Decompressed, unless it is damaged. Codex's own encodings stop at the size of a request that we serve."""
    if message.raw_content is None:
        return None
    raw, encoding = _bytes(message.raw_content), message.headers.get("content-encoding", "")
    if encoding.lower() in ("br", "deflate"):
        return message.get_content(strict=False)
    try:
        return decompress(raw, encoding, Limits().body)
    except Failure:
        return raw


def _bytes(value: object) -> bytes:
    if not isinstance(value, bytes):
        raise TypeError("a body is not bytes")
    return value


def _time(value: float) -> float:
    if not (math.isfinite(value) and 0 <= value < 2**35):
        raise ValueError("a time is out of range")
    return float(value)


@contextlib.contextmanager
def _seekable(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        if file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as copy:  # a pipe, as from `<(zcat capture.gz)`
            shutil.copyfileobj(file, copy)
            yield copy

"""Read flow files, made with or without mitmcodex, into plain records. One turn is in memory at a time."""

import contextlib
import math
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import attrs
from mitmproxy import http, version

from mitmcodex.captures import history, metadata, sources, stock
from mitmcodex.captures.damage import Damage
from mitmcodex.captures.metadata import TurnMetadata, Unreadable
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.sources import Progress
from mitmcodex.mitm.flows import forwardable, header_items
from mitmcodex.mitm.internals.flow_format import Span, message_in, next_flow, whole_length, with_bodies, without_bulk
from mitmcodex.protocol.compression import decompress
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.limits import Limits
from mitmcodex.protocol.routes import Route
from mitmcodex.protocol.text import counted, printable, size_text

REBUILT = "codex_rebuilt"
"""In the metadata of a flow that `convert` made from the frames in a flow file made without mitmcodex."""
# mitmproxy checks a flow's state only by using it, so damage can raise any of these.
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, AssertionError, ArithmeticError, RecursionError)


def read(
    path: Path, progress: Progress = lambda done, size: None, warn: sources.Warn = lambda message: None
) -> Iterator[CapturedTurn]:
    """Read a capture of any format. This is for code that has mitmproxy loaded already."""
    return sources.read(path, records, progress, warn=warn)


def located(name: str | Path) -> Path:
    """Return the capture that a path, `last` or an id names. Raises `CaptureError`."""
    if not history.may_be_id(str(name)):
        return Path(name).expanduser()
    from mitmcodex.catalog import finding  # most proxies never need it

    return finding.located(name, records)


def records(file: BinaryIO, progress: Progress, damage: Damage | None = None) -> Iterator[CapturedTurn]:
    """Yield the turns and sibling calls of a flow file. This is its `TurnSource`."""
    reader, has_turns = _Reader(Span(file, 0, file.seek(0, os.SEEK_END)), progress, damage or Damage()), False
    for record in reader.records():
        has_turns |= record.meta.kind == "turn"
        yield record
    if not (has_turns or reader.damage.first or reader.damage.cut):
        raise Unreadable(
            f"it has {counted(reader.flows, 'flow')}, but no Codex turn. "
            "Check that Codex goes through the proxy. Without mitmcodex, a socket is saved only when it closes"
        )


def copy_sound_flows(path: Path, target: BinaryIO) -> None:
    """Copy a damaged file without its damage, for code that reads with mitmproxy's own reader."""
    with contextlib.suppress(Unreadable), sources.opened(path) as file:
        reader = _Reader(Span(file, 0, file.seek(0, os.SEEK_END)), lambda done, size: None, Damage())
        deque(reader.records(), maxlen=0)
        for start, end in reader.sound:
            file.seek(start)
            target.write(file.read(end - start))


def record_of(flow: http.HTTPFlow, known: TurnMetadata) -> CapturedTurn:
    """Return the record of a flow that mitmcodex made."""
    request, response = flow.request, flow.response
    return CapturedTurn(
        meta=known,
        started_at=_time(request.timestamp_start),
        method=request.method,
        url=printable(request.url),
        headers=forwardable(request),
        body=_content(request) or b"",
        status=int(response.status_code) if response else None,
        response_headers=forwardable(response) if response else {},
        response_body=(_content(response) or b"") if response else b"",
        rebuilt=REBUILT in flow.metadata,
        resent=flow.is_replay == "request",
    )


@attrs.define
class _Reader:
    whole: Span
    progress: Progress
    damage: Damage
    flows: int = 0
    sound: list[tuple[int, int]] = attrs.field(factory=list)
    """Where each flow that could be read starts and ends."""
    _stock: stock.StockReader = attrs.field(factory=stock.StockReader)

    def records(self) -> Iterator[CapturedTurn]:
        file, size, position = self.whole.file, self.whole.end, 0
        while position < size:
            self.flows += 1
            try:
                span = next(Span(file, position, size).children())
                yield from self._records_in(span)
            except (Unreadable, *_DAMAGE) as error:
                place = f"flow {self.flows}, after {size_text(position)} of {size_text(size)}"
                following = next_flow(file, position + 1)
                if following is None and whole_length(file, position) == position:
                    self.damage.cut = place
                else:  # the text of any other error may quote a header
                    self.damage.note(place, str(error) if isinstance(error, Unreadable) else "it is damaged")
                position = size if following is None else following
            else:
                self.sound.append((position, position := span.end + 1))
            self.progress(position, size)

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

    def _frames(self, messages: Span) -> Iterator[stock.SocketMessage]:
        for span in messages.children():
            message = message_in(span)
            if message.from_client:
                self.progress(span.end, self.whole.end)
            if not message.dropped:
                yield stock.SocketMessage(message.from_client, _bytes(message.content), _time(message.timestamp))


def _saved_flow(flow: http.HTTPFlow, route: Route) -> stock.SavedFlow:
    request, response, socket = flow.request, flow.response, flow.websocket
    error = str(flow.error.msg) if flow.error else ""
    ending = socket or response
    return stock.SavedFlow(
        id=str(flow.id),
        route=route,
        url=printable(request.url),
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
    """Return a body, decompressed unless it is damaged. Codex's encodings stop at the size that we serve."""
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

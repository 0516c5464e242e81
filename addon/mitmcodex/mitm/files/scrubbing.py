"""Rewrite a flow file with its private parts replaced."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mitmproxy import connection, http, io
from mitmproxy import flow as flows
from mitmproxy.exceptions import FlowReadException
from mitmproxy.proxy.mode_specs import ProxyMode

from mitmcodex.captures import metadata, sources, stock
from mitmcodex.captures.record import CaptureError
from mitmcodex.captures.scrubbing import ScrubCounts, unnamed
from mitmcodex.mitm.flows import has_unsent_edit, header_items, metadata_of, record_turn
from mitmcodex.mitm.internals.flow_format import forget_backup, request_before_edit
from mitmcodex.protocol import sse
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.routes import Route
from mitmcodex.protocol.text import printable
from mitmcodex.secrets.scrubber import Scrubber


def scrub(source: Path, target: BinaryIO, scrubber: Scrubber) -> ScrubCounts:
    """Write a scrubbed copy. It reads twice, since a secret may be quoted before the header that gives it away."""
    study(source, scrubber)
    counts, writer = ScrubCounts(), io.FlowWriter(target)
    for flow in _flows(source):
        if isinstance(flow, http.HTTPFlow) and _is_codex(flow):
            _rewrite(flow, scrubber, counts)
            writer.add(flow)
            counts.written += 1
        else:
            counts.left_out += 1
    return counts


def study(source: Path, scrubber: Scrubber) -> None:
    """Teach the scrubber the secrets in the flows. Those made without mitmcodex hold the credentials too."""
    for flow in _flows(source):
        if isinstance(flow, http.HTTPFlow):
            _study(flow, scrubber)


def _flows(path: Path) -> Iterator[flows.Flow]:
    try:
        with sources.opened(path) as file:
            yield from io.FlowReader(file).stream()
    except (OSError, FlowReadException, metadata.Unreadable):  # the error's own text may quote a header
        raise CaptureError(printable(f"Cannot read {path}: one of its flows is damaged.")) from None


def _is_codex(flow: http.HTTPFlow) -> bool:
    request = flow.request
    names = (name for name, _ in header_items(request))
    is_named = Route(request.method, request.path).name.startswith("wham/") or "/backend-api/codex/" in request.path
    return metadata.KEY in flow.metadata or is_named or bool(stock.route_of(request.method, request.path, names))


def _messages(flow: http.HTTPFlow) -> list[http.Message]:
    return [flow.request, flow.response] if flow.response else [flow.request]


def _study(flow: http.HTTPFlow, scrubber: Scrubber) -> None:
    scrubber.study(flow.request.path.encode(errors="surrogateescape"))
    for message in _messages(flow):
        for name, value in header_items(message):
            scrubber.study_header(name, value)
        scrubber.study(message.get_content(strict=False) or b"")
    for frame in flow.websocket.messages if flow.websocket else ():
        scrubber.study(frame.content)


def _rewrite(flow: http.HTTPFlow, scrubber: Scrubber, counts: ScrubCounts) -> None:
    if (known := metadata_of(flow)) and has_unsent_edit(flow, known):  # with no backup, it would pass for what was sent
        flow.request = request_before_edit(flow) or flow.request
    request = flow.request
    request.path, request.authority = scrubber.text(request.path), scrubber.text(request.authority)
    if (host := scrubber.text(request.host)) != request.host:  # setting it rewrites the Host header too
        request.host = host
    for message in _messages(flow):
        _rewrite_body(message, scrubber, counts)
        for fields in filter(None, [message.headers, message.trailers]):
            fields.fields = tuple((name, scrubber.header(name, value)) for name, value in fields.fields)
    if flow.websocket:
        frames = flow.websocket.messages
        for frame, event in zip(frames, scrubber.stream([Event.parse(f.content) for f in frames]), strict=True):
            frame.content = event.data
        flow.websocket.close_reason = scrubber.values(flow.websocket.close_reason)
    if flow.error:
        flow.error.msg = scrubber.text(flow.error.msg)
    if known and known.kind == "turn":  # our comment quotes the body, and may clip it
        record_turn(flow, unnamed(known))
    flow.comment = scrubber.text(flow.comment)
    flow.metadata = scrubber.values({key: value for key, value in flow.metadata.items() if key == metadata.KEY})
    forget_backup(flow)
    client = flow.client_conn
    client.peername, client.sockname = ("127.0.0.1", client.peername[1]), ("127.0.0.1", client.sockname[1])
    client.certificate_list, client.sni, client.error = [], None, None
    client.mitmcert = None
    # These name the proxies and gateways of the network that it was recorded on.
    client.proxy_mode = ProxyMode.parse("regular")
    flow.server_conn = connection.Server(address=(flow.request.host, flow.request.port))


def _rewrite_body(message: http.Message, scrubber: Scrubber, counts: ScrubCounts) -> None:
    """Scrub a body, and leave it decompressed so that a reviewer and a secret scanner can read it."""
    try:
        body = message.content
    except ValueError:
        body, counts.emptied = b"", counts.emptied + 1
    if body is None:
        return
    is_stream = isinstance(message, http.Response) and (body.startswith(b"data:") or b"\ndata:" in body)
    if is_stream and (stream := sse.decode(body)):
        body = sse.encode(scrubber.stream(stream))
    else:
        body = scrubber.document(body)
    message.raw_content = body
    message.headers.pop("content-encoding", None)
    if "content-length" in message.headers:
        message.headers["content-length"] = str(len(body))

"""Read flow files, one flow at a time, into plain records."""

from collections.abc import Iterator
from pathlib import Path

from mitmproxy import flow as flows
from mitmproxy import http, io
from mitmproxy.exceptions import FlowReadException

from mitmcodex.captures.record import CapturedTurn, CaptureError
from mitmcodex.mitm.flows import facts_of, header_items
from mitmcodex.protocol import headers


def read(path: Path) -> Iterator[CapturedTurn]:
    """Turns and sibling calls in the file's order. Raises `CaptureError` after yielding what could be read."""
    try:
        with path.open("rb") as file:
            for flow in io.FlowReader(file).stream():
                if record := record_of(flow):
                    yield record
    except (OSError, FlowReadException) as error:
        raise CaptureError(f"Cannot read {path}: {error}") from None


def record_of(flow: flows.Flow) -> CapturedTurn | None:
    """The record of one of our own flows. None for any other flow."""
    facts = facts_of(flow)
    if not isinstance(flow, http.HTTPFlow) or facts is None or facts.kind not in ("turn", "sibling"):
        return None
    request, response = flow.request, flow.response
    return CapturedTurn(
        facts=facts,
        started_at=request.timestamp_start,
        method=request.method,
        headers=headers.forwardable(header_items(request)),
        body=request.get_content(strict=False) or b"",
        status=response.status_code if response else None,
        response_headers=headers.forwardable(header_items(response)) if response else {},
        response_body=(response.get_content(strict=False) or b"") if response else b"",
    )

"""Captured turns as flows, like those that the proxy makes while it runs."""

import contextlib
from typing import BinaryIO

from mitmproxy import connection, http, io
from mitmproxy import flow as flows

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.display.endings import Endings
from mitmcodex.display.news import News
from mitmcodex.mitm.files.flowfile import REBUILT
from mitmcodex.mitm.flows import record_turn
from mitmcodex.mitm.internals.messages import make_request, make_response
from mitmcodex.protocol.routes import Backends, Route


def flow_of(turn: CapturedTurn, endings: Endings | None = None) -> http.HTTPFlow:
    meta, started = turn.meta, turn.started_at
    request = _request(turn)
    request.raw_content, request.timestamp_start, request.timestamp_end = turn.body, started, started
    if turn.body:
        request.headers["content-length"] = str(turn.body_size)
    client = connection.Client(peername=("127.0.0.1", 0), sockname=("127.0.0.1", 0), timestamp_start=started)
    flow = http.HTTPFlow(client, connection.Server(address=(request.host, request.port)))
    flow.request, flow.timestamp_created = request, started
    ended = started + (meta.seconds or 0.0)
    if turn.status is not None:
        flow.response = make_response(turn.status, turn.response_headers, turn.response_body)
        flow.response.timestamp_start, flow.response.timestamp_end = started + (meta.first_output or 0.0), ended
    if meta.outcome == "cancelled":
        flow.error = flows.Error("Client disconnected.", ended)
    if turn.resent:
        flow.is_replay = "request"
    if turn.rebuilt:
        flow.metadata[REBUILT] = True
    record_turn(flow, meta, News.of(meta, turn.request.items, endings) if endings else None)
    return flow


def write_flow(file: BinaryIO, turn: CapturedTurn, endings: Endings | None = None) -> None:
    io.FlowWriter(file).add(flow_of(turn, endings))


def _request(turn: CapturedTurn) -> http.Request:
    """Make a turn's HTTP request, with a stand-in URL if the turn was written by hand and has no usable one."""
    if turn.url.startswith(("http://", "https://")):
        with contextlib.suppress(ValueError):
            return make_request(turn.method, turn.url, turn.headers)
    route = Route(turn.method, turn.meta.target)
    return make_request(turn.method, Backends().url(route, is_api_key=route.on_api_path), turn.headers)

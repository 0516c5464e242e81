"""Stock captures made by hand, for what real clients and servers cannot be made to do on cue."""

from mitmproxy import http, io
from mitmproxy.test import tflow
from mitmproxy.websocket import WebSocketData, WebSocketMessage

from mitmcodex.protocol.jsontext import dumps

TOKEN = "sk-made-up-0123456789"
URL = "http://127.0.0.1:9/backend-api/codex/responses"
HEADERS = {"thread-id": "thread-1", "authorization": f"Bearer {TOKEN}", "cookie": "session=made-up"}


def create(*texts, parent=None, **fields):
    items = [{"type": "message", "role": "user", "content": text} for text in texts]
    return {"type": "response.create", "model": "m", "input": items, "previous_response_id": parent, **fields}


def answer(name, ending="response.completed", **response):
    item = {"type": "message", "id": f"msg_{name}", "role": "assistant", "content": name}
    return [
        {"type": "response.created", "response": {"id": name}},
        {"type": "response.output_item.done", "item": item},
        {"type": ending, "response": {"id": name, "output": [], **response}},
    ]


def post(body, status=200, content=b"", url=URL, headers=None):
    request = http.Request.make("POST", url, dumps(body), HEADERS | (headers or {}))
    return tflow.tflow(req=request, resp=http.Response.make(status, content, {"set-cookie": "session=made-up"}))


def socket(*frames, closed_by_client=True):
    flow = tflow.tflow(req=http.Request.make("GET", URL, b"", HEADERS), resp=http.Response.make(101))
    messages = [
        WebSocketMessage(1, frame["type"] in ("response.create", "response.interrupt"), dumps(frame), 1000 + index)
        for index, frame in enumerate(frames)
    ]
    flow.websocket = WebSocketData(messages, closed_by_client, timestamp_end=1000 + len(frames))
    return flow


def save(path, *flows):
    with path.open("wb") as file:
        for flow in flows:
            io.FlowWriter(file).add(flow)
    return path

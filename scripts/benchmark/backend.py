"""A lean backend, run as a process of its own: `python -m benchmark.backend PORT`.

It parses every request in full. The last item says what to stream, and the answer says how much history
arrived and by which transport, so that the client can check it.
"""

import asyncio
import contextlib
import itertools
import sys
import time
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import WSMsgType, web
from msgspec import json

from mitmcodex.testing import FakeAccount

_ACCOUNT = FakeAccount("bench")
_numbers = itertools.count(1)
_progress = {"padding": 0}


async def _events(body: dict[str, Any], items: int, transport: str, size: int, uploaded: int) -> AsyncIterator[bytes]:
    order = json.decode(body["input"][-1]["content"][0]["text"])
    number = next(_numbers)
    response = {"id": f"resp_{number}", "object": "response", "output": [], "status": "in_progress"}
    item = {"id": f"msg_{number}", "type": "message", "role": "assistant", "status": "in_progress", "content": []}
    yield json.encode({"type": "response.created", "response": response})
    yield json.encode({"type": "response.output_item.added", "output_index": 0, "item": item})
    place = {"type": "response.output_text.delta", "item_id": item["id"], "output_index": 0, "content_index": 0}
    started, padding = time.monotonic(), "x" * order["padding"]
    for count in range(order["events"]):
        if order["rate"]:
            await asyncio.sleep(started + count / order["rate"] - time.monotonic())
        _progress["padding"] += len(padding)
        yield json.encode({**place, "delta": f"{time.monotonic():.6f} {padding}"})
    content = [{"type": "output_text", "text": f"{items} {transport} {size} {uploaded}", "annotations": []}]
    done = {**item, "status": "completed", "content": content}
    yield json.encode({"type": "response.output_item.done", "output_index": 0, "item": done})
    usage = {"input_tokens": items, "output_tokens": 1, "total_tokens": items + 1}
    yield json.encode({"type": "response.completed", "response": {**response, "status": "completed", "usage": usage}})


async def _post(request: web.Request) -> web.StreamResponse:
    body = json.decode(raw := await request.read())
    response = web.StreamResponse(headers={"content-type": "text/event-stream", **_ACCOUNT.quota_headers()})
    await response.prepare(request)
    with contextlib.suppress(ConnectionError):
        async for event in _events(body, len(body["input"]), "HTTP", len(raw), request.content_length or 0):
            await response.write(b"data: %b\n\n" % event)
    return response


async def _socket(request: web.Request) -> web.StreamResponse:
    socket = web.WebSocketResponse(max_msg_size=0, compress=False)
    await socket.prepare(request)
    held = 0
    async for message in socket:
        body = json.decode(message.data)
        items = len(body["input"]) + (held if body.get("previous_response_id") else 0)
        held = items + 1
        async for event in _events(body, items, "WebSocket", len(message.data), len(message.data)):
            await socket.send_frame(event, WSMsgType.TEXT)
    return socket


async def _usage(request: web.Request) -> web.Response:
    return web.json_response(_ACCOUNT.usage())


async def _report_progress(request: web.Request) -> web.Response:
    return web.json_response(_progress)


if __name__ == "__main__":
    app = web.Application(client_max_size=1024**3)
    app.router.add_post("/backend-api/codex/responses", _post)
    app.router.add_get("/backend-api/codex/responses", _socket)
    app.router.add_get("/backend-api/wham/usage", _usage)
    app.router.add_get("/progress", _report_progress)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, backlog=1024, shutdown_timeout=0.1)

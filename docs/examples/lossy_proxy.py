"""A WebSocket-to-HTTPS bridge for Codex with one deliberate fault, to try `mitmcodex check-proxy` on.

    python docs/examples/lossy_proxy.py --upstream http://127.0.0.1:9000 --port 8081 --fault drop-answers

It shares no code with mitmcodex. Even with `--fault none` it is too simple to pass every check.
See docs/check-proxy.md.
"""

import argparse
import asyncio
import contextlib
import json
import uuid
from collections.abc import Callable
from typing import Any

import aiohttp
from aiohttp import web

type Json = dict[str, Any]
type Items = list[Json]

# Each one makes the next input from the last input, the answer to it, and the client's delta.
FAULTS: dict[str, Callable[[Items, Items, Items], Items | None]] = {
    "none": lambda sent, answer, delta: sent + answer + delta,
    "drop-answers": lambda sent, answer, delta: sent + delta,
    "drop-outputs": lambda sent, answer, delta: sent + answer + [item for item in delta if "output" not in item],
    "double-answers": lambda sent, answer, delta: sent + answer + answer + delta,
    "drop-history": lambda sent, answer, delta: delta if answer else sent + delta,
    "hang-up": lambda sent, answer, delta: sent + answer + delta,
    "forget": lambda sent, answer, delta: None if answer else sent + delta,
}
_ONE_HOP = ("host", "connection", "upgrade", "sec-websocket-", "content-length", "content-encoding", "accept-encoding")
_SOCKET_ONLY = ("x-codex-ws-", "ws_request_header_", "x-codex-turn-state")


class Bridge:
    def __init__(self, session: aiohttp.ClientSession, upstream: str, fault: str) -> None:
        self.session, self.upstream, self.fault = session, upstream.rstrip("/"), fault
        self.unreachable = f"lossy_proxy: nothing answers at {upstream}. Start the next hop there."

    async def handle(self, request: web.Request) -> web.StreamResponse:
        url = self.upstream + request.raw_path
        headers = {name: value for name, value in request.headers.items() if not name.lower().startswith(_ONE_HOP)}
        socket = web.WebSocketResponse(max_msg_size=0)
        if socket.can_prepare(request):
            await socket.prepare(request)
            try:
                await self.serve(socket, url, headers)
            except aiohttp.ClientConnectorError:
                await socket.send_json(_error(502, "upstream_error", self.unreachable))
            except ConnectionError:
                pass  # the client has left
            return socket
        try:
            response = await self.session.request(request.method, url, headers=headers, data=await request.read())
        except aiohttp.ClientConnectorError:
            return web.Response(status=502, text=self.unreachable)
        return web.Response(status=response.status, body=await response.read(), content_type=response.content_type)

    async def serve(self, socket: web.WebSocketResponse, url: str, headers: dict[str, str]) -> None:
        sent: Items = []
        answer: Items = []
        async for message in socket:
            body = message.json()
            if body.pop("type") != "response.create":
                continue
            is_delta = body.pop("previous_response_id", None)
            items = FAULTS[self.fault](sent, answer, body["input"]) if is_delta else body["input"]
            if items is None:
                await socket.send_json(_error(400, "previous_response_not_found", "Previous response not found."))
            elif body.pop("generate", True):
                sent, answer = items, await self.ask(socket, url, headers, {**body, "input": items})
                if self.fault == "hang-up":
                    await socket.close()
            else:
                sent, answer = items, []
                await socket.send_json({"type": "response.completed", "response": {"id": f"resp_{uuid.uuid4().hex}"}})

    async def ask(self, socket: web.WebSocketResponse, url: str, headers: dict[str, str], body: Json) -> Items:
        metadata = body.get("client_metadata", {})
        if lite := metadata.get("ws_request_header_x_openai_internal_codex_responses_lite"):
            headers = {**headers, "x-openai-internal-codex-responses-lite": lite}
        body["client_metadata"] = {key: value for key, value in metadata.items() if not key.startswith(_SOCKET_ONLY)}
        answer = []
        async with self.session.post(url, headers=headers, json=body) as response:
            if response.status != 200:  # Codex retries a 502 with the whole history, which hides the fault
                await socket.send_json(_error(502, "upstream_error", await response.text()))
                return []
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if event["type"] == "response.output_item.done":
                        answer.append(event["item"])
                    await socket.send_json(event)
        return answer


def _error(status: int, code: str, message: str) -> Json:
    return {"type": "error", "status": status, "error": {"type": "proxy_error", "code": code, "message": message}}


async def main() -> None:
    parser = argparse.ArgumentParser(description="A Codex proxy with one deliberate fault.")
    parser.add_argument("--upstream", required=True, help="the next hop's origin, such as http://127.0.0.1:8080")
    parser.add_argument("--port", type=int, default=8081)
    parser.add_argument("--fault", choices=FAULTS, default="drop-answers")
    given = parser.parse_args()
    async with aiohttp.ClientSession(read_bufsize=2**25, timeout=aiohttp.ClientTimeout()) as session:
        app = web.Application(client_max_size=2**27)
        app.router.add_route("*", "/{path:.*}", Bridge(session, given.upstream, given.fault).handle)
        runner = web.AppRunner(app)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", given.port).start()
        except OSError as error:
            parser.error(f"{error.strerror}. Choose another --port.")
        print(f'openai_base_url = "http://127.0.0.1:{runner.addresses[0][1]}/backend-api/codex"', flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())

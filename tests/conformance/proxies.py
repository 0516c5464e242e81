"""Small proxies that share no code with mitmcodex. Each is sound until a test gives it a hook or a fault's name."""

import asyncio
import contextlib
import io
import json

import aiohttp
import attrs
from aiohttp import web

from mitmcodex.testing.serving import ServerThread

ONE_HOP = ("host", "connection", "upgrade", "sec-websocket-", "content-length", "content-encoding", "accept-encoding")
LITE = "x-openai-internal-codex-responses-lite"
STATE = "x-codex-turn-state"
TERMINAL = ("response.completed", "response.failed", "response.incomplete")


def error(status, code, message="Failed."):
    return {"type": "error", "status": status, "error": {"code": code, "message": message}}


@attrs.define(eq=False)
class Transcript:
    id: str | None = None
    items: list = attrs.field(factory=list)


@attrs.define(eq=False)
class SmallProxy:
    mode: str = "bridge"
    """Or `relay`, or `decline`."""
    fault: str = ""
    up: object = None
    """Changes a request's body and headers in place."""
    down: object = None
    """Returns the events, or the raw frames, to send in place of an event."""
    prefix: str = "/backend-api/codex"
    retries: int = 0
    down_in_posts: object = None
    """As `down`, but only for what Codex asks for in a POST."""
    refused_upgrades: range = range(0)
    """The numbers of the upgrades, from 0, that get a 503."""
    upgrades: int = 0
    upstream: str = ""
    lock: asyncio.Lock = attrs.field(factory=asyncio.Lock)
    shared: Transcript = attrs.field(factory=Transcript)

    @contextlib.contextmanager
    def serving(self, upstream):
        """Yield its base URL."""
        self.upstream = upstream + self.prefix
        app = web.Application(client_max_size=2**26)
        # The handlers outlive their clients, as is aiohttp's default.
        app.router.add_route("*", "/v1/{path:.*}", self.handle_to_the_end)
        server = ServerThread(app, None)
        try:
            yield f"http://127.0.0.1:{server.port}/v1"
        finally:
            server.stop()

    async def handle_to_the_end(self, request):
        return await asyncio.shield(self.handle(request))

    async def handle(self, request):
        url = f"{self.upstream}/{request.match_info['path']}"
        headers = {k.lower(): v for k, v in request.headers.items() if not k.lower().startswith(ONE_HOP)}
        timeout = aiohttp.ClientTimeout(sock_read=0.1 if self.fault == "impatient" else None)
        async with aiohttp.ClientSession(
            timeout=timeout, read_bufsize=2**16 if self.fault == "short-lines" else 2**24
        ) as session:
            socket = web.WebSocketResponse(max_msg_size=2**22 if self.fault == "small-frames" else 0)
            if request.method == "POST":
                return await self.pass_on(request, session, url, headers)
            if not socket.can_prepare(request).ok:
                return web.Response(status=404)
            if self.mode == "decline":
                return web.Response(status=403 if self.fault == "forbids" else 426)
            self.upgrades += 1
            if self.upgrades - 1 in self.refused_upgrades:
                return web.Response(status=503)
            await socket.prepare(request)
            with contextlib.suppress(ConnectionError):
                await (self.relay if self.mode == "relay" else self.bridge)(socket, session, url, headers)
            return socket

    async def pass_on(self, request, session, url, headers):
        if self.fault == "no-post" or (self.fault == "no-zstd" and "content-encoding" in request.headers):
            return web.Response(status=400, text="Cannot read that.")
        if self.fault == "small-posts" and len(await request.read()) > 2**20:
            return web.Response(status=413)
        async with await self.post(session, url, headers, await request.json()) as upstream:
            if self.fault == "posts-fail-alike" and not upstream.ok:
                return web.Response(status=500)
            kept = {
                name: upstream.headers[name]
                for name in ("content-type", "retry-after", STATE)
                if name in upstream.headers
            }
            response = web.StreamResponse(status=upstream.status, headers=kept)
            await response.prepare(request)
            with contextlib.suppress(aiohttp.ClientError, ConnectionError):
                if upstream.status != 200:
                    await response.write(await upstream.read())
                async for event in self.events(upstream):
                    for sent in (self.down_in_posts or self.changed)(event):
                        await response.write(f"data: {json.dumps(sent)}\r\n\r\n".encode())
            return response

    async def relay(self, socket, session, url, headers):
        async def downwards():
            async for message in upstream:
                await self.send(socket, message.json())
            if self.fault != "stays-open":
                await socket.close()

        async with session.ws_connect(url, headers=headers, max_msg_size=0) as upstream:
            task = asyncio.create_task(downwards())
            try:
                async for message in socket:
                    frame = message.json()
                    if self.up:
                        self.up(frame, {})
                    with contextlib.suppress(ConnectionError):
                        await upstream.send_json(frame)
            finally:
                task.cancel()

    async def bridge(self, socket, session, url, headers):
        transcript, task = self.shared if self.fault == "one-transcript" else Transcript(), None
        try:
            async for message in socket:
                if message.type is not aiohttp.WSMsgType.TEXT:
                    break
                body = message.json()
                if body.pop("type") == "response.create":
                    task = asyncio.create_task(self.answer(socket, session, url, dict(headers), body, transcript))
                elif self.fault != "deaf" and task.cancel():
                    response = {"id": transcript.id, "incomplete_details": {"reason": "interrupted"}}
                    await self.send(socket, {"type": "response.incomplete", "response": response})
        finally:
            if task and self.fault == "reads-on":
                await asyncio.wait([task])
            elif task:
                task.cancel()

    async def answer(self, socket, session, url, headers, body, transcript):
        parent = body.pop("previous_response_id", None)
        if parent and parent != transcript.id and self.fault not in ("any-parent", "one-transcript"):
            return await self.send(socket, error(400, "previous_response_not_found"))
        if self.fault == "needs-input" and not body["input"] and "generate" not in body:
            return await self.send(socket, error(400, "invalid_prompt"))
        is_delta = parent or self.fault == "always-appends"
        transcript.items = (transcript.items if is_delta else []) + body["input"]
        if body.pop("generate", True) is False and self.fault != "runs-prewarm":
            transcript.id = "resp_prewarm"
            transcript.items = [] if self.fault == "drops-prewarm" else transcript.items
            return await self.send(socket, {"type": "response.completed", "response": {"id": transcript.id}})
        body["input"] = list(transcript.items)
        for key, header in {STATE: STATE, f"ws_request_header_{LITE.replace('-', '_')}": LITE}.items():
            if key in body["client_metadata"]:
                headers[header] = body["client_metadata"].pop(key)
        try:
            turnstile = self.lock if self.fault == "one-at-a-time" else contextlib.nullcontext()
            async with turnstile, await self.post(session, url, headers, body) as upstream:
                ending = await (self.stream(socket, upstream, transcript) if upstream.ok else self.refusal(upstream))
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ValueError) as cause:
            ending = error(502, "upstream_error", str(cause))
            if self.fault == "dies-of-cut":
                self.down = lambda _: [b"dead"]
            if self.fault == "completes-cut":
                ending = {"type": "response.completed", "response": {"id": transcript.id}}
        await self.send(socket, ending)
        if self.fault == "hangs-up":
            await asyncio.shield(socket.close())
        return None

    async def stream(self, socket, upstream, transcript):
        """Pass on all events but the last, which is returned."""
        await self.send(socket, {"type": "response.metadata", "headers": {STATE: upstream.headers[STATE]}})
        streamed = False
        async for event in self.events(upstream):
            if event["type"] == "response.created":
                transcript.id = event["response"]["id"]
            elif event["type"] == "response.output_item.done" and self.fault != "reads-completed":
                transcript.items.append(event["item"])
                streamed = True
            elif event["type"] == "error":
                return event if self.fault == "no-status" else {**event, "status": 502}
            elif event["type"] in TERMINAL:
                if self.fault == "reads-both" or not (streamed or self.fault == "no-fallback"):
                    transcript.items += event["response"].get("output", [])
                return event
            await self.send(socket, event)
        return error(502, "upstream_error")

    async def refusal(self, upstream):
        text, found = await upstream.text(), None
        with contextlib.suppress(ValueError):
            found = json.loads(text).get("error")
        found = found or (text if self.fault == "text-errors" else {"message": text})
        headers = {name: upstream.headers[name] for name in ["retry-after"] if name in upstream.headers}
        return {"type": "error", "status": upstream.status, "error": found, "headers": headers}

    async def post(self, session, url, headers, body):
        if self.up:
            body = json.loads(json.dumps(body))
            self.up(body, headers)
        if self.fault == "asks-twice":
            (await session.post(url, headers=headers, json=body)).close()
        for retries_left in range(self.retries, -1, -1):
            data = aiohttp.BytesIOPayload(io.BytesIO(json.dumps(body).encode()))
            response = await session.post(url, headers=headers, data=data)
            if response.ok or not retries_left:
                break
            response.close()
        return response

    async def events(self, upstream):
        async for line in self.lines(upstream):
            if line.startswith("data: {"):
                yield json.loads(line.removeprefix("data: "))

    async def lines(self, upstream):
        if self.fault == "buffers":
            for line in (await upstream.text()).split("\n"):
                yield line
        elif self.fault == "decodes-chunks":
            rest = ""
            async for chunk, _ in upstream.content.iter_chunks():
                *lines, rest = (rest + chunk.decode(errors="replace")).split("\n")
                for line in lines:
                    yield line
        else:
            async for raw in upstream.content:
                for line in raw.decode().splitlines() if self.fault == "splitlines" else [raw.decode()]:
                    yield line

    def changed(self, event):
        return self.down(event) if self.down else [event]

    async def send(self, socket, event):
        for sent in self.changed(event):
            with contextlib.suppress(ConnectionError):
                if isinstance(sent, bytes):
                    await socket.send_bytes(sent)
                else:
                    await socket.send_str(sent if isinstance(sent, str) else json.dumps(sent))

"""A lean client that checks every response, so that a failing target cannot look fast."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

import aiohttp
import attrs
from msgspec import json

from benchmark.history import Item, message
from benchmark.targets import BenchError, Target
from mitmcodex.protocol.compression import zstd

DELTAS = 20
_TURN_SECONDS = 120
_ENDINGS = ("response.completed", "response.failed", "response.incomplete", "error")


@attrs.define
class Result:
    started: float = attrs.field(factory=time.perf_counter)
    seconds: float = 0.0
    wait: float = 0.0
    """From the request to its first delta."""
    delays: list[float] = attrs.field(factory=list)
    """For each delta, from the backend's writing it to the client's reading it."""
    answer: Item = attrs.field(factory=dict)
    ending: dict[str, Any] = attrs.field(factory=dict)

    def take(self, data: bytes | str) -> None:
        event = json.decode(data)
        if event["type"] == "response.output_text.delta":
            self.wait = self.wait or time.perf_counter() - self.started
            self.delays.append(time.monotonic() - float(event["delta"].partition(" ")[0]))
        elif event["type"] == "response.output_item.done":
            self.answer = event["item"]
        elif event["type"] in _ENDINGS:
            self.ending = event


@attrs.define
class Conversation:
    """One thread: deltas on a WebSocket as Codex sends them, or without one, whole POSTs."""

    target: Target
    session: aiohttp.ClientSession
    thread: str
    socket: aiohttp.ClientWebSocketResponse | None
    compress: bool = False
    transport: str = ""
    """How the last turn reached the backend, by the backend's own account."""
    sent: int = 0
    """And how large its request was by then."""
    uploaded: int = 0
    """The same, before it was decompressed."""
    _items: list[bytes] = attrs.field(factory=list)
    _parent: str | None = None

    @property
    def size(self) -> int:
        return sum(map(len, self._items))

    def forget(self) -> None:
        """The next turn starts a new history, as after a compaction."""
        self._items, self._parent = [], None

    async def turn(
        self, items: Sequence[Item] = (), *, events: int = DELTAS, rate: int = 0, padding: int = 0, pause: float = 0
    ) -> Result:
        """The clock starts once the request is encoded. With `pause`, it reads nothing for that long."""
        order = message(json.encode({"events": events, "rate": rate, "padding": padding}).decode())
        delta = [json.encode(item) for item in (*items, order)]
        self._items += delta
        request = self._encode(delta)
        request = zstd.compress(request, 3) if self.compress else request
        result = Result()
        try:
            async with asyncio.timeout(_TURN_SECONDS):
                await (self._over_socket(request, result, pause) if self.socket else self._post(request, result))
        except (TimeoutError, aiohttp.ClientError) as error:
            raise self.target.failure(f"a turn broke off with {error!r}") from None
        result.seconds = time.perf_counter() - result.started
        self._check(result, events)
        self._parent = result.ending["response"]["id"]
        self._items.append(json.encode(result.answer))
        return result

    def _encode(self, delta: list[bytes]) -> bytes:
        facts = {"session_id": self.thread, "thread_id": self.thread, "request_kind": "turn"}
        body = {
            "model": "gpt-5.5",
            "instructions": "",
            "stream": True,
            "store": False,
            "reasoning": {"effort": "low"},
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": self.thread,
            "client_metadata": {**facts, "x-codex-turn-metadata": json.encode(facts).decode()},
        }
        if self.socket:
            body |= {"type": "response.create"} | ({"previous_response_id": self._parent} if self._parent else {})
        return b'%b,"input":[%b]}' % (json.encode(body)[:-1], b",".join(delta if self.socket else self._items))

    async def _over_socket(self, request: bytes, result: Result, pause: float) -> None:
        assert self.socket
        await self.socket.send_frame(request, aiohttp.WSMsgType.TEXT)
        if pause:
            await asyncio.sleep(pause)
        while not result.ending:
            frame = await self.socket.receive()
            if frame.type is not aiohttp.WSMsgType.TEXT:
                raise self.target.failure(f"the socket ended with {frame}")
            result.take(frame.data)

    async def _post(self, request: bytes, result: Result) -> None:
        body = aiohttp.BytesPayload(request, content_type="application/json")
        url, headers = self.target.responses_url, {"content-encoding": "zstd"} if self.compress else {}
        async with self.session.post(url, data=body, headers=headers, raise_for_status=True) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    result.take(line[6:])

    def _check(self, result: Result, events: int) -> None:
        if result.ending.get("type") != "response.completed" or not result.answer:
            raise self.target.failure(f"a turn ended with {result.ending}")
        seen, self.transport, *sizes = result.answer["content"][0]["text"].split()
        self.sent, self.uploaded = map(int, sizes)
        if len(result.delays) != events:
            raise self.target.failure(f"{len(result.delays)} of {events} deltas arrived")
        if int(seen) != len(self._items):
            raise self.target.failure(f"the backend saw {seen} of {len(self._items)} items")


@contextlib.asynccontextmanager
async def converse(target: Target, *, post: bool = False, compress: bool = False) -> AsyncIterator[Conversation]:
    thread = str(uuid.uuid4())
    headers = {
        "authorization": "Bearer own-login",
        "chatgpt-account-id": "own-workspace",
        "originator": "codex_cli_rs",
        "openai-beta": "responses_websockets=2026-02-06",
        "session-id": thread,
        "thread-id": thread,
    }
    async with aiohttp.ClientSession(headers=headers) as session, contextlib.AsyncExitStack() as stack:
        try:
            socket = None if post else await stack.enter_async_context(session.ws_connect(target.responses_url))
        except aiohttp.ClientError as error:
            raise BenchError(f"{target.name} refused a socket: {error}") from None
        yield Conversation(target, session, thread, socket, compress)


async def small_turns(conversation: Conversation, count: int) -> list[float]:
    """Round trips on a history that starts again every ten turns."""
    seconds = []
    for number in range(count):
        if number % 10 == 0:
            conversation.forget()
        seconds.append((await conversation.turn()).seconds)
    return seconds


@contextlib.asynccontextmanager
async def crowd(target: Target, count: int) -> AsyncIterator[list[Conversation]]:
    """Open sockets that have each had a turn."""
    async with contextlib.AsyncExitStack() as stack:
        conversations = [await stack.enter_async_context(converse(target)) for _ in range(count)]
        for conversation in conversations:
            await conversation.turn()
        yield conversations


async def stream(conversations: Sequence[Conversation], events: int, rate: int = 200) -> list[Result]:
    """A turn on each, with all streaming at once. They start out of step, as real ones do."""

    async def one(conversation: Conversation, offset: float) -> Result:
        await asyncio.sleep(offset / len(conversations) / rate)
        return await conversation.turn(events=events, rate=rate)

    return await asyncio.gather(*(one(conversation, n) for n, conversation in enumerate(conversations)))

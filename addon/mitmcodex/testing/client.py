"""A client that speaks as Codex does, one step at a time, and never retries."""

import itertools
import socket
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, Self
from urllib.parse import urlsplit

import attrs
import httpx
import wsproto
from wsproto import events as ws

from mitmcodex.protocol import sse
from mitmcodex.protocol.events import TERMINAL
from mitmcodex.protocol.jsontext import dumps, peek
from mitmcodex.testing.replies import Json, text_of


class HandshakeRefused(Exception):
    def __init__(self, status: int, body: str) -> None:
        super().__init__(f"{status}: {body}")
        self.status, self.body = status, body


@attrs.frozen
class Exchange:
    """What came back for one request."""

    events: list[Json]
    status: int = 200
    headers: Mapping[str, str] = attrs.field(factory=dict)
    times: list[float] = attrs.field(factory=list, eq=False, repr=False)
    """When each event was read, by `time.monotonic`."""

    def add(self, event: Json) -> None:
        self.events.append(event)
        self.times.append(time.monotonic())

    @property
    def types(self) -> list[str]:
        return [event.get("type", "") for event in self.events]

    @property
    def last(self) -> Json:
        return self.events[-1]

    @property
    def items(self) -> list[Json]:
        return [event["item"] for event in self.events if event.get("type") == "response.output_item.done"]

    @property
    def text(self) -> str:
        return "".join(text_of(item) for item in self.items if item.get("type") == "message")

    @property
    def error(self) -> Json | None:
        """The error of an error frame, an error body or a `response.failed`, if there was one."""
        error: Json | None = self.last.get("error") or self.last.get("response", {}).get("error")
        return error


class ScriptedClient:
    """A client like Codex, for a `with` block. `ask` and `create` send deltas on one socket; `post` uses HTTP."""

    def __init__(
        self,
        base_url: str,
        headers: Mapping[str, str] | None = None,
        *,
        model: str = "gpt-5.5",
        thread: str | None = None,
        timeout: float = 30.0,
    ) -> None:
        self.url = f"{base_url}/responses"
        self.model, self.timeout = model, timeout
        self.thread = thread or str(uuid.uuid4())
        self.headers = {"session-id": self.thread, "thread-id": self.thread, **(headers or {})}
        self.response_id: str | None = None
        """The parent of the next frame."""
        self.frames: list[Json] = []
        """The `response.create` frames that it has sent."""
        self.pongs: list[bytes] = []
        self._socket: socket.socket | None = None
        self._parts: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @staticmethod
    def user(text: str) -> Json:
        return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}

    @staticmethod
    def tool_output(call: Json, output: str) -> Json:
        return {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": output}

    def ask(self, text: str, **fields: Any) -> Exchange:
        return self.create([self.user(text)], **fields)

    def create(self, items: Sequence[Json], **fields: Any) -> Exchange:
        """Run one turn. Pass `previous_response_id=None` for a full frame, or `generate=False` for a prewarm."""
        self.start(items, **fields)
        return self.finish()

    def start(self, items: Sequence[Json], **fields: Any) -> None:
        frame = {"type": "response.create", **self._body(items, {"previous_response_id": self.response_id, **fields})}
        self.frames.append(frame)
        self.send(frame)

    def finish(self) -> Exchange:
        """Read to the end of the response."""
        exchange = Exchange([])
        while not exchange.events or exchange.last.get("type") not in TERMINAL:
            exchange.add(self.receive())
        response = exchange.last.get("response", {})
        is_interrupted = response.get("incomplete_details") == {"reason": "interrupted"}
        if exchange.last["type"] == "response.completed" or is_interrupted:
            self.response_id = response["id"]
        return exchange

    def read_until(self, *types: str) -> list[Json]:
        events = [self.receive()]
        while events[-1].get("type") not in types:
            events.append(self.receive())
        return events

    def post(self, items: Sequence[Json], **fields: Any) -> Exchange:
        """Run one turn over HTTP, where `items` is the whole history."""
        headers = {"content-type": "application/json", **self.headers}
        body = dumps(self._body(items, fields))
        with httpx.stream(
            "POST", self.url, content=body, headers=headers, timeout=self.timeout, trust_env=False, verify=False
        ) as response:
            exchange = Exchange([], response.status_code, dict(response.headers))
            if not response.headers.get("content-type", "").startswith("text/event-stream"):
                exchange.add(peek(response.read()))
                return exchange
            decoder = sse.Decoder(max_event=sys.maxsize)
            for chunk in itertools.chain(response.iter_bytes(), [b""]):
                for event in decoder.feed(chunk) if chunk else decoder.close():
                    exchange.add(event.json())
        return exchange

    def send(self, frame: Json | str | bytes) -> None:
        """Send a `str` as a text frame, or `bytes` as a binary one."""
        payload = dumps(frame).decode() if isinstance(frame, dict) else frame
        self._write(ws.TextMessage(payload) if isinstance(payload, str) else ws.BytesMessage(payload))

    def ping(self, payload: bytes) -> None:
        self._write(ws.Ping(payload))

    def receive(self) -> Json:
        """Return the next event. Raises `ConnectionError` if the socket closes, and `TimeoutError` on silence."""
        while True:
            event = self._read()
            if isinstance(event, ws.TextMessage):
                self._parts.append(event.data)
                if event.message_finished:
                    text, self._parts = "".join(self._parts), []
                    return peek(text.encode())
            elif isinstance(event, ws.Pong):
                self.pongs.append(bytes(event.payload))
            elif isinstance(event, ws.CloseConnection):
                raise ConnectionError(f"The socket closed with {event.code} {event.reason}.")

    def connect(self) -> Self:
        """Open the socket now, rather than with the first frame. Raises `HandshakeRefused`."""
        url = urlsplit(self.url)
        self._socket = socket.create_connection((url.hostname, url.port or 80), timeout=self.timeout)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = wsproto.WSConnection(wsproto.ConnectionType.CLIENT)
        extra = [(name.encode(), value.encode()) for name, value in self.headers.items() if name != "host"]
        self._write(ws.Request(self.headers.get("host", url.netloc), url.path, extra_headers=extra))
        status, body = 0, b""
        while not isinstance(event := self._read(), ws.AcceptConnection):
            if isinstance(event, ws.RejectConnection):
                status = event.status_code
            elif isinstance(event, ws.RejectData):
                body += event.data
                if event.body_finished:
                    self.close()
                    raise HandshakeRefused(status, body.decode(errors="replace"))
        return self

    def close(self) -> None:
        """Drop the socket without a goodbye, as Codex does. The next frame opens a new one."""
        if self._socket:
            self._socket.close()
        self._socket, self.response_id = None, None

    def _body(self, items: Sequence[Json], fields: Json) -> Json:
        body = {
            "model": self.model,
            "stream": True,
            "store": False,
            "prompt_cache_key": self.thread,
            "input": list(items),
        }
        return {name: value for name, value in (body | fields).items() if value is not None}

    def _write(self, event: ws.Event) -> None:
        if self._socket is None:
            self.connect()
        assert self._socket
        self._socket.sendall(self._connection.send(event))

    def _read(self) -> ws.Event:
        """Return the socket's next event. wsproto keeps those that came with it."""
        while self._socket:
            if event := next(self._connection.events(), None):
                return event
            if not (data := self._socket.recv(262144)):
                break
            self._connection.receive_data(data)
        raise ConnectionError("The socket closed.")

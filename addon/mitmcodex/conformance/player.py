"""Play one thread of Codex: keep its history, send deltas, fall back to HTTPS and retry as Codex does."""

import asyncio
import contextlib
import json
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self

import attrs

from mitmcodex.conformance import endings, items
from mitmcodex.conformance.endings import Ending
from mitmcodex.conformance.stage import DEFAULT_MODEL, Stage
from mitmcodex.conformance.wire import Wire
from mitmcodex.protocol import events
from mitmcodex.protocol.headers import TURN_STATE
from mitmcodex.protocol.jsontext import as_object, as_text, dumps, map_strings
from mitmcodex.testing import Received, Reply
from mitmcodex.testing.replies import Json

LITE = "x-openai-internal-codex-responses-lite"
LITE_KEY = f"ws_request_header_{LITE.replace('-', '_')}"
_CODEX_VERSION = "0.177.3"
_MOST_EVENTS = 100_000

type Watcher = Callable[[Json], Awaitable[Ending | None]]


@attrs.define
class Turn:
    """One request of Codex's with its retries, as both ends saw it."""

    number: int
    new: list[Json]
    expected: list[Json]
    """The input that the model should get."""
    produced: list[Json] = attrs.field(factory=list)
    """The items that the model answers with."""
    seen: list[Received] = attrs.field(factory=list)
    rejections: list[str] = attrs.field(factory=list)
    endings: list[Ending] = attrs.field(factory=list)
    """One for each attempt."""
    events: list[Json] = attrs.field(factory=list)
    """Those of the last attempt."""

    @property
    def ending(self) -> Ending:
        return self.endings[-1]

    @property
    def received(self) -> list[Json]:
        return [as_object(event.get("item")) for event in self.events if event.get("type") == events.ITEM_DONE]


class Thread:
    """A thread of Codex's, for an `async with` block."""

    def __init__(self, stage: Stage, *, over_https: bool = False, parent: "Thread | None" = None) -> None:
        self.stage, self.tag, self.id = stage, stage.new_tag(), str(uuid.uuid4())
        self.session: str = parent.session if parent else self.id
        self.on_socket = stage.takes_sockets and not over_https
        self.compresses = self.is_lite = False
        self.settings: Json = {"model": stage.model or DEFAULT_MODEL, **items.SETTINGS}
        self.history: list[Json] = list(parent.history) if parent else []
        """What Codex holds, and sends in a full request."""
        self.truth: list[Json] = list(parent.truth) if parent else []
        """The same, but with the model's items as the model made them."""
        self.parent_id: str | None = None
        self.turn_state = ""
        self.refusal: Ending | None = None
        """How the proxy refused the upgrade."""
        self.turns: list[Turn] = []
        self._turn_id = ""
        headers = {
            **stage.login.headers,
            "originator": "codex_cli_rs",
            "user-agent": f"codex_cli_rs/{_CODEX_VERSION} (mitmcodex check-proxy)",
            "version": _CODEX_VERSION,
            "session-id": self.session,
            "thread-id": self.id,
            "x-client-request-id": self.id,
            "x-codex-window-id": f"{self.id}:0",
        }
        if parent:
            headers |= {"x-codex-parent-thread-id": parent.id, "x-openai-subagent": "collab_spawn"}
        self.wire = Wire(stage.url, headers)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stage.responders.pop(self.tag, None)
        await self.wire.drop()

    def tagged(self, value: Any) -> Any:
        return map_strings(value, lambda text, _: text.replace(items.TAG, self.tag))

    def replace_history(self, history: Sequence[Json]) -> None:
        """Start from other items, as after a compaction or a resume. The next request is a full one."""
        self.history, self.truth, self.parent_id = self.tagged(history), self.tagged(history), None

    async def connect(self) -> None:
        """Open a socket if the thread needs one. Any refusal moves the thread to HTTPS, as it does in the end."""
        if not self.on_socket or self.wire.is_open:
            return
        self.parent_id = None
        try:
            async with asyncio.timeout(self.stage.patience):
                self.refusal = await self.wire.connect()
        except TimeoutError:
            self.refusal = self._hang(f"no answer to its upgrade in {self.stage.patience:.3g} s")
        self.on_socket = self.refusal is None

    async def turn(
        self,
        new: Sequence[Json],
        reply: Reply,
        *,
        first: Callable[[Received], Reply | None] = lambda _: None,
        retries: int = 1,
        prewarm: bool = False,
        extra_time: float = 0.0,
        watcher: Watcher | None = None,
    ) -> Turn:
        """Send new items, which the backend answers with `first(request)`, or else with `reply`.

        `watcher` sees each event, and can end the attempt.
        """
        new, backend = self.tagged(new), self.stage.backend
        if not self._turn_id or any(item.get("role") == "user" for item in new):
            self._turn_id, self.turn_state = str(uuid.uuid4()), ""
        self.history += new
        self.truth += new
        turn = Turn(len(self.turns) + 1, new, list(self.truth), self.tagged(reply.items or []))
        self.turns.append(turn)
        reply.items = turn.produced
        self.stage.responders[self.tag] = lambda seen: first(seen) or reply
        requests, rejections = len(backend.turns), len(backend.rejections)
        while True:
            await self._attempt(turn, prewarm, extra_time, watcher)
            self.history += turn.received
            self.parent_id = turn.ending.response_id or None
            if turn.ending.kind not in ("completed", "interrupted"):
                await self.wire.drop()
            if turn.ending.kind != "retry" or len(turn.endings) > retries:
                break
            await asyncio.sleep(0.1 * 2 ** len(turn.endings))
        is_whole = turn.ending.kind == "completed"
        self.truth += turn.produced if is_whole else turn.produced[: len(turn.received)]
        turn.seen = [seen for seen in backend.turns[requests:] if self.stage.owner(seen) == self.tag]
        turn.rejections = backend.rejections[rejections:]
        return turn

    async def _attempt(self, turn: Turn, prewarm: bool, extra_time: float, watcher: Watcher | None) -> None:
        await self.connect()
        turn.events = []
        limit = self.stage.patience + extra_time
        try:
            async with asyncio.timeout(limit):
                turn.endings.append(await self._exchange(turn, prewarm, watcher))
        except TimeoutError:
            last = endings.ignored(turn.events[-1]) if turn.events else "No event came"
            turn.endings.append(self._hang(f"no ending that it acts on in {limit:.3g} s. {last}"))

    async def _exchange(self, turn: Turn, prewarm: bool, watcher: Watcher | None) -> Ending:
        if self.on_socket:
            frame = self._frame(turn, prewarm)
            largest = self.wire.response_headers.get("x-codex-websocket-max-message-bytes", "")
            self.on_socket = not (largest.isdecimal() and len(dumps(frame)) > int(largest))
        if self.on_socket:
            await self.wire.send(frame)
            stream = self.wire.frames()
        else:
            headers = {LITE: "true" if self.is_lite else "", TURN_STATE: self.turn_state}
            headers = {name: value for name, value in headers.items() if value}
            stream = self.wire.post(self._body(self.history, prewarm), headers, self.compresses)
        async with contextlib.aclosing(stream):
            async for event in stream:
                if isinstance(event, Ending):
                    return event
                turn.events.append(event)
                self._keep_turn_state(event)
                if ending := endings.of_event(event, self.on_socket) or (watcher and await watcher(event)):
                    return ending
                if len(turn.events) > _MOST_EVENTS:
                    break
        return self._hang(f"over {_MOST_EVENTS:,} events, and no ending")

    def _keep_turn_state(self, event: Json) -> None:
        is_metadata = self.on_socket and event.get("type") == events.METADATA
        in_event = as_text(as_object(event.get("headers")).get(TURN_STATE)) if is_metadata else ""
        self.turn_state = self.turn_state or self.wire.response_headers.get(TURN_STATE) or in_event

    def _frame(self, turn: Turn, prewarm: bool) -> Json:
        frame = {"type": "response.create", **self._body(turn.new if self.parent_id else self.history, prewarm)}
        metadata = {
            "x-codex-ws-stream-request-start-ms": str(time.time_ns() // 10**6),
            LITE_KEY: "true" if self.is_lite else "",
            TURN_STATE: self.turn_state,
        }
        frame["client_metadata"] |= {key: value for key, value in metadata.items() if value}
        if self.parent_id:
            frame["previous_response_id"] = self.parent_id
        if prewarm:
            frame["generate"] = False
        return frame

    def _body(self, input_items: list[Json], prewarm: bool) -> Json:
        ids = {"session_id": self.session, "thread_id": self.id, "turn_id": "" if prewarm else self._turn_id}
        kind = "compaction" if items.COMPACTION_TRIGGER in input_items[-1:] else "prewarm" if prewarm else "turn"
        metadata = {**ids, "x-codex-turn-metadata": json.dumps({**ids, "request_kind": kind})}
        fixed = {"stream": True, "store": False, "prompt_cache_key": self.session, "client_metadata": metadata}
        return {**self.settings, "input": input_items, **fixed}

    def _hang(self, what: str) -> Ending:
        self.stage.hangs[-1] = True
        return Ending("hang", what)

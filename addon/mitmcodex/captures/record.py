"""A captured turn as a plain record, with no trace of mitmproxy."""

from functools import cached_property
from typing import Literal

import attrs

from mitmcodex.captures import readings
from mitmcodex.captures.bodies import SplitBody
from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.readings import Readings
from mitmcodex.conversation.reply import AssembledReply
from mitmcodex.conversation.turn import Turn
from mitmcodex.protocol import events, sse
from mitmcodex.protocol.events import ERROR, FAILED, Event
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.items import Items
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route

type Origin = Literal["own", "likely own", "likely a copy"]
"""Whether a turn is its thread's own, or one of the parent's that an older Codex copied into a fork's rollout."""
type Detail = Literal["facts", "items", "wire"]
"""How much of a turn is read: `meta` alone, also its request and its finished items, or all that went over the wire."""


class NotRead(Exception):
    """A bug: code asked a turn for a part that it had told the reader to leave out."""


class CaptureError(Exception):
    """The file cannot be read, or not to its end. The message names it, and says what could be read."""


@attrs.frozen(slots=False, kw_only=True, repr=False)
class CapturedTurn:
    """A turn, or with `meta.kind == "sibling"` a call to a sibling route. Bodies are parsed on first use."""

    meta: TurnMetadata
    started_at: float
    method: str
    detail: Detail = "wire"
    """Asking for a part beyond it raises `NotRead`."""
    _headers: Headers = attrs.field(factory=dict)
    _body: bytes | SplitBody | Request = b""
    status: int | None
    """None if no response had begun."""
    _response_headers: Headers = attrs.field(factory=dict)
    _response_body: bytes | list[Event] | Items = b""
    """A tuple has just the finished items, and stands for their `plain_events`."""
    _noted_quota: Readings | None = None
    url: str = ""
    """Where it was sent, if that is known."""
    rebuilt: bool = False
    """True for a socket turn in a flow file made without mitmcodex, whose `body` is rebuilt from the frames."""
    resent: bool = False
    """True if the user had mitmproxy send it again. No client saw the answer."""
    offset: int = 0
    """Where its line starts in a recording."""
    from_rollout: bool = False
    origin: Origin = "own"
    folder: str = ""
    repository: str = ""
    login: str = ""
    plan: str = ""
    """These four are a rollout's notes. The login is a digest."""
    bases: tuple[str, ...] = ()
    """The ids of the rollouts that its own continues."""
    executions: tuple[bytes, ...] = ()
    """A rollout's notes on the commands and patches that ended before the next turn, still encoded."""
    later_outputs: Items = ()
    """A rollout's tool outputs from before the next turn. After the last turn, no request has them."""

    @property
    def headers(self) -> Headers:
        self._require("items")
        return self._headers

    @property
    def response_headers(self) -> Headers:
        self._require("wire")
        return self._response_headers

    @property
    def body(self) -> bytes:
        """The whole request, decompressed: what went out, or would have for a turn that was never sent."""
        self._require("items")
        if isinstance(self._body, Request):
            return self._body.body
        return self._body if isinstance(self._body, bytes) else self._body.joined

    @property
    def body_size(self) -> int:
        return self._body.size if isinstance(self._body, SplitBody) else len(self.body)

    @cached_property
    def split_body(self) -> SplitBody:
        return self._body if isinstance(self._body, SplitBody) else SplitBody.of(self.request, self.body)

    @cached_property
    def response_body(self) -> bytes:
        """With status 200, the backend's events as SSE, and then the proxy's own ending if it made one."""
        self._require("wire")
        return self._response_body if isinstance(self._response_body, bytes) else sse.encode(self.events)

    @property
    def is_streamed(self) -> bool:
        """Whether `events` are all there is to the response's body."""
        return bool(self.events) and (
            self.events is self._response_body or sse.encode(self.events) == self.response_body
        )

    @property
    def frame(self) -> bytes:
        """What the client sent."""
        self._require("wire")
        return self.body if self.meta.frame is None else self.meta.frame

    @property
    def is_whole(self) -> bool:
        """Whether it asks for an answer to a whole conversation. A prewarm, or a delta with no history, does not."""
        return self.meta.kind == "turn" and self.meta.complete and not self.meta.prewarm

    @cached_property
    def request(self) -> Request:
        """The parsed request. It has no items if the body cannot be parsed."""
        if isinstance(self._body, Request):
            return self._body
        route = Route(self.method, self.meta.target)
        if isinstance(self._body, SplitBody) and self._body.items:
            shell = Turn.posted(route, self.headers, self._body.head + self._body.tail).request
            if shell.opaque is None:
                return attrs.evolve(shell, items=self._body.items)
        return Turn.posted(route, self.headers, self.body).request

    @cached_property
    def events(self) -> list[Event]:
        self._require("wire")
        if isinstance(self._response_body, list):
            return self._response_body
        if isinstance(self._response_body, tuple):
            return plain_events(self.meta.response_id, self.meta, self._response_body)
        return sse.decode(self._response_body) if self.status == 200 else []

    @cached_property
    def reply(self) -> AssembledReply:
        self._require("items")
        if isinstance(self._response_body, tuple):
            return AssembledReply.of(plain_events(self.meta.response_id, self.meta, self._response_body))
        return AssembledReply.of(self.events)

    @property
    def output(self) -> Items:
        """The items of `reply`, which are at hand without assembling it unless the whole wire was read."""
        return self._response_body if isinstance(self._response_body, tuple) else tuple(self.reply.items)

    @property
    def quota(self) -> Readings:
        if self._noted_quota is not None:
            return self._noted_quota
        return readings.in_response(self.response_headers, self.events)

    def _require(self, needed: Detail) -> None:
        if self.detail not in (needed, "wire"):
            raise NotRead(f"this turn was read with detail={self.detail!r}, and that part needs {needed!r}")


def plain_events(response_id: str, meta: TurnMetadata, output: Items) -> list[Event]:
    """Make the fewest events that give a response with these items."""
    created, completed = events.empty_response(response_id)
    if used := meta.usage:
        written = {"cache_write_tokens": used.cache_write} if used.cache_write else {}
        usage = {
            "input_tokens": used.input,
            "input_tokens_details": {"cached_tokens": used.cached} | written,
            "output_tokens": used.output,
            "output_tokens_details": {"reasoning_tokens": used.reasoning},
            "total_tokens": used.input + used.output,
        }
        completed = Event.make(events.COMPLETED, response=completed.json()["response"] | {"usage": usage})
    return [created, *(events.item_done(index, item.raw) for index, item in enumerate(output)), completed]


def recorded_response(turn: Turn) -> tuple[int, Headers, bytes]:
    """Return the status, headers and body of a turn's response, as its flow holds them."""
    turn = turn.kept
    if (stream := recorded_events(turn)) is None:
        assert turn.failure
        return turn.failure.status, turn.failure.http_headers, turn.failure.as_body()
    return 200, {**turn.reply.headers, **sse.HEADERS}, sse.encode(stream)


def recorded_events(turn: Turn) -> list[Event] | None:
    """Every event from the backend, withheld ones too, then our own error if we ended the turn. None for a refusal."""
    turn = turn.kept
    stream, failure = turn.reply.received, turn.failure
    if failure and not stream:
        return list(failure.stream) or None
    if failure and stream[-1].type not in (ERROR, FAILED):
        is_replaced = turn.outcome == "failed" and turn.reply.response  # the client got our ending in its place
        return [*(stream[:-1] if is_replaced else stream), failure.as_frame()]
    return stream

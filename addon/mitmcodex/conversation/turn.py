"""A turn: one request and its response, with everything that happened to it on the way."""

from typing import Literal

import attrs

from mitmcodex.conversation.reply import AssembledReply
from mitmcodex.protocol import errors, events, jsontext, routes
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.items import first_unanswered
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route

type Outcome = Literal["running", "completed", "interrupted", "incomplete", "denied", "failed", "cancelled"]

_PACING_STEP_MS = 20


@attrs.frozen
class Attempt:
    """One try at getting a response."""

    account: str | None
    """None for the client's own login."""
    status: int
    seconds: float
    code: str = ""
    message: str = ""
    note: str = ""
    """How the request was changed for this account."""


@attrs.frozen
class Verdict:
    """What one plugin made of one part of a turn."""

    plugin: str
    phase: Literal["request", "tool_call", "response"]
    action: Literal["allow", "rewrite", "deny", "skip", "error"]
    reason: str = ""
    enforced: bool = True
    """False in `observe` mode, where it is only recorded."""


@attrs.define(repr=False, eq=False)
class Turn:
    """A request to a sibling route is held in one of these too, with an empty reply."""

    request: Request
    """The whole request as the client means it."""
    frame: bytes = b""
    """What the client really sent: its frame, or its decompressed body."""
    socket: str | None = None
    """The id of the socket that it came on. None for a POST."""
    incremental: bool = False
    complete: bool = True
    """False when the items are only a part of the conversation."""
    prewarm: bool = False
    new_from: int = attrs.field()
    """The index of the first item that the model has not answered."""
    client_headers: Headers = attrs.field()
    """Those of the handshake or the POST."""
    failure: Failure | None = None
    sent: Request = attrs.field()
    """The outgoing copy, which plugins and addons may replace."""
    verdicts: list[Verdict] = attrs.field(factory=list)
    attempts: list[Attempt] = attrs.field(factory=list)
    reply: AssembledReply = attrs.field(factory=AssembledReply)
    cancelled: bool = False
    started_at: float = 0.0
    """Unix time."""
    seconds: float | None = None
    pacing: list[tuple[int, int]] = attrs.field(factory=list)
    """(milliseconds since the start, events received before then), at most every 20 ms."""

    @new_from.default
    def _first_unanswered(self) -> int:
        return first_unanswered(self.request.items)

    @client_headers.default
    def _request_headers(self) -> Headers:
        return self.request.headers

    @sent.default
    def _unchanged(self) -> Request:
        return self.request

    @classmethod
    def posted(cls, route: Route, headers: Headers, body: bytes) -> "Turn":
        """The turn for an HTTP request. A body that cannot be read gives a turn that has already failed."""
        unread = Request(route, headers, opaque=body)
        is_upload = not route.is_turn and headers.get("content-type", "").startswith("multipart/")
        if is_upload or not route.carries_text:
            return cls(unread, body, complete=False)
        try:
            request = Request.parse(route, headers, body).encoded_as(body)
        except jsontext.Malformed as cause:
            return cls(unread, body, complete=False, failure=errors.unreadable("the request body", cause))
        stored = bool(request.get("previous_response_id") or request.get("conversation"))
        whole = route.name in (routes.RESPONSES, routes.COMPACT) and not (stored or request.leans_on_stored_items(body))
        turn = cls(request, body, incremental=stored, complete=whole)
        if route.is_turn and request.get("stream") is not True:
            turn.sent = request.with_fields(stream=True)  # there is one pipeline, and it reads events
        return turn

    @property
    def account(self) -> str | None:
        return self.attempts[-1].account if self.attempts else None

    @property
    def first_output(self) -> float | None:
        """Seconds from the start."""
        return self.pacing[0][0] / 1000 if self.pacing else None

    @property
    def outcome(self) -> Outcome:
        if self.cancelled:
            return "cancelled"
        if self.failure:
            return "denied" if isinstance(self.failure, errors.Denied) else "failed"
        if self.reply.terminal is None:
            return "running"
        if self.reply.terminal.type == events.COMPLETED:
            return "completed"
        return "interrupted" if self.reply.was_interrupted else "incomplete"

    def receive(self, batch: list[Event], now: float) -> list[Event]:
        """Note when these events came, and return those to pass on."""
        elapsed = max(0, round((now - self.started_at) * 1000))
        if not self.pacing or elapsed >= self.pacing[-1][0] + _PACING_STEP_MS:
            self.pacing.append((elapsed, len(self.reply.received)))
        return self.reply.receive(batch)

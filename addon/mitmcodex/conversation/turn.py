"""A turn: one request and its response, with everything that happened to it on the way.

A turn's fields cannot be set from outside. It changes through its methods, and `_LEGAL` says which of them may follow
which outcome. A response that is whole can still be denied or killed, until `finish` hands out the one ending that
the client gets. After that, every change raises.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, Protocol

import attrs

from mitmcodex.conversation.reply import AssembledReply
from mitmcodex.protocol import errors, frames, jsontext, routes
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import OPENING, Event
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.items import Item, Items, first_unanswered
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route

type Outcome = Literal["running", "completed", "interrupted", "incomplete", "denied", "failed", "cancelled"]
type Phase = Literal["request", "tool_call", "response"]
type Action = Literal["allow", "rewrite", "deny", "skip", "error"]

ANSWERED = ("completed", "interrupted")
"""After these outcomes, the client's history has the answer."""
QUOTED_MESSAGE = " That message starts: "
"""What follows this in a denial is for the client, and stays out of the log."""

_LEGAL: Mapping[Outcome, set[str]] = {
    "running": {"rewrite", "conclude", "interrupt", "fail", "cancel"},
    "completed": {"fail", "cancel", "finish"},
    "interrupted": {"fail", "cancel", "finish"},
    "incomplete": {"fail", "cancel", "finish"},
    "denied": {"fail", "cancel", "finish"},
    "failed": {"fail", "cancel", "finish"},
    "cancelled": {"rewrite", "finish"},
}
# The client, the backend and the user race to end a turn. Where the table has no room for one of these, it has lost.
_MAY_COME_LATE = {"conclude", "interrupt", "fail", "cancel"}
_PACING_STEP_MS = 20


class IllegalChange(RuntimeError):
    """A bug in whoever drives the turn."""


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
    phase: Phase
    action: Action
    reason: str = ""
    enforced: bool = True
    """False in `observe` mode, where it is only recorded."""


class Attempted:
    """The account and first-output time, for both a running turn and its record."""

    __slots__ = ()
    attempts: Sequence[Attempt]
    pacing: list[tuple[int, int]]

    @property
    def account(self) -> str | None:
        return self.attempts[-1].account if self.attempts else None

    @property
    def first_output(self) -> float | None:
        """Seconds from the start."""
        return self.pacing[0][0] / 1000 if self.pacing else None


class Cover(Protocol):
    """Takes out of a turn's record what the guards took out of its request."""

    def __call__(self, turn: "Turn") -> "Turn": ...

    def events(self, stream: Sequence[Event]) -> list[Event]:
        """Return events of this turn as its record has them."""

    def taken_out(self) -> Iterable[tuple[Item, Items]]:
        """Return each item that a guard changed, with what took its place."""


@attrs.frozen(repr=False, eq=False, slots=False)
class Turn(Attempted):
    """One request and its response. A request to a sibling route is a `Turn` too, with an empty reply."""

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
    resent: bool = attrs.field(default=False, kw_only=True)
    """The user asks it again. It is no step of its thread, so nothing that is kept about that thread may change."""
    new_from: int = attrs.Factory(lambda self: first_unanswered(self.request.items), takes_self=True)
    """The index of the first item that the model has not answered."""
    client_headers: Headers = attrs.Factory(lambda self: self.request.headers, takes_self=True)
    """Those of the handshake or the POST."""
    failure: Failure | None = None
    sent: Request = attrs.Factory(lambda self: self.request, takes_self=True)
    """The outgoing copy, which plugins and addons may replace."""
    verdicts: tuple[Verdict, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    reply: AssembledReply = attrs.field(factory=AssembledReply)
    outcome: Outcome = attrs.Factory(lambda self: "failed" if self.failure else "running", takes_self=True)
    finished: bool = False
    started_at: float = 0.0
    """Unix time."""
    seconds: float | None = None
    held: float = 0.0
    """The seconds for which the request waited for the user. No other time here includes them."""
    pacing: list[tuple[int, int]] = attrs.field(factory=list)
    """(milliseconds since the start, events received before then), from the first output on, at most every 20 ms."""
    follows_prewarm: bool = False
    """Whether its frame continues a prewarm that had items."""
    cover: Cover | None = None
    withheld: tuple[str, ...] = ()
    """In the `kept` copy, the plugins that judged text which the copy lacks."""
    identity: object = attrs.field(factory=object)
    """A copy of a turn is equal to it."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Turn) and other.identity is self.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    @property
    def kept(self) -> "Turn":
        """The turn as a flow, a file or a log may have it: without what a guard took out."""
        kept = self.cover(self) if self.cover else self
        return kept if kept is self else attrs.evolve(kept, cover=None)

    @classmethod
    def posted(cls, route: Route, headers: Headers, body: bytes) -> "Turn":
        """Make the turn for an HTTP request. A body that cannot be read gives a turn that has already failed."""
        unread = Request(route, headers, opaque=body)
        is_upload = not route.is_turn and headers.get("content-type", "").startswith("multipart/")
        if is_upload or not route.carries_text:
            return cls(unread, body, complete=False)
        try:
            request = Request.parse(route, headers, body).encoded_as(body)
        except jsontext.Malformed as cause:
            return cls(unread, body, complete=False, failure=errors.unreadable("the request body", cause))
        try:
            if route.is_turn:
                frames.refuse_unsupported(request)
        except Failure as failure:
            return cls(request, body, failure=failure.with_traceback(None))
        stored = bool(request.get("previous_response_id") or request.get("conversation"))
        whole = route.name in (routes.RESPONSES, routes.COMPACT) and not (stored or request.leans_on_stored_items(body))
        is_streamed = not route.is_turn or request.get("stream") is True
        sent = request if is_streamed else request.with_fields(stream=True)  # the one pipeline reads events
        return cls(request, body, incremental=stored, complete=whole, sent=sent)

    def start(self, now: float) -> None:
        self._set(started_at=now)

    def cover_with(self, cover: Cover) -> None:
        self._set(cover=cover)

    def note_hold(self, seconds: float) -> None:
        self._set(held=self.held + seconds)

    def elapsed(self, now: float) -> float:
        return max(0.0, now - self.started_at - self.held)

    def rewrite(self, sent: Request) -> None:
        self._change("rewrite", sent=sent)

    def note_verdict(self, verdict: Verdict) -> None:
        self._set(verdicts=(*self.verdicts, verdict))

    def note_attempt(self, attempt: Attempt) -> None:
        self._set(attempts=(*self.attempts, attempt))

    def receive(self, batch: list[Event], now: float) -> list[Event]:
        """Note when these events came, and return those to pass on."""
        elapsed = round(self.elapsed(now) * 1000)
        if not self.pacing:
            if any(event.type not in OPENING for event in batch):
                self.pacing.append((elapsed, 0))
        elif elapsed >= self.pacing[-1][0] + _PACING_STEP_MS:
            self.pacing.append((elapsed, len(self.reply.received)))
        return self.reply.receive(batch)

    def conclude(self) -> None:
        """Set the outcome once the stream is over. Raises `Failure` unless it ended in a response."""
        self._change("conclude", outcome=self.reply.outcome())

    def interrupt(self, response_id: str = "") -> None:
        """End the turn because the client steers, and keep the items that are done."""
        if self._change("interrupt", outcome="interrupted"):
            self.reply.interrupt(response_id)

    def fail(self, failure: Failure) -> None:
        failure.__traceback__ = failure.__context__ = None  # these hold frames, and through them the whole history
        self._change("fail", failure=failure, outcome="denied" if isinstance(failure, errors.Denied) else "failed")

    def cancel(self) -> None:
        """End the turn because the client has left or the proxy is stopping."""
        self._change("cancel", outcome="cancelled")

    def stop_clock(self, now: float) -> None:
        self._set(seconds=self.elapsed(now))

    def finish(self) -> Failure | Event:
        """Freeze the turn, and return the ending for the client. A second call raises."""
        self._change("finish", finished=True)
        return self.failure or self.reply.terminal or errors.bad_gateway("the proxy is stopping.")

    def _change(self, change: str, **fields: object) -> bool:
        is_legal = change in _LEGAL[self.outcome]
        if self.finished or not (is_legal or change in _MAY_COME_LATE):
            raise IllegalChange(f"cannot {change} a turn that is {'finished' if self.finished else self.outcome}")
        if is_legal:
            self._set(**fields)
        return is_legal

    def _set(self, **fields: object) -> None:
        if self.finished:
            raise IllegalChange(f"cannot set {', '.join(fields)} of a turn that is finished")
        vars(self).update(fields)

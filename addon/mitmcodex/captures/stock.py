"""Rebuild the turns of a flow file that was made without mitmcodex.

Such a capture holds the client's credentials. The records do not.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs

from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.conversation.transcript import Transcript
from mitmcodex.conversation.turn import Attempt, Turn
from mitmcodex.protocol import errors, events, frames, headers, jsontext, sse
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.routes import Route

# These belong to the socket, not to any response.
_BETWEEN_RESPONSES = frozenset({events.KEEPALIVE.type, events.interrupt_accepted("").type})


class SocketMessage(NamedTuple):
    from_client: bool
    data: bytes
    at: float


@attrs.frozen(kw_only=True, repr=False)
class SavedFlow:
    """One flow as it was saved, with its bodies decompressed."""

    id: str
    route: Route
    url: str
    headers: Sequence[tuple[str, str]]
    body: bytes
    started_at: float
    ended_at: float
    status: int | None
    response_headers: Sequence[tuple[str, str]]
    response_body: bytes | None
    """None if mitmproxy streamed it, or never got to its end."""
    client_left: bool
    error: str
    resent: bool

    @property
    def credentials(self) -> Credentials:
        return Credentials(dict(self.headers))

    def mask(self, text: str) -> str:
        return self.credentials.mask(text.encode(errors="replace")).decode()

    def shown(self, pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
        """Headers without the credentials, which a gateway may have copied into a header of its own."""
        return headers.forwardable((name, self.mask(value)) for name, value in pairs)


def route_of(method: str, target: str, names: Iterable[str]) -> Route | None:
    """The Codex route that a request with these header names is for. Other proxies have base paths of their own."""
    route = Route(method, target)
    if route.is_pooled or Route("POST", target).is_turn:
        return route
    is_from_codex = headers.is_from_codex(names)
    return Route(method) if is_from_codex and target.partition("?")[0].endswith("/responses") else None


@attrs.define
class StockReader:
    """Turns saved flows into captured turns. Use one for a whole file, since it counts each thread's turns."""

    _counts: Counter[str] = attrs.field(factory=Counter)

    def posted(self, saved: SavedFlow) -> CapturedTurn:
        """A turn that was POSTed, or a sibling call."""
        own, status = saved.credentials, saved.status
        turn = _as_sent(Turn.posted(saved.route, saved.shown(saved.headers), own.mask(saved.body)), saved.started_at)
        body = own.mask(saved.response_body or b"")
        turn.reply.headers = saved.shown(saved.response_headers)
        if status is not None and status >= 300:
            turn.fail(errors.from_response(status, turn.reply.headers, body))
        elif saved.route.is_turn and (saved.response_body is not None or saved.error):
            turn.reply.deliver(turn.reply.receive(_events_in(body)))
            _settle(turn, saved)
            body = sse.encode(turn.reply.received)
        return self._record(turn, saved, saved.ended_at, status, body)

    def socket(self, handshake: SavedFlow, stream: Iterable[SocketMessage]) -> Iterator[CapturedTurn]:
        """The turns on one socket. Only the history and the running response are held."""
        own = handshake.credentials
        transcript = Transcript(handshake.id, handshake.shown(handshake.headers), handshake.route.target)
        waiting: deque[SocketMessage] = deque()
        turn: Turn | None = None
        for frame in stream:
            event = Event.parse(own.mask(frame.data))
            if frame.from_client:
                if event.type in (frames.CREATE, ""):
                    waiting.append(frame._replace(data=event.data))
            elif waiting and event.type not in _BETWEEN_RESPONSES:
                turn = turn or _as_sent(transcript.begin(waiting[0].data), waiting[0].at)
                _receive(turn, event, frame.at)
                if turn.reply.terminal:
                    yield self._socket_record(turn, handshake, frame.at)
                    transcript.end(turn)
                    turn = None
                    waiting.popleft()
        for frame in waiting:  # the socket closed on these
            turn = turn or _as_sent(transcript.begin(frame.data), frame.at)
            yield self._socket_record(turn, handshake, handshake.ended_at)
            turn = None

    def _socket_record(self, turn: Turn, handshake: SavedFlow, ended_at: float) -> CapturedTurn:
        _settle(turn, handshake)
        stream, failure = turn.reply.received, turn.failure
        if failure and not failure.stream and all(event.type in {*events.OPENING, events.ERROR} for event in stream):
            turn.reply.headers = failure.http_headers
            return self._record(turn, handshake, ended_at, failure.status, failure.as_body())
        if turn.outcome == "cancelled" and not stream:
            return self._record(turn, handshake, ended_at, None, b"")
        turn.reply.headers = sse.HEADERS
        ending = [failure.as_frame()] if failure and not turn.reply.terminal else []
        return self._record(turn, handshake, ended_at, 200, sse.encode(stream + ending))

    def _record(
        self, turn: Turn, saved: SavedFlow, ended_at: float, status: int | None, response_body: bytes
    ) -> CapturedTurn:
        request, failure, number = turn.request, turn.failure, 0
        turn.stop_clock(ended_at)
        if not turn.prewarm:
            reason = (failure.code, failure.message) if failure else ()
            turn.note_attempt(Attempt(None, status or 0, turn.seconds or 0.0, *reason))
            if request.route.is_turn:
                thread = request.thread or turn.socket or ""
                number = self._counts[thread] = self._counts[thread] + 1
        return CapturedTurn(
            meta=TurnMetadata.of(turn, number),
            started_at=turn.started_at,
            method=request.route.method,
            headers=request.headers,
            body=request.body,
            status=status,
            response_headers=turn.reply.headers,
            response_body=response_body,
            url=saved.mask(saved.url),
            resent=saved.resent and not turn.socket,
            rebuilt=turn.socket is not None,
        )


def _as_sent(turn: Turn, at: float) -> Turn:
    """Return the turn as the server got it, without any change or refusal that our own reading of it made."""
    return attrs.evolve(turn, sent=turn.request, failure=None, outcome="running", started_at=at)


def _receive(turn: Turn, event: Event, at: float) -> None:
    """Add an event to the reply. Pacing starts at the first output, as it does for a live turn."""
    is_opening = not turn.pacing and event.type in {*events.OPENING, events.ERROR, events.FAILED}
    turn.reply.deliver(turn.reply.receive([event]) if is_opening else turn.receive([event], at))


def _settle(turn: Turn, saved: SavedFlow) -> None:
    """Give a response that has stopped its outcome."""
    if turn.reply.terminal is not None:
        try:
            turn.conclude()
        except Failure as failure:
            turn.fail(failure)
    elif saved.client_left:
        turn.cancel()
    else:
        message = saved.mask(saved.error) or "The server stopped before the response was complete."
        turn.fail(Failure(502, {"type": "server_error", "code": "upstream_error", "message": message}))


def _events_in(body: bytes) -> list[Event]:
    """Return a body's events. A finished response, which a client gets without `stream`, becomes one event."""
    if body.lstrip().startswith(b"{") and "output" in jsontext.peek(body):
        return [Event(events.COMPLETED, b'{"type":"%b","response":%b}' % (events.COMPLETED.encode(), body))]
    return sse.decode(body)

"""A captured turn as a plain record, with no trace of mitmproxy."""

from functools import cached_property

import attrs

from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.conversation.reply import AssembledReply
from mitmcodex.conversation.turn import Turn
from mitmcodex.protocol import sse
from mitmcodex.protocol.events import ERROR, FAILED, Event
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route


class CaptureError(Exception):
    """The file cannot be read, or not to its end. The message names it, and says what could be read."""


@attrs.frozen(slots=False, kw_only=True, repr=False)
class CapturedTurn:
    """A turn, or with `meta.kind == "sibling"` a call to a sibling route. Bodies are parsed on first use."""

    meta: TurnMetadata
    started_at: float
    method: str
    headers: Headers
    body: bytes
    """The whole request, decompressed: what went out, or would have for a turn that was never sent."""
    status: int | None
    """None if no response had begun."""
    response_headers: Headers
    response_body: bytes
    """With status 200, the backend's events as SSE, and then the proxy's own ending if it made one."""
    rebuilt: bool = False
    """True for a socket turn in a stock capture, whose `body` the reader has rebuilt from the frames."""
    resent: bool = False
    """True if the user had mitmproxy send it again. No client saw the answer."""

    @property
    def frame(self) -> bytes:
        """What the client sent."""
        return self.body if self.meta.frame is None else self.meta.frame

    @property
    def is_whole(self) -> bool:
        """Whether it asks for an answer to a whole conversation. A prewarm, or a delta with no history, does not."""
        return self.meta.kind == "turn" and self.meta.complete and not self.meta.prewarm

    @cached_property
    def request(self) -> Request:
        """A body that cannot be read gives a request with no items."""
        return Turn.posted(Route(self.method, self.meta.target), self.headers, self.body).request

    @cached_property
    def events(self) -> list[Event]:
        return sse.decode(self.response_body) if self.status == 200 else []

    @cached_property
    def reply(self) -> AssembledReply:
        return AssembledReply.of(self.events)


def recorded_response(turn: Turn) -> tuple[int, Headers, bytes]:
    """As a flow holds it: every event from the backend, withheld ones too, then our own error if we ended the turn."""
    stream, failure = turn.reply.received, turn.failure
    if failure and not stream and not failure.stream:
        return failure.status, failure.http_headers, failure.as_body()
    if failure and not (stream and stream[-1].type in (ERROR, FAILED)):
        stream = [*stream, failure.as_frame()] if stream else list(failure.stream)
    return 200, {**turn.reply.headers, **sse.HEADERS}, sse.encode(stream)

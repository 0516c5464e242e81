"""Follow a capture's sockets as the proxy did, to get back the turns that its clients meant and saw."""

import math
import sys

from cachetools import LRUCache

from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.conversation.reply import AssembledReply
from mitmcodex.conversation.transcript import Budget, Transcript
from mitmcodex.conversation.turn import ANSWERED, Turn
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.limits import Limits
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route

NO_LIMITS = Limits(sys.maxsize, sys.maxsize, sys.maxsize)
"""A capture does not say which limits were set. A turn that one refused has its captured refusal."""
_OVERHEAD = 300


class Transcripts:
    """The transcript of each socket, fed in the file's order. Past `max_bytes`, the idlest sockets are forgotten."""

    def __init__(self, max_bytes: float = math.inf) -> None:
        self._by_socket: LRUCache[str, tuple[Transcript, int]] = LRUCache(
            max_bytes, lambda held: min(max_bytes, held[1])
        )

    def begin(self, captured: CapturedTurn) -> Turn:
        """A new turn from the client's own frame."""
        meta = captured.meta
        if meta.socket:
            return self._of(meta.socket, meta)[0].begin(captured.frame)
        return Turn.posted(Route(captured.method, meta.target), meta.client_headers, captured.frame)

    def end(self, captured: CapturedTurn, request: Request, complete: bool) -> Turn:
        """The turn for `request` as it ended in the capture, which is what later frames build on."""
        meta = captured.meta
        turn = Turn(
            request,
            socket=meta.socket,
            incremental=meta.incremental,
            complete=complete,
            prewarm=meta.prewarm,
            reply=AssembledReply(id=meta.response_id, items=captured.reply.items[: meta.delivered_items]),
            failure=Failure(0, {"type": meta.error_code, "message": meta.error_message}) if meta.error_code else None,
            outcome=meta.outcome,
            started_at=captured.started_at,
        )
        if meta.socket:
            transcript, size = self._of(meta.socket, meta)
            transcript.end(turn)
            if turn.outcome in ANSWERED:
                answer = sum(len(item.raw) for item in turn.reply.items)
                sent = captured.body_size if request is captured.request else len(request.body)
                size = sent + answer + _OVERHEAD * len(transcript.items)
            self._by_socket[meta.socket] = transcript, size
        return turn

    def _of(self, socket: str, meta: TurnMetadata) -> tuple[Transcript, int]:
        held = self._by_socket.get(socket)
        return held or (Transcript(socket, meta.client_headers, meta.target, Budget(NO_LIMITS)), _OVERHEAD)

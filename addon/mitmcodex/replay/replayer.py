"""Send captured turns through the real transcript and pipeline, with the capture in place of both networks."""

import sys
from collections.abc import AsyncGenerator

import attrs

from mitmcodex.accounts.pool import OwnLogin
from mitmcodex.accounts.retry import Send
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.conversation.reply import AssembledReply
from mitmcodex.conversation.transcript import Budget, Transcript
from mitmcodex.conversation.turn import Turn
from mitmcodex.pipeline.cancellation import CancelScope, Interrupted
from mitmcodex.pipeline.interfaces import Client, Watcher
from mitmcodex.pipeline.steps import Pipeline
from mitmcodex.plugins.chain import Chain
from mitmcodex.protocol import errors, events
from mitmcodex.protocol.answer import Answer, Download
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.limits import Limits
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route

# A capture does not say which limits were set. A turn that they refused gets its captured refusal.
_NO_LIMITS = Limits(sys.maxsize, sys.maxsize, sys.maxsize)
_HUNG_UP = "client_hung_up"


@attrs.define
class Replayer:
    """Use one for a whole capture, and give it the turns in the file's order."""

    plugins: Chain
    _transcripts: dict[str, Transcript] = attrs.field(factory=dict)

    async def run(self, captured: CapturedTurn) -> Turn:
        meta = captured.meta
        transcript = self._transcript(captured)
        if transcript:
            turn = transcript.begin(captured.frame)
        else:
            turn = Turn.posted(Route(captured.method, meta.target), meta.client_headers, captured.frame)
        pipeline = Pipeline(_Backend(captured), _OneTry(), self.plugins, _NO_LIMITS)
        if meta.kind == "sibling":
            await pipeline.fetch(turn, Credentials(), Watcher(), CancelScope())
        else:
            await pipeline.run(turn, Credentials(), Client(), Watcher(), CancelScope())
        if turn.failure and turn.failure.is_a(_HUNG_UP):
            turn.failure, turn.cancelled = None, True
        if transcript:
            transcript.end(_as_the_client_saw(turn, captured))
        return turn

    def _transcript(self, captured: CapturedTurn) -> Transcript | None:
        meta = captured.meta
        if meta.socket and meta.socket not in self._transcripts:
            self._transcripts[meta.socket] = Transcript(
                meta.socket, meta.client_headers, meta.target, Budget(_NO_LIMITS)
            )
        return self._transcripts.get(meta.socket or "")


def _as_the_client_saw(turn: Turn, captured: CapturedTurn) -> Turn:
    """Later frames build on what happened then, even if this turn is now denied. So each is judged on its own."""
    meta = captured.meta
    if meta.outcome not in ("completed", "interrupted"):
        return Turn(turn.request, cancelled=True)
    if turn.outcome != meta.outcome:
        reply = AssembledReply.of(captured.events)
        del reply.items[meta.delivered_items :]
        request = turn.request if turn.complete else captured.request
        turn = Turn(request, incremental=turn.incremental, prewarm=turn.prewarm, reply=reply)
    turn.reply.id = meta.response_id  # the proxy makes up the id of a prewarm, and of an early interrupt
    return turn


@attrs.frozen
class _Backend:
    """Gives one turn the response that it got. Only the last of its attempts was captured."""

    captured: CapturedTurn

    async def respond(self, request: Request, credentials: Credentials) -> Answer:
        captured = self.captured
        if captured.status not in (200, None):
            raise errors.from_response(captured.status, captured.response_headers, captured.response_body)
        return Answer(captured.response_headers, self._batches())

    async def fetch(self, request: Request, credentials: Credentials) -> Download:
        return Download.of(self.captured.status or 502, self.captured.response_headers, self.captured.response_body)

    async def _batches(self) -> AsyncGenerator[list[Event]]:
        stream, outcome = self.captured.events, self.captured.meta.outcome
        end = next((index for index, event in enumerate(stream) if event.type in events.TERMINAL), len(stream))
        if end:
            yield stream[:end]
        if outcome == "interrupted":
            raise Interrupted
        if outcome == "cancelled":
            raise errors.failure(499, _HUNG_UP, "the client hung up.")
        if stream[end:]:
            yield stream[end:]


class _OneTry(OwnLogin):
    """A retry would only wait, and then get the same captured refusal."""

    async def respond(self, turn: Turn, own: Credentials, send: Send[Answer]) -> Answer:
        return await send(turn.sent, own)

"""Send captured turns through the real transcript and pipeline, with the capture in place of both networks."""

from collections.abc import AsyncGenerator

import attrs

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.transcripts import NO_LIMITS, Transcripts
from mitmcodex.conversation.turn import Turn
from mitmcodex.pipeline.answer import Answer, Download
from mitmcodex.pipeline.cancellation import CancelScope, Interrupted
from mitmcodex.pipeline.steps import Pipeline
from mitmcodex.plugins.chain import Chain
from mitmcodex.protocol import errors, events
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.request import Request


async def replay_turn(captured: CapturedTurn, transcripts: Transcripts, plugins: Chain) -> Turn:
    """Run one captured turn again. Later frames build on what was captured, even if it is now denied."""
    turn = transcripts.begin(captured)
    pipeline = Pipeline(_Backend(captured, turn), plugins, limits=NO_LIMITS)
    if captured.meta.kind == "sibling":
        await pipeline.fetch(turn, Credentials(), CancelScope(), None)
    else:
        await pipeline.run(turn, Credentials(), CancelScope(), None, None)
    if turn.complete or turn.outcome == captured.meta.outcome:
        transcripts.end(captured, turn.request, turn.complete)
    else:  # its parent is not in the capture
        transcripts.end(captured, captured.request, complete=True)
    return turn


@attrs.frozen
class _Backend:
    """Gives one turn the response that it got. Only the last of its attempts was captured."""

    captured: CapturedTurn
    turn: Turn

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
            self.turn.cancel()
        elif stream[end:]:
            yield stream[end:]

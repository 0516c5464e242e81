"""The way of every turn, whatever carried it here and wherever it goes.

1. Rebuild: the socket's `Transcript`, or `Turn.posted`, has made the whole request.
2. Plugins observe, rewrite or deny it.
3. The watcher shows it to other addons and the user, who may edit it.
4. The payer chooses an account and adds its credentials.
5. The upstream answers, and its events flow back through the plugins to the client.
"""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Callable, Iterator

import attrs

from mitmcodex.conversation.turn import Turn
from mitmcodex.pipeline.answer import Answer, Download
from mitmcodex.pipeline.cancellation import CancelScope, Interrupted
from mitmcodex.pipeline.interfaces import Client, Detour, Payer, Plugins, Screening, Upstream, Watcher
from mitmcodex.pipeline.masking import Masked
from mitmcodex.protocol import errors, events
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.limits import Limits

logger = logging.getLogger(__name__)


@attrs.frozen
class Pipeline:
    upstream: Upstream
    plugins: Plugins
    payer: Payer | None = None
    """Chooses the credentials. With None, a request is sent once, as it is."""
    limits: Limits = attrs.field(factory=Limits)
    recorded: Callable[[Turn], Detour | None] | None = None
    """Gives the detour to a cassette, for a turn that the cassette answers."""

    async def run(
        self, turn: Turn, own: Credentials, scope: CancelScope, client: Client | None, watcher: Watcher | None
    ) -> None:
        """Take a turn through the five steps. The client gets exactly one ending, unless it leaves first."""
        turn.start(time.time())
        screening = self.plugins.screen(turn)
        try:
            with ending(turn):
                if watcher:
                    await scope.wait(watcher.started())
                answer = await scope.wait(self._ask(turn, own, screening, watcher))
                async with contextlib.aclosing(answer):
                    turn.reply.headers = answer.headers
                    if watcher:
                        await watcher.answering()
                    if client:
                        await client.begin(turn)
                    await self._stream(turn, answer, screening, client, scope)
                await screening.response()
        finally:
            if self.payer:
                with ending(turn):
                    self.payer.learn(turn)
            turn.stop_clock(time.time())
            await screening.ended()
            await screening.conceal()
            if watcher:
                await watcher.ended()
        last = turn.finish()
        if client:
            await client.end(turn, last)

    async def fetch(self, turn: Turn, own: Credentials, scope: CancelScope, watcher: Watcher | None) -> Download:
        """Take a sibling call through the same steps. A failure becomes the response, and `turn.failure`."""
        turn.start(time.time())
        screening = self.plugins.screen(turn)
        try:
            with ending(turn):
                if watcher:
                    await scope.wait(watcher.started())
                (upstream, payer), own = await scope.wait(self._prepare(turn, own, screening, watcher))
                send = Masked(upstream, own).fetch
                return await scope.wait(payer.fetch(turn, own, send) if payer else send(turn.sent, own))
        finally:
            await screening.conceal()
        assert turn.failure
        return Download.of(turn.failure.status, turn.failure.http_headers, turn.failure.as_body())

    async def _prepare(
        self, turn: Turn, own: Credentials, screening: Screening, watcher: Watcher | None
    ) -> tuple[Detour, Credentials]:
        if turn.failure:
            raise turn.failure
        await screening.request()
        if watcher and not turn.prewarm and (detour := await watcher.review()):
            return detour, Credentials(is_api_key=own.is_api_key)
        return (self.recorded and self.recorded(turn)) or Detour(self.upstream, self.payer), own

    async def _ask(self, turn: Turn, own: Credentials, screening: Screening, watcher: Watcher | None) -> Answer:
        (upstream, payer), own = await self._prepare(turn, own, screening, watcher)
        if turn.prewarm:  # nothing leaves the machine
            return Answer.of(events.empty_response(f"resp_prewarm_{uuid.uuid4().hex}"))
        send = Masked(upstream, own).respond
        return await (payer.respond(turn, own, send) if payer else send(turn.sent, own))

    async def _stream(
        self, turn: Turn, answer: Answer, screening: Screening, client: Client | None, scope: CancelScope
    ) -> None:
        reply = turn.reply
        while reply.terminal is None and (batch := await scope.wait(answer.read())):
            passing = turn.receive(batch, time.time())
            if reply.size > self.limits.reply:
                raise errors.too_large("the response", self.limits.reply, "codex_max_event")
            if screening.holds_events:
                passing = await scope.wait(screening.events(passing))
            if passing:
                reply.deliver(await client.send(passing) if client else passing)
        turn.conclude()


@contextlib.contextmanager
def ending(turn: Turn) -> Iterator[None]:
    """Turn any exception into an outcome of the turn that the client can act on."""
    try:
        yield
    except Interrupted as interrupt:
        turn.interrupt(interrupt.response_id)
    except Failure as failure:
        turn.fail(failure)
    except asyncio.CancelledError:
        turn.cancel()
        raise
    except Exception as error:
        logger.exception("A turn failed on a bug in mitmcodex. Please report it.")
        turn.fail(errors.bug(error))

"""The way of every turn, whatever carried it here and wherever it goes.

1. Rebuild: the socket's `Transcript`, or `Turn.posted`, has made the whole request.
2. Plugins observe, rewrite or deny it.
3. The watcher shows it to other addons and the user, who may edit it.
4. The pool chooses an account and adds its credentials.
5. The upstream answers, and its events flow back through the plugins to the client.
"""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Iterator

import attrs

from mitmcodex.accounts.pool import OwnLogin
from mitmcodex.conversation.turn import Turn
from mitmcodex.pipeline.cancellation import CancelScope, Interrupted
from mitmcodex.pipeline.interfaces import Client, Watcher
from mitmcodex.plugins.chain import Chain, Screening
from mitmcodex.protocol import errors, events
from mitmcodex.protocol.answer import Answer, Download
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.limits import Limits
from mitmcodex.protocol.request import Request
from mitmcodex.upstream.base import Upstream

logger = logging.getLogger(__name__)


@attrs.frozen
class Pipeline:
    upstream: Upstream
    pool: OwnLogin = attrs.field(factory=OwnLogin)
    plugins: Chain = attrs.field(factory=Chain)
    limits: Limits = attrs.field(factory=Limits)

    async def run(self, turn: Turn, own: Credentials, client: Client, watcher: Watcher, scope: CancelScope) -> None:
        """Give the client exactly one ending, whatever happens short of its leaving."""
        turn.started_at = time.time()
        screening = self.plugins.screen(turn)
        try:
            with _recorded(turn):
                await scope.wait(watcher.started(turn))
                answer = await scope.wait(self._ask(turn, own, screening, watcher))
                async with contextlib.aclosing(answer):
                    turn.reply.headers = answer.headers
                    await watcher.answering(turn)
                    await client.begin(turn)
                    await self._stream(turn, answer, screening, client, scope)
                await screening.response()
        finally:
            with _recorded(turn):
                self.pool.learn(turn)
            turn.seconds = time.time() - turn.started_at
            await screening.ended()
            await watcher.ended(turn)
        await client.end(turn)

    async def fetch(self, turn: Turn, own: Credentials, watcher: Watcher, scope: CancelScope) -> Download | None:
        """The same steps for a sibling route. None means that `turn.failure` is the answer."""
        turn.started_at = time.time()
        with _recorded(turn):
            await scope.wait(watcher.started(turn))
            upstream, pool, own = await scope.wait(self._prepare(turn, own, self.plugins.screen(turn), watcher))
            return await scope.wait(pool.fetch(turn, own, upstream.fetch))
        return None

    async def _prepare(
        self, turn: Turn, own: Credentials, screening: Screening, watcher: Watcher
    ) -> tuple[Upstream, OwnLogin, Credentials]:
        if turn.failure:
            raise turn.failure
        await screening.request()
        if detour := await watcher.review(turn):
            return detour, OwnLogin(), Credentials(is_api_key=own.is_api_key)
        return self.upstream, self.pool, own

    async def _ask(self, turn: Turn, own: Credentials, screening: Screening, watcher: Watcher) -> Answer:
        if turn.prewarm and not turn.failure:  # nothing leaves the machine; its items are screened with the next turn
            return Answer.of(events.empty_response(f"resp_prewarm_{uuid.uuid4().hex}"))
        upstream, pool, own = await self._prepare(turn, own, screening, watcher)

        async def until_output(request: Request, credentials: Credentials) -> Answer:
            return await (await upstream.respond(request, credentials)).until_output()

        return await pool.respond(turn, own, until_output)

    async def _stream(
        self, turn: Turn, answer: Answer, screening: Screening, client: Client, scope: CancelScope
    ) -> None:
        reply = turn.reply
        while reply.terminal is None and (batch := await scope.wait(answer.read())):
            passing = turn.receive(batch, time.time())
            if reply.size > self.limits.reply:
                raise errors.too_large("the response", self.limits.reply, "codex_max_event")
            if screening.holds_events:
                passing = await scope.wait(screening.events(passing))
            if passing:
                reply.deliver(await client.send(passing))
        reply.raise_if_broken()


@contextlib.contextmanager
def _recorded(turn: Turn) -> Iterator[None]:
    """The one catch-all: however a turn stops, it becomes an outcome that the client can act on."""
    try:
        yield
    except Interrupted:
        turn.reply.interrupt()
    except Failure as failure:
        turn.failure = failure.with_traceback(None)
        failure.__context__ = None  # these hold frames, and through them the whole history
    except asyncio.CancelledError:
        turn.cancelled = True
        raise
    except Exception as error:
        logger.exception("A turn failed on a bug in mitmcodex. Please report it.")
        turn.failure = errors.bug(error)

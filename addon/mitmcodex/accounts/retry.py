"""Send a request with one set of credentials, note each attempt on the turn, and retry after a brief fault."""

import asyncio
import random
import time

from mitmcodex.accounts.quota import refusals
from mitmcodex.conversation.turn import Attempt, Turn
from mitmcodex.pipeline.answer import Answer, Download
from mitmcodex.pipeline.interfaces import Send
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.text import one_line

BACKOFF = (0.2, 0.6)
MAX_WAIT = 10.0
"""A longer Retry-After goes to the client, which can tell its user."""


async def with_retries[T: (Answer, Download)](
    turn: Turn, request: Request, credentials: Credentials, send: Send[T], note: str = ""
) -> T:
    for pause in BACKOFF:
        try:
            return await once(turn, request, credentials, send, note)
        except Failure as failure:
            wait = refusals.retry_after(failure, time.time()) or 0.0
            if wait > MAX_WAIT or not refusals.is_passing(failure):
                raise
        await asyncio.sleep(max(wait, pause * random.uniform(0.8, 1.2)))
    return await once(turn, request, credentials, send, note)


async def once[T: (Answer, Download)](
    turn: Turn, request: Request, credentials: Credentials, send: Send[T], note: str = ""
) -> T:
    started = time.monotonic()

    def record(status: int, code: str = "", message: str = "") -> None:
        seconds = round(time.monotonic() - started, 4)
        turn.note_attempt(Attempt(credentials.account, status, seconds, code, message, note))

    try:
        result = await send(request.fit_for(credentials), credentials)
    except Failure as failure:
        record(failure.status, one_line(failure.code), one_line(failure.message))
        raise
    except asyncio.CancelledError:
        record(0, "cancelled")
        raise
    record(result.status if isinstance(result, Download) else 200)
    return result

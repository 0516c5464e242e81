"""Stop a turn from outside, but only where it is waiting.

Cancelling its task could strike between sending an item and recording it, and history would be wrong. So the pipeline
wraps each wait that is safe to abandon in `wait`. A reason that comes at any other time is kept until the next one.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any

import attrs


class Interrupted(Exception):
    """The client asked for the response to stop."""

    def __init__(self, response_id: str = "") -> None:
        self.response_id = response_id


@attrs.define
class CancelScope:
    reason: Exception | None = None
    _waiting: asyncio.Task[Any] | None = None

    def cancel(self, reason: Exception) -> None:
        if self.reason is None:
            self.reason = reason
            if self._waiting:
                self._waiting.cancel()

    async def wait[T](self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work`, or raise the reason once the scope is cancelled."""
        if self.reason:
            work.close()
            raise self.reason
        task = self._waiting = asyncio.current_task()
        assert task
        try:
            result = await work
            if self.reason:  # cancelled from inside `work`: let the cancellation land here
                await asyncio.sleep(0)
        except asyncio.CancelledError:
            if self.reason and task.uncancel() == 0:
                raise self.reason from None
            raise
        finally:
            self._waiting = None
        return result

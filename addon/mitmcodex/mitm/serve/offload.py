"""Keep one large request from stalling everyone else's streams."""

import asyncio
from collections.abc import Callable

from mitmcodex.protocol.limits import MB

_LARGE = 2 * MB


async def if_large[T](size: int, work: Callable[[], T]) -> T:
    """A thread gives the loop a turn between passes over the data. For small data it costs more than it saves."""
    return await asyncio.to_thread(work) if size > _LARGE else work()

"""Keep one large request from stalling everyone else's streams."""

import asyncio
from collections.abc import Callable

from mitmcodex.protocol.limits import MB

_LARGE = 2 * MB


async def if_large[T](size: int, work: Callable[[], T]) -> T:
    """Run `work` in a thread if its data is large. For small data a thread costs more than it saves."""
    return await asyncio.to_thread(work) if size > _LARGE else work()

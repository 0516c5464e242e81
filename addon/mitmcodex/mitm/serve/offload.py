"""Keep one large request from stalling everyone else's streams."""

import asyncio
import gc
import sys
from collections.abc import Callable

from mitmcodex.protocol.limits import MB

_LARGE = 2 * MB


async def if_large[T](size: int, work: Callable[[], T]) -> T:
    """A thread gives the loop a turn between passes over the data. For small data it costs more than it saves."""
    return await asyncio.to_thread(work) if size > _LARGE else work()


def reclaim_if_large(size: int) -> None:
    """mitmproxy leaves a POST's flow in a reference cycle, and the collector counts objects, not bytes."""
    if size > _LARGE:
        asyncio.get_running_loop().call_later(0.1, gc.collect)


def shorten_pauses() -> None:
    """Call once, when everything is loaded."""
    sys.setswitchinterval(0.001)  # how long a busy thread keeps the loop waiting, after each of its system calls
    gc.freeze()  # a full collection would walk all of mitmproxy's modules again

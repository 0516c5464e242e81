"""Do the work on an item once, however many turns carry it."""

import asyncio
import time
from array import array
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache

from mitmcodex.conversation.sameness import canonical
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.limits import MB

_ENTRY_BYTES = 300
_SECONDS_BETWEEN_PAUSES = 0.005
_LONG_HISTORY = 64  # items
_UNKNOWN: Any = object()

type Results[T] = tuple[tuple[int, T], ...]


class _History[T](NamedTuple):
    keys: bytes = b""
    results: Results[T] = ()
    size: int = 0


class Memo[T]:
    """Remembers a result for each item by its content, across sockets and threads, without holding the item."""

    def __init__(self, size_of: Callable[[T], int], limit: int = 32 * MB) -> None:
        self._size_of = size_of
        self._results: LRUCache[int, T | None] = LRUCache(
            limit, lambda result: min(limit, _ENTRY_BYTES + (0 if result is None else size_of(result)))
        )
        # The latest long histories. The next turn of one looks up only what it adds.
        self._histories: LRUCache[bytes, _History[T]] = LRUCache(limit, lambda known: min(limit, known.size))

    async def map(self, items: Sequence[Item], work: Callable[[Item], Awaitable[T | None]]) -> Results[T]:
        """Run `work` on each item that is not yet known, and return the index and result of all that have one."""
        keys = array("q", [hash(item.raw) for item in items])  # 64 bits, salted, and cached on the bytes
        packed, conversation = keys.tobytes(), keys[:_LONG_HISTORY].tobytes()
        known = self._histories.pop(conversation, None)
        if known is None or not packed.startswith(known.keys):
            known = _History()
        found, size, paused_at = [], known.size, time.monotonic()
        for index in range(len(known.keys) // keys.itemsize, len(keys)):
            if (result := self._results.get(keys[index], _UNKNOWN)) is _UNKNOWN:
                result = await self._learn(items[index], work)
                if time.monotonic() - paused_at > _SECONDS_BETWEEN_PAUSES:
                    await asyncio.sleep(0)  # a long history seen for the first time must not hold up other streams
                    paused_at = time.monotonic()
            size += _ENTRY_BYTES
            if result is not None:
                found.append((index, result))
                size += self._size_of(result)
        results = known.results + tuple(found)
        if len(keys) >= _LONG_HISTORY:
            self._histories[conversation] = _History(packed, results, size)
        return results

    async def _learn(self, item: Item, work: Callable[[Item], Awaitable[T | None]]) -> T | None:
        in_any_order = hash(canonical(jsontext.loads(item.raw)).raw)
        if (result := self._results.get(in_any_order, _UNKNOWN)) is _UNKNOWN:
            result = self._results.setdefault(in_any_order, await work(item))  # another turn may have got there first
        self._results[hash(item.raw)] = result
        return result

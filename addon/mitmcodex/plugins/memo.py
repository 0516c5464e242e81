"""Do the work on an item once, however many turns carry it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import attrs

from mitmcodex.plugins.editing import canonical
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.limits import MB

_ENTRY_BYTES = 100
_SECONDS_BETWEEN_PAUSES = 0.005
_UNKNOWN: Any = object()


@attrs.define(repr=False)
class Memo[T]:
    """Results by content, so that they also serve POSTs, new sockets and subagents.

    The key is Python's hash of the item's bytes: 64 bits, salted for each process, and cached on the bytes. It
    costs nothing on a socket, and no history is kept alive. When `limit` is reached the results become the older
    generation, and those that are not used again go with the next one.
    """

    size_of: Callable[[T], int]
    limit: int = 16 * MB
    _recent: dict[int, T | None] = attrs.field(factory=dict)
    _older: dict[int, T | None] = attrs.field(factory=dict)
    _size: int = 0

    async def map(self, items: Sequence[Item], work: Callable[[Item], Awaitable[T | None]]) -> list[tuple[int, T]]:
        """The index and result of each item whose result is not None."""
        known = self._recent.get
        found = [(i, result) for i, item in enumerate(items) if (result := known(hash(item.raw), _UNKNOWN)) is not None]
        results, paused_at = [], time.monotonic()
        for entry in found:
            if entry[1] is not _UNKNOWN:
                results.append(entry)
                continue
            if (result := await self._learn(items[entry[0]], work)) is not None:
                results.append((entry[0], result))
            if time.monotonic() - paused_at > _SECONDS_BETWEEN_PAUSES:
                await asyncio.sleep(0)  # a long history seen for the first time must not hold up other streams
                paused_at = time.monotonic()
        return results

    async def _learn(self, item: Item, work: Callable[[Item], Awaitable[T | None]]) -> T | None:
        key = hash(item.raw)
        if (result := self._recall(key)) is _UNKNOWN:
            in_any_order = hash(canonical(jsontext.loads(item.raw)).raw)
            if (result := self._recall(in_any_order)) is _UNKNOWN:
                result = await work(item)
            result = self._recent.setdefault(in_any_order, result)  # another turn may have got there first
        self._recent[key] = result
        self._size += 2 * _ENTRY_BYTES + (0 if result is None else self.size_of(result))
        if self._size > self.limit:
            self._older, self._recent, self._size = self._recent, {}, 0
        return result

    def _recall(self, key: int) -> T | None:
        return self._recent[key] if key in self._recent else self._older.get(key, _UNKNOWN)

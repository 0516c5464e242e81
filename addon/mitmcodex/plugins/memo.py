"""Do the work on an item once, however many turns carry it."""

import asyncio
import time
from array import array
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from typing import Any

import attrs

from mitmcodex.plugins.editing import canonical
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.limits import MB

_ENTRY_BYTES = 100
_SECONDS_BETWEEN_PAUSES = 0.005
_LONG_HISTORY = 64  # items
_REMEMBERED_HISTORIES = 32
_UNKNOWN: Any = object()

type Results[T] = tuple[tuple[int, T], ...]


class Keyed(tuple[Item, ...]):
    """A turn's items with their memo keys, which are worked out once for all of its plugins.

    A key is Python's hash of the item's bytes: 64 bits, salted for each process, and cached on the bytes.
    """

    @classmethod
    def of(cls, items: Sequence[Item]) -> "Keyed":
        return items if isinstance(items, Keyed) else cls(items)

    @cached_property
    def keys(self) -> array[int]:
        return array("q", [hash(item.raw) for item in self])

    def replaced(self, replacements: dict[int, list[Item]]) -> "Keyed":
        items, keys = list(self), self.keys[:]
        for index in sorted(replacements, reverse=True):
            items[index : index + 1] = replacements[index]
            keys[index : index + 1] = array("q", [hash(item.raw) for item in replacements[index]])
        result = Keyed(items)
        result.keys = keys
        return result


@attrs.define(repr=False)
class Memo[T]:
    """Results by content, so that they also serve POSTs, new sockets and subagents.

    No history is kept alive. When `limit` is reached the results become the older generation, and those that are
    not used again go with the next one.
    """

    size_of: Callable[[T], int]
    limit: int = 16 * MB
    _recent: dict[int, T | None] = attrs.field(factory=dict)
    _older: dict[int, T | None] = attrs.field(factory=dict)
    _size: int = 0
    _histories: dict[bytes, tuple[bytes, Results[T]]] = attrs.field(factory=dict)
    """The keys and results of the latest long histories. The next turn of one looks up only what it adds."""

    async def map(self, items: Sequence[Item], work: Callable[[Item], Awaitable[T | None]]) -> Results[T]:
        """The index and result of each item whose result is not None."""
        keys = Keyed.of(items).keys
        packed, conversation = keys.tobytes(), keys[:_LONG_HISTORY].tobytes()
        before, results = self._histories.pop(conversation, (b"", ()))
        if not packed.startswith(before):
            before, results = b"", ()
        found, paused_at = [], time.monotonic()
        for index in range(len(before) // keys.itemsize, len(keys)):
            if (result := self._recent.get(keys[index], _UNKNOWN)) is _UNKNOWN:
                result = await self._learn(items[index], work)
                if time.monotonic() - paused_at > _SECONDS_BETWEEN_PAUSES:
                    await asyncio.sleep(0)  # a long history seen for the first time must not hold up other streams
                    paused_at = time.monotonic()
            if result is not None:
                found.append((index, result))
        results += tuple(found)
        if len(keys) >= _LONG_HISTORY:
            self._histories[conversation] = packed, results
            if len(self._histories) > _REMEMBERED_HISTORIES:
                del self._histories[next(iter(self._histories))]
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
            self._histories.clear()
        return result

    def _recall(self, key: int) -> T | None:
        return self._recent[key] if key in self._recent else self._older.get(key, _UNKNOWN)

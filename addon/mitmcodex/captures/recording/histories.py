"""The items of each turn, from what it extends and what it adds.

The latest history of each thread is kept, and the next turn shares its items. One that was forgotten is built again
from the lines of its ancestors.
"""

from collections.abc import Iterable

import attrs
import msgspec
from cachetools import LRUCache

from mitmcodex.captures.bodies import size_of
from mitmcodex.captures.recording import lines
from mitmcodex.captures.recording.lines import BadItem, BadLine, Line
from mitmcodex.captures.recording.names import Names, quoted, too_large
from mitmcodex.captures.recording.shorthand import check_asked, filled_in
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item, Items
from mitmcodex.protocol.limits import MB

_HELD = 48 * MB
_ITEM_OVERHEAD = 200
_RANGE = msgspec.json.Decoder(tuple[int, int])


@attrs.frozen(repr=False)
class History:
    items: Items = ()
    size: int = 0

    def __add__(self, other: "History") -> "History":
        return History(self.items + other.items, self.size + other.size)

    def first(self, count: int) -> "History":
        return History(self.items[:count], self.size - size_of(self.items[count:]))

    @property
    def weight(self) -> int:
        return min(_HELD, self.size + _ITEM_OVERHEAD * (len(self.items) + 1))


@attrs.define(repr=False)
class Histories:
    names: Names
    _latest: LRUCache[str, History] = attrs.field(factory=lambda: LRUCache(_HELD, lambda history: history.weight))

    def take(self, line: Line) -> tuple[History, History]:
        """The input and the output of the turn on this line."""
        try:
            given, output = self._step(line, History() if line.extends is None else self._after(str(line.extends)))
        except BadItem as error:
            names = (jsontext.loads(part) for part in map(bytes, (*line.adds, *line.output)) if part.startswith(b'"'))
            if name := next((name for name in names if self.names.value(name) == error.item), None):
                raise BadLine(f"{error}. That item is on line {self.names.number_of(name)}") from None
            raise
        self._latest[str(line.turn)] = given + output
        return given, output

    def listed(self, parts: Iterable[msgspec.Raw], base: History) -> History:
        items: list[Item] = []
        size = 0
        for part in parts:
            more = self._items_in(bytes(part), base)
            items += more
            size += size_of(more)
            if size > lines.MAX_TURN or len(items) > lines.MAX_PARTS:
                raise too_large()
        return History(tuple(items), size)

    def _items_in(self, part: bytes, base: History) -> Items:
        if part.startswith(b"["):
            start, stop = _RANGE.decode(part)
            if not 0 <= start <= stop <= len(base.items):
                raise BadLine(f"it takes the items {start} to {stop} of only {len(base.items)}")
            return base.items[start:stop]
        if not part.startswith((b'"', b"{")):
            raise BadLine("its lists of items may hold only names, items and ranges")
        raw = self.names.value(jsontext.loads(part)) if part.startswith(b'"') else self.names.expand(part)
        jsontext.check_depth(raw)
        return (Item(raw),)

    def _step(self, line: Line, base: History) -> tuple[History, History]:
        self.names.start_turn()
        if line.keep is not None and not 0 <= line.keep <= len(base.items):
            raise BadLine(f"it keeps {line.keep} items of only {len(base.items)}")
        added = self.listed(line.adds, base)
        given = (base if line.keep is None else base.first(line.keep)) + added
        if given.size > lines.MAX_TURN or len(given.items) > lines.MAX_PARTS:
            raise too_large()
        output = self.listed(line.output, History())
        if line.events is not msgspec.UNSET:
            return given, output
        for item in added.items if output.items or line.fault else ():  # a request that was refused may hold anything
            check_asked(item)
        items = tuple(filled_in(item, f"{line.turn}_{place}") for place, item in enumerate(output.items, 1))
        return given, History(items, size_of(items))

    def _after(self, name: str) -> History:
        ancestors: list[str] = []
        parent: str | None = name
        while parent is not None and parent not in self._latest:
            self.names.start_turn()
            if (line := self.names.line(parent)).turn is None:
                raise BadLine(f"it extends {quoted(parent)}, which is not a turn")
            ancestors.append(parent)
            parent = None if line.extends is None else str(line.extends)
        history = History() if parent is None else self._latest.pop(parent)
        for ancestor in reversed(ancestors):
            given, output = self._step(self.names.line(ancestor), history)
            history = given + output
        return history

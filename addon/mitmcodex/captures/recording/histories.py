"""The items of each turn, from what it extends and what it adds.

The latest history of each thread is kept, and the next turn shares its items. One that was forgotten is built again
from the lines of its ancestors. An item whose line is missing keeps its place, as `LOST`.
"""

import sys
from collections.abc import Callable, Iterable

import attrs
import msgspec
from cachetools import LRUCache

from mitmcodex.captures.bodies import size_of
from mitmcodex.captures.recording import lines
from mitmcodex.captures.recording.lines import LOST, BadItem, BadLine, Line, Missing
from mitmcodex.captures.recording.names import Names, missing, quoted, too_large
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
    size: int = attrs.Factory(lambda self: size_of(self.items), takes_self=True)

    def __add__(self, other: "History") -> "History":
        return History(self.items + other.items, self.size + other.size)

    def first(self, count: int) -> "History":
        return History(self.items[:count], self.size - size_of(self.items[count:]))

    @property
    def is_partial(self) -> bool:
        return any(item is LOST for item in self.items)

    def padded(self, count: int) -> "History":
        """Fill a history that has lost items up to `count`, since its true length is not known."""
        if not (len(self.items) < count <= lines.MAX_PARTS and self.is_partial):
            return self
        return self + History((LOST,) * (count - len(self.items)))

    @property
    def weight(self) -> int:
        return min(_HELD, self.size + _ITEM_OVERHEAD * (len(self.items) + 1))


@attrs.define(repr=False)
class Histories:
    names: Names
    first_missing: Missing | None = None
    """The first name that no line has, if any."""
    _latest: LRUCache[str, History] = attrs.field(factory=lambda: LRUCache(_HELD, lambda history: history.weight))

    def take(self, line: Line) -> tuple[History, History]:
        """The input and the output of the turn on this line."""
        try:
            asked, output = self._step(line, self._base_of(line))
        except BadItem as error:
            names = (jsontext.loads(part) for part in map(bytes, (*line.adds, *line.output)) if part.startswith(b'"'))
            if name := next((name for name in names if self.found(self.names.value, name) == error.item), None):
                raise BadLine(f"{error}. That item is on line {self.names.number_of(name)}") from None
            raise
        self._latest[str(line.turn)] = asked + output
        return asked, output

    def found[A, T](self, look_up: Callable[[A], T], argument: A) -> T | None:
        """Call `look_up`, and return None if it needs a line that is missing."""
        try:
            return look_up(argument)
        except Missing as error:
            self.first_missing = self.first_missing or error
            return None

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
            base = base.padded(stop)
            if not 0 <= start <= stop <= len(base.items):
                raise BadLine(f"it takes the items {start} to {stop} of only {len(base.items)}")
            return base.items[start:stop]
        if not part.startswith((b'"', b"{")):
            raise BadLine("its lists of items may hold only names, items and ranges")
        is_name = part.startswith(b'"')
        raw = self.found(self.names.value, jsontext.loads(part)) if is_name else self.found(self.names.expand, part)
        if raw is None:
            return (LOST,)
        jsontext.check_depth(raw)
        return (Item(raw),)

    def _step(self, line: Line, base: History) -> tuple[History, History]:
        self.names.start_turn()
        base = base.padded(line.keep or 0)
        if line.keep is not None and not 0 <= line.keep <= len(base.items):
            raise BadLine(f"it keeps {line.keep} items of only {len(base.items)}")
        added = self.listed(line.adds, base)
        asked = (base if line.keep is None else base.first(line.keep)) + added
        if asked.size > lines.MAX_TURN or len(asked.items) > lines.MAX_PARTS:
            raise too_large()
        output = self.listed(line.output, History())
        if line.events is not msgspec.UNSET:
            return asked, output
        for item in added.items if output.items or line.fault else ():  # a request that was refused may hold anything
            check_asked(item)
        items = tuple(filled_in(item, f"{line.turn}_{place}") for place, item in enumerate(output.items, 1))
        return asked, History(items)

    def _base_of(self, line: Line) -> History:
        ancestors: list[str] = []
        history, number = History(), sys.maxsize
        while line.extends is not None:
            if not self.names.is_before(parent := str(line.extends), number):
                self.first_missing = self.first_missing or missing(parent)
                history = History((LOST,)).padded(line.items - len(line.adds))
                break
            if parent in self._latest:
                history = self._latest.pop(parent)
                break
            self.names.start_turn()
            if (line := self.names.line(parent)).turn is None:
                raise BadLine(f"it extends {quoted(parent)}, which is not a turn")
            ancestors.append(parent)
            number = self.names.number_of(parent)
        for ancestor in reversed(ancestors):
            self.names.start_turn()
            asked, output = self._step(self.names.line(ancestor), history)
            history = asked + output
        return history

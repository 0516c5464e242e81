"""What the names of a recording stand for. Only their places are held, and the values that were used last.

Every byte that is looked up counts against the turn's allowance, so references that multiply stop early.
"""

import re
from typing import BinaryIO

import attrs
import msgspec
from cachetools import LRUCache

from mitmcodex.captures.recording import lines
from mitmcodex.captures.recording.lines import BadLine, Line, Missing
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.text import one_line, size_text

_CACHED = 8 * MB
_LOOKUP_COST = 1024
_LINE = msgspec.json.Decoder(Line)


@attrs.define(repr=False)
class Names:
    file: BinaryIO
    _places: dict[str, tuple[int, int, int]] = attrs.field(factory=dict)
    """Each line's number, offset and length."""
    _recent: LRUCache[str, bytes] = attrs.field(factory=lambda: LRUCache(_CACHED, lambda data: len(data) + 200))
    _allowance: int = 0

    def define(self, name: str, number: int, offset: int, length: int) -> None:
        if name in self._places:
            raise BadLine(f"the name {quoted(name)} is taken by an earlier line")
        self._places[name] = number, offset, length

    def is_before(self, name: str, number: int) -> bool:
        """Whether a line above line `number` defines the name."""
        return name in self._places and self._places[name][0] < number

    def after(self, number: int) -> "Names":
        """Return the names that are defined below line `number`."""
        return Names(self.file, {name: place for name, place in self._places.items() if place[0] > number})

    def number_of(self, path: str) -> int:
        return self._places[path.partition("/")[0]][0]

    def start_turn(self) -> None:
        self._allowance = 4 * lines.MAX_TURN  # a byte may be looked up at several levels

    def spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise too_large()

    def line(self, name: str) -> Line:
        if name not in self._places:
            raise missing(name)
        _, offset, length = self._places[name]
        self.spend(length + _LOOKUP_COST)
        self.file.seek(offset)
        return _LINE.decode(self.file.read(length))

    def value(self, path: str, depth: int = 0) -> bytes:
        if (data := self._recent.get(path)) is None:
            data = self._read(path, depth)
            if len(data) < _CACHED // 2:
                self._recent[path] = data
        self.spend(len(data) + _LOOKUP_COST)
        return data

    def expand(self, data: bytes, depth: int = 0) -> bytes:
        if b'"$"' not in data:
            return data
        size = len(data)

        def expanded(match: re.Match[bytes]) -> bytes:
            nonlocal size
            value = lines.ITEMS if match[1] == b"..." else self.value(match[1].decode(), depth + 1)
            if (size := size + len(value)) > lines.MAX_TURN + lines.MAX_LINE:
                raise too_large()
            return value

        return lines.REFERENCE.sub(expanded, data)

    def document(self, written: bytes | msgspec.Raw, depth: int = 0) -> bytes:
        """Return the JSON that a line gives as a name, as a name with changes, or in full."""
        data = bytes(written)
        if data.startswith(b'"'):
            return self.value(jsontext.loads(data), depth)
        if b'"like"' in data and data.startswith(b"{") and (parts := jsontext.members(data)).keys() == {"like", "with"}:
            return self._changed(self.value(str(jsontext.loads(parts["like"])), depth), parts["with"], depth)
        return self.expand(data, depth)

    def _changed(self, base: bytes, changes: bytes, depth: int) -> bytes:
        members, changed = jsontext.members(base), jsontext.members(changes)
        if order := changed.pop(lines.ORDER, None):
            places, keys = msgspec.json.decode(order, type=list[int]), list(members)
            if sorted(places) != list(range(len(keys))):
                raise BadLine(f'its "{lines.ORDER}" does not have each of {len(keys)} places once')
            members = {keys[place]: members[keys[place]] for place in places}
        for key, value in changed.items():
            merges = value.startswith(b"{") and members.get(key, b"").startswith(b"{")
            is_merged = merges and not lines.REFERENCE.fullmatch(value)
            members[key] = self._changed(members[key], value, depth) if is_merged else self.expand(value, depth)
        return jsontext.join_members(members)

    def _read(self, path: str, depth: int) -> bytes:
        if depth > lines.MAX_NESTING:
            raise BadLine(f"its references go in a circle, or more than {lines.MAX_NESTING} deep")
        name, *steps = path.split("/")
        if steps:
            return _inside(self.value(name, depth), steps, path)
        line = self.line(name)
        if line.json:
            return self.expand(bytes(line.json), depth)
        if line.quoted:
            data = lines.in_quotes(self.document(line.quoted, depth + 1))
            if len(data) > lines.MAX_TURN:
                raise too_large()
            return data
        if line.text is not None:
            return line.text.encode()
        if line.base64 is None:
            raise BadLine(f"it names the turn {quoted(name)} where an item or a value belongs")
        return line.base64


def _inside(data: bytes, steps: list[str], path: str) -> bytes:
    try:
        for step in steps:
            data = jsontext.elements(data)[int(step)] if data.startswith(b"[") else jsontext.members(data)[step]
    except (LookupError, ValueError):
        raise BadLine(f"it names {quoted(path)}, and that item has no such part") from None
    return data


def missing(name: str) -> Missing:
    return Missing(f"it names {quoted(name)}, which no earlier line has")


def too_large() -> BadLine:
    limits = f"{size_text(lines.MAX_TURN)}, or {lines.MAX_PARTS:,} items or events"
    return BadLine(f"its turn expands past the limit of {limits}")


def quoted(name: str) -> str:
    return f'"{one_line(name, 60)}"'

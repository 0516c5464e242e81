"""Write each item and each large value once, and give the JSON that stands for it from then on.

Captured JSON goes into a line as it came, with references in place of the parts that are written already. Expanding
them gives the same bytes. What could not stand in a line, or looks like a reference itself, is written as a string.
Only hashes are remembered, so no conversation is kept alive.
"""

import base64
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping

import attrs
import msgspec
from cachetools import LRUCache

from mitmcodex.captures.recording.lines import ITEMS, ORDER, in_quotes, reference
from mitmcodex.protocol import jsontext

LARGE = 120
"""A shorter value is repeated. Its name and its line would save too little."""
_REMEMBERED = 100_000
_BASES = 512
_QUOTED = "quoted"
_LINE_FEED, _RETURN, _DOLLAR = b"\n\r$"
"""As numbers, which `in` finds several times as fast as bytes."""
_JSON = msgspec.json.Decoder(msgspec.Raw)

type Texts = Mapping[bytes, str]
"""Encoded values that are written already, each with its name or path."""
type _Tree = dict[str, bytes | dict[str, bytes]]
"""An object's members, and those of the large objects in it."""
type _Members = Mapping[str, bytes | dict[str, bytes]]
type _Outline = dict[str, int | _Outline]
"""A tree with hashes for values."""


@attrs.define(repr=False)
class ValueWriter:
    lines: list[bytes] = attrs.field(factory=list)
    """The lines that the caller has yet to write."""
    _names: dict[int, str] = attrs.field(factory=dict)
    """Emptied when it is full. An LRU cache would cost every turn more than writing a few values again does."""
    _bases: LRUCache[Hashable, tuple[str, _Outline]] = attrs.field(factory=lambda: LRUCache(_BASES))
    _serials: Iterator[int] = attrs.field(factory=lambda: itertools.count(1))

    def name(self, data: bytes, kind: str = "value", texts: Texts | None = None) -> str:
        return self._names.get(hash(data)) or self._define(data, kind, content_of(data, texts))

    def inline(self, data: bytes, texts: Texts) -> bytes:
        """Encode a document that is unlike any other: in full, or by name if a reader would mistake it."""
        if data.startswith(b"{") and data.find(b'"deltas"') < 0 and data.find(b'"like"') < 0 and fits_a_line(data):
            return _with_references(data, texts)
        return b'"%b"' % self.name(data).encode()

    def document(self, data: bytes, role: tuple[str, ...], texts: Texts | None = None) -> bytes:
        """Encode an object that changes little from turn to turn, as a name with the members that differ."""
        if name := self._names.get(hash(data)):
            return b'"%b"' % name.encode()
        tree = _tree(data) if fits_a_line(data.replace(ITEMS, b"0", 1)) and data.find(ORDER.encode()) < 0 else None
        if tree is None:
            return b'"%b"' % self.name(data).encode()

        def shared(value: bytes) -> bytes:
            if len(value) < LARGE or ITEMS in value:
                return value
            return reference(self._quoted(value, role) or self.name(value, texts=texts))

        shape = role, *tree, *[frozenset(inner) if isinstance(inner, dict) else None for inner in tree.values()]
        if base := self._bases.get(shape):
            return b'{"like":"%b","with":%b}' % (base[0].encode(), self._changes(base[1], tree, shared))
        name = self._define(data, "value", b'"is":' + _whole(tree, shared))
        self._bases[shape] = name, _outline(tree)
        return b'"%b"' % name.encode()

    def _changes(self, before: _Outline, after: _Members, shared: Callable[[bytes], bytes]) -> bytes:
        changed = {}
        for key, part in after.items():
            old = before[key]
            if isinstance(part, dict):
                assert isinstance(old, dict)
                if (inner := self._changes(old, part, shared)) != b"{}":
                    changed[key] = inner
            elif old != hash(part):  # an object would be merged, where a reference replaces
                changed[key] = reference(self.name(part)) if part.startswith(b"{") else shared(part)
        if list(before) != list(after):  # Codex writes its metadata in another order every time
            places = {key: place for place, key in enumerate(before)}
            changed[ORDER] = jsontext.dumps([places[key] for key in after])
        return jsontext.join_members(changed)

    def _quoted(self, value: bytes, role: tuple[str, ...]) -> str | None:
        """Name an object inside a string by its changes. Codex's turn metadata is one, and changes little."""
        if not value.startswith(b'"{') or _QUOTED in role or hash(value) in self._names:
            return None
        inner = jsontext.loads(value).encode(errors="replace")
        if in_quotes(inner) != value or not fits_a_line(inner):
            return None
        return self._define(value, "value", b'"quoted":' + self.document(inner, (*role, _QUOTED)))

    def _define(self, data: bytes, kind: str, content: bytes) -> str:
        if len(self._names) >= _REMEMBERED:
            self._names.clear()
        name = self._names[hash(data)] = f"{kind[0]}{next(self._serials)}"
        self.lines.append(b'{"%b":"%b",%b}\n' % (kind.encode(), name.encode(), content))
        return name


def content_of(data: bytes, texts: Texts | None = None) -> bytes:
    """The member of an item's or a value's line that gives its bytes."""
    if fits_a_line(data):
        return b'"is":' + (_with_references(data, texts) if texts else data)
    try:
        return b'"text":' + jsontext.dumps(data.decode())
    except UnicodeDecodeError:
        return b'"base64":"%b"' % base64.b64encode(data)


def fits_a_line(data: bytes) -> bool:
    if _LINE_FEED in data or _RETURN in data or (_DOLLAR in data and b'"$"' in data):
        return False
    try:
        jsontext.check_depth(data)
        return len(_JSON.decode(data)) == len(data) and (data.isascii() or bool(data.decode()))
    except (ValueError, RecursionError, msgspec.DecodeError):
        return False


def long_strings(data: bytes, path: str) -> Iterator[tuple[bytes, str]]:
    """Yield the long strings in a JSON value, each with its path."""
    if len(data) < LARGE // 3 or path.count("/") > 4:
        return
    if data.startswith(b'"'):
        yield data, path
    elif len(data) >= LARGE and data.startswith(b"{"):
        for key, member in jsontext.members(data).items():
            if key.isascii() and key.isidentifier() and not key.endswith("id"):
                yield from long_strings(member, f"{path}/{key}")
    elif len(data) >= LARGE and data.startswith(b"["):
        for index, element in enumerate(jsontext.elements(data)):
            yield from long_strings(element, f"{path}/{index}")


def _with_references(data: bytes, texts: Texts) -> bytes:
    shorter = data
    for text, name in texts.items():
        if len(text) < len(shorter):
            shorter = shorter.replace(b":" + text, b":" + reference(name))
    if shorter != data:
        try:
            _JSON.decode(shorter)
        except msgspec.DecodeError:  # the colon was inside a string
            return data
    return shorter


def _tree(data: bytes) -> _Tree | None:
    if (members := _compact_members(data)) is None:
        return None
    return {key: (len(value) >= LARGE and _compact_members(value)) or value for key, value in members.items()}


def _whole(tree: _Members, shared: Callable[[bytes], bytes]) -> bytes:
    members = {key: _whole(part, shared) if isinstance(part, dict) else shared(part) for key, part in tree.items()}
    return jsontext.join_members(members)


def _outline(tree: _Members) -> _Outline:
    return {key: _outline(part) if isinstance(part, dict) else hash(part) for key, part in tree.items()}


def _compact_members(data: bytes) -> dict[str, bytes] | None:
    """Split an object into its members, or return None if joining them would not give the same bytes."""
    members = jsontext.members(data) if data.startswith(b"{") else None
    return members if members and jsontext.join_members(members) == data else None

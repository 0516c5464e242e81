"""Decide whether two items are the same, though their bytes differ.

Codex sends the model's items back in its own spelling, and spells them anew after a reconnect or a resume. From the
strictest test to the loosest:

- `json_key` ignores spacing and key order. Replay uses it, since the proxy must change nothing else.
- `canonical` does too, but keeps the orders that the model reads. Plugins send it, and remember results by it.
- `item_key` also ignores `status` and empty fields. `diff`, `usage`, `context` and the report find by it where a
  history stopped extending the last one.
- `origin_key` and `Likeness` follow one item from a reply into later requests, where it may have lost its id.
"""

import json
import operator
from collections.abc import Callable, Iterable
from itertools import takewhile

import attrs
from cachetools import LRUCache, cached

from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item, Items
from mitmcodex.protocol.limits import MB

_ORDERED = frozenset({"tools", "arguments"})
"""The model reads these as they are written, so their empty fields and the order of their keys mean something."""
_LONGEST_ID = 200


@cached(LRUCache(16 * MB, getsizeof=len))  # every turn repeats the items before it
def json_key(raw: bytes) -> str:
    """Return a key that is equal for two spellings of one JSON value."""
    return json.dumps(jsontext.loads(raw), sort_keys=True)


def same_json(one: bytes, other: bytes) -> bool:
    return one == other or json_key(one) == json_key(other)


def canonical(data: object) -> Item:
    """Encode an item with sorted keys, so that it has the same bytes however Codex ordered them."""
    return Item(jsontext.dumps(_sorted(data)))


@cached(LRUCache(16 * MB, getsizeof=len))
def item_key(item: Item) -> str:
    """Return a key that is equal for two items which tell the model the same."""
    if not (data := item.json()):
        return item.raw.decode(errors="replace")
    return json.dumps(_without_empty_fields(data | {"status": None}), sort_keys=True)


def kept_items(before: Items, after: Items, key: Callable[[Item], str] = item_key) -> int:
    """Count the items at the start of two histories that are the same in both."""
    if after[: len(before)] == before:
        return len(before)
    return shared_start(before, after, lambda old, new: old == new or key(old) == key(new))


def shared_start[T](one: Iterable[T], other: Iterable[T], same: Callable[[T, T], bool] = operator.eq) -> int:
    """Count the leading elements that are equal."""
    return sum(1 for _ in takewhile(bool, map(same, one, other)))


def origin_key(item: Item) -> int:
    """Return a key that an item keeps from a reply through later requests. An output has the key of its call."""
    return hash(item.call_id or (item.type, item.role, item.text or item.id or item.raw))


@attrs.frozen
class Likeness:
    """Recognises an item after a client or a proxy has encoded it anew or dropped its id, without holding its text."""

    type: str
    role: str
    id: str
    call_id: str
    text_hash: int

    @classmethod
    def of(cls, item: Item) -> "Likeness":
        kind, role, item_id, call_id = (name[:_LONGEST_ID] for name in (item.type, item.role, item.id, item.call_id))
        return cls(kind, role, item_id, call_id, _text_hash(item))

    def fits(self, item: Item) -> bool:
        if item.type != self.type or item.role != self.role or item.call_id[:_LONGEST_ID] != self.call_id:
            return False
        if self.id and item.id and (item.id == self.id or self.role != "assistant"):  # Codex renames some answers
            return item.id[:_LONGEST_ID] == self.id
        return _text_hash(item) == self.text_hash


def _text_hash(item: Item) -> int:
    """Hash a message's text. A huge one is skipped, since decoding it would hold up every stream."""
    return hash(item.text) if item.type == "message" and len(item.raw) < MB else -1


def _sorted(value: object) -> object:
    if isinstance(value, dict):
        return {key: value[key] if key in _ORDERED else _sorted(value[key]) for key in sorted(value)}
    return [_sorted(element) for element in value] if isinstance(value, list) else value


def _without_empty_fields(value: object) -> object:
    if isinstance(value, dict):
        filled = ((key, member) for key, member in value.items() if member not in (None, []))
        return {key: member if key in _ORDERED else _without_empty_fields(member) for key, member in filled}
    return list(map(_without_empty_fields, value)) if isinstance(value, list) else value

"""A request's body as its items and the bytes around them, so that a long history need not be joined or parsed."""

from functools import cached_property
from operator import attrgetter

import attrs

from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Items
from mitmcodex.protocol.request import Request

raw_of = attrgetter("raw")


@attrs.frozen(slots=False, repr=False)
class SplitBody:
    """The bytes before the items, the items, and the bytes after. A body with no list of items is all `head`."""

    head: bytes
    items: Items = ()
    tail: bytes = b""
    separator: bytes = b","
    items_size: int = attrs.Factory(lambda self: size_of(self.items), takes_self=True)

    @classmethod
    def of(cls, request: Request, body: bytes, *, is_ours: bool = False) -> "SplitBody":
        """Split the body that `request` was parsed from. With `is_ours` we encoded it, so it needs no check."""
        items = request.items
        if not items or request.input_form is not list or request.opaque is not None:
            return cls(body)
        head, tail = jsontext.join_members({**request.fields, "input": b"["})[:-1], b"]}"
        if is_ours:
            return cls(head, items, tail, items_size=len(body) - len(head) - len(tail) - len(items) + 1)
        ours = cls(head, items, tail)
        if ours.size == len(body) and body.startswith(ours.head) and body.endswith(ours.tail):
            return ours
        listed = jsontext.members(body)["input"]
        first, last = listed.index(items[0].raw, 1), len(listed[:-1].rstrip())
        after_first = first + len(items[0].raw)
        separator = listed[after_first : listed.index(items[1].raw, after_first)] if items[1:] else b","
        start = body.index(listed)
        theirs = cls(body[: start + first], items, body[start + last :], separator, ours.items_size)
        is_input = body[:start].rstrip(b" \t\r\n:").endswith(b'"input"') and body.find(listed, start + 1) < 0
        return theirs if is_input and theirs.joined == body else cls(body)

    @property
    def size(self) -> int:
        return len(self.head) + self.items_size + len(self.separator) * max(0, len(self.items) - 1) + len(self.tail)

    @cached_property
    def joined(self) -> bytes:
        return b"".join((self.head, self.separator.join(map(raw_of, self.items)), self.tail))


def size_of(items: Items) -> int:
    return sum(map(len, map(raw_of, items)))

"""The faults that one list of items can have: calls and outputs that do not pair up, and doubles."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import attrs

from mitmcodex.protocol.items import Item, Items
from mitmcodex.protocol.text import one_line

type Kind = Literal["orphan-output", "missing-output", "lost-answer", "doubled-item", "lost-history", "reconnects"]


class Fault(NamedTuple):
    kind: Kind
    subject: str
    """The call id or item id, or whatever else tells this fault from others of its kind."""
    message: str


class Mark(NamedTuple):
    """What is remembered of an item, whatever its size."""

    type: str
    role: str
    id: str
    call_id: str
    name: str
    raw_hash: int
    is_call: bool
    is_output: bool

    @classmethod
    def of(cls, item: Item) -> "Mark":
        head = (item.type[:200], item.role[:200], item.id[:200], item.call_id[:200], item.name[:200])
        return cls(*head, hash(item.raw), item.is_tool_call, item.is_tool_output)

    def __str__(self) -> str:
        what = f"{self.role} message" if self.type == "message" else self.type
        return one_line(f"{what} {self.call_id or self.id}")


@attrs.define(repr=False)
class IdIndex:
    """The ids in a history. It takes each item once, so a longer history costs only what it adds."""

    count: int = 0
    _checksum: int | None = None
    _ids: set[str] = attrs.field(factory=set)
    _has_output: dict[str, bool] = attrs.field(factory=dict)
    _waiting: dict[str, Mark] = attrs.field(factory=dict)
    _previous: Mark | None = None

    def __len__(self) -> int:
        return len(self._ids) + len(self._has_output)

    def replace(self, items: Items) -> list[Fault]:
        """Take a whole history. If it starts with the last one, that part is not decoded again."""
        raws = tuple([item.raw for item in items])  # bytes keep their hash, so on a socket nothing is read again
        if hash(raws[: self.count]) != self._checksum:
            self.count, self._previous = 0, None
            self._ids, self._has_output, self._waiting = set(), {}, {}
        faults = [fault for item in items[self.count :] for fault in self._take(Mark.of(item))]
        self._checksum = hash(raws)
        return faults

    def unanswered(self) -> list[Fault]:
        """Report each call that still has no output, once."""
        waiting, self._waiting = self._waiting, {}
        return [Fault("missing-output", call_id, f"The {call} has no output.") for call_id, call in waiting.items()]

    def _take(self, mark: Mark) -> Iterator[Fault]:
        call_id = mark.call_id
        is_double = mark.id in self._ids or (mark == self._previous and mark.role == "assistant")
        if call_id and mark.is_call:
            if call_id in self._has_output:
                is_double = True
            else:
                self._has_output[call_id], self._waiting[call_id] = False, mark
        elif call_id and mark.is_output:
            if call_id not in self._has_output:
                yield Fault("orphan-output", call_id, f"The {mark} has no call before it.")
            else:
                self._waiting.pop(call_id, None)
                # A script may report several times on one call, and those reports carry the tool's name.
                if not (mark.name and mark.type == "custom_tool_call_output"):
                    is_double |= self._has_output[call_id]
                    self._has_output[call_id] = True
        if is_double:
            yield doubled(mark)
        if mark.id:
            self._ids.add(mark.id)
        self._previous = mark
        self.count += 1


def doubled(mark: Mark) -> Fault:
    return Fault("doubled-item", mark.id or mark.call_id or str(mark.raw_hash), f"The {mark} is there twice.")

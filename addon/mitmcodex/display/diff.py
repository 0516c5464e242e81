"""What changed from one request to another. diff_page.py and replay/comparing.py put it into words.

conversation/sameness.py says which values are equal. The items that both requests have in the same order are
anchors. Of the rest, an item has moved if the other side has its equal, and has changed if the other side has its
id, or an item of its kind in the same place. What is left was removed or added. `text_diff` compares two texts.
"""

import difflib
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import pairwise
from typing import Literal, NamedTuple

import attrs

from mitmcodex.conversation.caching import CacheSettings
from mitmcodex.conversation.sameness import item_key, json_key, kept_items, same_json, shared_start
from mitmcodex.protocol.items import Item, Items
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.text import printable

_BEFORE_THE_ITEMS = ("tools", "instructions")
_WIDTH = 160
_WINDOW = 400
"""Lines compared after the first difference. difflib is quadratic at worst."""

type Kind = Literal["added", "removed", "changed", "moved"]


class ItemChange(NamedTuple):
    kind: Kind
    before: int | None
    after: int | None
    """Its places in the two requests, counted from 1."""
    item: Item
    """As it is afterwards, unless it was removed."""


@attrs.frozen
class Diff:
    headers: dict[str, Kind]
    fields: dict[str, Kind]
    """A field that is null counts as absent."""
    items: list[ItemChange]
    common_items: int
    """How many items at the start are the same in both."""
    broke_at: str | int | None
    """The field or the item number where the second stops extending the first. None if it only adds to it."""

    @classmethod
    def between(cls, before: Request, after: Request, *, exact: bool = False) -> "Diff":
        """Compare two requests. With `exact`, an item's `status` and empty fields count too."""
        key = (lambda item: json_key(item.raw)) if exact else item_key
        old, new = ({name: raw for name, raw in side.fields.items() if raw != b"null"} for side in (before, after))
        fields = _changes(old, new, same_json)
        common = kept_items(before.items, after.items, key)
        first_item = common + 1 if common < len(before.items) else None
        setting = CacheSettings.of(before).first_change(CacheSettings.of(after))
        broke_at = setting or next((name for name in _BEFORE_THE_ITEMS if name in fields), first_item)
        items = list(_item_changes(before.items, after.items, common, key))
        return cls(_changes(before.headers, after.headers, str.__eq__), fields, items, common, broke_at)


def text_diff(before: str, after: str, names: tuple[str, str], limit: int = 30) -> str:
    lines = changed_lines(before, after, limit) or ["(the difference is in a part that is not shown, such as a secret)"]
    return "\n".join([f"--- {names[0]}", f"+++ {names[1]}", *lines])


def changed_lines(before: str, after: str, limit: int, context: int = 2) -> list[str]:
    """Return up to `limit` lines of diff. A long line is cut around its change, and `...` marks a gap."""
    old, new = before.split("\n"), after.split("\n")
    start = max(0, shared_start(old, new) - context)
    old, new = old[start:], new[start:]
    if (end := shared_start(reversed(old), reversed(new)) - 2 * context) > 0:
        old, new = old[:-end], new[:-end]
    goes_on = max(len(old), len(new)) > _WINDOW
    groups = list(difflib.SequenceMatcher(None, old[:_WINDOW], new[:_WINDOW], False).get_grouped_opcodes(context))
    if goes_on and len(groups) > 1 and groups[-1][-1][0] != "equal":
        groups.pop()  # the window's edge may be all that made it a change
    lines = []
    for group in groups:
        lines.append("...")
        for action, old_from, old_to, new_from, new_to in group:
            removed, added = old[old_from:old_to], new[new_from:new_to]
            if action == "equal":
                lines += [f"  {_cut(line)}" for line in removed]
            else:
                lines += [f"- {_cut(line, *added[n : n + 1])}" for n, line in enumerate(removed)]
                lines += [f"+ {_cut(line, *removed[n : n + 1])}" for n, line in enumerate(added)]
    return lines[1 : limit + 1] + ["..."] * (goes_on or len(lines) > limit + 1)


def _cut(line: str, counterpart: str = "") -> str:
    if len(line) > _WIDTH:
        same = shared_start(line, counterpart)
        line = "..." + line[same - _WIDTH // 4 :] if same > _WIDTH // 2 else line
    return printable(line if len(line) <= _WIDTH else line[: _WIDTH - 3] + "...")


def _changes[T](old: Mapping[str, T], new: Mapping[str, T], same: Callable[[T, T], bool]) -> dict[str, Kind]:
    return {
        name: "added" if name not in old else "changed" if name in new else "removed"
        for name in {**old, **new}
        if not (name in old and name in new and same(old[name], new[name]))
    }


def _item_changes(before: Items, after: Items, common: int, key: Callable[[Item], str]) -> Iterator[ItemChange]:
    old, new = ({n: key(items[n]) for n in range(common, len(items))} for items in (before, after))
    anchors = [(common - 1, common - 1), *_anchors(old, new), (len(before), len(after))]
    gaps = [(range(a + 1, b), range(c + 1, d)) for (a, c), (b, d) in pairwise(anchors)]
    lost, gained = ({place for gap in gaps for place in gap[side]} for side in (0, 1))
    moved = _take_pairs(lost, gained, old.get, new.get)
    changed = _take_pairs(lost, gained, lambda n: _identity(before[n]), lambda n: _identity(after[n]))
    for old_places, new_places in gaps:
        removed, added = deque(n for n in old_places if n in lost), deque(n for n in new_places if n in gained)
        while removed and added and _kind_of(before[removed[0]]) == _kind_of(after[added[0]]):
            changed[added.popleft()] = removed.popleft()
        for n in new_places:
            if n in moved:
                yield ItemChange("moved", moved[n] + 1, n + 1, after[n])
            elif n in changed:
                yield ItemChange("changed", changed[n] + 1, n + 1, after[n])
        yield from (ItemChange("removed", n + 1, None, before[n]) for n in removed)
        yield from (ItemChange("added", None, n + 1, after[n]) for n in added)


def _anchors(old: dict[int, str], new: dict[int, str]) -> Iterator[tuple[int, int]]:
    """Pair the places of items that both sides have in the same order. Others go first, as difflib is quadratic."""
    shared = set(old.values()) & set(new.values())
    left, right = ([place for place, text in side.items() if text in shared] for side in (old, new))
    matcher = difflib.SequenceMatcher(None, [old[n] for n in left], [new[n] for n in right], autojunk=False)
    for a, b, size in matcher.get_matching_blocks():
        yield from zip(left[a : a + size], right[b : b + size], strict=True)


def _take_pairs(
    lost: set[int], gained: set[int], old_key: Callable[[int], Hashable], new_key: Callable[[int], Hashable]
) -> dict[int, int]:
    """Take places with equal keys out of both sets, and return the old one for each new one."""
    waiting: dict[Hashable, deque[int]] = defaultdict(deque)
    for place in sorted(lost):
        waiting[old_key(place)].append(place)
    pairs = {n: waiting[key].popleft() for n in sorted(gained) if (key := new_key(n)) and waiting[key]}
    lost.difference_update(pairs.values())
    gained.difference_update(pairs)
    return pairs


def _identity(item: Item) -> Hashable:
    return (item.id or item.call_id) and (*_kind_of(item), item.id)


def _kind_of(item: Item) -> tuple[str, ...]:
    return item.type, item.role, item.call_id

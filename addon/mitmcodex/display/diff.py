"""What changed from one request to another. Values are compared as JSON, so spacing and key order do not count."""

import difflib
import json
from collections.abc import Iterator, Sequence
from typing import Literal

import attrs

from mitmcodex.display import rendering
from mitmcodex.display.text_diff import changed_lines
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item, tool_names
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.text import one_line

PREFIX_FIELDS = ("model", "prompt_cache_key", "tools", "instructions")
"""These choose the cache or stand before the items, so a change in one loses everything."""
_PER_TURN_FIELDS = frozenset({"client_metadata"})
_DETAIL_LINES = 40
_ON_ONE_LINE = 200
"""The bytes of a field's two values, up to which they are shown whole."""

type Kind = Literal["added", "removed", "changed"]


@attrs.frozen
class FieldChange:
    kind: Kind
    field: str
    detail: str


@attrs.frozen
class ItemChange:
    kind: Kind
    before: int | None
    after: int | None
    """Its places in the two requests, counted from 1."""
    title: str
    detail: str


@attrs.frozen
class Diff:
    fields: list[FieldChange]
    items: list[ItemChange]
    common_items: int
    """How many items at the start are the same in both."""
    broke_at: str | int | None
    """The field or the item number where the second stops extending the first. None if it only adds to it."""

    @classmethod
    def between(cls, before: Request, after: Request) -> "Diff":
        fields = list(_field_changes(before, after))
        pairs = zip(before.items, after.items, strict=False)
        differing = (index for index, (old, new) in enumerate(pairs) if not _same(old.raw, new.raw))
        common = next(differing, min(len(before.items), len(after.items)))
        changed = {change.field for change in fields}
        first_item = common + 1 if common < len(before.items) else None
        broke_at = next((name for name in PREFIX_FIELDS if name in changed), first_item)
        return cls(fields, list(_item_changes(before.items, after.items, common)), common, broke_at)


def canonical_json(raw: bytes) -> str:
    return json.dumps(jsontext.loads(raw), sort_keys=True)


def _same(old: bytes, new: bytes) -> bool:
    return old == new or canonical_json(old) == canonical_json(new)


def _field_changes(before: Request, after: Request) -> Iterator[FieldChange]:
    for name in {**before.fields, **after.fields}:
        old, new = before.fields.get(name, b"null"), after.fields.get(name, b"null")
        if name in _PER_TURN_FIELDS or _same(old, new):
            continue
        kind: Kind = "added" if old == b"null" else "removed" if new == b"null" else "changed"
        if len(old) + len(new) < _ON_ONE_LINE:
            yield FieldChange(kind, name, " -> ".join(one_line(rendering.pretty(value)) for value in (old, new)))
        else:
            yield FieldChange(kind, name, _difference(_field_text(old), _field_text(new)))


def _field_text(raw: bytes) -> str:
    return jsontext.as_text(jsontext.loads(raw)) or rendering.pretty(raw, sort_keys=True)


def _item_changes(before: Sequence[Item], after: Sequence[Item], common: int) -> Iterator[ItemChange]:
    tools = tool_names([*before, *after])

    def change(kind: Kind, old: int | None, new: int | None, item: Item) -> ItemChange:
        block = rendering.item_block(item, tools.get(item.call_id, ""))
        detail = block.clipped(6, 600).body if old is None or new is None else _item_difference(before[old], item)
        return ItemChange(kind, None if old is None else old + 1, None if new is None else new + 1, block.title, detail)

    keys = ([canonical_json(item.raw) for item in items[common:]] for items in (before, after))
    for tag, *ends in difflib.SequenceMatcher(None, next(keys), next(keys), autojunk=False).get_opcodes():
        if tag == "equal":
            continue
        old, old_end, new, new_end = (end + common for end in ends)
        while old < old_end and new < new_end and _is_version_of(before[old], after[new]):
            yield change("changed", old, new, after[new])
            old, new = old + 1, new + 1
        yield from (change("removed", index, None, before[index]) for index in range(old, old_end))
        yield from (change("added", None, index, after[index]) for index in range(new, new_end))


def _is_version_of(old: Item, new: Item) -> bool:
    return (old.type, old.role, old.call_id) == (new.type, new.role, new.call_id)


def _item_difference(old: Item, new: Item) -> str:
    in_text = _difference(*(rendering.item_block(item, full=True).body for item in (old, new)))
    in_fields = in_text or _difference(*(rendering.pretty(item.raw, sort_keys=True) for item in (old, new)))
    return in_fields or "(its sealed or encoded content differs)"


def _difference(old: str, new: str) -> str:
    return "\n".join(changed_lines(old.removesuffix("\n"), new.removesuffix("\n"), _DETAIL_LINES, context=1))

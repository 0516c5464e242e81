"""Two turns compared: what changed, and what that did to the prompt cache."""

from functools import cached_property
from typing import Any

import attrs

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.conversation import token_estimates
from mitmcodex.conversation.caching import CACHE_STEP
from mitmcodex.conversation.sameness import item_key, same_json
from mitmcodex.display import rendering
from mitmcodex.display.diff import Diff, changed_lines
from mitmcodex.display.layout import Block, Section
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item, tools_by_call
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.text import counted, one_line

_MARKS = {"added": "+", "removed": "-", "changed": "~", "moved": "~"}
_PER_TURN_FIELDS = frozenset({"client_metadata"})
_DETAIL_LINES = 40
_ON_ONE_LINE = 200
"""The bytes of a field's two values, up to which they are shown whole."""


def can_be_previous(turn: CapturedTurn) -> bool:
    """Whether a later turn can have continued this one. No client continues a resend, or a turn that never left."""
    meta = turn.meta
    never_left = meta.outcome == "failed" and not (meta.attempts or meta.response_id)
    return turn.is_whole and not (turn.resent or never_left)


@attrs.frozen(slots=False)
class TurnDiff:
    before: CapturedTurn
    after: CapturedTurn
    diff: Diff

    @classmethod
    def between(cls, before: CapturedTurn, after: CapturedTurn) -> "TurnDiff":
        return cls(before, after, Diff.between(before.request, after.request))

    @cached_property
    def respelled(self) -> int:
        """The number of items that differ only in `status` or in empty fields, as after Codex has resumed a thread."""
        old, new = self.before.request.items, self.after.request.items
        unchanged = set(old).intersection(new)
        gone = {item_key(item): item.raw for item in old if item not in unchanged}
        fresh = (item for item in new if item not in unchanged)
        return sum(not same_json(gone.get(item_key(item), item.raw), item.raw) for item in fresh)

    @property
    def is_estimate(self) -> bool:
        return not (self.before.meta.usage and self.after.meta.usage)

    @property
    def changed_account(self) -> bool:
        old, new = self.before.meta, self.after.meta
        return bool(old.attempts and new.attempts) and old.account != new.account

    @property
    def lost_tokens(self) -> int:
        """The tokens that the cache could have served had the start stayed the same, less those that it did."""
        old, new = self.before.meta.usage, self.after.meta.usage
        if old and new:
            lost = max(0, min(old.input, new.input) - new.cached)
            return 0 if lost <= CACHE_STEP and self.diff.broke_at is None and not self.changed_account else lost
        if self.diff.broke_at is None:
            return 0
        request = self.before.request
        kept = attrs.evolve(request, items=request.items[: self.diff.common_items])
        reusable = _estimate(kept) if isinstance(self.diff.broke_at, int) else 0
        return max(0, min(_estimate(request), _estimate(self.after.request)) - reusable)

    @cached_property
    def fields(self) -> list[dict[str, Any]]:
        return [
            {"kind": kind, "field": name, "detail": _field_detail(name, self.before.request, self.after.request)}
            for name, kind in self.diff.fields.items()
            if name not in _PER_TURN_FIELDS
        ]

    @cached_property
    def items(self) -> list[dict[str, Any]]:
        old = self.before.request.items
        tools, described = tools_by_call([*old, *self.after.request.items]), []
        for kind, before, after, item in self.diff.items:
            block = rendering.item_block(item, tools.get(item.call_id, ""))
            if before and after:
                detail = f"(moved from place {before})" if kind == "moved" else _item_detail(old[before - 1], item)
            else:
                detail = block.clipped(6, 600).body
            described.append({"kind": kind, "before": before, "after": after, "title": block.title, "detail": detail})
        return described

    def page(self, title: str) -> list[Section]:
        changes = [Block(f"field {c['field']}", c["detail"], _MARKS[c["kind"]]) for c in self.fields]
        changes += [
            Block(f"{c['after'] or c['before']}. {c['title']}", c["detail"], _MARKS[c["kind"]]) for c in self.items
        ]
        heading = "Changes: + added, - removed, ~ changed" if changes else "No changes"
        return [Section(title, self._findings()), Section(heading, changes)]

    def as_json(self) -> dict[str, Any]:
        at = self.diff.broke_at
        return {
            "common_items": self.diff.common_items,
            "prefix_break": None if at is None else {"item" if isinstance(at, int) else "field": at},
            "changed_account": self.changed_account,
            "cached_tokens": self.after.meta.usage.cached if self.after.meta.usage else None,
            "lost_cached_tokens": self.lost_tokens,
            "estimated": self.is_estimate,
            "fields": self.fields,
            "items": self.items,
            "respelled_items": self.respelled,
        }

    def _findings(self) -> list[Block]:
        old, new, at = self.before.meta, self.after.meta, self.diff.broke_at
        if at is None:
            found = [f"The prefix holds: {counted(self.diff.common_items, 'item')} unchanged."]
        elif isinstance(at, int):
            first, total = self.items[0], len(self.before.request.items)
            found = [f"The prefix broke at item {at} of {total}: {first['title']}, {first['kind']}."]
        else:
            found = [f"The prefix broke before the first item, at the field {at}."]
        if self.respelled:
            found.append(f"Left out: {counted(self.respelled, 'item')} with only the status or an empty field changed.")
        if not (old.complete and new.complete):
            found.append("One of the two holds only a part of its conversation.")
        if self.changed_account:
            accounts = " to ".join(meta.account or "the client's own" for meta in (old, new))
            found.append(f"The account changed from {accounts}, and accounts may not share a cache.")
        if new.usage:
            found.append(f"The backend had {new.usage.cached:,} of {new.usage.input:,} tokens cached.")
        if at is not None or (self.changed_account and not self.is_estimate):
            cost = counted(self.lost_tokens, "cached token")
            found.append(
                f"That cost about {cost} (estimated from bytes)." if self.is_estimate else f"That cost {cost}."
            )
        return list(map(Block, found))


def _estimate(request: Request) -> int:
    return sum(token_estimates.TokenEstimator().shares(request).values())


def _field_detail(name: str, before: Request, after: Request) -> str:
    values = [side.fields.get(name, b"null") for side in (before, after)]
    if sum(map(len, values)) < _ON_ONE_LINE:
        return " -> ".join(one_line(rendering.pretty(raw)) for raw in values)
    return _difference(
        *(jsontext.as_text(jsontext.loads(raw)) or rendering.pretty(raw, sort_keys=True) for raw in values)
    )


def _item_detail(old: Item, new: Item) -> str:
    in_text = _difference(*(rendering.item_block(item, full=True).body for item in (old, new)))
    in_fields = in_text or _difference(*(rendering.pretty(item.raw, sort_keys=True) for item in (old, new)))
    return in_fields or "(its sealed or encoded content differs)"


def _difference(old: str, new: str) -> str:
    return "\n".join(changed_lines(old.removesuffix("\n"), new.removesuffix("\n"), _DETAIL_LINES, context=1))

"""Two turns compared: what changed, and what that did to the prompt cache."""

from typing import Any

import attrs

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.conversation import token_estimates
from mitmcodex.display.diff import Diff
from mitmcodex.display.layout import Block, Section
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.text import counted

_MARKS = {"added": "+", "removed": "-", "changed": "~"}


def can_be_previous(turn: CapturedTurn) -> bool:
    """Whether it can be the next turn's "previous turn". The client never continued one that the user resent."""
    return turn.is_whole and not turn.resent


@attrs.frozen
class TurnDiff:
    before: CapturedTurn
    after: CapturedTurn
    diff: Diff

    @classmethod
    def between(cls, before: CapturedTurn, after: CapturedTurn) -> "TurnDiff":
        return cls(before, after, Diff.between(before.request, after.request))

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
            return max(0, min(old.input, new.input) - new.cached)
        if self.diff.broke_at is None:
            return 0
        request = self.before.request
        kept = attrs.evolve(request, items=request.items[: self.diff.common_items])
        reusable = _estimate(kept) if isinstance(self.diff.broke_at, int) else 0
        return max(0, min(_estimate(request), _estimate(self.after.request)) - reusable)

    def page(self, title: str) -> list[Section]:
        changes = [Block(f"field {c.field}", c.detail, _MARKS[c.kind]) for c in self.diff.fields]
        changes += [Block(f"{c.after or c.before}. {c.title}", c.detail, _MARKS[c.kind]) for c in self.diff.items]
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
            "fields": [attrs.asdict(change) for change in self.diff.fields],
            "items": [attrs.asdict(change) for change in self.diff.items],
        }

    def _findings(self) -> list[Block]:
        old, new, at = self.before.meta, self.after.meta, self.diff.broke_at
        if at is None:
            found = [f"The prefix holds: {counted(self.diff.common_items, 'item')} unchanged."]
        elif isinstance(at, int):
            first = self.diff.items[0]
            found = [f"The prefix broke at item {at} of {len(self.before.request.items)}: {first.title}, {first.kind}."]
        else:
            found = [f"The prefix broke before the first item, at the field {at}."]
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

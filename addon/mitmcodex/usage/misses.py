"""Turns for which the prompt cache served less than it could have, and why."""

from typing import Literal

import attrs

from mitmcodex.conversation.sameness import item_key
from mitmcodex.conversation.token_estimates import TokenEstimator
from mitmcodex.protocol.items import COMPACTIONS, Items
from mitmcodex.usage.entry import UNKNOWN, Entry

type Cause = Literal["account move", "model change", "compaction", "rewrite", "edit", "long pause", "unknown"]

_CACHE_STEP = 128
"""The cache counts in steps of this many tokens, so a smaller loss is rounding."""
_LEAST_CACHED = 1024
"""A shorter request is not cached at all."""
_PAUSE_SECONDS = 300
_SUMMARY = b'"Another language model started to solve this problem'
"""How a summary opens when Codex compacts by itself, and not through the backend."""


@attrs.frozen
class Miss:
    entry: Entry
    before: Entry
    lost: int
    cause: Cause
    detail: str

    @property
    def command(self) -> str:
        is_beside = self.before.file == self.entry.file
        return self.entry.command("diff", self.before.number) if is_beside else self.entry.command("show")


@attrs.frozen
class Change:
    """How a request differs from the one before it in its thread, beyond adding to it."""

    compacted: bool = False
    broke_at: str = ""

    @classmethod
    def of(cls, before: Items, after: TokenEstimator) -> "Change":
        if after.kept_items == len(before) and not after.changed_fields:
            return cls()
        new = _summaries(after.items[after.kept_items :])
        compacted = bool(new and new - _summaries(before))
        return cls(compacted, "the tools or instructions" if after.changed_fields else f"item {after.kept_items + 1}")


def _summaries(items: Items) -> set[str]:
    return {item_key(item) for item in items if item.type in COMPACTIONS or _SUMMARY in item.raw}


def moved_account(before: Entry, entry: Entry) -> bool:
    return before.account != entry.account and UNKNOWN not in (before.account, entry.account)


def miss_between(before: Entry, entry: Entry, change: Change) -> Miss | None:
    if not (before.usage and entry.usage):
        return None
    if (lost := min(before.usage.input, entry.usage.input) - entry.usage.cached) <= _CACHE_STEP:
        return None
    cause, detail = _cause(before, entry, change)
    is_too_short = cause == "unknown" and lost + entry.usage.cached < _LEAST_CACHED
    return None if is_too_short else Miss(entry, before, lost, cause, detail)


def _cause(before: Entry, entry: Entry, change: Change) -> tuple[Cause, str]:
    if moved_account(before, entry):
        return "account move", f"from {before.account} to {entry.account}"
    if before.model != entry.model:
        return "model change", f"from {before.model} to {entry.model}"
    if change.compacted:
        return "compaction", "a summary replaced the history"
    if change.broke_at:
        if entry.edited or before.edited:
            return "edit", f"you or an addon changed {change.broke_at}"
        if plugins := entry.rewritten_by or before.rewritten_by:
            return "rewrite", f"{', '.join(plugins)} changed {change.broke_at}"
        return "edit", f"the client changed {change.broke_at}, as in a rewind"
    if (pause := entry.at - before.at - before.seconds) > _PAUSE_SECONDS:
        return "long pause", f"idle for {pause / 60:.0f} min" if pause < 7200 else f"idle for {pause / 3600:.0f} h"
    return "unknown", "the request only added to the last one"

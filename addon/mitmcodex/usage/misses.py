"""Turns for which the prompt cache served much less than it could have, and why."""

from typing import Literal

import attrs

from mitmcodex.conversation.caching import CACHE_STEP
from mitmcodex.usage.entry import Entry
from mitmcodex.usage.facts import UNKNOWN, Context, TurnFacts
from mitmcodex.usage.tally import Loss

type Cause = Literal[
    "account move",
    "model change",
    "setting change",
    "compaction",
    "rewrite",
    "edit",
    "web search",
    "dropped reasoning",
    "long pause",
    "unknown",
]
type _Why = tuple[Cause, str]

_NOISE = 2 * CACHE_STEP
"""The cache often lags a step behind, so a loss up to this is a miss only if something shows that it is one."""
_PAUSE_SECONDS = 300
_SETTINGS = {"service_tier": "the service tier", "reasoning": "the reasoning effort", "text": "the verbosity"}


@attrs.frozen
class Miss:
    entry: Entry
    before: Entry
    lost: int
    cause: Cause
    detail: str

    @property
    def cost(self) -> float | None:
        """The dollars that the lost tokens cost beyond what cached ones would have."""
        rates, usage = self.entry.rates, self.entry.usage
        return self.lost * (rates.of_uncached(usage) - rates.cached) if rates and usage else None

    def as_loss(self) -> Loss:
        spot, before = self.entry.spot, self.before.spot
        return Loss(self.cause, self.detail, self.lost, self.cost, spot, before.n if before.file == spot.file else 0)


@attrs.frozen
class Step:
    """What happened between a turn and the one before it in its thread."""

    miss: Miss | None = None
    compacted: bool = False
    moved: bool = False


@attrs.define
class CacheWatch:
    """Follows one thread. It compares each turn with the last one that has counts, in whichever file."""

    _before: tuple[Entry, Context] | None = None
    _last: tuple[TurnFacts, Context] | None = None
    """The last turn, with counts or without. The next two hold for all turns since `_before`."""
    _broke_at: str = ""
    _has_new_prompt: bool = False
    _prompt_input: int = 0
    """The input of the last prompt's first turn. All reasoning since then comes after it."""
    _has_reasoned: bool = False

    def take(self, entry: Entry, context: Context) -> Step:
        facts = entry.facts
        if self._last and context.opening is not None and not _can_follow(self._last[0], facts):
            self._before = self._last = None
        last, self._last = self._last and self._last[1], (facts, context)
        compacted = bool(last and context.summary not in (0, last.summary))
        self._broke_at = self._broke_at or (_break_between(last, context) if last else "")
        self._has_new_prompt |= context.has_new_prompt
        if not (usage := entry.usage):
            return Step(None, compacted, facts.has_moved)
        miss, moved = None, facts.has_moved
        if self._before and (facts.thread or not self._broke_at):  # requests with no thread may be unrelated
            miss, moved = self._miss(*self._before, entry, context), moved or bool(_move(self._before[0].facts, facts))
        if self._has_new_prompt or not self._before:
            self._prompt_input, self._has_reasoned = 0 if context.searched else usage.input, False
        self._has_reasoned |= bool(usage.reasoning)
        self._before, self._broke_at, self._has_new_prompt = (entry, context), "", False
        return Step(miss, compacted, moved)

    def _miss(self, before: Entry, old: Context, entry: Entry, new: Context) -> Miss | None:
        assert before.usage and entry.usage
        cached, has_shrunk = entry.usage.cached, entry.usage.input < before.usage.input + before.usage.output
        if (lost := min(before.usage.input, entry.usage.input) - cached) <= CACHE_STEP:
            return None
        if why := _move(before.facts, entry.facts) or _setting(old, new) or self._edit(before, old, entry, new):
            return Miss(entry, before, lost, *why)
        dropped: _Why | None = None
        if self._has_new_prompt and self._has_reasoned:
            dropped = "dropped reasoning", "at a new prompt the backend drops earlier reasoning, and rereads the rest"
        if lost <= _NOISE and cached and not (dropped and has_shrunk):
            return None
        if old.searched:
            dropped = "web search", "the last turn's search results are not carried on"
        explains_all = cached >= max(CACHE_STEP, self._prompt_input - _NOISE)
        pause = _pause(before.facts, entry.facts)
        why = (explains_all and dropped) or pause or ((has_shrunk or old.searched) and dropped) or _unknown(entry.facts)
        return Miss(entry, before, lost, *why)

    def _edit(self, before: Entry, old: Context, entry: Entry, new: Context) -> _Why | None:
        if new.summary not in (0, old.summary):
            return "compaction", "a summary replaced the history"
        if not self._broke_at:
            return None
        if entry.facts.edited or before.facts.edited:
            return "edit", f"you or an addon changed {self._broke_at}"
        if plugins := entry.facts.rewritten_by or before.facts.rewritten_by:
            return "rewrite", f"{', '.join(plugins)} changed {self._broke_at}"
        return "edit", f"the client changed {self._broke_at}, as in a rewind"


def _can_follow(before: TurnFacts, facts: TurnFacts) -> bool:
    """Whether a file's first turn of a thread can be compared with another file's last. A rollout lacks much."""
    return before.at <= facts.at and before.from_rollout == facts.from_rollout


def _break_between(old: Context, new: Context) -> str:
    if old.preamble != new.preamble:
        return "the tools or instructions"
    if new.opening is not None and old.items and new.opening[old.items - 1 : old.items] != (old.last_item,):
        return "an earlier item"
    return f"item {new.broke_at}" if new.broke_at else ""


def _move(before: TurnFacts, facts: TurnFacts) -> _Why | None:
    if before.account != facts.account and UNKNOWN not in (before.account, facts.account):
        return "account move", f"from {before.account} to {facts.account}"
    if before.plan and facts.plan and before.plan != facts.plan:
        return "account move", f"from a {before.plan} plan to a {facts.plan} plan"
    return None


def _setting(old: Context, new: Context) -> _Why | None:
    if not (field := old.settings.first_change(new.settings)):
        return None
    if field == "prompt_cache_key":
        return "setting change", "the cache key, prompt_cache_key, changed"
    change = " to ".join(getattr(context.settings, field) or "the default" for context in (old, new))
    if field == "model":
        return "model change", f"from {change}"
    return "setting change", f"{_SETTINGS[field]} went from {change}"


def _pause(before: TurnFacts, facts: TurnFacts) -> _Why | None:
    if (pause := facts.at - before.at - before.seconds) <= _PAUSE_SECONDS:
        return None
    return "long pause", f"idle for {pause / 60:.0f} min" if pause < 7200 else f"idle for {pause / 3600:.0f} h"


def _unknown(facts: TurnFacts) -> _Why:
    hidden = ", or a change that a rollout does not show" * facts.from_rollout
    return "unknown", f"the request only added to the last one, so this is the backend's doing{hidden}"

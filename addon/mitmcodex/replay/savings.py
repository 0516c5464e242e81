"""Estimate what the plugins' rewrites would have saved on a capture's turns.

The backend counted the tokens of each request as it was. Those are shared among its items, and a rewritten item gets
the tokens of what it replaces, scaled by size. The cache serves the same stretch of the request as it did, unless the
rewritten request stops extending the one before it. All that follows that point is paid in full.
"""

import itertools
from collections.abc import Sequence

import attrs
from cachetools import LRUCache

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.conversation import prices
from mitmcodex.conversation.reply import Usage
from mitmcodex.conversation.request_parts import BYTES_PER_TOKEN, INSTRUCTIONS, TOOLS
from mitmcodex.conversation.sameness import kept_items
from mitmcodex.conversation.token_estimates import TokenEstimator
from mitmcodex.conversation.turn import Turn, Verdict
from mitmcodex.plugins.views import size_of
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item, Items
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.text import counted

_THREADS = 64
_MOST_TOKENS_A_BYTE = 0.7


@attrs.define
class Savings:
    """Sums over the turns that have counts and that would still be sent."""

    tokens: int = 0
    saved_tokens: int = 0
    cost: float = 0.0
    saved_cost: float = 0.0
    changed_turns: int = 0
    broken_caches: int = 0
    unpriced_turns: int = 0

    def summary(self) -> str:
        tokens = f"{abs(self.saved_tokens):,} input tokens ({abs(self.saved_tokens) / self.tokens:.1%})"
        text = f"The rewrites would have {'saved' if self.saved_tokens >= 0 else 'added'} about {tokens}"
        if self.cost:
            money = f"{_dollars(abs(self.saved_cost))} ({abs(self.saved_cost) / self.cost:.1%})"
            text += f", and saved {money}" if self.saved_cost >= 0 else f", and cost {money} more"
            text += " at API prices"
        if self.broken_caches:
            text += f". They break the prompt cache in {counted(self.broken_caches, 'turn')}"
        if self.unpriced_turns:
            text += f". The money leaves out {counted(self.unpriced_turns, 'turn')} whose model has no price"
        return f"{text}."


@attrs.define(repr=False)
class _Thread:
    estimator: TokenEstimator = attrs.field(factory=TokenEstimator)
    rewritten: Items = ()
    """The last request after the plugins."""


@attrs.define(repr=False)
class Reckoning:
    """Follows one capture's threads, and adds each turn to `savings`."""

    savings: Savings
    _threads: LRUCache[str, _Thread] = attrs.field(factory=lambda: LRUCache(_THREADS))

    def take(self, captured: CapturedTurn, turn: Turn) -> None:
        usage = captured.meta.usage
        is_stopped = any(each.phase == "request" and each.action in ("deny", "error") for each in _enforced(turn))
        if not (usage and usage.input) or is_stopped:
            return
        thread = self._threads.setdefault(captured.meta.thread, _Thread())
        old = turn.request if captured.meta.edited else captured.request
        new = turn.sent if any(verdict.action == "rewrite" for verdict in _enforced(turn)) else old
        would_use = self._follow(thread, old, new, usage, captured.from_rollout)
        savings, response = self.savings, turn.reply.response
        savings.tokens += usage.input
        savings.saved_tokens += usage.input - would_use.input
        savings.changed_turns += would_use != usage or new.routing_hint != old.routing_hint
        model = captured.meta.answered_by or old.model
        tier = captured.meta.tier or prices.tier_of(old, response)
        was = prices.cost(model, captured.started_at, usage, tier)
        tier = tier if new.get("service_tier") == old.get("service_tier") else prices.tier_of(new, {})
        model = model if new.model == old.model else new.model
        now = prices.cost(model, captured.started_at, would_use, tier)
        if was is None or now is None:
            savings.unpriced_turns += 1
        else:
            savings.cost += was
            savings.saved_cost += was - now

    def _follow(self, thread: _Thread, old: Request, new: Request, usage: Usage, may_lack_tools: bool) -> Usage:
        """Return what the rewritten request would have used."""
        estimator, before, after = thread.estimator, _pieces(old), _pieces(new)
        earlier = len(estimator.items)
        estimator.take(old, usage, may_lack_tools=may_lack_tools)
        had_extended = estimator.kept_items == earlier and not estimator.changed_fields
        previous, thread.rewritten = thread.rewritten, after
        kept = kept_items(previous, after)
        breaks_cache = had_extended and kept < len(previous)
        if before == after and not breaks_cache:
            return usage
        tokens = [0] * len(before)
        for part in estimator.parts:
            tokens[part.place + 1] += part.tokens
        now, cached = _rescaled(before, tokens, after, usage.cached)
        if breaks_cache and sum(now[:kept]) < cached:
            cached = sum(now[:kept])
            self.savings.broken_caches += 1
        total, cached = round(sum(now)), min(cached, sum(now))
        written = usage.cache_write * (total - cached) / max(1, usage.input - usage.cached)
        return attrs.evolve(usage, input=total, cached=round(cached), cache_write=round(written))


def _enforced(turn: Turn) -> list[Verdict]:
    return [verdict for verdict in turn.verdicts if verdict.enforced]


def _pieces(request: Request) -> Items:
    """Return what the model reads, in order: the instructions and tools as one piece, and then the items."""
    fields = {name: request.fields[name] for name in (INSTRUCTIONS, TOOLS) if name in request.fields}
    return (Item(jsontext.join_members(fields)), *request.items)


def _rescaled(before: Items, tokens: Sequence[int], after: Items, cached: int) -> tuple[list[float], float]:
    """Return the tokens of each piece of `after`, and how many of them stand for the first `cached` of `before`."""
    unchanged, origins = set(before) & set(after), dict[object, list[int]]()
    for place in reversed(range(len(before))):
        origins.setdefault(_origin(before[place], unchanged), []).append(place)
    starts = [0, *itertools.accumulate(tokens)]
    now, now_cached, share = list[float](), 0.0, 1.0
    for piece in after:
        if places := origins.get(_origin(piece, unchanged)):
            place = places.pop()
            now.append(_scaled(before[place], tokens[place], piece))
            share = min(1.0, max(0.0, (cached - starts[place]) / max(1, tokens[place])))
        else:  # an added piece is cached if the one before it is
            now.append(size_of(piece) / BYTES_PER_TOKEN)
        now_cached += now[-1] * share
    return now, now_cached


def _origin(piece: Item, unchanged: set[Item]) -> object:
    """Return what a piece and its rewritten self have in common."""
    return piece if piece in unchanged else (piece.type, piece.role, piece.call_id or piece.id)


def _scaled(old: Item, tokens: int, new: Item) -> float:
    if old == new:
        return tokens
    was, now = size_of(old), size_of(new)
    # A rollout lacks the tools, so its first pieces carry tokens that are not theirs. No text has one for each byte.
    return max(0.0, tokens + (now - was) * min(tokens / max(1, was), _MOST_TOKENS_A_BYTE))


def _dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 else f"${amount:.4f}"

"""budget: stop a prompt that uses too much, or that goes round in circles.

The hooks are coroutines, and do not wait between reading a prompt's sums and adding to them. So of subagents that ask
at the same moment, each sees the turns of the others that are already under way.
"""

import asyncio
import logging
from collections.abc import Mapping

import attrs
from cachetools import LRUCache

from mitmcodex.plugins import Deny, Plugin, PluginError, Price, Response, Skip, Turn, Usage
from mitmcodex.plugins.builtin import bounds
from mitmcodex.plugins.builtin.repeats import Loop, Repeats

logger = logging.getLogger(__name__)

TURNS, TOKENS, REPEATS = 500, 50_000_000, 6
_REMEMBERED = 4096  # prompts, and threads
_TURNS_ROUTE = "codex/responses"
_GO_ON = "Send another message to go on with a fresh budget."
_GO_ON_ELSEHOW = "Send another message to go on, and say what to try instead."
_SUBAGENT_ADVICE = "All agents of this prompt share that budget, so start no others. The user's next message renews it."
_PRICE_ADVICE = "Give its price in `prices` under [budget], or bound tokens instead."


@attrs.frozen
class _Amount:
    turns: int = 0
    tokens: int = 0
    cost: float = 0.0

    def __add__(self, other: "_Amount") -> "_Amount":
        return _Amount(self.turns + other.turns, self.tokens + other.tokens, self.cost + other.cost)


@attrs.define
class _Prompt:
    used: _Amount = attrs.field(factory=_Amount)
    under_way: dict[str, _Amount] = attrs.field(factory=dict)
    """The estimate of each turn that has left and not yet ended, by its id."""


@attrs.frozen
class _Measured:
    """A thread's last turn that the backend counted."""

    usage: Usage
    items: int
    answer_items: int


class Budget(Plugin):
    timeout = 30.0  # the price table may have to load
    keeps_originals = True

    def __init__(
        self,
        turns: float | str | None = None,
        tokens: float | str | None = None,
        cost: float | str | None = None,
        repeats: int = REPEATS,
        prices: Mapping[str, Price] | None = None,
    ) -> None:
        if turns is None and tokens is None and cost is None:
            turns, tokens = TURNS, TOKENS
        if repeats < 0 or repeats == 1:
            raise PluginError(f"repeats cannot be {repeats}. Give 2 or more, or 0 to allow any number.")
        configured = {"turns": turns, "tokens": tokens, "cost": cost}
        self._bounds = {name: most for name, value in configured.items() if (most := bounds.setting(name, value))}
        self._most_repeats, self._prices = repeats, prices
        self._prompts: LRUCache[str, _Prompt] = LRUCache(_REMEMBERED)
        self._measured: LRUCache[str, _Measured] = LRUCache(_REMEMBERED)
        self._repeats: LRUCache[tuple[str, str], Repeats] = LRUCache(_REMEMBERED)

    async def on_request(self, turn: Turn) -> Deny | Skip | None:
        if turn.route != _TURNS_ROUTE:
            return None
        expected = self._expected(turn)
        cost = await asyncio.to_thread(turn.cost, expected, self._prices) if "cost" in self._bounds else 0.0
        unpriced = f"the model {turn.model} has no price, so cost cannot be bounded"
        if cost is None and not _is_approval(turn):
            return Deny(unpriced, advice=_PRICE_ADVICE, rule=unpriced)
        prompt = self._prompts.setdefault(turn.prompt, _Prompt())
        estimate = _Amount(1, expected.input + expected.output, cost or 0.0)
        if not turn.starts_prompt and (denial := self._denial(turn, prompt, estimate)):
            return denial
        prompt.under_way[turn.id] = estimate
        if cost is None:
            logger.warning(f"mitmcodex: budget leaves an approval's cost out, since {turn.model!r} has no price.")
            return Skip(f"the model {turn.model} has no price, so this approval's cost is left out")
        return None

    async def on_response(self, turn: Turn, response: Response) -> None:
        usage = response.usage
        cost = await asyncio.to_thread(response.cost, self._prices) if usage and "cost" in self._bounds else None
        prompt = self._prompts.setdefault(turn.prompt, _Prompt())
        estimate = prompt.under_way.pop(turn.id, _Amount(1))
        if usage:
            prompt.used += _Amount(response.outcome != "failed", usage.input + usage.output, cost or 0.0)
            self._measured[turn.thread or turn.prompt] = _Measured(usage, len(turn.items), len(response.items))
        elif response.id and response.outcome != "failed":  # Codex sends a failed turn again, and then it counts
            prompt.used += estimate

    def _expected(self, turn: Turn) -> Usage:
        """Estimate a turn: its thread's last one with that answer and the new items, and an answer as long again."""
        last = self._measured.get(turn.thread or turn.prompt)
        if last is None or (turn.complete and not last.items <= turn.new_from <= last.items + last.answer_items):
            return Usage(turn.estimate_tokens())
        before = last.usage
        tokens = before.input + before.output + turn.estimate_tokens(turn.new_from)
        return Usage(tokens, cached=before.input if before.cached else 0, output=before.output)

    def _denial(self, turn: Turn, prompt: _Prompt, estimate: _Amount) -> Deny | None:
        repeats = self._repeats.setdefault((turn.prompt, turn.thread), Repeats())
        loop = repeats.loop if repeats.take(turn) else None
        used = sum(prompt.under_way.values(), prompt.used)
        spent = f"This prompt has used {self._described(used)}"
        if loop and 0 < self._most_repeats <= loop.times:
            return _stop(f"repeats = {self._most_repeats} is reached. {spent}", loop, _GO_ON_ELSEHOW)
        for name, most in self._bounds.items():
            if getattr(used + estimate, name) > most:
                more = "" if name == "turns" else f", of about {_figure(name, getattr(estimate, name))},"
                passes = f"the next turn{more} would pass {name} = {_figure(name, most)}. {spent}"
                return _stop(passes, loop, _SUBAGENT_ADVICE if turn.parent_thread else _GO_ON)
        return None

    def _described(self, used: _Amount) -> str:
        cost = f" ({_figure('cost', used.cost)})" if "cost" in self._bounds else ""
        return f"{used.tokens:,} tokens{cost} in {used.turns:,} turn{'s' * (used.turns != 1)}"


def _stop(facts: str, loop: Loop | None, advice: str) -> Deny:
    rule = f"{facts}, and {loop.rule}" if loop else facts
    return Deny(f"{rule}: {loop.quoted}" if loop else rule, advice=advice, rule=rule)


def _figure(name: str, amount: float) -> str:
    if name != "cost":
        return f"{amount:,.0f}"
    return f"${amount:,.2f}" if amount >= 0.1 or amount == round(amount, 2) else f"${amount:.2g}"


def _is_approval(turn: Turn) -> bool:
    """Whether it is Codex's own review of a command, whose model the user cannot choose and the API does not sell."""
    return "x-codex-guardian" in turn.headers or turn.model == "codex-auto-review"

"""What tokens would cost at OpenAI's API prices, from the table that genai-prices ships. Nothing is fetched."""

import bisect
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from mitmcodex.conversation.reply import Usage
from mitmcodex.protocol.jsontext import as_text
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.text import one_line

if TYPE_CHECKING:
    from decimal import Decimal

    from genai_prices.types import ModelInfo, ModelPrice, TieredPrices

_DAY = 86400


class Rates(NamedTuple):
    """Dollars for one token of each kind."""

    fresh: float
    cached: float
    cache_write: float
    output: float

    def of_uncached(self, usage: Usage) -> float:
        """Return the mean rate of the input that the cache did not serve, some of which was written to it."""
        uncached = usage.input - usage.cached
        written = min(1.0, usage.cache_write / uncached) if uncached > 0 else 0.0
        return self.fresh + written * (self.cache_write - self.fresh)

    def of_all(self, usage: Usage) -> float:
        cached = min(usage.cached, usage.input)
        return (usage.input - cached) * self.of_uncached(usage) + cached * self.cached + usage.output * self.output


class Period(NamedTuple):
    """A model's prices at one tier, from a day on."""

    start: float
    thresholds: list[int]
    steps: list[Rates]
    """For a request up to each threshold, and past the last. Empty if there is no price."""


SCHEDULES: dict[str, list[Period]] = {}
"""Those that have been looked up, by tier and model. Whoever puts them back here need not load the table."""


def tier_of(request: Request, response: Mapping[str, Any]) -> str:
    """Return a turn's service tier, or "" for the standard one.

    The request decides, since ChatGPT's backend answers `default` to any. One that leaves it open takes the response's.
    """
    asked = as_text(request.get("service_tier"))
    return tier_name(response.get("service_tier") if asked in ("", "auto") else asked)


def tier_name(written: object) -> str:
    """Return the API's name for a tier as Codex or the backend wrote it, or "" for the standard one."""
    tier = one_line(as_text(written), 40).lower()
    return {"auto": "", "default": "", "fast": "priority"}.get(tier, tier)


def cost(model: str, at: float, usage: Usage, tier: str = "") -> float | None:
    """Return the dollars that `usage` cost at that day's prices, or None for a model that has no price.

    The first call loads the table, which is slow, so never make it on the event loop.
    """
    found = rates(model, at, usage.input, tier)
    return None if found is None else found.of_all(usage)


def rates(model: str, at: float, input_tokens: int, tier: str = "") -> Rates | None:
    """Return the rates for a request of this size. Past a threshold, all of its tokens cost more."""
    schedule = SCHEDULES.get(key := f"{tier}\n{model}") or SCHEDULES.setdefault(key, _schedule(model, tier))
    at = at if at >= _DAY else datetime.now(UTC).timestamp()
    for start, thresholds, steps in schedule:
        if start <= at:
            return steps[bisect.bisect_left(thresholds, input_tokens)] if steps else None
    return None


def _schedule(model: str, tier: str) -> list[Period]:
    """List the periods, the latest first. The library takes longer over one request than we take over a turn."""
    if (listed := _listed(model)) is None:
        return [Period(0, [], [])]
    conditional = [*(listed.prices if isinstance(listed.prices, list) else ()), *(listed.price_variants or ())]
    named = (getattr(each.constraint, name, None) for each in conditional for name in ("start_date", "end_date"))
    days = {day + timedelta(after) for day in named if isinstance(day, date) for after in (0, 1)} | {date(1970, 1, 1)}
    starts = [datetime.combine(day, time.min, UTC) for day in sorted(days, reverse=True)]
    first, asked = _first_listed(listed, tier), {"service_tier": tier} if tier else None
    return [Period(start.timestamp(), *_steps(listed.get_prices(max(start, first), asked))) for start in starts]


def _steps(found: "ModelPrice") -> tuple[list[int], list[Rates]]:
    kinds = ("input", "cache_read", "cache_write", "output")
    fresh, cached, written, output = (getattr(found, f"{kind}_mtok") for kind in kinds)
    if fresh is None or output is None:
        return [], []
    prices = fresh, fresh if cached is None else cached, fresh if written is None else written, output
    thresholds = sorted({step.start for price in prices for step in getattr(price, "tiers", ())})
    return thresholds, [Rates(*(_rate(price, above) for price in prices)) for above in (-1, *thresholds)]


def _listed(model: str) -> "ModelInfo | None":
    import genai_prices  # slow, and --help imports this module

    try:
        return genai_prices.calc_price(genai_prices.Usage(), model, provider_id="openai").model
    except LookupError:
        return None


def _first_listed(model: "ModelInfo", tier: str) -> datetime:
    """Return when the table first has a tier's prices. The tier is older than that, so earlier turns get those."""
    variants = (each for each in model.price_variants or () if each.when == {"service_tier": tier})
    first = min((getattr(each.constraint, "start_date", date.min) for each in variants), default=date.min)
    return datetime.combine(first, time.min, UTC)


def _rate(price: "Decimal | TieredPrices", above: int) -> float:
    from decimal import Decimal

    if not isinstance(price, Decimal):
        price = next((step.price for step in reversed(price.tiers) if step.start <= above), price.base)
    return float(price) / 1e6

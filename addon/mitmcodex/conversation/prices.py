"""What tokens would cost at OpenAI's API prices, from the table that genai-prices ships. Nothing is fetched."""

import bisect
import functools
import math
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING

from mitmcodex.conversation.reply import Usage

if TYPE_CHECKING:
    from genai_prices.types import TieredPrices

type _Rates = list[tuple[float, float]]
"""Dollars for a token, each with the size of request above which it holds."""

_DAY = 86400


def cost(model: str, at: float, usage: Usage) -> float | None:
    """Return the dollars that `usage` cost at that day's prices, or None for a model that has no price.

    The first call loads the table, which is slow, so never make it on the event loop.
    """
    if (prices := _prices(model, int(at // _DAY))) is None:
        return None
    cached = min(usage.cached, usage.input)
    total = 0.0
    for count, rates in zip((usage.input - cached, cached, usage.output), prices, strict=True):
        total += count * rates[bisect.bisect(rates, (usage.input,)) - 1][1]
    return total


@functools.cache  # the library takes longer over one request than we take over a turn
def _prices(model: str, day: int) -> tuple[_Rates, ...] | None:
    import genai_prices  # slow, and --help imports this module

    when = datetime.fromtimestamp(day * _DAY, UTC) if day else None
    try:
        found = genai_prices.calc_price(genai_prices.Usage(), model, provider_id="openai", genai_request_timestamp=when)
    except LookupError:
        return None
    fresh, cached, output = (getattr(found.model_price, f"{key}_mtok") for key in ("input", "cache_read", "output"))
    if fresh is None or output is None:
        return None
    return _rates(fresh), _rates(fresh if cached is None else cached), _rates(output)


def _rates(price: "Decimal | TieredPrices") -> _Rates:
    if isinstance(price, Decimal):
        return [(-math.inf, float(price) / 1e6)]
    return sorted([*_rates(price.base), *((tier.start, float(tier.price) / 1e6) for tier in price.tiers)])

from datetime import UTC, datetime

import genai_prices
import pytest

from mitmcodex.conversation import prices
from mitmcodex.conversation.reply import Usage
from mitmcodex.protocol.request import Request


@pytest.mark.parametrize("model", ["gpt-5.5", "gpt-5.1-codex", "gpt-5.6-sol"])
@pytest.mark.parametrize("tier", ["", "priority", "flex"])
def test_prices_are_the_librarys_at_each_size_tier_and_date(model, tier):
    for when in (datetime(2026, 10, 20, 12, tzinfo=UTC), datetime(2026, 12, 20, 12, tzinfo=UTC)):
        for tokens in (1000, 272_000, 272_001):
            used = genai_prices.Usage(
                input_tokens=tokens, cache_read_tokens=600, cache_write_tokens=300, output_tokens=70
            )
            expected = genai_prices.calc_price(
                used, model, provider_id="openai", genai_request_timestamp=when, price_context={"service_tier": tier}
            )
            found = prices.cost(model, when.timestamp(), Usage(tokens, 600, 70, cache_write=300), tier)
            assert found == pytest.approx(float(expected.total_price))


def test_a_tier_costs_more_also_before_the_table_lists_it():
    at = datetime(2026, 6, 1, tzinfo=UTC).timestamp()
    costs = [prices.cost("gpt-5.5", at, Usage(200_000), tier) for tier in ("", "priority")]
    assert costs == pytest.approx([1, 2.5])


@pytest.mark.parametrize(
    ("asked", "answered", "tier"),
    [("priority", "default", "priority"), ("fast", None, "priority"), ("auto", "flex", "flex"), (None, "default", "")],
)
def test_the_request_names_the_tier_unless_it_leaves_it_open(asked, answered, tier):
    assert prices.tier_of(Request().with_fields(service_tier=asked), {"service_tier": answered}) == tier

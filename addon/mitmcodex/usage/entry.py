"""A turn in the ledger: its facts, with its file and its price."""

import attrs

from mitmcodex.conversation import prices
from mitmcodex.conversation.reply import Usage
from mitmcodex.protocol.quoting import command_line
from mitmcodex.usage.facts import TurnFacts


@attrs.define(eq=False)
class Entry:
    file: str
    """As a command takes it: a path, or an id in the history."""
    facts: TurnFacts
    usage: Usage | None
    """None unless the tokens are known. A cassette has zeros."""
    rates: prices.Rates | None
    account: str
    project: str
    """These two start as the facts have them. When the ledger closes, they get what other turns tell."""

    @classmethod
    def of(cls, file: str, facts: TurnFacts) -> "Entry":
        usage = facts.usage if facts.usage and (facts.usage.input or facts.usage.output) else None
        rates = prices.rates(facts.priced_as, facts.at, usage.input, facts.tier) if usage else None
        return cls(file, attrs.evolve(facts, context=None), usage, rates, facts.account, facts.project)

    @property
    def cost(self) -> float | None:
        return self.rates.of_all(self.usage) if self.rates and self.usage else None

    def command(self, name: str, *earlier_numbers: int) -> str:
        return command_line(["mitmcodex", name, self.file, *map(str, (*earlier_numbers, self.facts.number))])

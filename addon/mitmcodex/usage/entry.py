"""A turn in the ledger: its facts, with its file and its price."""

import attrs
import msgspec

from mitmcodex.captures.readings import Readings
from mitmcodex.conversation import prices
from mitmcodex.conversation.reply import Usage
from mitmcodex.protocol.quoting import command_line
from mitmcodex.usage.facts import TurnFacts


class Spot(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Where a turn can be seen."""

    file: str
    """As a command takes it: a path or an id."""
    n: int
    thread: str
    turn: int

    def command(self, name: str, *earlier_numbers: int) -> str:
        return command_line(["mitmcodex", name, self.file, *map(str, (*earlier_numbers, self.n))])


@attrs.define(eq=False)
class Entry:
    spot: Spot
    facts: TurnFacts
    usage: Usage | None
    """None unless the tokens are known. A replayed turn has zeros."""
    rates: prices.Rates | None
    project: str
    quota: Readings
    """These two start as the facts have them. A rollout that has the same response may add to them."""

    @classmethod
    def of(cls, file: str, facts: TurnFacts) -> "Entry":
        usage = facts.usage if facts.usage and (facts.usage.input or facts.usage.output) else None
        rates = prices.rates(facts.priced_as, facts.at, usage.input, facts.tier) if usage else None
        spot = Spot(file, facts.number, facts.thread, facts.turn)
        return cls(
            spot,
            msgspec.structs.replace(facts, context=None) if facts.context else facts,
            usage,
            rates,
            facts.project,
            () if facts.usage and not usage else facts.quota,  # a replay repeats the readings of its recording
        )

    @property
    def cost(self) -> float | None:
        return self.rates.of_all(self.usage) if self.rates and self.usage else None

    def learn_from(self, repeat: "Entry") -> None:
        """Take what only another file's record of the same response knows."""
        self.quota = self.quota or repeat.quota
        if self.project in ("", self.facts.folder):
            self.project = repeat.project or self.project

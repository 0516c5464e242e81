"""All that is kept of a turn once it has been read."""

import attrs

from mitmcodex.captures.record import CapturedTurn, QuotaUsed
from mitmcodex.conversation import prices
from mitmcodex.conversation.reply import Usage
from mitmcodex.display.listing import thread_of
from mitmcodex.protocol.quoting import command_line

OWN_LOGIN, UNKNOWN = "(client's own)", "(unknown)"


@attrs.define
class Entry:
    file: str
    """As a command takes it: a path, or an id in the history."""
    number: int
    """The turn's number in that capture."""
    at: float
    seconds: float
    thread: str
    turn: int
    """Its thread's own count."""
    model: str
    priced_as: str
    """The model that answered."""
    account: str
    usage: Usage | None
    cost: float | None
    quota: QuotaUsed
    rewritten_by: list[str]
    edited: bool

    @classmethod
    def of(cls, turn: CapturedTurn, file: str, number: int) -> "Entry":
        meta = turn.meta
        return cls(
            file,
            number,
            turn.started_at,
            meta.seconds or 0.0,
            thread_of(meta),
            meta.number,
            meta.model or UNKNOWN,
            meta.answered_by or meta.model or UNKNOWN,
            meta.account or (OWN_LOGIN if meta.attempts else UNKNOWN),
            meta.usage,
            prices.cost(meta.answered_by or meta.model, turn.started_at, meta.usage) if meta.usage else None,
            turn.quota,
            [verdict.plugin for verdict in meta.rewrites],
            meta.edited,
        )

    @property
    def is_counted(self) -> bool:
        """Whether the turn's input tokens are known. A cassette has zeros."""
        return bool(self.usage and self.usage.input)

    def command(self, name: str, *earlier_numbers: int) -> str:
        return command_line(["mitmcodex", name, self.file, *map(str, (*earlier_numbers, self.number))])

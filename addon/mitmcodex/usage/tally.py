"""What a ledger adds up to, in few and plain values. Tallies of unrelated threads can be put together."""

from collections.abc import Iterable

import msgspec

from mitmcodex.captures.readings import Readings
from mitmcodex.captures.threads import Thread
from mitmcodex.usage.entry import Entry, Spot
from mitmcodex.usage.weights import Weight

_QUARTER_HOUR = 900
"""Every time zone's day starts at one."""
_SAME_RESET = 60


class Batch(msgspec.Struct, array_like=True, gc=False):
    """Successive turns of one thread in one quarter of an hour, which differ in nothing but their counts."""

    thread: str
    model: str
    priced_as: str
    account: str
    login: str
    plan: str
    folder: str
    project: str
    from_rollout: bool
    quota: Readings
    at: float
    last_at: float
    turns: int = 0
    input: int = 0
    cached: int = 0
    output: int = 0
    reasoning: int = 0
    cache_write: int = 0
    cost: float | None = None
    rises: tuple[tuple[str, float], ...] = ()
    """How far each quota window rose. It depends on all other threads, so `Totals` fills it in."""
    elsewhere: tuple[tuple[str, float], ...] = ()
    """How far each had risen in the pause before these turns, through use that no file shows."""

    @property
    def is_counted(self) -> bool:
        return bool(self.input or self.output)


class Loss(msgspec.Struct, array_like=True, gc=False):
    """A cache miss."""

    cause: str
    detail: str
    lost: int
    cost: float | None
    spot: Spot
    before: int
    """The number of the turn before it, or 0 if that is in another file."""

    @property
    def command(self) -> str:
        return self.spot.command("diff", self.before) if self.before else self.spot.command("show")


class Sums(msgspec.Struct, array_like=True, gc=False):
    """A tally without its rankings, which take the longest to load."""

    batches: list[Batch]
    earlier: list[Batch]
    """Turns before the span. They tell how full a quota was."""
    threads: dict[str, Thread]
    changed: dict[str, list[str]]
    """The files that each thread changed."""
    repeats: int


class Tally(Sums):
    weights: list[Weight]
    losses: list[Loss]


def batches_of(entries: Iterable[Entry]) -> list[Batch]:
    batches: list[Batch] = []
    open_batches: dict[str, tuple[object, Batch]] = {}
    for entry in entries:
        facts, usage = entry.facts, entry.usage
        names = facts.thread, facts.model, facts.priced_as, facts.account, facts.login, facts.plan, facts.folder
        likeness = names, entry.project, facts.from_rollout, facts.at // _QUARTER_HOUR, not usage, not entry.rates
        last, batch = open_batches.get(facts.thread, (None, None))
        if batch is None or last != likeness or not _is_same_reading(batch.quota, entry.quota):
            batches.append(batch := Batch(*names, entry.project, facts.from_rollout, entry.quota, facts.at, facts.at))
            open_batches[facts.thread] = likeness, batch
        batch.turns += 1
        batch.at, batch.last_at = min(batch.at, facts.at), max(batch.last_at, facts.at)
        if usage:
            batch.input += usage.input
            batch.cached += usage.cached
            batch.output += usage.output
            batch.reasoning += usage.reasoning
            batch.cache_write += usage.cache_write
        if (cost := entry.cost) is not None:
            batch.cost = (batch.cost or 0.0) + cost
    return batches


def _is_same_reading(old: Readings, new: Readings) -> bool:
    if old == new or len(old) != len(new):
        return old == new
    pairs = zip(old, new, strict=True)
    return all(one[:3] == other[:3] and abs(one.reset_at - other.reset_at) <= _SAME_RESET for one, other in pairs)

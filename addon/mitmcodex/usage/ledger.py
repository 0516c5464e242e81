"""Put the facts of any number of files together. Every figure of `usage` and of the report comes from here."""

import math
from typing import NamedTuple

import attrs

from mitmcodex.captures.threads import Thread, ThreadBook
from mitmcodex.usage.entry import Entry
from mitmcodex.usage.facts import Context, TurnFacts
from mitmcodex.usage.misses import CacheWatch, Miss, Step
from mitmcodex.usage.repeats import ForkCopies, Repeats
from mitmcodex.usage.tally import Tally, batches_of
from mitmcodex.usage.weights import Carried, Weights

_NO_STEP = Step()


@attrs.frozen
class Span:
    """The time whose turns count, in Unix seconds."""

    since: float = 0.0
    until: float = math.inf

    def __contains__(self, at: float) -> bool:
        return self.since <= at < self.until


class Entered(NamedTuple):
    """A turn that counts, with what was found out about it."""

    entry: Entry
    step: Step


@attrs.define(repr=False)
class Ledger:
    """Takes each file's facts in order. Rollouts go last, since they tell less, and a parent before its forks."""

    span: Span = attrs.field(factory=Span)
    ranks: bool = True
    """Whether to weigh things and find misses."""
    entries: list[Entry] = attrs.field(factory=list)
    misses: list[Miss] = attrs.field(factory=list)
    weights: Weights = attrs.field(factory=Weights)
    repeats: Repeats = attrs.field(factory=Repeats)
    threads: dict[str, Thread] = attrs.field(factory=dict)
    twins: dict[Entry, Entry] = attrs.field(factory=dict)
    """For a captured turn, the same response in a rollout."""
    _changed: dict[str, dict[str, None]] = attrs.field(factory=dict)
    _file: str = ""
    _earlier: list[Entry] = attrs.field(factory=list)
    """Those before the span that tell how full a quota was."""
    _copies: ForkCopies = attrs.field(factory=ForkCopies)
    _book: ThreadBook = attrs.field(factory=ThreadBook)
    _described: Thread | None = None
    """The last that the book was given."""
    _carried: dict[str, Carried] = attrs.field(factory=dict)
    _watches: dict[str, CacheWatch] = attrs.field(factory=dict)

    def start_file(self, file: str) -> None:
        self._release()
        self._file = file
        self.repeats.next_file()

    def add(self, facts: TurnFacts) -> Entered | None:
        """Enter a turn. Returns None for a prewarm, a replayed turn, one outside the span, and a repeat."""
        if facts.prewarm or facts.is_replayed:
            return None
        is_copy, entry = self._copies.has(facts), Entry.of(self._file, facts)
        counts = not is_copy and facts.at in self.span
        if counts and facts.changed:
            self._changed.setdefault(facts.thread, {}).update(dict.fromkeys(facts.changed))
        if counts and (first := self.repeats.first_of(entry)):
            counts = False
            if facts.from_rollout and not first.facts.from_rollout:
                first.learn_from(self.twins.setdefault(first, entry))
        step = _NO_STEP
        if facts.context and self.ranks:
            self._weigh(facts.thread, facts.context, entry if counts and entry.usage else None)
            if facts.context.is_continued and not is_copy:
                step = self._watches.setdefault(facts.thread, CacheWatch()).take(entry, facts.context)
        if not is_copy and (facts.title or facts.described != self._described):
            self._name(facts)
        if not counts:
            self._earlier += [entry] if facts.quota and facts.at < self.span.since and not is_copy else []
            return None
        self.entries.append(entry)
        if self.ranks:
            self.misses += filter(None, [step.miss])
            self.weights.add_output(entry)
        return Entered(entry, step)

    def close(self) -> Tally:
        self._release()
        # A title request may have ended before the first turn of the thread that it is for.
        self.threads = {key: self._book.add(self._book.get(key) or thread) for key, thread in self.threads.items()}
        return Tally(
            batches_of(self.entries),
            batches_of(self._earlier),
            self.threads,
            {thread: list(files) for thread, files in self._changed.items()},
            self.repeats.count,
            self.weights.all,
            [miss.as_loss() for miss in self.misses],
        )

    def _name(self, facts: TurnFacts) -> None:
        self._described = facts.described if facts.described.name else None
        thread = self._book.add(facts.described)
        self._book.give_title(thread, facts.title)
        if not ((known := self.threads.get(facts.thread)) and known.name):
            self.threads[facts.thread] = thread

    def _weigh(self, thread: str, context: Context, billed: Entry | None) -> None:
        if context.is_continued:
            carried = self._carried.get(thread) or self._carried.setdefault(thread, Carried(self.weights))
            carried.follow(context.kept, context.added, billed)
        elif billed:
            (alone := Carried(self.weights)).follow(0, context.added, billed)
            alone.release()

    def _release(self) -> None:
        while self._carried:
            self._carried.popitem()[1].release()

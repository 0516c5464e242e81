"""One pass over the turns of any number of captures, which gives every figure of `usage` and of the report."""

from collections.abc import Iterable, Iterator

import attrs

from mitmcodex.captures.naming import named
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.threads import FORK, MAIN, Thread, ThreadBook
from mitmcodex.conversation.token_estimates import TokenEstimator
from mitmcodex.display.diff_page import can_be_previous
from mitmcodex.usage.entry import Entry
from mitmcodex.usage.misses import Change, Miss, miss_between, moved_account
from mitmcodex.usage.repeats import Repeats
from mitmcodex.usage.weights import Carried, Weights
from mitmcodex.usage.windows import Windows


@attrs.define
class WeighedTurn:
    """A turn, with what was found out about it."""

    turn: CapturedTurn
    entry: Entry
    is_included: bool = False
    """False for a prewarm, a turn before `since`, and one that another file had."""
    window: TokenEstimator | None = None
    """Good until the next step. None unless the turn holds a whole conversation."""
    miss: Miss | None = None
    compacted: bool = False
    moved: bool = False


@attrs.define(repr=False)
class Ledger:
    since: float = 0.0
    entries: list[Entry] = attrs.field(factory=list)
    earlier: list[Entry] = attrs.field(factory=list)
    """Those before `since` that tell how full a quota was."""
    misses: list[Miss] = attrs.field(factory=list)
    weights: Weights = attrs.field(factory=Weights)
    repeats: Repeats = attrs.field(factory=Repeats)
    has_rollouts: bool = False
    threads: dict[str, Thread] = attrs.field(factory=dict)
    _book: ThreadBook = attrs.field(factory=ThreadBook)
    _windows: Windows = attrs.Factory(lambda self: Windows(self._forget), takes_self=True)
    _carried: dict[str, Carried] = attrs.field(factory=dict)
    _last: dict[str, Entry] = attrs.field(factory=dict)

    def take(self, file: str, turns: Iterable[CapturedTurn]) -> Iterator[WeighedTurn]:
        """Weigh a capture's turns. A response that two captures have counts in the first, so rollouts go last."""
        self.repeats.next_file()
        for number, turn in enumerate((turn for turn in named(turns, self._book) if turn.meta.kind == "turn"), 1):
            step = WeighedTurn(turn, Entry.of(turn, file, number))
            if not turn.meta.prewarm:
                self._enter(step)
            yield step

    def close(self) -> None:
        for thread in list(self._carried):
            self._forget(thread)
        # A title request may have ended before the first turn of the thread that it is for.
        self.threads = {key: self._book.add(self._book.get(key) or thread) for key, thread in self.threads.items()}

    def conversation_of(self, thread: str) -> str:
        """Return the thread that a subagent, review, side chat or title request counts under."""
        passed = {thread}
        while (known := self.threads.get(thread)) and known.kind not in (MAIN, FORK) and known.parent:
            if known.parent in passed:
                break
            passed.add(thread := known.parent)
        return thread

    def _enter(self, step: WeighedTurn) -> None:
        turn, entry = step.turn, step.entry
        is_due = entry.at >= self.since
        step.is_included = is_due and not self.repeats.has(turn, entry)
        if turn.is_whole:
            self._follow(step)
        if entry.thread not in self.threads:
            self.threads[entry.thread] = turn.meta.named_thread
        if step.is_included:
            self.entries.append(entry)
            self.misses += filter(None, [step.miss])
            self.has_rollouts |= turn.from_rollout
        elif not is_due and entry.quota:
            self.earlier.append(entry)

    def _follow(self, step: WeighedTurn) -> None:
        turn, entry = step.turn, step.entry
        thread, known = entry.thread, self._windows.window(entry.thread)
        items_before = known.items if known else None
        step.window, kept = self._windows.take(turn)
        billed = entry if step.is_included and entry.is_counted else None
        if not can_be_previous(turn):
            if billed:
                for part in step.window.parts:
                    self.weights.add(part, 1, billed)
            return
        self._carried.setdefault(thread, Carried(self.weights)).follow(step.window.parts, kept, billed)
        change = Change() if items_before is None else Change.of(items_before, step.window)
        step.compacted = change.compacted
        before = self._last.get(thread)
        step.moved = turn.meta.has_moved
        if not entry.usage:
            return
        if before and (thread or not change.broke_at):  # requests with no thread may be unrelated
            step.moved |= moved_account(before, entry)
            step.miss = miss_between(before, entry, change)
        self._last[thread] = entry

    def _forget(self, thread: str) -> None:
        self._carried.pop(thread).release()

"""Decide what a live request gets: a recorded turn, a wait, or a miss. Deciding changes nothing."""

from collections.abc import Collection, Sequence

import attrs

from mitmcodex.playback import misses, subagents, timing
from mitmcodex.playback.cassette import is_compaction
from mitmcodex.playback.finding import Finder, Fit, nearest
from mitmcodex.playback.history import History
from mitmcodex.playback.recorded import RecordedTurn
from mitmcodex.playback.timing import Clock, Wait
from mitmcodex.protocol.items import Item, Items
from mitmcodex.protocol.request import Request

DEFAULT_LIMIT = 120.0


class Miss(Exception):
    """The message says what differs."""


@attrs.frozen(eq=False, repr=False)
class Choice:
    fit: Fit
    wait: Wait | None = None
    """What Codex must wait for, in place of getting the turn now."""
    passed: Sequence[RecordedTurn] = ()
    """The turns before it that only waited for what the live run has already."""
    dropped: Sequence[Item] = ()
    """The turn's own calls of that kind."""
    asks_again: bool = False
    """Whether Codex must go on after it, though it has no call left."""
    awaited: Item | None = None
    """The recorded message of the subagent that Codex is about to wait for."""


@attrs.define(eq=False, repr=False)
class Chooser:
    finder: Finder
    used: Collection[RecordedTurn]
    clock: Clock = attrs.field(factory=Clock)
    limit: float = DEFAULT_LIMIT
    """Seconds to wait for what had ended in the recording."""
    patience: float = 10.0
    """Seconds to wait for what may never come."""
    _compacted: dict[str, Items] = attrs.field(factory=dict, init=False)
    _last_given: dict[str, RecordedTurn] = attrs.field(factory=dict, init=False)

    def choose(self, request: Request) -> Choice | None:
        """Return None for a request that needs no answer but an empty one. Raises `Miss`."""
        compacted = self._compacted.get(request.thread, ()) if request.route.is_turn else ()
        live = History.of(request, self.finder.matcher, compacted)
        if not (fits := self.finder.fits(live)):
            if self._has_only_late_mail(live):
                return None
            raise Miss(misses.no_turn(self.finder, live, self.used))
        lead_ups = timing.lead_ups(fits, self.finder.following)
        fit = nearest(live.request, [fit for fit in lead_ups if not fit.changed] or list(lead_ups), self.used)
        if fit.changed:
            raise Miss(misses.other_ending(fit, fit.changed))
        if wait := self._first_wait(fit, [[wait] for wait in timing.open_polls(fit)]):
            return Choice(fit, wait)
        passed: list[RecordedTurn] = []
        for earlier in (earlier for earlier in lead_ups[fit] if earlier.turn not in self.used):
            if len((choice := self._played(earlier, passed)).dropped) < len(earlier.turn.calls):
                return choice
            passed.append(earlier.turn)
        if wait := self._first_wait(fit, list(timing.waits(fit))):
            unheard = fit.turn.history.unheard(live)
            return Choice(fit, wait, passed, awaited=unheard[0] if wait.is_for_mail else None)
        choice = self._played(fit, passed)
        if choice.asks_again and choice.dropped and fit.turn in self.used and self._has_come_back(fit):
            raise Miss(misses.after_last_wait(self.finder, fit))
        return choice

    def note_given(self, request: Request, fit: Fit) -> None:
        if request.route.is_turn:
            self._last_given[request.thread] = fit.turn
            self.finder.remember(fit)
        if fit.turn.compacts:
            self._compacted[request.thread] = self._compacted.get(request.thread, ()) + request.items

    def limit_of(self, wait: Wait) -> float:
        return self.limit if wait.complaint else min(self.limit, self.patience)

    def _played(self, fit: Fit, passed: Sequence[RecordedTurn]) -> Choice:
        turn, following = fit.turn, self.finder.following.get(fit.turn)
        dropped = timing.needless_calls(fit, following)
        asks_again = len(dropped) == len(turn.calls) > 0 or timing.is_overtaken(turn, following)
        waits_for_mail = any(subagents.is_wait(call) and call not in dropped for call in turn.calls)
        unheard = following.history.unheard(fit.pairing.live) if following and waits_for_mail else []
        return Choice(fit, None, tuple(passed), dropped, asks_again, next(iter(unheard), None))

    def _has_only_late_mail(self, live: History) -> bool:
        """Whether Codex asks again only because a subagent reported after the answer that ended the turn."""
        last = self._last_given.get(live.request.thread)
        if not (last and live.request.route.is_turn and live.unheard(last.history)):
            return False
        before = last.history.outline
        return live.outline[: len(before)] == before and set(live.outline[len(before) :]) == {"assistant"}

    def _has_come_back(self, fit: Fit) -> bool:
        return self._last_given.get(fit.pairing.live.request.thread) is fit.turn

    def _first_wait(self, fit: Fit, waits: Sequence[Sequence[Wait]]) -> Wait | None:
        request = fit.pairing.live.request
        if is_compaction(request) or not request.route.is_turn:  # its answer can hold no call, so the next turn waits
            return None
        for choices in waits:
            wait = min(choices, key=lambda wait: self.clock.count(request.thread, wait))
            if all(self.clock.left(request.thread, each, self.limit_of(each)) > 0 for each in choices):
                return wait
            if wait.complaint:
                raise Miss(f"{wait.complaint}, and has not after a wait of {self.limit:g} s (codex_replay_timeout).")
        return None

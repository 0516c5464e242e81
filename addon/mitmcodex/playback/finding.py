"""Find the recorded turns that a live request fits, and choose among them.

Turns are indexed by their outline. A candidate must then have the request's key, once fakes, carried values, missing
outputs and the recorded day are allowed for. Last, each of its jobs must have ended as the live one has.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import attrs

from mitmcodex.playback import endings
from mitmcodex.playback.carrying import Pairing, unswapped
from mitmcodex.playback.history import History
from mitmcodex.playback.jobs import Job
from mitmcodex.playback.matching import Matcher, MatchKey, background, without_open_outputs
from mitmcodex.playback.recorded import RecordedTurn
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route
from mitmcodex.secrets.restoring import originals


@attrs.frozen(eq=False, repr=False)
class Outcome:
    """A live job beside the recorded one as that stood at last, with their outputs less what may vary."""

    recorded: Job
    live: Job
    old_parts: list[str]
    new_parts: list[str]

    @property
    def change(self) -> endings.Change | None:
        return endings.change_in(self.recorded, self.live, self.old_parts, self.new_parts)

    @property
    def texts(self) -> tuple[str, str]:
        return "\n".join(self.old_parts), "\n".join(self.new_parts)

    @property
    def has_drifted(self) -> bool:
        old, new = self.texts
        return self.recorded.is_answered and not (self.recorded.is_running or self.live.is_running) and old != new


@attrs.frozen(slots=False, eq=False, repr=False)
class Fit:
    """A recorded turn with the same prompts, calls and answers as a live request."""

    turn: RecordedTurn
    pairings: Sequence[Pairing]
    """Those of the conversation's other threads, and last its own."""
    _finder: "Finder"

    @property
    def pairing(self) -> Pairing:
        return self.pairings[-1]

    @cached_property
    def outcomes(self) -> list[Outcome]:
        return [self._outcome(self._finder.at_last(self.turn, old), new) for old, new in self.pairing.own_jobs]

    @cached_property
    def changed(self) -> Outcome | None:
        """The first job that has ended otherwise."""
        return next((outcome for outcome in self.outcomes if outcome.change), None)

    @property
    def distance(self) -> int:
        """How many pairs of words the outputs do not share."""
        texts = (outcome.texts for outcome in self.outcomes if outcome.recorded.is_answered)
        return sum(len(_word_pairs(old) ^ _word_pairs(new)) for old, new in texts if old != new)

    def _outcome(self, recorded: Job, live: Job) -> Outcome:
        steady = self._finder.matcher.steady_output
        old, new = (
            [steady(part, history.key.folders).rstrip("\n") for part in job.parts if part.strip()]
            for job, history in ((recorded, self.turn.history), (live, self.pairing.live))
        )
        return Outcome(recorded, live, old, old if originals(old, new) is not None else new)


@attrs.define(eq=False, repr=False)
class Finder:
    matcher: Matcher
    recorded: Sequence[RecordedTurn]
    following: dict[RecordedTurn, RecordedTurn] = attrs.field(factory=dict, init=False)
    """The next turn of each turn's thread."""
    _index: dict[tuple[str, str], dict[tuple[str, ...], list[RecordedTurn]]] = attrs.field(factory=dict, init=False)
    _last_states: dict[tuple[str, int, Item, bool], Job] = attrs.field(factory=dict, init=False)
    _conversations: dict[str, dict[str, Pairing]] = attrs.field(factory=dict, init=False)

    def __attrs_post_init__(self) -> None:
        threads = defaultdict(list)
        for turn in self.recorded:
            self._index.setdefault(_route_key(turn.route), {}).setdefault(turn.history.outline, []).append(turn)
            if turn.route.is_turn:
                threads[turn.thread].append(turn)
        self.following = {one: other for turns in threads.values() for one, other in pairwise(turns)}

    def on_route(self, route: Route) -> list[RecordedTurn]:
        return [turn for turns in self._index.get(_route_key(route), {}).values() for turn in turns]

    def fits(self, live: History) -> list[Fit]:
        """Return the turns with the request's key. Those that are exactly equal put the others out."""
        candidates = self._index.get(_route_key(live.request.route), {}).get(live.outline, [])
        fits = [Fit(turn, self.pairings(turn, live), self) for turn in candidates]
        fits = [fit for fit in fits if self._has_same_key(fit)]
        exact = [fit for fit in fits if fit.turn.key.prompts == live.key.prompts]
        if self.matcher.compares_text:
            exact = [fit for fit in exact if fit.turn.key.entries == live.key.entries]
        return [fit for fit in exact or fits if self.other_mail(fit) is None]

    def pairings(self, turn: RecordedTurn, live: History) -> list[Pairing]:
        known = self._conversations.get(_conversation(live.request), {})
        return [
            *(pairing for thread, pairing in known.items() if thread != live.request.thread),
            Pairing(turn.history, live),
        ]

    def remember(self, fit: Fit) -> None:
        """Keep a turn's values for the conversation's other threads."""
        live = fit.pairing.live
        if (conversation := _conversation(live.request)) and live.jobs:
            self._conversations.setdefault(conversation, {})[live.request.thread] = fit.pairing

    def at_last(self, turn: RecordedTurn, job: Job) -> Job:
        """Return a turn's job as it stands once it has ended, or else in the last turn that has it.

        An ending that a later Ctrl-C brings about does not count yet, or a server that crashes would pass for stopped.
        """
        if not job.is_running:
            return job
        place = turn.history.jobs.index(job)
        if (key := (turn.thread, place, job.call, job.is_interrupted)) not in self._last_states:
            later: RecordedTurn | None = turn
            while job.is_running and later and (later := self.following.get(later)):
                then = next((each for each in later.history.jobs[place : place + 1] if each.call == job.call), job)
                if then.is_interrupted != job.is_interrupted:
                    break
                job = then
            self._last_states[key] = job
        return self._last_states[key]

    def other_mail(self, fit: Fit) -> tuple[str, str] | None:
        """Return the first message from a subagent that is not as recorded, in both versions."""
        recorded, live = fit.turn.history, fit.pairing.live
        for author, items in recorded.mail.items():
            for old, new in zip(items, live.mail.get(author, ()), strict=False):
                sides = [self.matcher.entries_of(old, recorded.key), self.matcher.entries_of(new, live.key)]
                if sides[0] != sides[1] and originals(*(unswapped(side, fit.pairings) for side in sides)) is None:
                    return old.text, new.text
        return None

    def _has_same_key(self, fit: Fit) -> bool:
        recorded, live = fit.turn.key, fit.pairing.live
        for key in self._keys(live, recorded.days):
            entries = without_open_outputs(recorded.entries, key.entries)
            if originals(recorded.entries, entries) is not None:
                return True
            if live.jobs or fit.pairings[1:]:
                if originals(recorded.prompts, key.prompts) is not None:
                    sides = (unswapped(side, fit.pairings) for side in (recorded.entries, entries))
                    if originals(*sides) is not None:
                        return True
        return False

    def _keys(self, live: History, recorded_days: tuple[str, ...]) -> Iterator[MatchKey]:
        yield live.key
        if recorded_days and recorded_days != live.key.days:
            yield self.matcher.key(live.request, recorded_days)


def nearest(request: Request, fits: list[Fit], used: Collection[RecordedTurn]) -> Fit:
    """Choose by model, then by settings, then by outputs. Equal ones come in order, and then the last one again."""
    fits = [fit for fit in fits if fit.turn.model in ("", request.model)] or fits
    if fits[1:]:
        live = background(request)
        fits = _least(fits, {fit: len(background(opening) ^ live) for fit in fits if (opening := fit.turn.opening)})
    if fits[1:]:
        fits = _least(fits, {fit: fit.distance for fit in fits})
    return next((fit for fit in fits if fit.turn not in used), fits[-1])


def _least(fits: list[Fit], distances: dict[Fit, int]) -> list[Fit]:
    least = min(distances.values(), default=0)
    return [fit for fit in fits if distances.get(fit, least) == least]


def _word_pairs(text: str) -> set[tuple[str, str]]:
    return set(pairwise(["", *text.split(), ""]))


def _conversation(request: Request) -> str:
    return request.headers.get("session-id") or request.thread


def _route_key(route: Route) -> tuple[str, str]:
    return route.method, route.name or route.target.partition("?")[0]

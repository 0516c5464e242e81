"""What the user is told about a request that misses, and about an output that only reads differently."""

import difflib
import functools
from collections.abc import Collection, Iterable

from mitmcodex.channel.events import Drift
from mitmcodex.conversation.sameness import shared_start
from mitmcodex.display.diff import text_diff
from mitmcodex.playback import endings
from mitmcodex.playback.carrying import unswapped
from mitmcodex.playback.finding import Finder, Fit, Outcome
from mitmcodex.playback.history import History
from mitmcodex.playback.matching import MatchKey, without_open_outputs
from mitmcodex.playback.recorded import RecordedTurn
from mitmcodex.protocol.text import one_line
from mitmcodex.secrets.fakes import FAKE_MARK
from mitmcodex.secrets.patterns import masked
from mitmcodex.secrets.scrubber import blurred

_SIDES = "recorded", "live"
_LONGEST_NAME = 200


def no_turn(finder: Finder, live: History, used: Collection[RecordedTurn]) -> str:
    """Say that no turn has the request's key, and show the nearest one."""
    route = live.request.route
    if not (candidates := finder.on_route(route)):
        return f"the capture has no request to {one_line(route.name)}."
    is_scrubbed = _is_scrubbed({entry for turn in candidates for entry in turn.key.entries})
    shown = functools.cache(blurred if is_scrubbed else masked)  # what a fake stands for did not cause the miss
    pairings = [pairing for turn in candidates[-1:] for pairing in finder.pairings(turn, live)[:-1]]
    alike = [turn for turn in candidates if turn.key.entries[:1] == live.key.entries[:1]]
    for turn in sorted(alike, key=lambda turn: abs(len(turn.history.jobs) - len(live.jobs)))[:3]:
        pairings += finder.pairings(turn, live)[-1:]
    entries = unswapped(live.key.entries, pairings)  # nor did a value that was carried
    sides = {
        turn: [list(map(shown, each)) for each in (turn.key.entries, without_open_outputs(turn.key.entries, entries))]
        for turn in candidates
    }
    shared = {turn: shared_start(old, new) for turn, (old, new) in sides.items()}
    most = max(shared.values())

    def nearness(turn: RecordedTurn) -> tuple[float, int, bool]:
        old, new = ("\n".join(entries[most:])[:2000] for entries in sides[turn])
        gap = abs(len(sides[turn][0]) - len(sides[turn][1]))
        return -gap, round(100 * difflib.SequenceMatcher(None, old, new).quick_ratio()), turn not in used

    nearest = max((turn for turn in candidates if shared[turn] == most), key=nearness)
    old, new = map("\n".join, sides[nearest])
    if old == new and (mail := finder.other_mail(Fit(nearest, finder.pairings(nearest, live), finder))):
        old, new = map(shown, mail)
    return (
        f"no recorded turn matches the request that ends in ({last_entry(live.key)}).\n"
        f"The nearest is {nearest.name}:\n{text_diff(old, new, _SIDES)}\n"
        f"If that may differ, add a codex_replay_ignore pattern."
    )


def after_last_wait(finder: Finder, fit: Fit) -> str:
    """Say why no turn follows one that only waited."""
    live, following = fit.pairing.live, finder.following.get(fit.turn)
    if following and (mail := finder.other_mail(Fit(following, finder.pairings(following, live), finder))):
        old, new = map(blurred if _is_scrubbed(mail[:1]) else masked, mail)
        return f"a subagent's message is not as recorded in {following.name}:\n{text_diff(old, new, _SIDES)}"
    return f"the recording ends with a poll in {fit.turn.name}, and the live command has ended."


def other_ending(fit: Fit, outcome: Outcome) -> str:
    """Name the action that has ended otherwise, with both endings and both outputs."""
    change, old, new = outcome.change, outcome.recorded, outcome.live
    assert change
    action = change.action or endings.action_that_differs(old, new) or new.name
    drift = drift_of(outcome)
    lines = [
        f"`{shown_name(action)}` {change.recorded} in the recording, and now {change.live}.",
        f"That is before {fit.turn.name}.",
        diff_of(drift) if drift.recorded != drift.live else "",
    ]
    return "\n".join(filter(None, lines))


def drift_of(outcome: Outcome) -> Drift:
    old, new = outcome.texts
    shown = blurred if _is_scrubbed([old]) else masked
    return Drift(shown_name(outcome.live.name), shown(old), shown(new))


def diff_of(drift: Drift) -> str:
    return text_diff(drift.recorded, drift.live, _SIDES)


def shown_name(action: str) -> str:
    return one_line(masked(action), _LONGEST_NAME)


def last_entry(key: MatchKey) -> str:
    return one_line(masked(key.entries[-1]), 80) if key.entries else "nothing"


def _is_scrubbed(texts: Iterable[str]) -> bool:
    return any(FAKE_MARK in text.lower() for text in texts)

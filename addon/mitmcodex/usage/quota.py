"""How far each turn raised its login's quota windows. A window is known by its reset time."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import attrs

from mitmcodex.captures.readings import Reading
from mitmcodex.protocol.quota import GENERAL
from mitmcodex.usage.facts import OWN_LOGIN, UNKNOWN
from mitmcodex.usage.tally import Batch

_SAME_RESET = 300.0
"""Seconds. The backend reckons a window's reset time anew for each response."""
_JITTER = 2.0
"""Answers that overlap report a quota out of order. Where no reset time is known, a larger drop is a reset."""
_PAUSE, _ONE_TURN = 3600.0, 2.0
"""After that many seconds with no reading, a rise of more points than one turn takes is use from elsewhere."""
_RESET_AT = attrgetter("reset_at")
_SECONDS = {"m": 60, "h": 3600, "d": 86400}


@attrs.define(eq=False)
class _Window:
    reset_at: float
    highest: float
    first_read: float
    last_read: float


class _Rise(NamedTuple):
    window: _Window
    points: float
    since: float
    """When the window was read before."""


@attrs.define
class _Windows:
    """Those of one length, under one limit of one login, in the order of their reset times."""

    known: list[_Window] = attrs.field(factory=list)
    _latest: _Window | None = None

    def take(self, reading: Reading, at: float, last_at: float) -> _Rise:
        window = self._find(reading, at)
        if window is None:
            window = _Window(reading.reset_at, reading.used, at, at)
            bisect.insort(self.known, window, key=_RESET_AT)
        rise = _Rise(window, max(0.0, reading.used - window.highest), window.last_read)
        window.highest, window.last_read = max(window.highest, reading.used), max(window.last_read, last_at)
        self._latest = window
        return rise

    def _find(self, reading: Reading, at: float) -> _Window | None:
        latest = self._latest
        if reading.reset_at:
            place = bisect.bisect_left(self.known, reading.reset_at - _SAME_RESET, key=_RESET_AT)
            if place < len(self.known) and self.known[place].reset_at <= reading.reset_at + _SAME_RESET:
                return self.known[place]
            return None
        if not latest or reading.used < latest.highest - _JITTER or at - latest.last_read > _length(reading.window):
            return None
        return latest


def note_rises(batches: Sequence[Batch], earlier: Sequence[Batch]) -> None:
    """Give each batch how far its windows had risen since the reading before. A window's first reading is no rise."""
    start = min((batch.at for batch in batches), default=0.0)
    for batch, reading, (_, points, since) in _followed([*earlier, *batches]):
        name = reading.window if reading.limit == GENERAL else f"{reading.limit} {reading.window}"
        is_from_elsewhere = points > _ONE_TURN and batch.at - since > _PAUSE
        batch.rises += ((name, 0.0 if is_from_elsewhere else points),)
        if is_from_elsewhere and since >= start:  # else it may have come before --since
            batch.elsewhere += ((name, points),)


def tell_logins_apart(batches: Sequence[Batch]) -> None:
    """Give each login that no account names an `account` of its own, if there are several."""
    unnamed = [batch for batch in batches if batch.account in (UNKNOWN, OWN_LOGIN)]
    has_logins = len({batch.login for batch in unnamed} - {""}) > 1
    has_plans = len({batch.plan for batch in unnamed} - {""}) > 1
    for batch in unnamed if has_logins or has_plans else ():
        login, plan = batch.login, batch.plan
        if marks := [f"login {login}"] * bool(has_logins and login) + [f"{plan} plan"] * bool(has_plans and plan):
            batch.account = f"({', '.join(marks)})"
    _part_by_overlap(unnamed)


def _part_by_overlap(batches: Sequence[Batch]) -> None:
    """One login has one window of a length at a time. So where two are read by turns, there are two logins."""
    longest: list[tuple[Batch, str, _Window]] = []
    for batch, reading, (window, _, _) in _followed(batches):
        if reading.limit == GENERAL and batch.at < reading.reset_at:
            if not longest or longest[-1][0] is not batch:
                longest.append((batch, reading.window, window))
            elif _length(reading.window) > _length(longest[-1][1]):
                longest[-1] = batch, reading.window, window
    last_windows: dict[tuple[str, str], list[_Window]] = defaultdict(list)
    places: dict[_Window, int] = {}
    for batch, label, window in longest:
        if window not in places:
            logins = last_windows[batch.account, label]
            is_free = [min(last.last_read, last.reset_at) <= window.first_read + _SAME_RESET for last in logins]
            place = places[window] = [*is_free, True].index(True)
            logins[place : place + 1] = [window]
        if places[window]:
            batch.account = f"{batch.account.removesuffix(')')} {places[window] + 1})"


def _followed(batches: Sequence[Batch]) -> Iterator[tuple[Batch, Reading, _Rise]]:
    windows: dict[tuple[str, str, str], _Windows] = defaultdict(_Windows)
    for batch in sorted(batches, key=attrgetter("at")):
        for reading in batch.quota:
            alike = windows[batch.account, reading.limit, reading.window]
            yield batch, reading, alike.take(reading, batch.at, batch.last_at)


@functools.cache
def _length(window: str) -> float:
    """Return a window's length in seconds. One of no known length never runs out."""
    count, unit = window[:-1], window[-1:]
    return float(count) * _SECONDS[unit] if count.isdecimal() and unit in _SECONDS else float("inf")

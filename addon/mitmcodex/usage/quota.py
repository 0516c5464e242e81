"""How far each turn raised its login's quota windows. A window is known by its reset time."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from mitmcodex.captures.readings import Reading
from mitmcodex.protocol.quota import GENERAL
from mitmcodex.usage.entry import Entry
from mitmcodex.usage.facts import OWN_LOGIN, UNKNOWN

_SAME_RESET = 300.0
"""Seconds. The backend reckons a window's reset time anew for each response."""
_JITTER = 2.0
"""Answers that overlap report a quota out of order. Where no reset time is known, a larger drop is a reset."""
_SECONDS = {"m": 60, "h": 3600, "d": 86400}


class Rise(NamedTuple):
    window: str
    points: float


@attrs.define(eq=False)
class _Window:
    reset_at: float
    highest: float
    first_read: float
    last_read: float


@attrs.define
class _Windows:
    """Those of one length, under one limit of one login, in the order of their reset times."""

    known: list[_Window] = attrs.field(factory=list)
    _latest: _Window | None = None

    def take(self, reading: Reading, at: float) -> tuple[_Window, float]:
        """Return a reading's window, and how far that rose."""
        window = self._find(reading, at)
        if window is None:
            window = _Window(reading.reset_at, reading.used, at, at)
            bisect.insort(self.known, window, key=lambda each: each.reset_at)
        rise = max(0.0, reading.used - window.highest)
        window.highest, window.last_read, self._latest = window.highest + rise, at, window
        return window, rise

    def _find(self, reading: Reading, at: float) -> _Window | None:
        latest = self._latest
        if reading.reset_at:
            place = bisect.bisect_left(self.known, reading.reset_at - _SAME_RESET, key=lambda each: each.reset_at)
            if place < len(self.known) and self.known[place].reset_at <= reading.reset_at + _SAME_RESET:
                return self.known[place]
            return None
        is_over = not latest or reading.used < latest.highest - _JITTER or at - latest.last_read > _length(reading)
        return None if is_over else latest


def rises_in(entries: Sequence[Entry]) -> dict[Entry, list[Rise]]:
    """Map each entry to how far its windows had risen since the reading before. A window's first reading is no rise."""
    rises = defaultdict(list)
    for entry, reading, _, points in _followed(entries):
        name = reading.window if reading.limit == GENERAL else f"{reading.limit} {reading.window}"
        rises[entry].append(Rise(name, points))
    return dict(rises)


def tell_logins_apart(entries: Sequence[Entry]) -> None:
    """Give each login that no account names an `account` of its own, if there are several."""
    unnamed = [entry for entry in entries if entry.account in (UNKNOWN, OWN_LOGIN)]
    has_logins = len({entry.facts.login for entry in unnamed} - {""}) > 1
    has_plans = len({entry.facts.plan for entry in unnamed} - {""}) > 1
    for entry in unnamed:
        login, plan = entry.facts.login, entry.facts.plan
        if marks := [f"login {login}"] * bool(has_logins and login) + [f"{plan} plan"] * bool(has_plans and plan):
            entry.account = f"({', '.join(marks)})"
    _part_by_overlap(unnamed)


def _part_by_overlap(entries: Sequence[Entry]) -> None:
    """One login has one window of a length at a time. So where two are read by turns, there are two logins."""
    longest: dict[Entry, tuple[Reading, _Window]] = {}
    for entry, reading, window, _ in _followed(entries):
        is_longer = entry not in longest or _length(reading) > _length(longest[entry][0])
        if reading.limit == GENERAL and entry.facts.at < reading.reset_at and is_longer:
            longest[entry] = reading, window
    last_windows: dict[tuple[str, str], list[_Window]] = defaultdict(list)
    places: dict[_Window, int] = {}
    for entry, (reading, window) in longest.items():
        if window not in places:
            logins = last_windows[entry.account, reading.window]
            is_free = [min(last.last_read, last.reset_at) <= window.first_read + _SAME_RESET for last in logins]
            place = places[window] = [*is_free, True].index(True)
            logins[place : place + 1] = [window]
        if places[window]:
            entry.account = f"{entry.account.removesuffix(')')} {places[window] + 1})"


def _followed(entries: Sequence[Entry]) -> Iterator[tuple[Entry, Reading, _Window, float]]:
    windows: dict[tuple[str, str, str], _Windows] = defaultdict(_Windows)
    for entry in sorted(entries, key=lambda entry: entry.facts.at):
        for reading in entry.facts.quota:
            yield entry, reading, *windows[entry.account, reading.limit, reading.window].take(reading, entry.facts.at)


def _length(reading: Reading) -> float:
    """Return a window's length in seconds. One of no known length never runs out."""
    count, unit = reading.window[:-1], reading.window[-1:]
    return float(count) * _SECONDS[unit] if count.isdecimal() and unit in _SECONDS else float("inf")

"""How full an account's quota windows were at one turn."""

from collections.abc import Iterable
from typing import NamedTuple

from mitmcodex.protocol import events
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.quota import Quota, number
from mitmcodex.protocol.text import one_line

type ByWindow = dict[str, dict[str, float]]
"""A number for each limit and window, as a recording has them."""


class Reading(NamedTuple):
    limit: str
    window: str
    """Its length, such as `5h`."""
    used: float
    """In percent."""
    reset_at: int = 0
    """In Unix seconds, or 0 if that is not known."""


type Readings = tuple[Reading, ...]


def in_response(headers: Headers, stream: Iterable[Event]) -> Readings:
    """Read a response's headers or, on a backend's socket, its events."""
    quotas = Quota.all_in(headers) or [Quota.from_event(event) for event in stream if event.type == events.RATE_LIMITS]
    return tuple(
        Reading(one_line(limit), window.label, window.used_percent, window.reset_at or 0)
        for limit, quota in {quota.limit: quota for quota in quotas}.items()
        for window in quota.windows
    )


def joined(used: ByWindow, resets: ByWindow) -> Readings:
    return tuple(
        Reading(limit, window, percent, int(number(resets.get(limit, {}).get(window)) or 0))
        for limit, windows in used.items()
        for window, percent in windows.items()
    )


def apart(readings: Readings) -> tuple[ByWindow, ByWindow]:
    """Return the percentages used, and the reset times."""
    used: ByWindow = {}
    resets: ByWindow = {}
    for limit, window, percent, reset_at in readings:
        used.setdefault(limit, {})[window] = percent
        resets.setdefault(limit, {})[window] = reset_at
    return used, resets

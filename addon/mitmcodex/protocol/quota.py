"""An account's quota, as response headers, events and the usage endpoint report it."""

import math
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

import attrs

from mitmcodex.protocol import events
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.jsontext import as_object, as_text

GENERAL = "codex"
_SLOTS = ("primary", "secondary")
_WINDOW = ("used-percent", "window-minutes", "reset-at")
_CREDITS = ("has-credits", "unlimited", "balance")
_HEADER_ENDINGS = (*_WINDOW, *_CREDITS, "plan-type")


@attrs.frozen
class Window:
    used_percent: float
    minutes: int | None = None
    reset_at: int | None = None

    @property
    def label(self) -> str:
        """By length, because the backend puts either window in either slot."""
        if not self.minutes:
            return "quota"
        for unit, size in (("d", 1440), ("h", 60)):
            if self.minutes % size == 0:
                return f"{self.minutes // size}{unit}"
        return f"{self.minutes}m"


@attrs.frozen
class Credits:
    has_credits: bool = False
    unlimited: bool = False
    balance: str | None = None


@attrs.frozen(slots=False)
class Quota:
    primary: Window | None = None
    secondary: Window | None = None
    credits: Credits | None = None
    plan: str | None = None
    limit: str = GENERAL
    """Some models have an extra limit of their own."""

    @property
    def windows(self) -> list[Window]:
        return [window for window in (self.primary, self.secondary) if window]

    @property
    def has_credits(self) -> bool:
        return self.credits is not None and (self.credits.has_credits or self.credits.unlimited)

    def just_under_full(self) -> "Quota":
        primary, secondary = (
            w and attrs.evolve(w, used_percent=min(w.used_percent, 99.9)) for w in (self.primary, self.secondary)
        )
        return attrs.evolve(self, primary=primary, secondary=secondary)

    @classmethod
    def all_in(cls, headers: Headers) -> tuple["Quota", ...]:
        """The general limit and any extra ones."""
        return _from_headers(tuple([pair for pair in headers.items() if pair[0].endswith(_HEADER_ENDINGS)]))

    @classmethod
    def from_headers(cls, headers: Headers) -> "Quota | None":
        return next((quota for quota in cls.all_in(headers) if quota.limit == GENERAL), None)

    @classmethod
    def from_event(cls, event: Event) -> "Quota":
        data = event.json()
        given = (as_object(as_object(data.get("rate_limits")).get(slot)) for slot in _SLOTS)
        primary, secondary = (_window(*map(w.get, ("used_percent", "window_minutes", "reset_at"))) for w in given)
        plan, limit = as_text(data.get("plan_type")), as_text(data.get("metered_limit_name"))
        return cls(primary, secondary, _credits(as_object(data.get("credits"))), plan or None, limit or GENERAL)

    @classmethod
    def from_usage(cls, usage: Mapping[str, Any], now: float) -> "Quota":
        given = (as_object(as_object(usage.get("rate_limit")).get(f"{slot}_window")) for slot in _SLOTS)
        primary, secondary = (_usage_window(window, now) for window in given)
        plan = as_text(usage.get("plan_type")) or None
        return cls(primary, secondary, _credits(as_object(usage.get("credits"))), plan)

    @cached_property
    def event(self) -> Event:
        limits = {
            slot: {"used_percent": w.used_percent}
            | ({"window_minutes": w.minutes} if w.minutes else {})
            | ({"reset_at": w.reset_at} if w.reset_at else {})
            for slot, w in zip(_SLOTS, (self.primary, self.secondary), strict=True)
            if w
        }
        optional = {
            "plan_type": self.plan,
            "credits": self.credits and attrs.asdict(self.credits),
            "metered_limit_name": self.limit != GENERAL and self.limit,
        }
        return Event.make(events.RATE_LIMITS, rate_limits=limits, **{k: v for k, v in optional.items() if v})


@lru_cache(maxsize=32)  # most turns move no figure
def _from_headers(pairs: tuple[tuple[str, str], ...]) -> tuple[Quota, ...]:
    headers = dict(pairs)
    credits = _credits({key.replace("-", "_"): headers.get(f"x-codex-credits-{key}") for key in _CREDITS})
    plan = headers.get("x-codex-plan-type") or None
    found = []
    for prefix in dict.fromkeys(name.rsplit("-", 3)[0] for name in headers if name.endswith("-used-percent")):
        primary, secondary = (_window(*(headers.get(f"{prefix}-{slot}-{key}") for key in _WINDOW)) for slot in _SLOTS)
        if primary or secondary:
            found.append(Quota(primary, secondary, credits, plan, prefix.removeprefix("x-").replace("-", "_")))
    return tuple(found)


def number(value: object) -> float | None:
    """Values come as numbers, as text, empty, or not at all."""
    try:
        parsed = float(value) if isinstance(value, str | int | float) else math.nan
    except (ValueError, OverflowError):
        return None
    return parsed if 0 <= parsed < 2**37 else None  # no date is later; NaN fails the comparison too


def _window(used: object, minutes: object, reset_at: object) -> Window | None:
    percent, length, reset = number(used), number(minutes), number(reset_at)
    if percent is None or length == 0:  # a window that the plan does not use has no length
        return None
    return Window(percent, int(length) if length else None, int(reset) if reset else None)


def _usage_window(window: Mapping[str, Any], now: float) -> Window | None:
    seconds, wait = number(window.get("limit_window_seconds")), number(window.get("reset_after_seconds"))
    reset_at = window.get("reset_at") or (wait and now + wait)
    return _window(window.get("used_percent"), seconds and math.ceil(seconds / 60), reset_at)


def _credits(given: Mapping[str, Any]) -> Credits | None:
    if given.get("has_credits") in (None, ""):
        return None
    has_credits, unlimited = (str(given.get(key)).lower() in ("true", "1") for key in ("has_credits", "unlimited"))
    return Credits(has_credits, unlimited, str(given["balance"]) if given.get("balance") else None)

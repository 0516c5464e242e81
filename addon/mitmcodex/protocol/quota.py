"""An account's quota, as response headers, events and the usage endpoint report it."""

import math
from collections.abc import Container, Mapping
from functools import cached_property, lru_cache
from typing import Any

import attrs

from mitmcodex.protocol import events
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.jsontext import as_list, as_object, as_text, peek

GENERAL = "codex"
SPEND = "spend"
OWN_FIGURES = "x-mitmcodex-own-quota"
"""Where the client is shown the pool's figures, this header or event field keeps those of the account."""
_PLANS_OWN = "premium"  # what paid plans call the general limit
_SLOTS = ("primary", "secondary")
_WINDOW = ("used-percent", "window-minutes", "reset-at")
_CREDITS = ("has-credits", "unlimited", "balance")
_HEADER_ENDINGS = (*_WINDOW, *_CREDITS, "plan-type", "limit-name")


@attrs.frozen
class Window:
    used_percent: float
    minutes: int | None = None
    reset_at: int | None = None

    @property
    def label(self) -> str:
        """The window's length, such as `5h`. Its slot is no name for it, since the backend uses either."""
        if not self.minutes:
            return "quota"
        for unit, size in (("d", 1440), ("h", 60)):
            count = round(self.minutes / size)
            if count and abs(self.minutes - count * size) <= 1:  # the backend has said 299 minutes for five hours
                return f"{count}{unit}"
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
    """The limit's id: the general one, or a model's own. Empty if only its label is known."""
    label: str = ""
    reached: bool | None = None
    """Whether the limit is reached. None unless the usage route said."""

    @property
    def windows(self) -> list[Window]:
        return [window for window in (self.primary, self.secondary) if window]

    @property
    def has_credits(self) -> bool:
        return self.credits is not None and (self.credits.has_credits or self.credits.unlimited)

    @property
    def has_metered_credits(self) -> bool:
        return self.credits is not None and self.credits.has_credits and not self.credits.unlimited

    @classmethod
    def all_in(cls, headers: Headers, active: str | None = None) -> tuple["Quota", ...]:
        """Read every limit in a response's headers. The plain `x-codex-` ones describe the active limit."""
        if OWN_FIGURES in headers:
            headers = {**headers, **{name: str(own) for name, own in peek(headers[OWN_FIGURES].encode()).items()}}
        return _from_headers(_quota_pairs(headers), active or active_limit(headers) or GENERAL)

    @classmethod
    def in_force(cls, headers: Headers) -> list["Quota"]:
        """Read the limits that a socket would report: only the active one, if named, since Codex shows the last."""
        active = active_limit(headers)
        return [q for q in _from_headers(_quota_pairs(headers), active or GENERAL) if active in (None, q.limit)]

    @classmethod
    def without_windows(cls, headers: Headers) -> "Quota":
        """Read only the plan and the credits, which are all that the headers of a usage-based seat give."""
        credits = _credits({key.replace("-", "_"): headers.get(f"x-codex-credits-{key}") for key in _CREDITS})
        return cls(credits=credits, plan=headers.get("x-codex-plan-type") or None)

    @classmethod
    def from_event(cls, event: Event) -> "Quota":
        data = event.json()
        primary, secondary = _event_windows(data.get(OWN_FIGURES) or data.get("rate_limits"))
        plan = as_text(data.get("plan_type"))
        limit = limit_id(data.get("metered_limit_name") or data.get("limit_name"))
        return cls(primary, secondary, _credits(as_object(data.get("credits"))), plan or None, limit or GENERAL)

    @classmethod
    def all_in_event(cls, event: Event) -> list["Quota"]:
        """Read every limit in a rate-limits event: the main one, and the models' own, which have only labels."""
        extras = as_object(event.json().get("additional_rate_limits")).items()
        return [cls.from_event(event), *(cls(*_event_windows(limits), limit="", label=name) for name, limits in extras)]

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


@attrs.frozen
class UsageReport:
    """The usage route's reply, any part of which may be null."""

    quotas: tuple[Quota, ...]
    """Every reported limit, the general one first."""
    reset_credits: int | None
    runs_on_credits: bool = False
    """A usage-based seat has credits and no general limit, so every turn costs money."""

    @classmethod
    def read(cls, usage: Mapping[str, Any], now: float) -> "UsageReport | None":
        """Read the usage route's reply. Return None if it tells of no limit."""
        funds = as_object(usage.get("credits"))
        credits = _credits({"has_credits": False} if funds.get("overage_limit_reached") else funds)
        base = Quota(credits=credits, plan=as_text(usage.get("plan_type")) or None)
        general = as_object(usage.get("rate_limit"))
        if not general and usage.get("rate_limit_reached_type"):
            general = {"limit_reached": True}
        quotas = [_usage_quota(base, GENERAL, "", general, now)]
        for extra in map(as_object, as_list(usage.get("additional_rate_limits"))):
            label = as_text(extra.get("limit_name"))
            if (limit := limit_id(extra.get("metered_feature") or label)) not in ("", GENERAL):
                quotas.append(_usage_quota(base, limit, label, as_object(extra.get("rate_limit")), now))
        spend = as_object(usage.get("spend_control"))
        if spend.get("reached") or spend.get("individual_limit"):
            limits = {"limit_reached": spend.get("reached"), "primary_window": spend.get("individual_limit")}
            quotas.append(_usage_quota(Quota(), SPEND, "", limits, now))
        resets = number(as_object(usage.get("rate_limit_reset_credits")).get("available_count"))
        is_seat = not general and base.has_metered_credits and "rate_limit" in usage
        tells = is_seat or any(quota.windows or quota.reached is not None for quota in quotas)
        return cls(tuple(quotas), None if resets is None else int(resets), is_seat) if tells else None


def is_usage_based(plan: str) -> bool:
    """Whether the plan's name says that every turn is billed, as `self_serve_business_usage_based` does."""
    return "usage_based" in plan.lower() or "consumption" in plan.lower()


def is_quota_header(name: str) -> bool:
    return name.endswith(_HEADER_ENDINGS)


def named_limit(headers: Headers) -> str:
    return limit_id(headers.get("x-codex-active-limit"))


def active_limit(headers: Headers, known: Container[str] = ()) -> str | None:
    """Return the id of the limit that the request drew on. A name that is no extra limit's means the general one."""
    if not (name := named_limit(headers)):
        return None
    family = f"x-{name.replace('_', '-')}"
    has_family = any(f"{family}-{slot}-used-percent" in headers for slot in _SLOTS)
    return name if has_family or name in known or name.startswith(f"{GENERAL}_") else GENERAL


def _quota_pairs(headers: Headers) -> tuple[tuple[str, str], ...]:
    return tuple([pair for pair in headers.items() if is_quota_header(pair[0])])


def limit_id(reported: object) -> str:
    name = as_text(reported).strip().lower().replace("-", "_")
    return GENERAL if name == _PLANS_OWN else name


@lru_cache(maxsize=32)  # most turns move no figure
def _from_headers(pairs: tuple[tuple[str, str], ...], active: str) -> tuple[Quota, ...]:
    headers = dict(pairs)
    base = Quota.without_windows(headers)
    found: dict[str, Quota] = {}
    families = dict.fromkeys(name.rsplit("-", 3)[0] for name in headers if name.endswith("-used-percent"))
    for prefix in sorted(families, key=lambda prefix: prefix != "x-codex"):  # a limit's own family has the last word
        primary, secondary = (_window(*(headers.get(f"{prefix}-{slot}-{key}") for key in _WINDOW)) for slot in _SLOTS)
        limit = active if prefix == "x-codex" else limit_id(prefix.removeprefix("x-"))
        if primary or secondary:
            label = "" if limit == GENERAL else headers.get(f"{prefix}-limit-name", "")
            found[limit] = Quota(primary, secondary, base.credits, base.plan, limit, label)
    return tuple(found.values())


def _usage_quota(base: Quota, limit: str, label: str, fields: Mapping[str, Any], now: float) -> Quota:
    allowed, is_over = fields.get("allowed"), fields.get("limit_reached")
    reached = None if allowed is None and is_over is None else allowed is False or is_over is True
    primary, secondary = (_usage_window(as_object(fields.get(f"{slot}_window")), now) for slot in _SLOTS)
    return attrs.evolve(base, primary=primary, secondary=secondary, limit=limit, label=label, reached=reached)


def number(value: object) -> float | None:
    """Read a number that may come as text. Return None if it is missing, negative or too large for a date."""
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


def _event_windows(limits: object) -> tuple[Window | None, Window | None]:
    windows = (as_object(as_object(limits).get(slot)) for slot in _SLOTS)
    primary, secondary = (_window(*map(w.get, ("used_percent", "window_minutes", "reset_at"))) for w in windows)
    return primary, secondary


def _usage_window(window: Mapping[str, Any], now: float) -> Window | None:
    seconds, wait = number(window.get("limit_window_seconds")), number(window.get("reset_after_seconds"))
    reset_at = window.get("reset_at") or (wait and now + wait)
    left = number(window.get("remaining_percent"))
    used = window.get("used_percent", None if left is None else 100 - left)
    return _window(used, seconds and math.ceil(seconds / 60), reset_at)


def _credits(fields: Mapping[str, Any]) -> Credits | None:
    if fields.get("has_credits") in (None, ""):
        return None
    has_credits, unlimited = (str(fields.get(key)).lower() in ("true", "1") for key in ("has_credits", "unlimited"))
    return Credits(has_credits, unlimited, str(fields["balance"]) if fields.get("balance") else None)

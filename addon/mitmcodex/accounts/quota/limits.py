"""An account's limits, and how each report changes them. No I/O.

Everything that can stop an account is a `Limit` under an id: the general windows, a model's own or a reserve model's,
the spend limit, the credits, and plain access. Headers, events, refusals and the usage route all write to this one
table, and the newer report wins. So whatever one of them has shut, a later one can open.

Money is the exception. Responses and the usage route are two sources that can disagree, and a source that only
repeats itself, or says nothing, does not overrule the other's sign that a request would be billed.
"""

from collections.abc import Iterable, Mapping

import msgspec
from msgspec.structs import replace

from mitmcodex.protocol.quota import GENERAL, SPEND, Quota, UsageReport, Window

ACCESS = "access"
CREDITS = "credits"
_OF_MODEL = "model:"
_RESPONSE, _ROUTE = "response", "usage route"
_CLOCK_SLACK = 60
_FRESH = 60.0
"""Figures that have not moved are not worth a write for this long."""
_REACHED_FOR = 600.0
_ROOM_FOR = 3600.0


class Cooldown(msgspec.Struct, frozen=True):
    """The backend refused a request, and the account sits out until `until` or a later report."""

    until: float
    reason: str
    is_limit: bool = True
    resets_at: int | None = None
    """Only when the backend said so."""
    is_doubt: bool = False
    """A fault, or a refusal that is not understood. Others go first, but it is no reason to give up or to pay."""


class Limit(msgspec.Struct, frozen=True, omit_defaults=True):
    windows: tuple[Window, ...] = ()
    reached: bool = False
    seen_at: float = 0.0
    label: str = ""
    """The backend's name for it, which is that of its model. For the credits, their balance."""
    models: frozenset[str] = frozenset()
    """Those that it was seen to govern."""
    cooldown: Cooldown | None = None
    reported: tuple[Window, ...] = ()
    """The windows as the usage route last gave them."""

    def open_windows(self, now: float) -> list[Window]:
        """Those that have not reset since they were seen."""
        return [w for w in self.windows if now < (w.reset_at or self.seen_at + 60 * (w.minutes or 60))]

    def used(self, now: float) -> float:
        """The percentage of its fullest window."""
        windows = self.open_windows(now)
        if self.reached and len(windows) == len(self.windows) and now < self.seen_at + _REACHED_FOR:
            return 100.0
        return max((window.used_percent for window in windows), default=0.0)

    def outlasts(self, report: "Limit", now: float) -> bool:
        """Whether it has a full window that the usage route's `report` neither confirms nor shows to have reset."""
        full = [window for window in self.open_windows(now) if window.used_percent >= 100]
        is_confirmed = any(window.used_percent >= 100 for window in report.windows)
        return not is_confirmed and not all(
            any(self._has_reset(old, new, now) for new in report.windows) for old in full
        )

    def _has_reset(self, full: Window, new: Window, now: float) -> bool:
        """A route that lags shows room too. So its own figure must have fallen, or its window must be a later one."""
        if full.minutes not in (None, new.minutes):
            return False
        last = next((window for window in self.reported if window.minutes == new.minutes), full)
        known_end = max(full.reset_at or 0, last.reset_at or 0)
        has_fallen = new.used_percent < last.used_percent and now < (last.reset_at or now + 1)
        return has_fallen or 0 < known_end < (new.reset_at or 0) - _CLOCK_SLACK

    def cooling(self, now: float) -> Cooldown | None:
        return self.cooldown if self.cooldown and now < self.cooldown.until else None

    def is_for(self, model: str) -> bool:
        return model in self.models or (bool(model and self.label) and _slug(model) == _slug(self.label))


class AccountState(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the pool has learned of an account."""

    limits: Mapping[str, Limit] = {}
    plan: str | None = None
    checked_at: float = 0.0
    """When any figures last came."""
    usage_at: float = 0.0
    """When the usage route last answered. It alone tells of every limit."""
    reset_credits: int | None = None
    routing: str = ""
    """Its workspace's routing override."""
    runs_on_credits: bool = False
    """It has no included quota."""
    plan_claims: Mapping[str, str] = {}
    """The plan, by the source that named it."""
    credit_claims: Mapping[str, bool] = {}
    """Whether it has credits, by the source that said so."""
    models: frozenset[str] = frozenset()
    """Those that it has served or listed."""

    @property
    def shows_credits(self) -> bool:
        """Whether any source says that it has credits."""
        return any(self.credit_claims.values()) or (CREDITS in self.limits and not self.limits[CREDITS].reached)

    @property
    def lacks_credits(self) -> bool:
        """Whether it is known to have none, so that a request past a full window is refused and not billed."""
        return CREDITS in self.limits and not self.shows_credits

    def governing(self, model: str) -> dict[str, Limit]:
        """A model that is metered on its own does not draw on the general windows."""
        own = {key: limit for key, limit in self.limits.items() if key != CREDITS and limit.is_for(model)}
        is_metered = any(limit.windows or limit.label for limit in own.values())
        shared = (ACCESS, SPEND) if is_metered else (ACCESS, SPEND, GENERAL)
        return {key: self.limits[key] for key in shared if key in self.limits} | own

    def with_quotas(self, quotas: Iterable[Quota], now: float, source: str = _RESPONSE) -> "AccountState":
        """A report that leaves out a limit, the credits or the plan does not say that they are gone."""
        state = self
        for quota in quotas:
            if quota.windows or quota.reached is not None:
                namesakes = (key for key, limit in state.limits.items() if limit.is_for(quota.label))
                key = quota.limit or next(namesakes, _slug(quota.label))
                label = quota.label or state.limit(key).label
                figures = {"windows": tuple(quota.windows), "reached": bool(quota.reached), "label": label}
                reported = {"reported": tuple(quota.windows)} if source == _ROUTE else {}
                state = state.amended(key, now, **figures, **reported)
                if key == GENERAL and quota.windows:
                    state = replace(state, runs_on_credits=False)
            elif source == _RESPONSE and quota.limit == GENERAL and quota.has_metered_credits:
                state = replace(state, runs_on_credits=state.runs_on_credits or not state.limit(GENERAL).windows)
            if quota.credits:
                state = state.amended(CREDITS, now, reached=not quota.has_credits, label=quota.credits.balance or "")
                state = replace(state, credit_claims=_with_claim(state.credit_claims, source, quota.has_credits))
            if quota.plan:
                state = replace(state, plan=quota.plan, plan_claims=_with_claim(state.plan_claims, source, quota.plan))
        return state if state == self else replace(state, checked_at=now)

    def with_active(self, key: str, model: str) -> "AccountState":
        """The backend named the limit that this model's request drew on."""
        limits = {
            other: limit
            if other == key or other.startswith(_OF_MODEL)
            else replace(limit, models=limit.models - {model})
            for other, limit in self.limits.items()
        }
        if key != GENERAL:
            limits[key] = replace(self.limit(key), models=self.limit(key).models | {model})
        return replace(self, limits=limits)

    def with_cooldown(self, key: str | None, model: str, cooldown: Cooldown, now: float) -> "AccountState":
        """Without a key, it holds for the model alone. Either way, it holds for the model."""
        state = self.amended(key, now, cooldown=cooldown) if key else self
        if key in state.governing(model):
            return state
        current = {k: limit for k, limit in state.limits.items() if not k.startswith(_OF_MODEL) or limit.cooling(now)}
        return replace(state, limits=current).amended(
            _OF_MODEL + model, now, cooldown=cooldown, models=frozenset({model})
        )

    def with_success(self, model: str, asked_at: float, was_probe: bool) -> "AccountState":
        """It served, so earlier refusals are over. If it was thought full, the figures were old."""
        lifted = {
            key: replace(limit, cooldown=None, windows=(), reached=False)
            if was_probe
            else replace(limit, cooldown=None)
            for key, limit in self.governing(model).items()
            if limit.seen_at <= asked_at
        }
        return replace(self, limits={**self.limits, **lifted}, models=self.models | {model})

    def with_usage(self, report: UsageReport, asked_at: float, now: float) -> "AccountState":
        """Take in the usage route's reply, which lifts what was known when it was asked for, unless money is at stake.

        Of a limit that it leaves out, only room is remembered: some replies do not list the reserve.
        """
        newer = {key: limit for key, limit in self.limits.items() if limit.seen_at > asked_at}
        kept = {
            key: replace(limit, cooldown=None)
            if key == CREDITS or (limit.used(now) < 100 and now < limit.seen_at + _ROOM_FOR)
            else Limit(models=limit.models)
            for key, limit in self.limits.items()
            if key not in (ACCESS, GENERAL, SPEND) and not key.startswith(_OF_MODEL)
        }
        # A seat whose credits have run out may get more at any time.
        is_seat = report.runs_on_credits if report.quotas[0].has_credits else self.runs_on_credits
        state = replace(self, limits=kept, runs_on_credits=is_seat).with_quotas(report.quotas, now, _ROUTE)
        still_full = {
            key: limit
            for key, limit in self.limits.items()
            if key != SPEND
            and not (state.lacks_credits or limit.cooling(now))
            and limit.outlasts(state.limit(key), now)
        }
        limits = dict(state.limits)
        for key, limit in (still_full | newer).items():
            limits[key] = replace(limit, reported=state.limit(key).reported or limit.reported)
        return replace(state, limits=limits, checked_at=now, usage_at=now, reset_credits=report.reset_credits)

    def without_cooldowns(self, *, only_doubts: bool = False) -> "AccountState":
        lifted = {
            key: replace(limit, cooldown=None)
            for key, limit in self.limits.items()
            if limit.cooldown and (limit.cooldown.is_doubt or not only_doubts)
        }
        return replace(self, limits={**self.limits, **lifted}) if lifted else self

    def limit(self, key: str) -> Limit:
        return self.limits.get(key, Limit())

    def amended(self, key: str, now: float, **fields: object) -> "AccountState":
        old = self.limit(key)
        new = replace(old, **fields)
        if key in self.limits and new == old and now - old.seen_at < _FRESH:
            return self
        return replace(self, limits={**self.limits, key: replace(new, seen_at=now)})


def _with_claim[T](claims: Mapping[str, T], source: str, claim: T) -> Mapping[str, T]:
    """A source that changes its word has news, which replaces what the other said before."""
    return {**claims, source: claim} if claims.get(source, claim) == claim else {source: claim}


def _slug(name: str) -> str:
    """A limit's label is its model's display name, which on some plans ends in "Preview"."""
    return name.lower().replace(" ", "-").removesuffix("-preview")

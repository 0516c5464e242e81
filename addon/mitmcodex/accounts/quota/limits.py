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
"""Seconds for which unchanged figures are not saved again."""
_REACHED_FOR = 600.0
_ROOM_FOR = 3600.0


class Cooldown(msgspec.Struct, frozen=True):
    """The backend refused a request, and the account sits out until `until` or a later report."""

    until: float
    reason: str
    is_limit: bool = True
    resets_at: int | None = None
    """When the limit resets, if the backend said so."""
    is_doubt: bool = False
    """The cause was a fault or an unknown refusal. Other accounts go first, but the pool neither gives up nor pays."""


class Limit(msgspec.Struct, frozen=True, omit_defaults=True):
    windows: tuple[Window, ...] = ()
    reached: bool = False
    seen_at: float = 0.0
    label: str = ""
    """The backend's name for the limit, which is that of its model. For the credits, their balance."""
    models: frozenset[str] = frozenset()
    """The models that this limit was seen to govern."""
    cooldown: Cooldown | None = None
    reported: tuple[Window, ...] = ()
    """The windows as the usage route last gave them."""

    def open_windows(self, now: float) -> list[Window]:
        """Return the windows that have not reset since they were seen."""
        return [window for window in self.windows if now < self._end_of(window)]

    def _end_of(self, window: Window) -> float:
        """A reset time that had passed when it was reported proves nothing: the reset is late, or our clock is fast."""
        if window.reset_at and window.reset_at > self.seen_at:
            return window.reset_at
        return self.seen_at + 60 * (window.minutes or 60)

    def used(self, now: float) -> float:
        """Return the used percentage of the fullest window, or 100 if the limit was lately reported as reached."""
        windows = self.open_windows(now)
        if self.reached and len(windows) == len(self.windows) and now < self.seen_at + _REACHED_FOR:
            return 100.0
        return max((window.used_percent for window in windows), default=0.0)

    def outlasts(self, report: "Limit", now: float) -> bool:
        """Whether this limit has a full window that the usage route's `report` neither confirms nor shows reset."""
        full = [window for window in self.open_windows(now) if window.used_percent >= 100]
        is_confirmed = any(window.used_percent >= 100 for window in report.windows)
        return not is_confirmed and not all(
            any(self._has_reset(old, new, now) for new in report.windows) for old in full
        )

    def _has_reset(self, full: Window, new: Window, now: float) -> bool:
        """Whether `new` shows that the `full` window has reset: the route's figure fell, or its window ends later.

        Room alone proves nothing, since a usage route that lags behind shows room too.
        """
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
    """When the usage route, the only source that lists every limit, last answered."""
    reset_credits: int | None = None
    routing: str = ""
    """The routing override of the account's workspace."""
    runs_on_credits: bool = False
    """The account has no included quota, so every turn spends credits."""
    plan_claims: Mapping[str, str] = {}
    """The plan, by the source that named it."""
    credit_claims: Mapping[str, bool] = {}
    """Whether the account has credits, by the source that said so."""
    models: frozenset[str] = frozenset()
    """The models that the account has served or listed."""
    unmeasured_at: float = 0.0
    """When a response used quota and brought no figures, or 0 once some have come. The windows may read too low."""
    added_at: float = 0.0
    """When the user last gave this name a login. A check from before then may have been of another account."""

    @property
    def shows_credits(self) -> bool:
        """Whether any source says that the account has credits."""
        return any(self.credit_claims.values()) or (CREDITS in self.limits and not self.limits[CREDITS].reached)

    @property
    def lacks_credits(self) -> bool:
        """Whether the account is known to have no credits, so that a request past a limit is refused, not billed."""
        return CREDITS in self.limits and not self.shows_credits

    def governing(self, model: str) -> dict[str, Limit]:
        """Return the limits that apply to the model. One with its own meter does not draw on the general windows."""
        own = {key: limit for key, limit in self.limits.items() if key != CREDITS and limit.is_for(model)}
        is_metered = any(limit.windows or limit.label for limit in own.values())
        shared = (ACCESS, SPEND) if is_metered else (ACCESS, SPEND, GENERAL)
        return {key: self.limits[key] for key in shared if key in self.limits} | own

    def with_quotas(self, quotas: Iterable[Quota], now: float, source: str = _RESPONSE) -> "AccountState":
        """Take in reported quotas. A limit, the credits or the plan that they leave out stays as it was."""
        state = self
        for quota in quotas:
            if quota.windows or quota.reached is not None:
                namesakes = (key for key, limit in state.limits.items() if limit.is_for(quota.label))
                key = quota.limit or next(namesakes, _slug(quota.label))
                label = quota.label or state.limit(key).label
                figures = {"windows": tuple(quota.windows), "reached": bool(quota.reached), "label": label}
                reported = {"reported": tuple(quota.windows)} if source == _ROUTE else {}
                state = replace(state.amended(key, now, **figures, **reported), unmeasured_at=0.0)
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
        """Note that the model draws on the limit `key`, as the backend said, and on no other metered limit."""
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
        """Put a cooldown on the limit `key`, and on the model itself if `key` is None or does not govern it."""
        state = self.amended(key, now, cooldown=cooldown) if key else self
        if key in state.governing(model):
            return state
        current = {k: limit for k, limit in state.limits.items() if not k.startswith(_OF_MODEL) or limit.cooling(now)}
        return replace(state, limits=current).amended(
            _OF_MODEL + model, now, cooldown=cooldown, models=frozenset({model})
        )

    def with_success(self, model: str, asked_at: float, was_probe: bool) -> "AccountState":
        """Lift the model's earlier cooldowns after a served request. After a probe, drop the stale figures too."""
        lifted = {
            key: replace(limit, cooldown=None, windows=(), reached=False)
            if was_probe
            else replace(limit, cooldown=None)
            for key, limit in self.governing(model).items()
            if limit.seen_at <= asked_at and (was_probe or limit.cooldown)
        }
        if not lifted and model in self.models:
            return self
        return replace(self, limits={**self.limits, **lifted}, models=self.models | {model})

    def with_usage(self, report: UsageReport, asked_at: float, now: float) -> "AccountState":
        """Replace what was known at `asked_at` by the usage route's reply, but keep a full window that could bill.

        A limit that the reply leaves out is kept only if it has room: some replies do not list the reserve.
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
        state = replace(self, limits=kept, runs_on_credits=is_seat, unmeasured_at=0.0)
        state = state.with_quotas(report.quotas, now, _ROUTE)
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

    def limit(self, key: str) -> Limit:
        return self.limits.get(key, Limit())

    def amended(self, key: str, now: float, **fields: object) -> "AccountState":
        old = self.limit(key)
        new = replace(old, **fields)
        if key in self.limits and new == old and now - old.seen_at < _FRESH:
            return self
        return replace(self, limits={**self.limits, key: replace(new, seen_at=now)})


def _with_claim[T](claims: Mapping[str, T], source: str, claim: T) -> Mapping[str, T]:
    """Record a source's claim. If the source has changed its claim, that is news, and the other source's is dropped."""
    return {**claims, source: claim} if claims.get(source, claim) == claim else {source: claim}


def _slug(name: str) -> str:
    """Turn a model's display name, which on some plans ends in "Preview", into the form of a model id."""
    return name.lower().replace(" ", "-").removesuffix("-preview")

"""An account, and what the pool has learned about it."""

from collections.abc import Mapping

import attrs

from mitmcodex.accounts.login import Login
from mitmcodex.protocol.quota import Quota, Window


@attrs.frozen
class Bench:
    """The backend refused the account, and it sits out until `until` or a recheck."""

    until: float
    reason: str
    is_limit: bool = True
    resets_at: int | None = None
    """Only when the backend said so."""
    by_refusal: bool = True
    """False when only the usage endpoint spoke, and a request might have been served from credits."""


@attrs.frozen
class Standing:
    quota: Quota | None = None
    checked_at: float = 0.0
    bench: Bench | None = None
    model_benches: Mapping[str, Bench] = attrs.field(factory=dict)


@attrs.frozen
class Account:
    name: str
    login: Login
    enabled: bool = True
    priority: int = 0
    """Higher goes first."""
    ceiling: float = 100.0
    """The percentage of any window at which the pool stops using the account."""
    allow_paid: bool = False
    dead: str | None = None
    """Why the login no longer works."""
    standing: Standing = Standing()

    @property
    def is_api_key(self) -> bool:
        return bool(self.login.api_key)

    @property
    def has_credits(self) -> bool:
        return self.standing.quota is not None and self.standing.quota.has_credits

    @property
    def could_overspend(self) -> bool:
        """Whether a request too many could eat into a reserve, or spend credits without leave."""
        lacks_credits = self.standing.quota is not None and self.standing.quota.credits and not self.has_credits
        return self.ceiling < 100 or not (self.allow_paid or lacks_credits)

    def windows(self, now: float) -> list[Window]:
        """The windows that are known and have not reset since."""
        known = self.standing.quota.windows if self.standing.quota else []
        checked_at = self.standing.checked_at
        return [w for w in known if now < (w.reset_at or checked_at + 60 * (w.minutes or 60))]

    def bench(self, now: float, model: str = "") -> Bench | None:
        benches = (self.standing.bench, self.standing.model_benches.get(model))
        return next((bench for bench in benches if bench and now < bench.until), None)

    @property
    def mending(self) -> str:
        """The command that brings a dead login back."""
        if self.is_api_key:
            return f"mitmcodex accounts add {self.name} --api-key-stdin"
        return f"mitmcodex accounts login {self.name}"


@attrs.frozen
class Pin:
    """A conversation's place in the pool."""

    account: str
    used_at: float
    moved: bool = False
    refused: Mapping[str, frozenset[str]] = attrs.field(factory=dict)
    """For each account, the reasoning items that it cannot read."""

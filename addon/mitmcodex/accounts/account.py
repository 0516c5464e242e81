"""An account, and what the pool has learned about it."""

from collections.abc import Mapping

import attrs
import msgspec

from mitmcodex.accounts.login import Login
from mitmcodex.protocol.quota import Quota, Window


@attrs.frozen
class Cooldown:
    """The backend refused the account, and it sits out until `until` or a recheck."""

    until: float
    reason: str
    is_limit: bool = True
    resets_at: int | None = None
    """Only when the backend said so."""
    by_refusal: bool = True
    """False when only the usage endpoint spoke, and a request might have been served from credits."""


class AccountState(msgspec.Struct, frozen=True):
    """What the pool has learned of an account. `name` is a field's name in the store."""

    quota: Quota | None = None
    checked_at: float = 0.0
    cooldown: Cooldown | None = msgspec.field(default=None, name="bench")
    model_cooldowns: Mapping[str, Cooldown] = msgspec.field(default_factory=dict, name="model_benches")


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
    state: AccountState = attrs.field(factory=AccountState)

    @property
    def is_api_key(self) -> bool:
        return bool(self.login.api_key)

    @property
    def has_credits(self) -> bool:
        return self.state.quota is not None and self.state.quota.has_credits

    @property
    def could_overspend(self) -> bool:
        """Whether a request too many could eat into a reserve, or spend credits without leave."""
        lacks_credits = self.state.quota is not None and self.state.quota.credits and not self.has_credits
        return self.ceiling < 100 or not (self.allow_paid or lacks_credits)

    def windows(self, now: float) -> list[Window]:
        """The windows that are known and have not reset since."""
        known = self.state.quota.windows if self.state.quota else []
        checked_at = self.state.checked_at
        return [w for w in known if now < (w.reset_at or checked_at + 60 * (w.minutes or 60))]

    def cooldown(self, now: float, model: str = "") -> Cooldown | None:
        cooldowns = (self.state.cooldown, self.state.model_cooldowns.get(model))
        return next((cooldown for cooldown in cooldowns if cooldown and now < cooldown.until), None)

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

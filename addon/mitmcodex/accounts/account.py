"""An account, and a conversation's place in the pool."""

from collections.abc import Mapping

import attrs

from mitmcodex.accounts.login import Login
from mitmcodex.accounts.quota.limits import CREDITS, AccountState, Cooldown
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.quota import Window, is_usage_based


@attrs.frozen
class Account:
    name: str
    login: Login
    enabled: bool = True
    priority: int = 0
    """Higher goes first."""
    ceiling: float = 100.0
    """The percentage of any limit at which the pool stops using the account."""
    allow_paid: bool = False
    dead: str | None = None
    """Why it needs a new login."""
    state: AccountState = attrs.field(factory=AccountState)
    folders: tuple[str, ...] = ()
    """Those that it is bound to, as real paths."""
    folder_ids: Mapping[str, str] = attrs.field(factory=dict)
    """What the file system called each of them when it was bound. A rename keeps that."""
    serves_until: float = 0.0
    """The access token of a dead login works until it expires or is refused."""

    def is_locked_out(self, now: float) -> bool:
        return bool(self.dead) and now >= self.serves_until

    @property
    def is_api_key(self) -> bool:
        return bool(self.login.api_key)

    @property
    def always_pays(self) -> bool:
        plans = (self.login.plan, self.state.plan or "", *self.state.plan_claims.values())
        return self.state.runs_on_credits or self.is_api_key or any(map(is_usage_based, plans))

    @property
    def has_credits(self) -> bool:
        return CREDITS in self.state.limits and not self.state.limits[CREDITS].reached

    @property
    def could_overspend(self) -> bool:
        """Whether a request too many could eat into a reserve, or spend credits without leave."""
        return self.ceiling < 100 or not (self.allow_paid or self.state.lacks_credits)

    def used(self, now: float, model: str = "") -> float:
        """The percentage of the fullest limit on this model."""
        return max((limit.used(now) for limit in self.state.governing(model).values()), default=0.0)

    def windows(self, now: float, model: str = "") -> list[Window]:
        return [window for limit in self.state.governing(model).values() for window in limit.open_windows(now)]

    def cooldown(self, now: float, model: str = "") -> Cooldown | None:
        """The gravest, if there are several."""
        cooldowns = filter(None, (limit.cooling(now) for limit in self.state.governing(model).values()))
        return min(cooldowns, key=lambda cooldown: cooldown.is_doubt, default=None)

    def without_cooldowns(self, *, only_doubts: bool = False) -> "Account":
        state = self.state.without_cooldowns(only_doubts=only_doubts)
        return self if state is self.state else attrs.evolve(self, state=state)

    def credentials(self, login: Login) -> Credentials:
        """`login` is its own, or what a refresh has made of it."""
        routing = {"x-openai-account-routing-override": self.state.routing} if self.state.routing else {}
        return Credentials(login.headers | routing, is_api_key=self.is_api_key, account=self.name)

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
    folders: frozenset[str] = frozenset()
    """Every folder that it has worked in since any account was bound."""
    model: str = ""
    """That of its main thread."""
    makers: Mapping[str, frozenset[str]] = attrs.field(factory=dict)
    """For each account that it has left, the reasoning items made there. Any other is from `account`."""

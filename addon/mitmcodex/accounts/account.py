"""An account of the pool, and the pin that keeps a conversation on one."""

from collections.abc import Mapping
from functools import cached_property

import attrs
from msgspec.structs import replace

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
    """An account with a higher priority is tried first."""
    ceiling: float = 100.0
    """The percentage of any limit at which the pool stops using the account."""
    allow_paid: bool = False
    dead: str | None = None
    """Why the account needs a new login, or None if it does not."""
    state: AccountState = attrs.field(factory=AccountState)
    folders: tuple[str, ...] = ()
    """The real paths of the folders that the account is bound to."""
    folder_ids: Mapping[str, str] = attrs.field(factory=dict)
    """Each folder's device and inode when it was bound, by which a renamed folder is recognised."""
    serves_until: float = 0.0
    """When a dead login's access token expires. It serves until then, unless the backend refuses it."""

    def is_locked_out(self, now: float) -> bool:
        return bool(self.dead) and now >= self.serves_until

    @property
    def is_api_key(self) -> bool:
        return bool(self.login.api_key)

    @cached_property
    def always_pays(self) -> bool:
        plans = (self.login.plan, self.state.plan or "", *self.state.plan_claims.values())
        return self.state.runs_on_credits or self.is_api_key or any(map(is_usage_based, plans))

    @property
    def has_credits(self) -> bool:
        return CREDITS in self.state.limits and not self.state.limits[CREDITS].reached

    @property
    def could_overspend(self) -> bool:
        """Whether one request too many could pass the user's ceiling, or spend credits without `--allow-paid`."""
        return self.ceiling < 100 or not (self.allow_paid or self.state.lacks_credits)

    def used(self, now: float, model: str = "") -> float:
        """Return the used percentage of the fullest limit that applies to the model."""
        return max((limit.used(now) for limit in self.state.governing(model).values()), default=0.0)

    def windows(self, now: float, model: str = "") -> list[Window]:
        return [window for limit in self.state.governing(model).values() for window in limit.open_windows(now)]

    def cooldown(self, now: float, model: str = "") -> Cooldown | None:
        """Return the running cooldown for the model. A certain one goes before one that is only a doubt."""
        if not self._has_cooldowns:
            return None
        cooldowns = filter(None, (limit.cooling(now) for limit in self.state.governing(model).values()))
        return min(cooldowns, key=lambda cooldown: cooldown.is_doubt, default=None)

    @cached_property
    def _has_cooldowns(self) -> bool:
        return any(limit.cooldown for limit in self.state.limits.values())

    def undoubted(self) -> "Account":
        """Return the account without the cooldowns that are only doubts."""
        return self.without_cooldowns(only_doubts=True)

    def without_cooldowns(self, *, only_doubts: bool = False) -> "Account":
        if not self._has_cooldowns:
            return self
        lifted = {
            key: replace(limit, cooldown=None)
            for key, limit in self.state.limits.items()
            if limit.cooldown and (limit.cooldown.is_doubt or not only_doubts)
        }
        return attrs.evolve(self, state=replace(self.state, limits={**self.state.limits, **lifted})) if lifted else self

    def credentials(self, login: Login) -> Credentials:
        """Build the request credentials from `login`, which is the account's own or a refreshed one."""
        return self._own_credentials if login is self.login else self._credentials(login)

    @cached_property
    def _own_credentials(self) -> Credentials:
        return self._credentials(self.login)

    def _credentials(self, login: Login) -> Credentials:
        routing = {"x-openai-account-routing-override": self.state.routing} if self.state.routing else {}
        return Credentials(login.headers | routing, is_api_key=self.is_api_key, account=self.name)

    @property
    def login_command(self) -> str:
        """The command that gives a dead account a new login."""
        if self.is_api_key:
            return f"mitmcodex accounts add {self.name} --api-key-stdin"
        return f"mitmcodex accounts login {self.name}"


@attrs.frozen
class Pin:
    """The account that a conversation stays on, and what is remembered of the conversation."""

    account: str
    used_at: float
    moved: bool = False
    refused: Mapping[str, frozenset[str]] = attrs.field(factory=dict)
    """For each account, the reasoning items that it cannot read."""
    folders: frozenset[str] = frozenset()
    """Every folder that the conversation has worked in since any account was bound."""
    model: str = ""
    """The model of the conversation's main thread."""
    makers: Mapping[str, frozenset[str]] = attrs.field(factory=dict)
    """For each account that the conversation has left, the reasoning items made there. Others are from `account`."""

"""Keep each account's quota up to date: from responses, from refusals and from the usage endpoint."""

import asyncio
import time
from collections.abc import Iterable

import attrs
from msgspec.structs import replace

from mitmcodex.accounts import choosing, refusals
from mitmcodex.accounts.account import Account, AccountState, Cooldown
from mitmcodex.accounts.choosing import Availability
from mitmcodex.accounts.refresh import DeadLogin, RefreshFailed
from mitmcodex.accounts.store_cache import StoreCache
from mitmcodex.accounts.tokens import Tokens
from mitmcodex.pipeline.interfaces import Send
from mitmcodex.protocol import errors, events, routes
from mitmcodex.protocol.answer import Download
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.jsontext import as_object, peek
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.quota import GENERAL, Quota
from mitmcodex.protocol.request import Request

RECHECK_INTERVAL = 300.0
_CHECK_TIMEOUT = 10.0
_USAGE = Request(routes.Route("GET", f"/backend-api/{routes.USAGE}"), {"user-agent": "mitmcodex"}, opaque=b"")


@attrs.define
class QuotaTracker:
    store: StoreCache
    tokens: Tokens
    fetch: Send[Download]
    _checks: dict[str, asyncio.Task[bool]] = attrs.field(factory=dict)
    _last_noted: dict[str, tuple[Quota, float]] = attrs.field(factory=dict)
    _asked_at: dict[str, float] = attrs.field(factory=dict)

    def note_quota(self, name: str, quota: Quota | None) -> None:
        if quota is None or quota.limit != GENERAL or not quota.windows:
            return
        account, now = self.store.get(name), time.time()
        if account and self._last_noted.get(name) == (quota, account.state.checked_at):
            if now - account.state.checked_at < 60:
                return  # not worth a write
        self._last_noted[name] = quota, now
        self.store.amend(name, lambda known: replace(known, quota=_merged(known, quota), checked_at=now))

    def note_events(self, name: str, batch: Iterable[Event]) -> None:
        for event in batch:
            if event.type == events.RATE_LIMITS:
                self.note_quota(name, Quota.from_event(event))

    def note_success(self, name: str, model: str) -> None:
        """Only a probe reaches an account that is cooling down, so its success lifts the cooldown."""

        def change(state: AccountState) -> AccountState:
            self._last_noted.pop(name, None)
            others = {key: cooldown for key, cooldown in state.model_cooldowns.items() if key != model}
            quota = state.quota and attrs.evolve(state.quota, primary=None, secondary=None)
            return replace(state, quota=quota, cooldown=None, model_cooldowns=others)

        self.store.amend(name, change)

    def note_refusal(self, name: str, model: str, failure: Failure, is_turn: bool = True) -> bool:
        """Cool the account down if the refusal is about it, and say whether it was."""
        earned = refusals.cooldown_for(failure, time.time())
        if earned:
            cooldown, model_only = earned
            model_only |= not (is_turn or failure.is_a(errors.USAGE_LIMIT))  # a plan may lack images, and have Codex
            self.note_quota(name, Quota.from_headers(failure.headers))
            self.cool_down(name, cooldown, model if model_only else None)
        return earned is not None

    def cool_down(self, name: str, cooldown: Cooldown, model: str | None = None) -> None:
        now = self._asked_at[name] = time.time()

        def change(state: AccountState) -> AccountState:
            if model is None:
                return replace(state, cooldown=cooldown)
            current = {key: old for key, old in state.model_cooldowns.items() if now < old.until}
            return replace(state, model_cooldowns=current | {model: cooldown})

        self.store.amend(name, change)

    def note_usage(self, name: str, body: bytes) -> bool:
        """Take in the usage endpoint's reply, and say whether it had anything to tell."""
        usage, now = peek(body), time.time()
        limit = as_object(usage.get("rate_limit"))
        if not limit:
            return False
        quota = Quota.from_usage(usage, now)
        reached = limit.get("allowed") is False or limit.get("limit_reached") is True
        account = self.store.get(name)
        pays = bool(account and account.allow_paid and quota.has_credits and not _credits_are_capped(usage))
        if limit.get("limit_reached") is False and not reached and not quota.has_credits:
            quota = quota.just_under_full()  # the endpoint rounds up

        def change(state: AccountState) -> AccountState:
            cooldown = state.cooldown if state.cooldown and now < state.cooldown.until else None
            if reached and not pays:
                cooldown = cooldown or Cooldown(now + 2 * RECHECK_INTERVAL, refusals.USAGE_LIMIT, by_refusal=False)
            elif cooldown and cooldown.is_limit:
                cooldown = None
            return replace(state, quota=_merged(state, quota), checked_at=now, cooldown=cooldown)

        self.store.amend(name, change)
        return True

    def due(self, accounts: list[Account], now: float) -> list[Account]:
        """Those whose figures are old and matter. A lone account that can only run out needs none."""
        return [
            account
            for account in accounts
            if now - max(account.state.checked_at, self._asked_at.get(account.name, 0)) > RECHECK_INTERVAL
            and not account.is_api_key
            and (state := choosing.availability_of(account, now)) in choosing.USABLE + choosing.LIMITED
            and (len(accounts) > 1 or account.could_overspend or state is not Availability.READY)
        ]

    def check(self, accounts: Iterable[Account]) -> dict[str, asyncio.Task[bool]]:
        """Ask the usage endpoint in the background. Each task says whether it learned anything."""
        started = {a.name: self.running_check(a.name) or asyncio.create_task(self._check(a)) for a in accounts}
        self._checks |= started
        return started

    def running_check(self, name: str) -> asyncio.Task[bool] | None:
        task = self._checks.get(name)
        return task if task and not task.done() else None

    async def _check(self, account: Account) -> bool:
        if account.is_api_key:
            return False
        self._asked_at[account.name] = time.time()
        try:
            async with asyncio.timeout(_CHECK_TIMEOUT):
                login = await self.tokens.current(account)
                download = await self.fetch(_USAGE, login.credentials(account.name))
                body = await download.read(MB)
        except (Failure, DeadLogin, RefreshFailed, TimeoutError):
            return False
        return download.status == 200 and self.note_usage(account.name, body)


def _merged(state: AccountState, quota: Quota) -> Quota:
    """A report that leaves out the credits or the plan does not say that they are gone."""
    known = state.quota or Quota()
    return attrs.evolve(quota, credits=quota.credits or known.credits, plan=quota.plan or known.plan)


def _credits_are_capped(usage: dict[str, object]) -> bool:
    over = as_object(usage.get("credits")).get("overage_limit_reached")
    return bool(over or as_object(usage.get("spend_control")).get("reached"))

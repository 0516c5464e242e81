"""Keep each account's limits up to date: from responses, from refusals and from the usage route."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable

import attrs
from msgspec.structs import replace

from mitmcodex.accounts import choosing
from mitmcodex.accounts.account import Account
from mitmcodex.accounts.choosing import Availability
from mitmcodex.accounts.quota import refusals
from mitmcodex.accounts.quota.limits import ACCESS, AccountState
from mitmcodex.accounts.quota.refusals import Kind
from mitmcodex.accounts.refresh import DeadLogin, RefreshFailed
from mitmcodex.accounts.store_cache import StoreCache
from mitmcodex.accounts.tokens import Tokens
from mitmcodex.pipeline.answer import Answer, Download
from mitmcodex.pipeline.interfaces import Send
from mitmcodex.protocol import events, routes, workspaces
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.jsontext import peek
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.quota import GENERAL, Quota, UsageReport, active_limit, named_limit
from mitmcodex.protocol.request import Request

RECHECK_INTERVAL = 300.0
CHECK_TIMEOUT = 10.0
_HEADERS = {"user-agent": "mitmcodex", "x-openai-codex-luna-reserve": "1"}  # the second asks for the reserve's limit
_USAGE, _WORKSPACES = (
    Request(routes.Route("GET", f"/backend-api/{name}"), _HEADERS, opaque=b"")
    for name in (routes.USAGE, workspaces.ROUTE)
)

type Check = asyncio.Task[str | None]
"""A running request to the usage route. Its result is why it failed, or None if it brought figures."""


@attrs.define
class QuotaTracker:
    store: StoreCache
    tokens: Tokens
    on_measured: Callable[[Account, Account, str], None]
    """Gets an account before and after the check that tells what its answers without figures have used."""
    fetch: Send[Download] = attrs.field(init=False)
    _checks: dict[str, Check] = attrs.field(factory=dict)
    _asked_at: dict[str, float] = attrs.field(factory=dict)
    _routed_at: dict[str, float] = attrs.field(factory=dict)

    def note_success(self, name: str, model: str, headers: Headers, asked_at: float, was_probe: bool) -> None:
        self.store.amend(name, lambda s: _with_headers(s.with_success(model, asked_at, was_probe), model, headers))

    def follow(self, account: Account, answer: Answer) -> None:
        """Note the figures in an answer's events: those of its opening now, and the others as they are read.

        If it opens with none, and the account could overspend, the next turn asks for them unless they come meanwhile.
        """
        opening, edit = answer.opening, answer.edit

        def noting(batch: list[Event]) -> list[Event]:
            if batch is not opening:
                self._note_quotas(account.name, _quotas_in(batch))
            return edit(batch)

        answer.edit = noting
        self._note_quotas(account.name, quotas := _quotas_in(opening))
        if account.could_overspend and account.state.limit(GENERAL).windows and not Quota.all_in(answer.headers):
            if not any(quota.windows for quota in quotas):
                self.store.amend(account.name, lambda state: replace(state, unmeasured_at=time.time()))

    def note_figures(self, name: str, model: str, headers: Headers) -> None:
        self.store.amend(name, lambda state: _with_headers(state, model, headers))

    def note_models(self, name: str, models: Iterable[str]) -> None:
        self.store.amend(name, lambda state: replace(state, models=state.models.union(models)))

    def cool_down(self, name: str, model: str, failure: Failure, is_live_turn: bool = True) -> None:
        """Make the account sit out after a refusal, on the limit that was hit or else altogether.

        Unless it names a limit, a sibling call's refusal holds for its route alone, and a resend's for its model.
        """
        now = self._asked_at[name] = time.time()
        kind, headers = refusals.classify(failure), failure.headers

        def change(state: AccountState) -> AccountState:
            if kind is Kind.LIMIT:
                key = active_limit(headers, state.limits) or GENERAL
                is_wide = is_live_turn or key != GENERAL or named_limit(headers) in ("", GENERAL)
            else:
                key, is_wide = ACCESS, is_live_turn and kind is not Kind.MODEL and failure.status not in (400, 404)
            return state.with_cooldown(key if is_wide else None, model, refusals.cooldown_for(failure, now), now)

        self.store.amend(name, change)

    def note_usage(self, name: str, body: bytes, asked_at: float) -> bool:
        """Take in the usage route's reply, and say whether it had anything to tell."""
        now = time.time()
        if report := UsageReport.read(peek(body), now):
            before = self.store.get(name)
            self.store.amend(name, lambda state: state.with_usage(report, asked_at, now))
            if before and before.state.unmeasured_at and (after := self.store.get(name)):
                self.on_measured(before, after, "")
        return report is not None

    def due(self, accounts: list[Account], now: float) -> list[Account]:
        """Return the accounts whose figures are old enough to check. A lone one that can only run out is skipped."""
        return [
            account
            for account in accounts
            if now - self._last_checked(account) > RECHECK_INTERVAL
            and not account.is_api_key
            and account.enabled
            and not account.is_locked_out(now)
            and (
                len(accounts) > 1
                or account.could_overspend
                or account.login.is_managed
                or choosing.availability_of(account, now) is not Availability.READY
            )
        ]

    def check(self, accounts: Iterable[Account]) -> dict[str, Check]:
        """Start asking the usage route about each account, in the background. API keys have no such route."""
        started = {
            account.name: self.running_check(account.name) or asyncio.create_task(self._check(account))
            for account in accounts
            if not account.is_api_key
        }
        self._checks |= started
        return started

    def running_check(self, name: str) -> Check | None:
        task = self._checks.get(name)
        return task if task and not task.done() else None

    def _note_quotas(self, name: str, quotas: list[Quota]) -> None:
        if quotas:
            self.store.amend(name, lambda state: state.with_quotas(quotas, time.time()))

    def _lacks_routing(self, account: Account) -> bool:
        return account.login.is_managed and self._routed_at.get(account.name, -1) < account.state.added_at

    def _last_checked(self, account: Account) -> float:
        """Return when the account was last checked, or 0 if a new login or an answer with no figures has come since.

        Another process's check counts only once this one has fetched the workspace's routing.
        """
        answered_at = 0.0 if self._lacks_routing(account) else account.state.usage_at
        latest = max(answered_at, self._asked_at.get(account.name, 0))
        return latest if latest >= max(account.state.added_at, account.state.unmeasured_at) else 0.0

    async def _check(self, account: Account) -> str | None:
        asked_at = self._asked_at[account.name] = time.time()
        try:
            async with asyncio.timeout(CHECK_TIMEOUT):
                if self._lacks_routing(account):
                    account = await self._with_routing(account)
                status, body = await self._get(account, _USAGE)
        except (Failure, DeadLogin, RefreshFailed, TimeoutError) as error:
            return str(error) or "no answer came in time"
        if status == 200 and self.note_usage(account.name, body, asked_at):
            return None
        return f"the usage route answered {status}, with no figures"

    async def _with_routing(self, account: Account) -> Account:
        """Fetch and save the workspace's routing override. A failure is ignored, so that the usage check goes on."""
        with contextlib.suppress(Failure, TimeoutError):
            async with asyncio.timeout(CHECK_TIMEOUT / 2):
                status, body = await self._get(account, _WORKSPACES)
            if status == 200:
                self._routed_at[account.name] = time.time()
                routing = workspaces.routing_of(body, account.login.workspace)
                self.store.amend(account.name, lambda state: replace(state, routing=routing))
        return self.store.get(account.name) or account

    async def _get(self, account: Account, request: Request) -> tuple[int, bytes]:
        download = await self.tokens.fetch(account, request, self.fetch)
        return download.status, await download.read(MB)


def _quotas_in(batch: Iterable[Event]) -> list[Quota]:
    return [quota for event in batch if event.type == events.RATE_LIMITS for quota in Quota.all_in_event(event)]


def _with_headers(state: AccountState, model: str, headers: Headers) -> AccountState:
    active = active_limit(headers, state.limits)
    state = state.with_quotas(Quota.all_in(headers, active) or [Quota.without_windows(headers)], time.time())
    return state.with_active(active, model) if active else state

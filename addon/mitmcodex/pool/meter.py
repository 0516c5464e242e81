"""Keep each account's quota up to date: from responses, from refusals and from the usage endpoint."""

import asyncio
import time
from collections.abc import Iterable

import attrs

from mitmcodex.pool import choosing, refusals
from mitmcodex.pool.account import Account, Bench, Standing
from mitmcodex.pool.choosing import State
from mitmcodex.pool.ledger import Ledger
from mitmcodex.pool.refresh import DeadLogin, RefreshFailed
from mitmcodex.pool.retry import Send
from mitmcodex.pool.tokens import Tokens
from mitmcodex.protocol import routes
from mitmcodex.protocol.answer import Download
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.jsontext import as_object, peek
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.quota import GENERAL, Quota
from mitmcodex.protocol.request import Request

RECHECK_INTERVAL = 300.0
_CHECK_TIMEOUT = 10.0
_USAGE = Request(routes.Route("GET", f"/backend-api/{routes.USAGE}"), {"user-agent": "mitmcodex"}, opaque=b"")


@attrs.define
class Meter:
    ledger: Ledger
    tokens: Tokens
    fetch: Send[Download]
    _checks: dict[str, asyncio.Task[bool]] = attrs.field(factory=dict)
    _asked_at: dict[str, float] = attrs.field(factory=dict)

    def note_quota(self, name: str, quota: Quota | None) -> None:
        if quota is None or quota.limit != GENERAL or not quota.windows:
            return
        now = time.time()

        def change(standing: Standing) -> Standing:
            known = standing.quota or Quota()
            merged = attrs.evolve(quota, credits=quota.credits or known.credits, plan=quota.plan or known.plan)
            if merged == known and now - standing.checked_at < 60:
                return standing  # not worth a write
            return attrs.evolve(standing, quota=merged, checked_at=now)

        self.ledger.amend(name, change)

    def note_success(self, name: str, model: str) -> None:
        """Only a probe reaches a benched account, so its success lifts the bench."""

        def change(standing: Standing) -> Standing:
            others = {key: bench for key, bench in standing.model_benches.items() if key != model}
            quota = standing.quota and attrs.evolve(standing.quota, primary=None, secondary=None)
            return attrs.evolve(standing, quota=quota, bench=None, model_benches=others)

        self.ledger.amend(name, change)

    def note_refusal(self, name: str, model: str, failure: Failure) -> bool:
        """Bench the account if the refusal is about it, and say whether it was."""
        earned = refusals.bench_for(failure, time.time())
        if earned:
            bench, model_only = earned
            self.note_quota(name, Quota.from_headers(failure.headers))
            self.bench(name, bench, model if model_only else None)
        return earned is not None

    def bench(self, name: str, bench: Bench, model: str | None = None) -> None:
        now = self._asked_at[name] = time.time()

        def change(standing: Standing) -> Standing:
            if model is None:
                return attrs.evolve(standing, bench=bench)
            current = {key: old for key, old in standing.model_benches.items() if now < old.until}
            return attrs.evolve(standing, model_benches=current | {model: bench})

        self.ledger.amend(name, change)

    def note_usage(self, name: str, body: bytes) -> bool:
        """Take in the usage endpoint's reply, and say whether it had anything to tell."""
        usage, now = peek(body), time.time()
        limit = as_object(usage.get("rate_limit"))
        if not limit:
            return False
        quota = Quota.from_usage(usage, now)
        blocked = limit.get("allowed") is False or (limit.get("limit_reached") is True and not quota.has_credits)

        def change(standing: Standing) -> Standing:
            bench = standing.bench if standing.bench and now < standing.bench.until else None
            if blocked:
                bench = bench or Bench(now + RECHECK_INTERVAL, "usage limit")
            elif bench and bench.is_limit:
                bench = None
            return attrs.evolve(standing, quota=quota, checked_at=now, bench=bench)

        self.ledger.amend(name, change)
        return True

    def due(self, accounts: list[Account], now: float) -> list[Account]:
        """Those whose figures are old and matter. A lone account with room has nothing to be compared with."""
        return [
            account
            for account in accounts
            if now - max(account.standing.checked_at, self._asked_at.get(account.name, 0)) > RECHECK_INTERVAL
            and not account.is_api_key
            and (state := choosing.state_of(account, now)) in choosing.USABLE + choosing.LIMITED
            and (len(accounts) > 1 or account.ceiling < 100 or state is not State.READY)
        ]

    def check(self, accounts: Iterable[Account]) -> dict[str, asyncio.Task[bool]]:
        """Ask the usage endpoint in the background. Each task says whether it learned anything."""
        self._checks = {name: task for name, task in self._checks.items() if not task.done()}
        started = {a.name: self._checks.get(a.name) or asyncio.create_task(self._check(a)) for a in accounts}
        self._checks |= started
        return started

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

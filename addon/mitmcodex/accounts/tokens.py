"""Fresh credentials for an account, with at most one refresh under way."""

import asyncio
import contextlib
import logging
import time
from concurrent.futures import ThreadPoolExecutor

import attrs

from mitmcodex.accounts.account import Account
from mitmcodex.accounts.login import Login
from mitmcodex.accounts.refresh import DeadLogin, Refresher, RefreshFailed

logger = logging.getLogger(__name__)

REFRESH_AHEAD = 300.0
_PATIENCE = 3.0
_PAUSE_AFTER_FAILURE = 30.0
# Not the loop's own pool, where a refresh could queue behind slow plugins.
_threads = ThreadPoolExecutor(thread_name_prefix="mitmcodex-refresh")


@attrs.define
class Tokens:
    """`current` and `after` raise `DeadLogin` or `RefreshFailed`."""

    refresher: Refresher
    _under_way: dict[tuple[str, str], asyncio.Future[Login]] = attrs.field(factory=dict, repr=False)
    _futile_until: dict[tuple[str, str], float] = attrs.field(factory=dict)
    _paused_until: dict[str, float] = attrs.field(factory=dict)

    async def current(self, account: Account) -> Login:
        login = account.login
        if not login.has_expired(within=REFRESH_AHEAD):
            return login
        if login.has_expired():
            return await self.after(account, login, reason="proactive_expiry")
        if time.monotonic() >= self._paused_until.get(account.name, 0):
            with contextlib.suppress(RefreshFailed, TimeoutError):  # the old token still works
                async with asyncio.timeout(_PATIENCE):
                    return await self.after(account, login, reason="proactive_expiry")
        return login

    def note_futile(self, account: Account, route: str) -> None:
        """The route refused a token that was brand new, so another refresh would only risk the login."""
        self._futile_until[account.name, route] = time.monotonic() + REFRESH_AHEAD

    def is_futile(self, account: Account, route: str) -> bool:
        return time.monotonic() < self._futile_until.get((account.name, route), 0)

    async def after(self, account: Account, stale: Login, reason: str = "") -> Login:
        key = (account.name, stale.bearer)
        if key not in self._under_way:
            loop = asyncio.get_running_loop()
            self._under_way[key] = loop.run_in_executor(_threads, self.refresher.renew, account.name, stale, reason)
            self._under_way[key].add_done_callback(lambda _: self._finished(account, key))
        under_way = self._under_way[key]
        await asyncio.wait([under_way])  # unlike a plain await, this does not cancel it with the turn
        return under_way.result()

    def _finished(self, account: Account, key: tuple[str, str]) -> None:
        error = self._under_way.pop(key).exception()
        if isinstance(error, DeadLogin):
            logger.warning(f"The login of {account.name} is dead ({error}). Run: {account.mending}")
        elif error:
            self._paused_until[account.name] = time.monotonic() + _PAUSE_AFTER_FAILURE
            logger.warning(f"Could not refresh {account.name}: {error}.")

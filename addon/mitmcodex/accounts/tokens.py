"""Fresh credentials for an account, with at most one refresh under way."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

import attrs

from mitmcodex.accounts import retry
from mitmcodex.accounts.account import Account
from mitmcodex.accounts.login import Login
from mitmcodex.accounts.quota import refusals
from mitmcodex.accounts.refresh import DeadLogin, Refresher, RefreshFailed, TokenServerBusy, TokenServerUnreachable
from mitmcodex.pipeline.answer import Download
from mitmcodex.pipeline.interfaces import Send
from mitmcodex.protocol import errors
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.request import Request

logger = logging.getLogger(__name__)

REFRESH_AHEAD = 300.0
_PATIENCE = 3.0
_PAUSE_AFTER_FAILURE = 30.0
_REDIAL = 1.0
# Not the loop's own pool, where a refresh could queue behind slow plugins.
_threads = ThreadPoolExecutor(thread_name_prefix="mitmcodex-refresh")


@attrs.define
class Tokens:
    """Makes requests with fresh tokens. Its methods raise `DeadLogin` and `RefreshFailed`, besides `Failure`."""

    notify: Callable[[str], None]
    refresher: Refresher = attrs.field(init=False)
    reconnect: float = 0.0
    """How long to keep dialling a token server that cannot be reached."""
    _under_way: dict[tuple[str, str], asyncio.Future[Login]] = attrs.field(factory=dict, repr=False)
    _futile_until: dict[tuple[str, str], float] = attrs.field(factory=dict)
    _paused_until: dict[str, float] = attrs.field(factory=dict)
    _reported_dead: set[tuple[str, str]] = attrs.field(factory=set, repr=False)

    async def authorized[T](self, account: Account, route: str, use: Callable[[Credentials], Awaitable[T]]) -> T:
        """Call `use` with the account's credentials. After a 401, refresh the token and call it once more."""
        login, key = await self._current(account), (account.name, route)
        try:
            return await use(account.credentials(login))
        except Failure as failure:
            is_futile = time.monotonic() < self._futile_until.get(key, 0)
            if account.is_api_key or is_futile or not refusals.blames_token(failure):
                raise
        try:
            return await use(account.credentials(await self._after(account, login)))
        except Failure as failure:
            if failure.status == 401:  # the token was brand new, so another refresh would only risk the login
                self._futile_until[key] = time.monotonic() + REFRESH_AHEAD
            raise

    async def fetch(self, account: Account, request: Request, send: Send[Download]) -> Download:
        """Call a sibling route as `authorized` does, but return a final 401 as a response and do not raise it."""

        async def use(credentials: Credentials) -> Download:
            download = await send(request, credentials)
            if download.status == 401:
                raise await download.failure()
            return download

        try:
            return await self.authorized(account, request.route.name, use)
        except Failure as failure:
            if failure.status != 401:
                raise
            return Download.of(401, failure.http_headers, failure.as_body())

    def report_dead(self, account: Account, reason: str) -> None:
        """Tell the user that the account needs a new login, once for each login."""
        if (key := (account.name, account.login.bearer)) not in self._reported_dead:
            self._reported_dead.add(key)
            self.notify(f"The login of {account.name} is dead ({reason}). Run: {account.login_command}")

    async def _current(self, account: Account) -> Login:
        login = account.login
        if not login.has_expired(within=0 if account.dead else REFRESH_AHEAD):
            return login
        if login.has_expired():
            return await self._after(account, login, reason="proactive_expiry")
        if time.monotonic() >= self._paused_until.get(account.name, 0):
            with contextlib.suppress(DeadLogin, RefreshFailed, TimeoutError):  # the old token still works
                async with asyncio.timeout(_PATIENCE):
                    return await self._renew(account, login, reason="proactive_expiry")
        return login

    async def _after(self, account: Account, stale: Login, reason: str = "") -> Login:
        """Return the login that replaces `stale`, retrying while the token server is busy or cannot be reached."""
        deadline, pauses = time.monotonic() + self.reconnect, list(retry.BACKOFF)
        while True:
            try:
                return await self._renew(account, stale, reason)
            except TokenServerUnreachable as error:
                if time.monotonic() >= deadline:
                    raise errors.unreachable(f"{error}. Check the network and codex_token_url.") from None
                await asyncio.sleep(_REDIAL)
            except TokenServerBusy:
                if not pauses:
                    raise
                await asyncio.sleep(pauses.pop(0))

    async def _renew(self, account: Account, stale: Login, reason: str) -> Login:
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
            self.report_dead(account, str(error))
        elif error and time.monotonic() >= self._paused_until.get(account.name, 0):
            self._paused_until[account.name] = time.monotonic() + _PAUSE_AFTER_FAILURE
            logger.warning(f"Could not refresh {account.name}: {error}.")

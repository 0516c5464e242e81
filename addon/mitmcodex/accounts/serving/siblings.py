"""Serve the routes that spend no quota and belong to one account, such as models, usage and files."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

import attrs

from mitmcodex.accounts import choosing
from mitmcodex.accounts.account import Account
from mitmcodex.accounts.quota.tracker import QuotaTracker
from mitmcodex.accounts.refresh import DeadLogin, RefreshFailed
from mitmcodex.accounts.retry import once
from mitmcodex.accounts.serving import failures, holdings, pooled_view
from mitmcodex.accounts.serving.origins import Origins
from mitmcodex.conversation.turn import Turn
from mitmcodex.pipeline.answer import Download
from mitmcodex.pipeline.interfaces import Send
from mitmcodex.protocol import errors, routes
from mitmcodex.protocol.headers import JSON, TURN_STATE, Headers
from mitmcodex.protocol.jsontext import as_text, peek
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Owner

_MODELS_WAIT = 3.0
"""Codex gives up on its model list after five seconds."""
# An API key has no windows. While one serves, Codex must not block input over its own login's limit.
_USAGE_OF_A_KEY = b'{"plan_type":"unknown","rate_limit":{"allowed":true,"limit_reached":false}}'


@attrs.frozen
class SiblingCall:
    quota: QuotaTracker
    origins: Origins
    accounts: Callable[[], list[Account]]
    pinned: str | None
    turn: Turn
    send: Send[Download]

    async def run(self) -> Download | None:
        """Make the call as the right account. Return None if there is none, as when the pool has only API keys."""
        if self.turn.sent.route.name == routes.MODELS and (models := await self._all_models()):
            return models
        if self.turn.sent.route.owner is Owner.NEXT:
            return await self._look_up()
        if (account := self._owner()) is None:
            return None
        try:
            download = await self._fetch_as(account, self.turn.sent)
        except DeadLogin as error:
            raise errors.stop(f"{account.name} needs a new login ({error}): run `{account.login_command}`.") from None
        except RefreshFailed as error:
            raise failures.unrefreshed(account.name, error) from None
        if download.status == 401:
            raise failures.in_the_backends_words({account.name: await download.failure()}, is_turn=False)
        if self.turn.sent.route.is_under(routes.RESET_CREDITS) and self.turn.sent.route.method == "POST":
            self.quota.check([account])
        if self.turn.sent.route.name != routes.FILES:
            return download
        body = await download.read(64 * MB)
        holdings.note(self.quota.store, as_text(peek(body).get("file_id")), account.name)
        return Download.of(download.status, download.headers, body)

    def _owner(self) -> Account | None:
        """Return the account that holds the call's state, spent or not. A new upload goes to one that can serve."""
        route, now = self.turn.sent.route, time.time()
        is_shown = route.owner is Owner.SHOWN
        bound = self.origins.shown if is_shown else holdings.holder_at(self.quota.store, route)
        logins = [account for account in self.accounts() if account.enabled and not account.is_api_key]
        if not logins or bound == "":
            return None
        if route.is_upload and (serving := choosing.next_up(logins, now, "", self.pinned)):
            return serving
        if owner := next((account for account in logins if account.name == (bound or self.pinned)), None):
            return owner
        if bound:
            raise errors.stop(f"this belongs to {bound}, which cannot serve it, and no other account will do.")
        return choosing.next_up(logins, now) or min(logins, key=lambda account: (bool(account.dead), -account.priority))

    async def _all_models(self) -> Download | None:
        """Merge the model lists of all logins that may serve, now or after a reset. None if there are under two."""
        now = time.time()
        states = choosing.USABLE + choosing.LIMITED + choosing.REFUSED
        logins = [a for a in self.accounts() if not a.is_api_key and choosing.availability_of(a, now) in states]
        serving = choosing.next_up(logins, now, "", self.pinned)
        if len(logins) < 2:
            return None
        tasks = [asyncio.create_task(self._models_of(a)) for a in sorted(logins, key=lambda a: a is not serving)]
        try:
            await asyncio.wait(tasks, timeout=_MODELS_WAIT)
            lists = [found for task in tasks if task.done() and (found := task.result())]
        finally:
            for task in tasks:
                task.cancel()
        return Download.of(200, lists[0][0], pooled_view.models([body for _, body in lists])) if lists else None

    async def _models_of(self, account: Account) -> tuple[Headers, bytes] | None:
        try:
            download = await self._fetch_as(account, self.turn.sent.without_header("if-none-match"))
            body = await download.read(64 * MB)
        except (DeadLogin, RefreshFailed, errors.Failure):
            return None
        self.quota.note_models(account.name, pooled_view.models_in(body))
        return (download.headers, body) if download.status == 200 else None

    async def _look_up(self) -> Download | None:
        """Fetch the models or the usage as the account that would serve the next turn, or else as a spent one."""
        now, is_usage = time.time(), self.turn.sent.route.name == routes.USAGE
        tried: set[str] = set()
        last = None
        while account := choosing.next_up([a for a in self.accounts() if a.name not in tried], now, "", self.pinned):
            tried.add(account.name)
            if account.is_api_key and is_usage:
                self.origins.shown = account.name
                return Download.of(200, JSON, _USAGE_OF_A_KEY)
            if download := await self._look_up_as(account):
                last = download
                if choosing.next_up([a for a in self.accounts() if a.name == account.name], now):
                    return download
        for account in sorted(self.accounts(), key=lambda account: account.name != self.pinned):
            if last is None and choosing.availability_of(account, now) in choosing.LIMITED + choosing.REFUSED:
                last = await self._look_up_as(account)
        if last is None and is_usage:
            self.origins.shown = ""
        return last

    async def _look_up_as(self, account: Account) -> Download | None:
        if account.is_api_key:
            return None
        asked_at = time.time()
        try:
            download = await self._fetch_as(account, self.turn.sent)
        except (DeadLogin, RefreshFailed):
            return None
        body = await download.read(64 * MB)
        if download.status in (401, 402, 403):
            return None
        if self.turn.sent.route.name == routes.USAGE:
            self.quota.note_usage(account.name, body, asked_at)
            self.origins.shown = account.name
            others = [other for other in self.accounts() if other.name != account.name]
            body = pooled_view.usage(body, lambda: choosing.spare(others, asked_at))
        return Download.of(download.status, download.headers, body)

    async def _fetch_as(self, account: Account, request: Request) -> Download:
        if account.name not in self.origins.issuers(request.headers.get(TURN_STATE, "")):
            request = request.without_header(TURN_STATE)
        return await self.quota.tokens.fetch(account, request, partial(once, self.turn, send=self.send))

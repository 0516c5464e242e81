"""The pipeline's fourth step: whose credentials a request gets."""

import itertools
import time

import attrs

from mitmcodex.accounts import choosing
from mitmcodex.accounts.account import Account
from mitmcodex.accounts.choosing import Availability
from mitmcodex.accounts.failover import Failover, model_of, session_of
from mitmcodex.accounts.origins import Origins
from mitmcodex.accounts.quota_tracker import QuotaTracker
from mitmcodex.accounts.refresh import DeadLogin, RefreshFailed
from mitmcodex.accounts.retry import once, with_retries
from mitmcodex.accounts.store import StoreError
from mitmcodex.accounts.store_cache import StoreCache
from mitmcodex.accounts.tokens import Tokens
from mitmcodex.conversation.turn import Turn
from mitmcodex.pipeline.interfaces import Send
from mitmcodex.protocol import errors, events, routes
from mitmcodex.protocol.answer import Answer, Download
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.headers import TURN_STATE
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.request import Request


class OwnLogin:
    """No pool: every request keeps the client's own credentials."""

    async def respond(self, turn: Turn, own: Credentials, send: Send[Answer]) -> Answer:
        return await with_retries(turn, turn.sent, own, send)

    async def fetch(self, turn: Turn, own: Credentials, send: Send[Download]) -> Download:
        return await once(turn, turn.sent, own, send)

    def learn(self, turn: Turn) -> None:
        """The client keeps track of its own quota."""


@attrs.define
class Pool:
    """While it has no accounts, it too uses the client's own login."""

    store: StoreCache
    tokens: Tokens
    quota: QuotaTracker
    origins: Origins = attrs.field(factory=Origins)

    async def respond(self, turn: Turn, own: Credentials, send: Send[Answer]) -> Answer:
        try:
            if accounts := self.store.accounts():
                return await Failover(self.store, self.tokens, self.quota, self.origins, turn, send).run(accounts)
        except StoreError as error:
            raise errors.stop(str(error)) from None
        return await OwnLogin().respond(turn, own, send)

    async def fetch(self, turn: Turn, own: Credentials, send: Send[Download]) -> Download:
        async def or_raise(request: Request, credentials: Credentials) -> Download:
            download = await send(request, credentials)
            if download.status >= 400:
                raise errors.from_response(download.status, download.headers, await download.read(MB))
            return download

        try:
            accounts = self.store.accounts() if turn.sent.route.is_pooled else []
            if accounts and turn.sent.route.method == "POST":
                return await Failover(self.store, self.tokens, self.quota, self.origins, turn, or_raise).run(accounts)
            if accounts and (download := await self._look_up(turn, accounts, send)):
                return download
        except StoreError as error:
            raise errors.stop(str(error)) from None
        return await OwnLogin().fetch(turn, own, send)

    def learn(self, turn: Turn) -> None:
        name = turn.account
        if name is None or not turn.reply.received:
            return
        self.origins.note_items(turn.reply.items, name)
        # The opening events were noted when they came, and other turns have brought newer figures since.
        self.quota.note_events(name, itertools.dropwhile(lambda e: e.type in events.OPENING, turn.reply.received))
        for event in turn.reply.received:
            if event.type == events.METADATA:
                if state := as_text(as_object(event.json().get("headers")).get(TURN_STATE)):
                    self.origins.note(state, name)
        if (failure := turn.failure) and self._stopped_midway(turn, name, failure):
            # Output has reached the client, so only its own retry can move the turn, and a 502 gets one.
            turn.fail(errors.bad_gateway(f"{name} stopped in mid-response ({failure.code})."))

    def _stopped_midway(self, turn: Turn, name: str, failure: Failure) -> bool:
        if isinstance(failure, errors.ProxyFailure):
            return False
        if failure.status == 401:
            return True
        if not self.quota.note_refusal(name, model_of(turn), failure):
            return False
        return choosing.choose(self.store.accounts(), time.time(), model_of(turn)) is not None

    async def _look_up(self, turn: Turn, accounts: list[Account], send: Send[Download]) -> Download | None:
        """The model list or the usage, as the account that would serve the next turn sees it.

        These cost no quota, so a spent account will do when no other can serve. None leaves it to the
        client's own login.
        """
        now = time.time()
        pin = self.store.pin(session_of(turn), now)
        tried: set[str] = set()
        last = None
        while account := choosing.choose(self.store.accounts(), now, "", pin.account if pin else None, tried):
            tried.add(account.name)
            if account.is_api_key and turn.sent.route.name == routes.USAGE:
                return Download.of(200, {"content-type": "application/json"}, _USAGE_OF_A_KEY)
            if download := await self._look_up_as(account, turn, send):
                last = download
                if (current := self.store.get(account.name)) and choosing.choose([current], now):
                    return download
        for account in accounts:
            if last is None and choosing.availability_of(account, now) in (Availability.SPENT, Availability.AT_CEILING):
                last = await self._look_up_as(account, turn, send)
        return last

    async def _look_up_as(self, account: Account, turn: Turn, send: Send[Download]) -> Download | None:
        if account.is_api_key:  # the API has neither route in the form that Codex reads
            return None
        try:
            login = await self.tokens.current(account)
            download = await once(turn, turn.sent, login.credentials(account.name), send)
            if download.status == 401 and not self.tokens.is_futile(account, turn.sent.route.name):
                login = await self.tokens.after(account, login)
                download = await once(turn, turn.sent, login.credentials(account.name), send)
        except (DeadLogin, RefreshFailed):
            return None
        if download.status == 401:
            self.tokens.note_futile(account, turn.sent.route.name)
            return None
        body = await download.read(64 * MB)
        if turn.sent.route.name == routes.USAGE:
            self.quota.note_usage(account.name, body)
        return Download.of(download.status, download.headers, body)


# An API key has no windows. While one serves, Codex must not block input over its own login's limit.
_USAGE_OF_A_KEY = b'{"plan_type":"unknown","rate_limit":{"allowed":true,"limit_reached":false}}'

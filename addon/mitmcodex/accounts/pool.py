"""The pipeline's fourth step: choose whose credentials a request gets, and learn from how the turn ended."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import attrs

from mitmcodex.accounts import choosing
from mitmcodex.accounts.account import Account
from mitmcodex.accounts.quota import refusals
from mitmcodex.accounts.quota.refusals import Kind
from mitmcodex.accounts.quota.tracker import QuotaTracker
from mitmcodex.accounts.refresh import Refresher
from mitmcodex.accounts.retry import once, with_retries
from mitmcodex.accounts.serving import holdings
from mitmcodex.accounts.serving.conversation import model_of
from mitmcodex.accounts.serving.eligibility import Eligibility
from mitmcodex.accounts.serving.failover import MAX_BREAKS, Failover
from mitmcodex.accounts.serving.origins import Origins
from mitmcodex.accounts.serving.payers import Payers
from mitmcodex.accounts.serving.siblings import SiblingCall
from mitmcodex.accounts.store import StoreError, check_names
from mitmcodex.accounts.store_cache import StoreCache
from mitmcodex.accounts.tokens import Tokens
from mitmcodex.conversation.turn import Turn
from mitmcodex.pipeline.answer import Answer, Download
from mitmcodex.pipeline.interfaces import Send
from mitmcodex.protocol import errors, events
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.headers import TURN_STATE
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Owner


class OwnLogin:
    """The payer when there is no pool: every request keeps the client's own credentials."""

    async def respond(self, turn: Turn, own: Credentials, send: Send[Answer]) -> Answer:
        return await with_retries(turn, turn.sent, own, send)

    async def fetch(self, turn: Turn, own: Credentials, send: Send[Download]) -> Download:
        return await once(turn, turn.sent, own, send)

    def learn(self, turn: Turn) -> None:
        """Do nothing: the client keeps track of its own quota."""


class Pool:
    """The payer that uses the stored accounts, or the client's own login while there are none."""

    def __init__(
        self, store: StoreCache, say: Callable[[str], None], notify: Callable[[str], None] | None = None
    ) -> None:
        """`say` gets routine lines, and `notify` those that the user must not miss."""
        self.store, notify = store, notify or say
        self._origins = Origins()
        self._payers = Payers(say, notify)
        self.quota = QuotaTracker(store, Tokens(notify), self._payers.note_overdraft)
        self._breaks: Counter[str] = Counter()
        self._eligibility = Eligibility(store, cache(notify))

    def configure(self, only: Sequence[str], refresher: Refresher, fetch: Send[Download], reconnect: float) -> None:
        """Apply the proxy's options. Raises `StoreError`, and changes nothing, if `only` has an unknown new name."""
        if new := [name for name in only if name not in self._eligibility.only]:
            check_names(new, self.store.accounts())
        self._eligibility.only, self.quota.fetch = only, fetch
        self.quota.tokens.refresher, self.quota.tokens.reconnect = refresher, reconnect

    def totals(self) -> list[str]:
        """Return a line of turns, tokens and quota for each account that has served."""
        return self._payers.totals(self.store.get)

    def elsewhere(self) -> "_Elsewhere":
        """Return the payer for an origin that is no configured upstream, where no account's credentials may go."""
        return _Elsewhere(self)

    async def respond(self, turn: Turn, own: Credentials, send: Send[Answer]) -> Answer:
        with _stopping_without_store():
            if self._is_in_use():
                self._eligibility.follow(turn)
                return await self._fail_over(turn, send)
        return await OwnLogin().respond(turn, own, send)

    async def fetch(self, turn: Turn, own: Credentials, send: Send[Download]) -> Download:
        async def or_raise(request: Request, credentials: Credentials) -> Download:
            download = await send(request, credentials)
            if download.status >= 400:
                raise await download.failure()
            return download

        route = turn.sent.route
        with _stopping_without_store():
            if route.is_pooled and self._is_in_use():
                self._eligibility.refuse_if_unplaced(turn)
                if route.owner is Owner.ANY:
                    return await self._fail_over(turn, or_raise)
                if download := await self._call_sibling(turn, send):
                    return download
        if route.is_pooled or route.carries_text:
            self.refuse_own_login(turn)
        return await OwnLogin().fetch(turn, own, send)

    def accounts_for(self, turn: Turn) -> list[Account]:
        """Return the accounts that may serve the turn. Raises `Failure` if there are none, and `StoreError`."""
        self.store.accounts()  # reads the store's changes
        accounts, _ = self._eligibility.for_turn(turn, self._eligibility.conversation(turn))
        return accounts()

    def refuse_own_login(self, turn: Turn) -> None:
        """Raise `Failure` if `--account` or a folder binding forbids the client's own login for this request."""
        with _stopping_without_store():
            self._eligibility.refuse_own_login(turn)

    async def check_all(self) -> dict[str, str]:
        """Ask the usage route about every enabled, live login. Return the reason for each check that failed."""
        checks = self.quota.check(account for account in self.store.accounts() if account.enabled and not account.dead)
        return {name: reason for name, check in checks.items() if (reason := await check)}

    def learn(self, turn: Turn) -> None:
        """Note the tokens and refusals of a turn that has ended."""
        if turn.prewarm:
            self._eligibility.note_opened(turn)
        if (name := turn.account) is None:
            return
        self._eligibility.follow(turn)
        if not turn.resent:
            self._count_breaks(turn, name)
        if not turn.reply.received:
            return
        if usage := turn.reply.usage:
            self._payers.note_tokens(name, usage)
        self._origins.note_items(turn.reply.items, name)
        if (account := self.store.get(name)) and account.is_api_key and turn.sent.get("store") is not False:
            holdings.note(self.store, turn.reply.id, name)
        for event in turn.reply.received:
            if event.type == events.METADATA:
                if state := as_text(as_object(event.json().get("headers")).get(TURN_STATE)):
                    self._origins.note(state, name)
        if turn.resent:  # no client will retry it
            return
        with _stopping_without_store():
            failure = turn.failure or (errors.limit_in(turn.reply.terminal) if turn.reply.terminal else None)
            if failure and self._stopped_midway(turn, name, failure):
                # The response has reached the client, so only its own retry can move the turn, and a 502 gets one.
                turn.fail(errors.bad_gateway(f"{name} stopped in mid-response ({failure.code})."))

    def _is_in_use(self) -> bool:
        is_in_use = bool(self.store.accounts() or self._eligibility.only)
        self._payers.note_pool(is_in_use)
        return is_in_use

    async def _fail_over[T: (Answer, Download)](self, turn: Turn, send: Send[T]) -> T:
        conversation = self._eligibility.conversation(turn)
        accounts, note = self._eligibility.for_turn(turn, conversation)
        parts = self.quota, self._origins, self._payers, self._breaks
        return await Failover(*parts, accounts, conversation, turn, send, note).run()

    async def _call_sibling(self, turn: Turn, send: Send[Download]) -> Download | None:
        conversation = self._eligibility.conversation(turn)
        pinned = pin.account if (pin := conversation.pin()) else None
        accounts = self._eligibility.for_sibling(turn, conversation)
        return await SiblingCall(self.quota, self._origins, accounts, pinned, turn, send).run()

    def _count_breaks(self, turn: Turn, name: str) -> None:
        """Count the account's broken connections in a row, and cool it down at `MAX_BREAKS`.

        The pool never repeats such a request, which may have been billed. Codex does, and then gets another account.
        """
        failure = turn.failure
        if not (failure and refusals.may_have_run(failure)):
            self._breaks.pop(name, None)
            return
        self._breaks[name] += 1
        if self._breaks[name] >= MAX_BREAKS:
            self.quota.cool_down(name, model_of(turn), failure)

    def _stopped_midway(self, turn: Turn, name: str, failure: Failure) -> bool:
        """Note a refusal that came after the response began, and say whether the client's retry would fare better."""
        kind, model = refusals.classify(failure), model_of(turn)
        if kind in (Kind.LIMIT, Kind.PLAN, Kind.MODEL):
            self.quota.cool_down(name, model, failure)
            return choosing.next_up(self._eligibility.peers(turn, name), time.time(), model) is not None
        if kind is not Kind.REQUEST and failure.status == 401:
            return True
        has_output = any(event.type not in events.OPENING | events.TERMINAL for event in turn.reply.received)
        if has_output or kind not in (Kind.FAULT, Kind.UNKNOWN):
            return False
        # It came too late to be held back. The last account to refuse is not doubted, and its words reach the client.
        states = (choosing.availability_of(peer, time.time(), model) for peer in self._eligibility.peers(turn, name))
        if moves := choosing.Availability.READY in states:
            self._breaks[name] = MAX_BREAKS
            self.quota.cool_down(name, model, failure)
        return moves


@attrs.frozen
class _Elsewhere(OwnLogin):
    pool: Pool

    async def respond(self, turn: Turn, own: Credentials, send: Send[Answer]) -> Answer:
        self.pool.refuse_own_login(turn)
        return await super().respond(turn, own, send)

    async def fetch(self, turn: Turn, own: Credentials, send: Send[Download]) -> Download:
        if turn.sent.route.carries_text:
            self.pool.refuse_own_login(turn)
        return await super().fetch(turn, own, send)


@contextlib.contextmanager
def _stopping_without_store() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise errors.stop(str(error)) from None

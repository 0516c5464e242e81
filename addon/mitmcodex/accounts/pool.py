"""The pipeline's fourth step: whose credentials a request gets."""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import attrs
from cachetools import LRUCache

from mitmcodex.accounts import choosing, status
from mitmcodex.accounts.account import Account
from mitmcodex.accounts.quota import refusals
from mitmcodex.accounts.quota.refusals import Kind
from mitmcodex.accounts.quota.tracker import QuotaTracker
from mitmcodex.accounts.refresh import Refresher
from mitmcodex.accounts.retry import once, with_retries
from mitmcodex.accounts.scope import Scope, ids_of
from mitmcodex.accounts.serving import holdings
from mitmcodex.accounts.serving.conversation import Conversation, model_of, session_of
from mitmcodex.accounts.serving.failover import MAX_BREAKS, Failover
from mitmcodex.accounts.serving.origins import Origins
from mitmcodex.accounts.serving.payers import Payers
from mitmcodex.accounts.serving.siblings import SiblingCall
from mitmcodex.accounts.store import StoreError, no_such_account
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
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Owner

_CONVERSATIONS = 1024


class OwnLogin:
    """No pool: every request keeps the client's own credentials."""

    async def respond(self, turn: Turn, own: Credentials, send: Send[Answer]) -> Answer:
        return await with_retries(turn, turn.sent, own, send)

    async def fetch(self, turn: Turn, own: Credentials, send: Send[Download]) -> Download:
        return await once(turn, turn.sent, own, send)

    def learn(self, turn: Turn) -> None:
        """The client keeps track of its own quota."""


class Pool:
    """It lasts as long as the proxy. While it has no accounts, it too uses the client's own login."""

    def __init__(
        self, store: StoreCache, say: Callable[[str], None], notify: Callable[[str], None] | None = None
    ) -> None:
        """`say` gets routine lines, and `notify` those that the user must not miss."""
        self.store, self._notify = store, notify or say
        self._tokens = Tokens(self._notify)
        self.quota = QuotaTracker(store, self._tokens)
        self._origins = Origins()
        self._payers = Payers(say, self._notify)
        self._breaks: Counter[str] = Counter()
        self._only: Sequence[str] = ()
        self._latest: str | None = None
        self._folders_seen: LRUCache[str | None, frozenset[str]] = LRUCache(_CONVERSATIONS)
        self._told: set[str] = set()

    def configure(self, only: Sequence[str], refresher: Refresher, fetch: Send[Download], reconnect: float) -> None:
        """Raises `StoreError`, and changes nothing, if `only` has a new name that is no account's."""
        if new := [name for name in only if name not in self._only]:
            names = [account.name for account in self.store.accounts()]
            if unknown := [name for name in new if name not in names]:
                raise no_such_account(unknown[0], names)
        self._only, self.quota.fetch = only, fetch
        self._tokens.refresher, self._tokens.reconnect = refresher, reconnect

    def totals(self) -> list[str]:
        """A line for each account that has served."""
        return self._payers.totals(self.store.get)

    def elsewhere(self) -> "_Elsewhere":
        """The payer for an origin that no account's credentials go to."""
        return _Elsewhere(self)

    async def respond(self, turn: Turn, own: Credentials, send: Send[Answer]) -> Answer:
        with _stopping_without_store():
            if self._is_in_use():
                self._follow(turn)
                return await self._fail_over(turn, send)
        return await OwnLogin().respond(turn, own, send)

    async def fetch(self, turn: Turn, own: Credentials, send: Send[Download]) -> Download:
        async def or_raise(request: Request, credentials: Credentials) -> Download:
            download = await send(request, credentials)
            if download.status >= 400:
                raise errors.from_response(download.status, download.headers, await download.read(MB))
            return download

        route = turn.sent.route
        with _stopping_without_store():
            if route.is_pooled and self._is_in_use():
                self._refuse_if_unplaced(turn)
                if route.owner is Owner.ANY:
                    return await self._fail_over(turn, or_raise)
                if download := await self._call(turn, send):
                    return download
        if route.is_pooled or route.carries_text:
            self.refuse_if_held(turn)
        return await OwnLogin().fetch(turn, own, send)

    def accounts_for(self, turn: Turn) -> list[Account]:
        """Those that the user lets serve it. Raises `Failure` if there are none, and `StoreError`."""
        accounts = self._admitted(self._scope(self._conversation(turn, self.store.accounts())))()
        return self._holders(turn, accounts) or accounts

    def refuse_if_held(self, turn: Turn) -> None:
        """Where the user has said who pays, the client's own login does not."""
        with _stopping_without_store():
            accounts = self.store.accounts()
            is_lookup = turn.sent.route.owner is Owner.NEXT
            scopes = [] if is_lookup else self._possible_scopes(turn)
            if self._only or any(scope.bindings(accounts) or scope.move(accounts) for scope in scopes):
                raise status.not_for_own_login(turn.sent.route.name, is_lookup)

    def learn(self, turn: Turn) -> None:
        if (name := turn.account) is None:
            return
        self._follow(turn)
        if not turn.resent:
            self._count_breaks(turn, name)
        if not turn.reply.received:
            return
        if usage := turn.reply.usage:
            self._payers.note_tokens(name, usage)
        self._origins.note_items(turn.reply.items, name)
        if (account := self.store.get(name)) and account.is_api_key and turn.sent.get("store") is not False:
            holdings.note(self.store, turn.reply.id, name)
        # The opening events were noted when they came, and other turns have brought newer figures since.
        self.quota.note_events(name, itertools.dropwhile(lambda e: e.type in events.OPENING, turn.reply.received))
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
        is_in_use = bool(self.store.accounts() or self._only)
        self._payers.note_pool(is_in_use)
        return is_in_use

    def _follow(self, turn: Turn) -> None:
        """A call that names no session comes from the conversation that was last at work."""
        if self._is_followed(turn):
            self._latest = session_of(turn)

    def _is_followed(self, turn: Turn) -> bool:
        return not turn.resent and turn.sent.turn_metadata.get("thread_source") != "thread_title"

    def _conversation(self, turn: Turn, accounts: list[Account]) -> Conversation:
        has_bindings = any(account.folders for account in accounts)
        conversation = Conversation.of(turn, self.store, self._latest, has_bindings)
        if has_bindings and turn.sent.route.is_turn and self._is_followed(turn):
            self._folders_seen[conversation.session] = conversation.folders
        return conversation

    def _possible_scopes(self, turn: Turn) -> list[Scope]:
        """A call that names no session may come from any conversation that this proxy has served."""
        others = () if session_of(turn) else self._folders_seen.values()
        return [Scope(self._only, f) for f in {self._conversation(turn, self.store.known()).folders, *others}]

    def _refuse_if_unplaced(self, turn: Turn) -> None:
        """Refuse the user's content if it may be from a bound folder, and may just as well be from another."""
        route, accounts = turn.sent.route, self.store.known()
        if (route.is_upload or route.carries_text) and any(account.folders for account in accounts):
            choices = {frozenset(scope.excluded(accounts)) for scope in self._possible_scopes(turn)}
            conversation = self._conversation(turn, accounts)
            is_known = conversation.folders or (conversation.session and conversation.pin())
            if len(choices) > 1 or (route.is_upload and not is_known):
                raise status.of_unknown_conversation(route.name)

    def _holders(self, turn: Turn, accounts: list[Account]) -> list[Account]:
        """Those of the accounts that hold a file or a stored response which the request names."""
        names = {holdings.holder(self.store, stored_id) for stored_id in holdings.named_in(turn.sent)}
        return [account for account in accounts if account.name in names]

    def _tell_once(self, line: str) -> None:
        if line not in self._told:
            self._told.add(line)
            self._notify(line)

    def _scope(self, conversation: Conversation) -> Scope:
        return Scope(self._only, conversation.folders)

    def _admitted(self, scope: Scope) -> Callable[[], list[Account]]:
        """Raises `Failure` if there are none."""
        accounts = self.store.known()
        if move := scope.move(accounts):
            self._tell_once(message := status.folder_moved(move))
            raise errors.stop(message)
        for account in accounts:
            for folder in sorted(set(account.folders) - ids_of(account.folders).keys()):
                self._tell_once(status.folder_missing(account, folder))
        if not (names := [account.name for account in scope.admitted(accounts)]):
            raise status.none_admitted(scope, accounts)
        return self._current(names)

    def _current(self, names: list[str]) -> Callable[[], list[Account]]:
        return lambda: [account for account in self.store.known() if account.name in names]

    async def _fail_over[T: (Answer, Download)](self, turn: Turn, send: Send[T]) -> T:
        conversation = self._conversation(turn, self.store.known())
        accounts, note = self._admitted(self._scope(conversation)), ""
        if holders := [account.name for account in self._holders(turn, accounts())]:
            accounts, note = self._current(holders), status.held_by(holders)
        parts = self._tokens, self.quota, self._origins, self._payers, self._breaks
        return await Failover(*parts, accounts, conversation, turn, send, note).run()

    async def _call(self, turn: Turn, send: Send[Download]) -> Download | None:
        """Codex looks up models and usage before any turn has named a folder, and those calls say nothing of one."""
        conversation, known = self._conversation(turn, self.store.known()), self.store.known()
        scope, pin = self._scope(conversation), conversation.pin()
        if holdings.holder_at(self.store, turn.sent.route):
            accounts = self._named
        elif turn.sent.route.owner is Owner.CONVERSATION or (conversation.folders and scope.admitted(known)):
            accounts = self._admitted(scope)
        else:
            accounts = self._unbound_first if turn.sent.route.owner is Owner.NEXT else self._named
        pinned = pin.account if pin else None
        return await SiblingCall(self._tokens, self.quota, self._origins, accounts, pinned, turn, send).run()

    def _named(self) -> list[Account]:
        return [account for account in self.store.known() if not self._only or account.name in self._only]

    def _unbound_first(self) -> list[Account]:
        """Bound accounts count once no other has room, or Codex would block input in their folders."""
        unbound = [account for account in self._named() if not account.folders]
        return unbound if choosing.next_up(unbound, time.time()) else self._named()

    def _count_breaks(self, turn: Turn, name: str) -> None:
        """A broken request may have been billed, so it is Codex that sends it again."""
        failure = turn.failure
        if not (failure and refusals.may_have_run(failure)):
            self._breaks.pop(name, None)
            return
        self._breaks[name] += 1
        if self._breaks[name] >= MAX_BREAKS:
            self.quota.cool_down(name, model_of(turn), failure)

    def _stopped_midway(self, turn: Turn, name: str, failure: Failure) -> bool:
        """Whether the client's retry would fare better."""
        kind, model = refusals.kind_of(failure), model_of(turn)
        if kind in (Kind.LIMIT, Kind.PLAN, Kind.MODEL):
            self.quota.cool_down(name, model, failure)
            return choosing.next_up(self._peers(turn, name), time.time(), model) is not None
        if kind is not Kind.REQUEST and failure.status == 401:
            return True
        has_output = any(event.type not in events.OPENING | events.TERMINAL for event in turn.reply.received)
        if has_output or kind not in (Kind.FAULT, Kind.UNKNOWN):
            return False
        # It came too late to be held back. The last account to refuse is not doubted, and its words reach the client.
        states = (choosing.availability_of(peer, time.time(), model) for peer in self._peers(turn, name))
        if moves := choosing.Availability.READY in states:
            self._breaks[name] = MAX_BREAKS
            self.quota.cool_down(name, model, failure)
        return moves

    def _peers(self, turn: Turn, name: str) -> list[Account]:
        accounts = self.store.accounts()
        admitted = self._scope(self._conversation(turn, accounts)).admitted(accounts)
        return [account for account in self._holders(turn, admitted) or admitted if account.name != name]


@attrs.frozen
class _Elsewhere(OwnLogin):
    pool: Pool

    async def respond(self, turn: Turn, own: Credentials, send: Send[Answer]) -> Answer:
        self.pool.refuse_if_held(turn)
        return await super().respond(turn, own, send)

    async def fetch(self, turn: Turn, own: Credentials, send: Send[Download]) -> Download:
        if turn.sent.route.carries_text:
            self.pool.refuse_if_held(turn)
        return await super().fetch(turn, own, send)


@contextlib.contextmanager
def _stopping_without_store() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise errors.stop(str(error)) from None

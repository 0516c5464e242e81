"""Work out which accounts may serve a request: by `--account`, bound folders, and who holds the files that it names."""

import time
from collections.abc import Callable, Sequence

import attrs
from cachetools import LRUCache

from mitmcodex.accounts import choosing
from mitmcodex.accounts.account import Account
from mitmcodex.accounts.scope import Scope, ids_of
from mitmcodex.accounts.serving import failures, holdings
from mitmcodex.accounts.serving.conversation import Conversation, session_of
from mitmcodex.accounts.store_cache import StoreCache
from mitmcodex.conversation.turn import Turn
from mitmcodex.protocol import errors
from mitmcodex.protocol.routes import Owner

type Accounts = Callable[[], list[Account]]
"""Gives some of the pool's accounts, as they stand at each call."""

_CONVERSATIONS = 1024


@attrs.define(repr=False)
class Eligibility:
    store: StoreCache
    notify_once: Callable[[str], None]
    only: Sequence[str] = ()
    """The names from `--account` or `codex_accounts`. Empty allows every account."""
    _latest: str | None = None
    _folders_seen: LRUCache[str | None, frozenset[str]] = attrs.field(factory=lambda: LRUCache(_CONVERSATIONS))

    def for_turn(self, turn: Turn, conversation: Conversation) -> tuple[Accounts, str]:
        """Return the accounts that may serve a request that spends quota, and a note if a stored file narrows them."""
        accounts = self._admitted(Scope(self.only, conversation.folders))
        if holders := [account.name for account in self._holders(turn, accounts())]:
            return self._current(holders), failures.held_by(holders)
        return accounts, ""

    def for_sibling(self, turn: Turn, conversation: Conversation) -> Accounts:
        """Return the accounts that may serve a call that spends no quota.

        Codex looks up models and usage before any turn has named a folder, so bindings do not refuse those calls.
        """
        route, scope = turn.sent.route, Scope(self.only, conversation.folders)
        if holdings.holder_at(self.store, route):
            return self._named
        if route.owner is Owner.CONVERSATION or (conversation.folders and scope.admitted(self.store.known())):
            return self._admitted(scope)
        return self._unbound_first if route.owner is Owner.NEXT else self._named

    def refuse_own_login(self, turn: Turn) -> None:
        """Refuse the client's own login when `--account` or a folder binding applies."""
        accounts = self.store.accounts()
        is_lookup = turn.sent.route.owner is Owner.NEXT
        scopes = [] if is_lookup else self._possible_scopes(turn)
        if self.only or any(scope.bindings(accounts) or scope.move(accounts) for scope in scopes):
            raise failures.not_for_own_login(turn.sent.route.name, is_lookup)

    def refuse_if_unplaced(self, turn: Turn) -> None:
        """Refuse a call with the user's content when it is not clear which folder binding applies to it."""
        route, accounts = turn.sent.route, self.store.known()
        if (route.is_upload or route.carries_text) and any(account.folders for account in accounts):
            choices = {frozenset(scope.excluded(accounts)) for scope in self._possible_scopes(turn)}
            conversation = self.conversation(turn)
            is_known = conversation.folders or (conversation.session and conversation.pin())
            if len(choices) > 1 or (route.is_upload and not is_known):
                raise failures.of_unknown_conversation(route.name)

    def follow(self, turn: Turn) -> None:
        """Remember the turn's conversation as the latest, to which calls that name no session belong."""
        if self._is_followed(turn):
            self._latest = session_of(turn)

    def note_opened(self, prewarm: Turn) -> None:
        """Follow a Codex that has just opened, lest its first dictation or upload pass for another folder's."""
        if any(account.folders for account in self.store.known()):
            self.follow(prewarm)

    def _is_followed(self, turn: Turn) -> bool:
        return not turn.resent and turn.sent.turn_metadata.get("thread_source") != "thread_title"

    def conversation(self, turn: Turn) -> Conversation:
        has_bindings = any(account.folders for account in self.store.known())
        conversation = Conversation.of(turn, self.store, self._latest, has_bindings)
        if has_bindings and turn.sent.route.is_turn and self._is_followed(turn):
            self._folders_seen[conversation.session] = conversation.folders
        return conversation

    def _possible_scopes(self, turn: Turn) -> list[Scope]:
        """Return the request's scope and, if it names no session, that of every conversation served so far."""
        others = () if session_of(turn) else self._folders_seen.values()
        return [Scope(self.only, f) for f in {self.conversation(turn).folders, *others}]

    def _holders(self, turn: Turn, accounts: list[Account]) -> list[Account]:
        """Return those of the accounts that hold a file or a stored response which the request names."""
        names = {holdings.holder(self.store, stored_id) for stored_id in holdings.named_in(turn.sent)}
        return [account for account in accounts if account.name in names]

    def _admitted(self, scope: Scope) -> Accounts:
        """Return the accounts that the scope allows. Raises `Failure` if there are none, or a bound folder moved."""
        accounts = self.store.known()
        if move := scope.move(accounts):
            self.notify_once(message := failures.folder_moved(move))
            raise errors.stop(message)
        for account in accounts:
            for folder in sorted(set(account.folders) - ids_of(account.folders).keys()):
                self.notify_once(failures.folder_missing(account, folder))
        if not (names := [account.name for account in scope.admitted(accounts)]):
            raise failures.none_admitted(scope, accounts)
        return self._current(names)

    def _current(self, names: list[str]) -> Accounts:
        return lambda: [account for account in self.store.known() if account.name in names]

    def _named(self) -> list[Account]:
        return [account for account in self.store.known() if not self.only or account.name in self.only]

    def _unbound_first(self) -> list[Account]:
        """Return the unbound accounts while one can serve, and else all, lest Codex block input in bound folders."""
        unbound = [account for account in self._named() if not account.folders]
        return unbound if choosing.next_up(unbound, time.time()) else self._named()

    def peers(self, turn: Turn, name: str) -> list[Account]:
        """Return the accounts other than `name` that may serve the turn."""
        accounts = self.store.accounts()
        admitted = Scope(self.only, self.conversation(turn).folders).admitted(accounts)
        return [account for account in self._holders(turn, admitted) or admitted if account.name != name]

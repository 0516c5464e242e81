"""What a request belongs to: its conversation's pin, folders and model."""

import time
from collections.abc import Callable, Mapping

import attrs

from mitmcodex.accounts.account import Pin
from mitmcodex.accounts.login import digest
from mitmcodex.accounts.store_cache import StoreCache
from mitmcodex.conversation.turn import Turn
from mitmcodex.protocol.items import working_folders
from mitmcodex.protocol.jsontext import as_text
from mitmcodex.protocol.request import Request

_PIN_TOUCH_INTERVAL = 60.0
_UNNAMED = "unnamed"
"""The key of the pin that all turns without a session share, for the prompt cache. They share no folders."""


@attrs.define
class Conversation:
    store: StoreCache
    session: str | None
    """The key of the conversation's pin. With None, it follows the pin that any proxy used last."""
    model: str
    """The request's model, or a sibling call's route: the name under which its cooldowns are kept."""
    folders: frozenset[str] = frozenset()
    main_model: str = ""
    _pinned_model: str = ""
    """The model whose pin applies. For sibling calls and reviews, that is the main thread's."""
    _parent: Pin | None = None
    _is_resend: bool = False
    """A resend goes to its conversation's account, and never changes the pin."""
    _key: str | None = None

    @classmethod
    def of(cls, turn: Turn, store: StoreCache, latest: str | None, reads_folders: bool) -> "Conversation":
        """Find the turn's conversation, and save new folders and a new main model to its pin.

        A sibling call that names no session belongs to `latest`. A fork starts with its parent's pin.
        """
        request, now = turn.request, time.time()
        session = session_of(turn) or latest
        home = store.pin(session, now) if session else None
        parent = None if home else _parent_pin(request, store, now)
        known = (home or parent) if session != _UNNAMED else None
        folders = known.folders if known else frozenset()
        if reads_folders:  # a delta's history was read with the turns before it
            start = turn.new_from if home and folders and turn.incremental else 0
            folders = folders.union(working_folders(request.items[start:], request.turn_metadata))
        is_main = request.route.is_turn and not request.is_guardian and request.thread == request.session
        main_model = turn.sent.model if is_main else known.model if known else ""
        if session and home and known and not turn.resent and (folders, main_model) != (home.folders, home.model):
            store.set_pin(session, attrs.evolve(home, folders=folders, model=main_model))
        pinned_model = turn.sent.model if request.route.is_turn and not request.is_guardian else main_model
        return cls(store, session, model_of(turn), folders, main_model, pinned_model, parent, turn.resent)

    def pin(self) -> Pin | None:
        """Return the pin for this request. A model that is limited on the conversation's account has its own."""
        now = time.time()
        self._key, pin = self.session, self.store.pin(self.session, now)
        if not (self.session and pin):
            return pin or self._parent
        own = self.store.pin(key := f"{self.session} {digest(self._pinned_model)}", now)
        home = self.store.get(pin.account)
        if own or (home and any(limit.is_for(self._pinned_model) for limit in home.state.limits.values())):
            self._key = key
        return own or pin

    def begin_on(self, account: str) -> None:
        """Pin a new conversation before its first answer, so that its subagents start on the same account."""
        if self.session and not self._is_resend and not self.store.pin(self.session, now := time.time()):
            pin = attrs.evolve(self._parent or Pin(account, now), used_at=now)
            self.store.set_pin(self.session, attrs.evolve(pin, folders=self.folders, model=self.main_model))

    def settle_on(
        self, account: str, before: Pin, refused: frozenset[str], makers: Callable[[Pin], Mapping[str, frozenset[str]]]
    ) -> bool:
        """Note who served a turn that began with the pin `before`, and say whether the conversation moved."""
        now = time.time()
        is_same = account == before.account and refused == before.refused.get(account, frozenset())
        if self._is_resend or (is_same and now - before.used_at < _PIN_TOUCH_INTERVAL):
            return False
        latest = self.pin() or before  # a subagent may have changed it, or a refusal its key
        home = account if latest.account == before.account else latest.account  # a late answer undoes no move
        refused |= latest.refused.get(account, frozenset())
        learned = {**latest.refused, account: refused} if refused else latest.refused
        moves = home != latest.account
        if self.session and self._key:
            if self._key != self.session and (main := self.store.pin(self.session, now)):  # it holds the folders
                self.store.set_pin(self.session, attrs.evolve(main, used_at=now))
            pin = attrs.evolve(latest, account=home, used_at=now, moved=latest.moved or moves, refused=learned)
            self.store.set_pin(self._key, attrs.evolve(pin, makers=makers(latest)) if moves else pin)
        return moves


def session_of(turn: Turn) -> str | None:
    if session := turn.sent.session or turn.socket:
        return digest(session)
    return _UNNAMED if turn.sent.route.is_turn else None


def model_of(turn: Turn) -> str:
    route = turn.sent.route
    return turn.sent.model if route.is_turn and turn.sent.model else route.name


def _parent_pin(request: Request, store: StoreCache, now: float) -> Pin | None:
    threads = (as_text(request.turn_metadata.get(key)) for key in ("forked_from_thread_id", "parent_thread_id"))
    return next(filter(None, (store.pin(digest(thread), now) for thread in threads if thread)), None)

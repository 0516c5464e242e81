"""The running proxy's view of the store. It follows other processes' changes, and never waits to write."""

import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path

import attrs
from cachetools import LRUCache

from mitmcodex.accounts.account import Account, Pin
from mitmcodex.accounts.login import Login
from mitmcodex.accounts.quota.limits import AccountState
from mitmcodex.accounts.store import PIN_LIFETIME, Store, StoreBusy, StoreError, lost

logger = logging.getLogger(__name__)

_CACHED_PINS = 1024
_BUSY_IS_NORMAL = 30.0


@attrs.define(repr=False)
class StoreCache:
    """Holds accounts and pins in memory. A change that a full disk or a lock holds up counts now and is saved later."""

    path: Path
    _store: Store | None = None
    _inode: int | None = None
    _revision: int | None = None
    _accounts: dict[str, Account] = attrs.field(factory=dict)
    _unsaved_states: dict[str, AccountState] = attrs.field(factory=dict)
    _unsaved_pins: dict[str, Pin] = attrs.field(factory=dict)
    _read_pins: LRUCache[str, Pin | None] = attrs.field(factory=lambda: LRUCache(_CACHED_PINS))
    _warned: bool = False
    _failing_since: float | None = None

    def accounts(self) -> list[Account]:
        """Return the accounts, read again if the store changed. Raises `StoreError` if it is unreadable or lost."""
        self._follow_file()
        if self._store and (revision := self._store.revision) != self._revision:
            self._accounts = {account.name: self._with_unsaved(account) for account in self._store.accounts()}
            self._revision = revision
            self._read_pins.clear()
        self._save()
        return self.known()

    def known(self) -> list[Account]:
        """Return the accounts as they were last read, without touching the store."""
        return list(self._accounts.values())

    def catch_up(self) -> None:
        """Read the store's changes and ignore its errors, which must not break a running turn."""
        with contextlib.suppress(StoreError):
            self.accounts()

    def get(self, name: str | None) -> Account | None:
        return self._accounts.get(name or "")

    def amend(self, name: str, change: Callable[[AccountState], AccountState]) -> None:
        self.catch_up()  # another process may have learned something since
        if (account := self.get(name)) and (state := change(account.state)) != account.state:
            self._accounts[name] = attrs.evolve(account, state=state)
            self._unsaved_states[name] = state
            self._save()

    def mark_dead(self, login: Login, reason: str) -> None:
        """Note that the backend refuses this login, and that no refresh can mend it."""
        if self._store:
            with contextlib.suppress(StoreError):  # the next refusal tries again
                self._store.replace_login(login, login, dead=reason)
                self._revision = None

    def pin(self, session: str | None, now: float) -> Pin | None:
        """Return the session's pin as of the last call to `accounts`. Without a session, the pin used last."""
        if session is None:
            return self._store.pin(None, now) if self._store else None
        if session not in self._read_pins:
            self._read_pins[session] = self._store.pin(session, now) if self._store else None
        pin = self._unsaved_pins.get(session) or self._read_pins[session]
        return pin if pin and now - pin.used_at < PIN_LIFETIME else None

    def set_pin(self, session: str, pin: Pin) -> None:
        self._unsaved_pins[session] = pin
        self._save()

    def close(self) -> None:
        if self._store:
            self._store.wait = 1.0
            self._save()
            self._store.close()
        self._store, self._inode, self._revision = None, None, None

    def _with_unsaved(self, stored: Account) -> Account:
        """Put the account's unsaved state over the stored one, unless another proxy has saved newer figures."""
        unsaved = self._unsaved_states.get(stored.name)
        if unsaved and unsaved.checked_at >= stored.state.checked_at:
            return attrs.evolve(stored, state=unsaved)
        self._unsaved_states.pop(stored.name, None)
        return stored

    def _follow_file(self) -> None:
        """Open the store anew if its file has appeared or been replaced. Raises `StoreError` if it was lost."""
        try:
            found = self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            if self._accounts:
                raise lost(self.path, "has vanished") from None
            return
        except OSError as error:
            raise StoreError(f"Cannot use the account store {self.path}: {error.strerror}.") from None
        if self._accounts and not found.st_size:
            raise lost(self.path, "is empty")
        if found.st_ino != self._inode:
            self.close()
            self._store, self._inode = Store(self.path, wait=0, durable=False, create=False), found.st_ino

    def _save(self) -> None:
        if not (self._store and (self._unsaved_states or self._unsaved_pins)):
            return
        try:
            self._store.save(self._unsaved_states, self._unsaved_pins)
        except StoreError as error:
            self._failing_since = self._failing_since or time.monotonic()
            is_brief = isinstance(error, StoreBusy) and time.monotonic() - self._failing_since < _BUSY_IS_NORMAL
            if not (self._warned or is_brief):
                logger.warning(f"{error} Quota and pins are kept in memory until it works again.")
                self._warned = True
        else:
            self._read_pins.update(self._unsaved_pins)
            self._unsaved_states, self._unsaved_pins, self._warned, self._failing_since = {}, {}, False, None

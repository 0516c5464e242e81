"""The account store: one SQLite file that the command line and any number of proxies share."""

import contextlib
import json
import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from mitmcodex.accounts import migration
from mitmcodex.accounts.account import Account, Pin
from mitmcodex.accounts.home import state_folder
from mitmcodex.accounts.login import Login
from mitmcodex.accounts.quota.limits import AccountState
from mitmcodex.accounts.scope import ids_of

VERSION = 3
PIN_LIFETIME = 7 * 24 * 3600

_SCHEMA = (
    """CREATE TABLE accounts (
        name TEXT PRIMARY KEY,
        identity TEXT NOT NULL UNIQUE,
        login TEXT NOT NULL,
        enabled INTEGER NOT NULL,
        priority INTEGER NOT NULL,
        ceiling REAL NOT NULL,
        allow_paid INTEGER NOT NULL,
        dead TEXT,
        standing TEXT NOT NULL DEFAULT '{}',
        folders TEXT NOT NULL DEFAULT '[]',
        folder_ids TEXT NOT NULL DEFAULT '{}',
        serves_until REAL NOT NULL DEFAULT 0
    )""",
    "CREATE TABLE pins (session TEXT PRIMARY KEY, used_at REAL NOT NULL, pin TEXT NOT NULL)",
    "CREATE INDEX pins_by_age ON pins (used_at)",
)
_SETTINGS = ("enabled", "priority", "ceiling", "allow_paid")
_READ_WAIT = 2.0
_ROW = tuple[str, str, int, int, float, int, str | None, str, str, str, float]


class StoreError(Exception):
    """The store cannot be used, or refuses a change. The message names the cause and the way out."""


class StoreBusy(StoreError):
    """Another writer has locked the store for now."""


def _no_such_account(name: str, names: Iterable[str]) -> StoreError:
    return StoreError(f"There is no account {name!r}. The pool has: {', '.join(names) or 'none'}.")


def check_names(names: Iterable[str], accounts: Iterable[Account]) -> None:
    """Raise `StoreError` if one of the names is no account's."""
    known = [account.name for account in accounts]
    if unknown := [name for name in names if name not in known]:
        raise _no_such_account(unknown[0], known)


def lost(path: Path, how: str) -> StoreError:
    advice = "Restore it from a backup or add the accounts again. To use Codex's own login, set codex_pool=false."
    return StoreError(f"The account store {path} {how}. {advice}")


def default_path() -> Path:
    return state_folder() / "accounts.db"


class Store(contextlib.AbstractContextManager["Store", None]):
    def __init__(
        self, path: Path, wait: float = 10.0, durable: bool = True, read_only: bool = False, create: bool = True
    ) -> None:
        """Opens the store. Without `create`, a file of no bytes is a store that was lost, and not a new one.

        `wait` is how long to wait for another writer. Without `durable`, a commit survives kill -9
        but not a power cut, and never waits for the disk. With `read_only`, it works on a copy in memory.
        """
        self.path, self.wait = path, wait
        create = create and not read_only
        with self._explained():
            _create_private(path) if create else path.stat()
            self._db = sqlite3.connect(path, timeout=_READ_WAIT, isolation_level=None)
        try:
            with self._explained():
                if self._readable_version() == 0 and not create and not path.stat().st_size:
                    raise lost(path, "is empty")
                if read_only:
                    with contextlib.closing(self._db) as file:
                        self._db = sqlite3.connect(":memory:", isolation_level=None)
                        file.backup(self._db)
                self._upgrade()
                if not read_only:
                    self._prepare(durable)
        except StoreError:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._db.close()

    @property
    def revision(self) -> int:
        """A number that changes when another connection commits."""
        return int(self._query("PRAGMA data_version")[0][0])

    def accounts(self) -> list[Account]:
        """Return the accounts in the order in which they were added."""
        columns = f"name, login, {', '.join(_SETTINGS)}, dead, standing, folders, folder_ids, serves_until"
        with self._explained():
            return [_account(row) for row in self._query(f"SELECT {columns} FROM accounts ORDER BY rowid")]

    def account(self, name: str) -> Account:
        accounts = {account.name: account for account in self.accounts()}
        if name not in accounts:
            raise _no_such_account(name, accounts)
        return accounts[name]

    def add(self, account: Account, replace: bool = False) -> None:
        """Add an account. A new login for a name needs `replace` unless the old is dead.

        It keeps the settings and the figures, which tell whether a turn would be billed, and lifts the cooldowns.
        """
        name, login, fresh = account.name, account.login, AccountState(added_at=time.time())
        with self._writing():
            known = dict(self._query("SELECT identity, name FROM accounts"))
            if known.get(login.identity, name) != name:
                other = known[login.identity]
                raise StoreError(f"That account is already in the pool as {other!r}. Use that name, or remove it.")
            if name not in known.values():
                settings = [getattr(account, setting) for setting in _SETTINGS]
                columns = f"name, identity, login, standing, folders, folder_ids, {', '.join(_SETTINGS)}"
                bound = json.dumps(account.folders), json.dumps(ids_of(account.folders))
                values = (name, login.identity, _encode(login), _json(fresh), *bound, *settings)
                self._db.execute(f"INSERT INTO accounts ({columns}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
                return
            old = self.account(name)
            if login.identity not in known and not (old.is_api_key and login.api_key):
                raise StoreError(f"{name!r} is another account. Choose a new name, or remove that one first.")
            if not (replace or old.dead):
                raise StoreError(f"{name!r} is already in the pool, and what it has may be newer. Use --replace.")
            kept = msgspec.structs.replace(old.without_cooldowns().state, added_at=fresh.added_at)
            state = fresh if login.api_key else kept
            self._update(name, identity=login.identity, login=_encode(login), dead=None, standing=_json(state))

    def remove(self, name: str) -> None:
        """Delete an account without reading it, so that a damaged one can be removed too."""
        with self._writing():
            if not self._db.execute("DELETE FROM accounts WHERE name = ?", (name,)).rowcount:
                raise _no_such_account(name, (str(row[0]) for row in self._query("SELECT name FROM accounts")))
        self._query("PRAGMA wal_checkpoint(TRUNCATE)")  # while a proxy runs, the log would keep the tokens

    def configure(self, name: str, folders: Collection[str] = (), no_folders: bool = False, **settings: Any) -> Account:
        """Change an account's settings and bind it to more folders. `no_folders` drops those that it had."""
        assert settings.keys() <= set(_SETTINGS)
        with self._writing():
            old = self.account(name)
            bound = list(dict.fromkeys([*(() if no_folders else old.folders), *folders]))
            ids = {**({} if no_folders else old.folder_ids), **ids_of(folders)}
            self._update(name, folders=json.dumps(bound), folder_ids=json.dumps(ids), **settings)
        return self.account(name)

    def replace_login(self, old: Login, new: Login, dead: str | None = None, serves_until: float = 0.0) -> None:
        """Put `new` in the place of `old`, unless the user has since logged in again or removed the account."""
        with self._writing():
            update = "UPDATE accounts SET login = ?, dead = ?, serves_until = ? WHERE login = ?"
            self._db.execute(update, (_encode(new), dead, serves_until, _encode(old)))

    def save(self, states: dict[str, AccountState], pins: dict[str, Pin]) -> None:
        with self._writing():
            for name, state in states.items():
                self._update(name, standing=_json(state))
            for session, pin in pins.items():
                self._db.execute("REPLACE INTO pins VALUES (?, ?, ?)", (session, pin.used_at, _json(pin)))
                self._db.execute("DELETE FROM pins WHERE used_at < ?", (pin.used_at - PIN_LIFETIME,))

    def pin(self, session: str | None, now: float) -> Pin | None:
        """Return the session's pin. Without a session, return the pin that was used last."""
        which, values = ("session = ? AND", [session]) if session else ("", [])
        query = f"SELECT CAST(pin AS TEXT) FROM pins WHERE {which} used_at >= ? ORDER BY used_at DESC LIMIT 1"
        rows = self._query(query, *values, now - PIN_LIFETIME)
        with self._explained():
            return msgspec.json.decode(rows[0][0], type=Pin) if rows else None

    def _readable_version(self) -> int:
        version: int = self._query("PRAGMA user_version")[0][0]
        if version > VERSION:
            raise StoreError(f"{self.path} was written by a newer mitmcodex (format {version}). Upgrade mitmcodex.")
        return version

    def _upgrade(self) -> None:
        if self._readable_version() == VERSION:
            return
        with self._writing(max(self.wait, _READ_WAIT)):
            version = self._readable_version()  # another process may have been quicker
            if version == 0:
                if self._query("SELECT 1 FROM sqlite_master"):
                    raise sqlite3.DatabaseError("it belongs to another program")
                for statement in _SCHEMA:
                    self._db.execute(statement)
            else:
                for step in migration.STEPS[version - 1 :]:
                    step(self._db)
            self._db.execute(f"PRAGMA user_version = {VERSION}")

    def _prepare(self, durable: bool) -> None:
        if self.path.stat().st_mode & 0o077:  # as after a copy from a backup
            self.path.chmod(0o600)
        if self._query("PRAGMA journal_mode")[0][0] != "wal":
            with contextlib.suppress(sqlite3.OperationalError):  # busy: the next to open it switches
                self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        self._db.execute("PRAGMA secure_delete = ON")

    def _update(self, name: str, **columns: object) -> None:
        changes = ", ".join(f"{column} = ?" for column in columns)
        self._db.execute(f"UPDATE accounts SET {changes} WHERE name = ?", (*columns.values(), name))

    def _query(self, statement: str, *values: object) -> list[Any]:
        with self._explained():
            return self._db.execute(statement, values).fetchall()

    @contextlib.contextmanager
    def _writing(self, wait: float | None = None) -> Iterator[None]:
        """Run a write transaction, and wait `wait` seconds for the lock. Reads keep their own `_READ_WAIT`."""
        with self._explained():
            self._db.execute(f"PRAGMA busy_timeout = {int((wait or self.wait) * 1000)}")
            try:
                self._db.execute("BEGIN IMMEDIATE")  # a plain BEGIN fails at once if another writer gets in first
            finally:
                self._db.execute(f"PRAGMA busy_timeout = {int(_READ_WAIT * 1000)}")
            with self._db:
                yield

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                raise StoreBusy(f"Another program holds the account store {self.path}. Close it, and retry.") from None
            reason = getattr(error, "strerror", None) or error
            advice = "Check the disk's space and the file's permissions."
            raise StoreError(f"Cannot use the account store {self.path}: {reason}. {advice}") from None
        except (sqlite3.DatabaseError, ValueError, msgspec.DecodeError) as error:
            advice = "Restore it from a backup, or move it away and add the accounts again."
            raise StoreError(f"{self.path} is not a readable account store: {error}. {advice}") from None


def _create_private(path: Path) -> None:
    """Create the store's file, if it is missing, for its owner alone. SQLite's side files take the same mode.

    An existing file is not opened: closing any descriptor would drop this process's locks on it.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)


def _encode(login: Login) -> str:
    return json.dumps(login.document)


def _json(record: AccountState | Pin) -> str:
    return msgspec.json.encode(record).decode()


def _account(row: tuple[object, ...]) -> Account:
    """Build an account from its columns, and check their types, which SQLite does not. Raises `ValueError`."""
    try:
        name, login, on, priority, ceiling, paid, dead, known, folders, ids, until = msgspec.convert(row, _ROW)
        if not isinstance(document := json.loads(login), dict) or not Login(document).bearer:
            raise ValueError("it has no login")
        state, bound = msgspec.json.decode(known, type=AccountState), msgspec.convert(json.loads(folders), list[str])
        folder_ids = msgspec.convert(json.loads(ids), dict[str, str])
    except (ValueError, msgspec.DecodeError) as error:
        raise ValueError(f"the entry of {row[0]!r} is damaged ({error}); `accounts remove` deletes it") from None
    settings = bool(on), priority, ceiling, bool(paid)
    return Account(name, Login(document), *settings, dead, state, tuple(bound), folder_ids, until)

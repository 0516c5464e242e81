"""Bring a store of an earlier format up to date, inside the caller's transaction."""

import contextlib
import json
import sqlite3

import msgspec

from mitmcodex.accounts.quota.limits import ACCESS, AccountState, Cooldown
from mitmcodex.accounts.scope import ids_of
from mitmcodex.protocol.quota import GENERAL, Quota


class _Format1(msgspec.Struct):
    quota: Quota | None = None
    checked_at: float = 0.0
    bench: Cooldown | None = None
    model_benches: dict[str, Cooldown] = {}


def from_format_1(db: sqlite3.Connection) -> None:
    """Merge format 1's one quota and two kinds of cooldown into the table of limits, and add bound folders."""
    db.execute("ALTER TABLE accounts ADD COLUMN folders TEXT NOT NULL DEFAULT '[]'")
    for name, standing in db.execute("SELECT name, CAST(standing AS TEXT) FROM accounts").fetchall():
        old = msgspec.json.decode(standing, type=_Format1)
        state = AccountState().with_quotas(filter(None, [old.quota]), old.checked_at)
        for model, cooldown in old.model_benches.items():
            state = state.with_cooldown(None, model, cooldown, 0.0)
        if old.bench:
            state = state.with_cooldown(GENERAL if old.bench.is_limit else ACCESS, "", old.bench, old.checked_at)
        db.execute("UPDATE accounts SET standing = ? WHERE name = ?", (msgspec.json.encode(state).decode(), name))


def from_format_2(db: sqlite3.Connection) -> None:
    """Add the ids of bound folders, and the time until which a dead login still serves."""
    db.execute("ALTER TABLE accounts ADD COLUMN folder_ids TEXT NOT NULL DEFAULT '{}'")
    db.execute("ALTER TABLE accounts ADD COLUMN serves_until REAL NOT NULL DEFAULT 0")
    for name, folders in db.execute("SELECT name, CAST(folders AS TEXT) FROM accounts").fetchall():
        with contextlib.suppress(ValueError):  # reading the store names a damaged account, and the way out
            ids = ids_of(msgspec.convert(json.loads(folders), list[str]))
            db.execute("UPDATE accounts SET folder_ids = ? WHERE name = ?", (json.dumps(ids), name))


STEPS = (from_format_1, from_format_2)

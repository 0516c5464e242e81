import contextlib
import os
import sqlite3

import pytest

from mitmcodex.accounts.account import Account, Pin
from mitmcodex.accounts.login import Login
from mitmcodex.accounts.quota.limits import Cooldown
from mitmcodex.accounts.store import PIN_LIFETIME, Store, StoreError
from mitmcodex.protocol.quota import Window
from mitmcodex.testing import FakeAccount
from tests.support import ROOT


def sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(script)


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_store_of_every_format_opens_whole(tmp_path, version, read_only):
    sql(tmp_path / "db", (ROOT / f"tests/release/frozen/store-format-{version}.sql").read_text(encoding="utf-8"))
    before = (tmp_path / "db").read_bytes()
    Store(tmp_path / "db", read_only=read_only).close()
    assert not read_only or (tmp_path / "db").read_bytes() == before
    with Store(tmp_path / "db", read_only=read_only) as store:
        work, key = store.accounts()
        pin = store.pin("session", 2000)
    assert (pin.account, pin.used_at, pin.moved, pin.refused) == ("work", 1000, True, {"work": {"rs_1"}})
    assert (work.folders, pin.folders) == ((("/srv/work",), {"/srv/work/shop"}) if version > 1 else ((), set()))
    assert (work.name, work.enabled, work.priority, work.ceiling, work.allow_paid) == ("work", True, 2, 80, False)
    assert (work.login.refresh_token, work.login.document["unknown"]) == ("refresh", "kept")
    assert (work.windows(0), work.has_credits, work.state.plan) == ([Window(12.5, 300, 1900000000)], True, "pro")
    assert (work.cooldown(4), work.cooldown(5, "big")) == (
        Cooldown(5, "usage limit", True, 5),
        Cooldown(6, "no", False),
    )
    assert (work.folder_ids, key.serves_until) == (({"/srv/work": "1:2"}, 7) if version > 2 else ({}, 0))
    assert (key.login.api_key, key.enabled, key.allow_paid, key.dead) == ("key", False, True, "refused")


def test_every_file_is_private_under_a_lax_umask(tmp_path):
    old = os.umask(0)
    try:
        with Store(tmp_path / "home" / "db") as store:
            store.add(Account("a", Login(FakeAccount("a").auth_json())))
            assert [path.stat().st_mode & 0o777 for path in store.path.parent.iterdir()] == [0o600] * 3
    finally:
        os.umask(old)


@pytest.mark.parametrize(
    ("script", "says"), [("PRAGMA user_version = 99", "newer mitmcodex"), ("CREATE TABLE t (a)", "another program")]
)
def test_a_newer_or_foreign_database_is_refused_and_left_alone(tmp_path, script, says):
    sql(tmp_path / "db", script)
    before = (tmp_path / "db").read_bytes()
    with pytest.raises(StoreError, match=says):
        Store(tmp_path / "db")
    assert (tmp_path / "db").read_bytes() == before


@pytest.mark.parametrize(
    "damage",
    [
        "priority = 'high'",
        "ceiling = 'x'",
        "login = '[]'",
        "login = 5",
        "standing = '[]'",
        "folders = '5'",
        "dead = x'00'",
    ],
)
def test_a_row_of_the_wrong_type_is_named_and_can_be_removed(tmp_path, damage):
    with Store(tmp_path / "db") as store:
        store.add(Account("a", Login.of_api_key("key")))
        sql(store.path, f"UPDATE accounts SET {damage}")
        with pytest.raises(StoreError, match="the entry of 'a' is damaged"):
            store.accounts()
        store.remove("a")
        assert store.accounts() == []


def test_old_pins_expire(tmp_path):
    with Store(tmp_path / "db") as store:
        store.save({}, {"old": Pin("a", 0)})
        assert (store.pin("old", PIN_LIFETIME - 1), store.pin("old", PIN_LIFETIME + 1)) == (Pin("a", 0), None)
        store.save({}, {"new": Pin("a", PIN_LIFETIME + 1)})
        assert store.pin("old", 0) is None


def test_a_refresh_does_not_undo_a_newer_login(tmp_path):
    fake = FakeAccount("a")
    first = Login(fake.auth_json())
    second = first.refreshed(fake.issue_tokens())
    with Store(tmp_path / "db") as store:
        store.add(Account("a", first))
        store.add(Account("a", second), replace=True)
        store.replace_login(first, first, dead="refresh_token_reused")
        assert [(account.login, account.dead) for account in store.accounts()] == [(second, None)]

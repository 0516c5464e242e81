import contextlib
import sqlite3

from msgspec.structs import replace

from mitmcodex.accounts.account import Account
from mitmcodex.accounts.login import Login
from mitmcodex.accounts.quota.limits import AccountState
from mitmcodex.accounts.store import Store
from mitmcodex.accounts.store_cache import StoreCache


def test_what_waited_out_a_locked_store_is_saved_unless_another_proxy_knows_better(tmp_path, caplog):
    with Store(tmp_path / "db") as store, contextlib.closing(StoreCache(store.path)) as cache:
        for name in "ab":
            store.add(Account(name, Login.of_api_key(name)))
        with contextlib.closing(sqlite3.connect(store.path, isolation_level=None)) as hog:
            hog.execute("BEGIN IMMEDIATE")
            for name in "ab":
                cache.amend(name, lambda state: replace(state, checked_at=10))
        store.save({"b": AccountState(checked_at=20)}, {})
        for view in (cache, store):
            assert [account.state.checked_at for account in view.accounts()] == [10, 20]
    assert caplog.text == ""  # another writer is no cause for alarm

"""Codex's own login and the pool's, as they are on disk. No token is tried or refreshed."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from mitmcodex.accounts import choosing, status
from mitmcodex.accounts.account import Account
from mitmcodex.accounts.choosing import Availability
from mitmcodex.accounts.login import BadLogin, Login
from mitmcodex.accounts.store import Store, StoreError, default_path
from mitmcodex.doctor import Note


def check(auth_file: Path) -> Iterator[Note]:
    own = None
    try:
        own = Login.from_file(auth_file)
        yield Note("ok", f"Codex is signed in with {'an API key' if own.api_key else 'a ChatGPT login'}.")
    except BadLogin:
        if auth_file.exists():
            yield Note("problem", f"{auth_file} is not a login that Codex can use. Run `codex login`.")
        else:
            yield Note("warning", f"There is no {auth_file}. Unless Codex's login is in a keyring, run `codex login`.")
    try:
        yield from _pool(_accounts(), own)
    except StoreError as error:
        yield Note("problem", str(error))


def has_pool() -> bool:
    with contextlib.suppress(StoreError):  # `check` reports it
        return any(account.enabled for account in _accounts())
    return False


def _accounts() -> list[Account]:
    if not default_path().exists():
        return []
    with Store(default_path(), read_only=True) as store:
        return store.accounts()


def _pool(accounts: list[Account], own: Login | None) -> Iterator[Note]:
    now = time.time()
    states = [choosing.availability_of(account, now) for account in accounts]
    for account, state in zip(accounts, states, strict=True):
        is_well = state in choosing.USABLE or state is Availability.DISABLED
        text = f"{account.name} {status.describe(account, now)}."
        yield Note("ok" if is_well else "problem" if state is Availability.DEAD else "warning", text)
        if own and not (own.api_key or account.is_api_key) and own.refresh_token == account.login.refresh_token:
            effect = "It works once, so the next refresh ends one of the two logins"
            advice = f"Run `{account.login_command}`."
            yield Note("problem", f"{account.name} and Codex share a refresh token. {effect}. {advice}")
    if not accounts:
        yield Note("ok", "The pool is empty, so Codex's own login is used.")
    elif not any(state in choosing.USABLE for state in states):
        yield Note("problem", "No account in the pool can serve a turn now. Mend one, or set codex_pool=false.")

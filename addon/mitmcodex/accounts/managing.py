"""What `mitmcodex accounts` does to the store. Each function may raise `StoreError` or `BadLogin`."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mitmcodex.accounts.account import Account
from mitmcodex.accounts.login import BadLogin, Login
from mitmcodex.accounts.refresh import TokenJournal
from mitmcodex.accounts.store import Store, StoreError, default_path


def stored_accounts() -> list[Account]:
    """Read the accounts, without making a store if there is none."""
    if not default_path().exists():
        return []
    with _existing_store() as store:
        return store.accounts()


def log_in(name: str, codex: str | Path, arguments: Sequence[str], **settings: Any) -> Account:
    """Run `codex login` in a temporary home and add its login. A login that cannot be added is left on disk."""
    with Store(default_path()) as store:  # a broken store should stop us before the user has logged in
        home = Path(tempfile.mkdtemp(prefix="login-", dir=store.path.parent))
    command = [str(codex), "login", "-c", "cli_auth_credentials_store=file", *arguments]
    auth = home / "auth.json"
    try:
        done = subprocess.run(command, env={**os.environ, "CODEX_HOME": str(home)})
        if not auth.exists():
            raise BadLogin(f"Codex's login ended (status {done.returncode}) without one. Nothing changed.")
        try:
            account = add(name, Login.from_file(auth), replace=True, **settings)
        except (BadLogin, StoreError) as error:
            kept = f"The new login is kept. Add it with: mitmcodex accounts add NAME --replace --from {auth}"
            raise BadLogin(f"{error}\n{kept}") from None
        auth.unlink()
        return account
    finally:
        if not auth.exists():
            shutil.rmtree(home, ignore_errors=True)


def refuse_if_in_use(name: str, login: Login) -> None:
    """Raise `BadLogin` for the login that the user's own Codex is signed in with."""
    for home in filter(None, (os.environ.get("CODEX_HOME"), "~/.codex")):
        path = Path(home).expanduser() / "auth.json"
        try:
            is_in_use = not login.api_key and Login.from_file(path).refresh_token == login.refresh_token
        except BadLogin:
            continue
        if is_in_use:
            raise BadLogin(
                f"This is the login that Codex is using now ({path}). A refresh token works once, so the pool's "
                f"first refresh would sign Codex out. Give the pool a separate login:\n"
                f"  mitmcodex accounts login {name}"
            )


def add(name: str, login: Login, replace: bool, no_folders: bool = False, **settings: Any) -> Account:
    """Add an account, or replace its login. A replaced one keeps every setting that `settings` leaves out."""
    with Store(default_path()) as store:
        store.add(Account(name, login, **settings), replace)
        return store.configure(name, no_folders=no_folders, **settings)


def configure(name: str, **changes: Any) -> Account:
    with _existing_store() as store:
        return store.configure(name, **changes)


def remove(name: str) -> list[str]:
    """Delete an account and its tokens, and return the folders that were bound to it alone."""
    freed = []
    with _existing_store() as store:
        with contextlib.suppress(StoreError):  # a damaged account can still be removed
            others = {folder for account in store.accounts() if account.name != name for folder in account.folders}
            freed = [folder for folder in store.account(name).folders if folder not in others]
        store.remove(name)
        TokenJournal.of(store.path, name).discard()
    return freed


def _existing_store() -> Store:
    """Open the store, and refuse a file that has lost its content. Only adding an account may start over with one."""
    return Store(default_path(), create=not default_path().exists())

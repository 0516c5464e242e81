"""`mitmcodex accounts`: manage the pool. A running proxy sees each change at its next turn."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from mitmcodex.accounts import store as stores
from mitmcodex.accounts.account import Account
from mitmcodex.accounts.login import BadLogin, Login
from mitmcodex.accounts.refresh import TokenJournal
from mitmcodex.accounts.status import status_of
from mitmcodex.accounts.store import Store, StoreError
from mitmcodex.cli.accounts.status import explain, list_accounts, real_folder, settings_text
from mitmcodex.launch.codex import find_codex
from mitmcodex.protocol.text import decode_saved, printable


class _ExplainingGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (BadLogin, StoreError) as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_ExplainingGroup)
def accounts() -> None:
    """Manage the pool of your own accounts."""


accounts.add_command(list_accounts)
accounts.add_command(explain)


def _valid_name(_context: click.Context, _parameter: click.Parameter, name: str) -> str:
    if not re.fullmatch(r"\w[\w.@+-]{0,63}", name):
        raise click.BadParameter("use up to 64 letters, digits and . @ + - _, starting with a letter or digit.")
    return name


def _percentage(_context: click.Context, _parameter: click.Parameter, given: str | None) -> float | None:
    if given is None:
        return None
    with contextlib.suppress(ValueError):
        if 1 <= (percent := float(given.strip().removesuffix("%"))) <= 100:
            return percent
    raise click.BadParameter("give a percentage from 1 to 100, such as 80.")


def _folders(_context: click.Context, _parameter: click.Parameter, given: tuple[str, ...]) -> list[str] | None:
    return list(map(real_folder, given)) or None


def _settings_options[F: Callable[..., None]](command: F) -> F:
    options = (
        click.option("--priority", type=click.IntRange(-(10**9), 10**9), help="Higher goes first. The default is 0."),
        click.option("--ceiling", metavar="PERCENT", callback=_percentage, help="Stop at this much of any limit."),
        click.option("--allow-paid/--no-allow-paid", default=None, help="May spend credits, or the API key's money."),
        click.option(
            "--folder",
            "folders",
            multiple=True,
            type=click.Path(),
            callback=_folders,
            help="Bind it to this folder too: it serves only there, and no unbound account does.",
        ),
        click.option("--no-folders", is_flag=True, default=None, help="Unbind it from the folders that it has."),
    )
    for option in reversed(options):
        command = option(command)
    return command


@accounts.command(context_settings={"ignore_unknown_options": True})
@click.argument("name", callback=_valid_name)
@click.option("--device-auth", is_flag=True, help="Log in with a device code, for a machine with no browser.")
@_settings_options
@click.argument("codex_arguments", nargs=-1, type=click.UNPROCESSED)
def login(name: str, device_auth: bool, codex_arguments: tuple[str, ...], **settings: Any) -> None:
    """Log in with Codex's own login, for the pool alone. Your Codex stays signed in as it is."""
    codex = shutil.which("codex") or find_codex()
    if codex is None:
        raise click.ClickException("Logging in needs Codex, which is not on PATH. Install it, or use `accounts add`.")
    with Store(stores.default_path()) as store:  # a broken store should stop us before the user has logged in
        home = Path(tempfile.mkdtemp(prefix="login-", dir=store.path.parent))
    command = [str(codex), "login", "-c", "cli_auth_credentials_store=file", *codex_arguments]
    auth = home / "auth.json"
    try:
        done = subprocess.run(command + ["--device-auth"] * device_auth, env={**os.environ, "CODEX_HOME": str(home)})
        if not auth.exists():
            raise click.ClickException(f"Codex's login ended (status {done.returncode}) without one. Nothing changed.")
        try:
            _add(name, Login.from_file(auth), settings, replace=True)
        except (BadLogin, StoreError) as error:
            kept = f"The new login is kept. Add it with: mitmcodex accounts add NAME --replace --from {auth}"
            raise click.ClickException(f"{error}\n{kept}") from None
        auth.unlink()
    finally:
        if not auth.exists():
            shutil.rmtree(home, ignore_errors=True)


@accounts.command()
@click.argument("name", callback=_valid_name)
@click.option("--from", "auth_file", type=click.Path(path_type=Path), help="An auth.json that no Codex uses.")
@click.option("--api-key-stdin", is_flag=True, help="Read an API key from standard input.")
@click.option("--api-key-env", metavar="VARIABLE", help="Read an API key from this environment variable.")
@click.option("--replace", is_flag=True, help="Replace the tokens that the pool has for this account.")
@_settings_options
def add(
    name: str, auth_file: Path | None, api_key_stdin: bool, api_key_env: str | None, replace: bool, **settings: Any
) -> None:
    """Add a login from a file, or an API key. Needs no network."""
    if [auth_file is not None, api_key_stdin, api_key_env is not None].count(True) != 1:
        raise click.UsageError("Give exactly one of --from, --api-key-stdin and --api-key-env.")
    new = Login.from_file(auth_file.expanduser()) if auth_file else _read_api_key(api_key_env)
    _refuse_if_in_use(name, new)
    _add(name, new, settings, replace)
    if auth_file and not new.api_key:
        click.echo(f"The pool now owns this login. Delete {auth_file}: using both copies would end it.", err=True)


@accounts.command()
@click.argument("name")
def remove(name: str) -> None:
    """Delete an account and its tokens."""
    with _existing_store() as store:
        freed = _bound_to_it_alone(store, name)
        store.remove(name)
        TokenJournal.of(store.path, name).discard()
    click.echo(f"Removed {name}.")
    for folder in freed:
        click.echo(printable(f"No account is bound to {folder} now, so others may serve there."), err=True)


@accounts.command()
@click.argument("name")
def enable(name: str) -> None:
    """Use an account again."""
    _configure(name, {"enabled": True})


@accounts.command()
@click.argument("name")
def disable(name: str) -> None:
    """Stop using an account, and keep its login."""
    _configure(name, {"enabled": False})


@accounts.command("set")
@click.argument("name")
@_settings_options
def set_settings(name: str, **settings: Any) -> None:
    """Change an account's priority, ceiling, folders or leave to spend money."""
    if not _given(settings):
        raise click.UsageError("Give --priority, --ceiling, --allow-paid, --no-allow-paid, --folder or --no-folders.")
    _configure(name, _given(settings))


def _add(name: str, new: Login, settings: dict[str, Any], replace: bool) -> None:
    with Store(stores.default_path()) as store:
        store.add(Account(name, new, **_given({**settings, "no_folders": None})), replace)
    _configure(name, _given(settings))  # a replaced login keeps its old settings, bar those given now


def _bound_to_it_alone(store: Store, name: str) -> list[str]:
    with contextlib.suppress(StoreError):  # a damaged row can still be removed
        others = {folder for account in store.accounts() if account.name != name for folder in account.folders}
        return [folder for folder in store.account(name).folders if folder not in others]
    return []


def _existing_store() -> Store:
    """Only adding an account may start over with a store that has lost its content."""
    return Store(stores.default_path(), create=not stores.default_path().exists())


def _configure(name: str, settings: dict[str, Any]) -> None:
    with _existing_store() as store:
        store.bind(name, settings.pop("folders", ()), replace=settings.pop("no_folders", False))
        store.configure(name, **settings)
        row = status_of(store.account(name), time.time())
    who = ", ".join(filter(None, (row["email"], row["plan"], settings_text(row))))
    click.echo(f"{name} ({who}) {row['detail']}")


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _read_api_key(variable: str | None) -> Login:
    """The variable's name is not quoted back: people give the key itself there by mistake."""
    try:
        if variable is not None:
            source, key = "That environment variable", os.environ.get(variable, "")
        elif sys.stdin.isatty():
            source, key = "The prompt", click.prompt("API key", hide_input=True, err=True)
        else:
            source, key = "Standard input", decode_saved(sys.stdin.buffer.read())
        if key := key.strip().strip("\"'"):
            return Login.of_api_key(key)
    except (BadLogin, UnicodeDecodeError):
        raise click.ClickException("That is not an API key. Give the key alone, on one line.") from None
    raise click.ClickException(f"{source} gave no key. Put the API key there, and try again.")


def _refuse_if_in_use(name: str, new: Login) -> None:
    for home in filter(None, (os.environ.get("CODEX_HOME"), "~/.codex")):
        path = Path(home).expanduser() / "auth.json"
        with contextlib.suppress(BadLogin):
            if not new.api_key and Login.from_file(path).refresh_token == new.refresh_token:
                raise click.ClickException(
                    f"This is the login that Codex is using now ({path}). A refresh token works once, so the pool's "
                    f"first refresh would sign Codex out. Give the pool a separate login:\n"
                    f"  mitmcodex accounts login {name}"
                )

"""`mitmcodex accounts`: manage the pool. A running proxy sees each change at its next turn."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from mitmcodex.accounts import managing
from mitmcodex.accounts.account import Account
from mitmcodex.accounts.login import BadLogin, Login
from mitmcodex.accounts.status import status_of
from mitmcodex.accounts.store import StoreError
from mitmcodex.cli.accounts.status import explain, list_accounts, real_folder, settings_text
from mitmcodex.launch.codex import find_codex
from mitmcodex.launch.programs import which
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


def _percentage(_context: click.Context, _parameter: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        if 1 <= (percent := float(text.strip().removesuffix("%"))) <= 100:
            return percent
    raise click.BadParameter("give a percentage from 1 to 100, such as 80.")


def _folders(_context: click.Context, _parameter: click.Parameter, paths: tuple[str, ...]) -> list[str] | None:
    return list(map(real_folder, paths)) or None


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
    codex = which("codex") or find_codex()
    if codex is None:
        raise click.ClickException("Logging in needs Codex, which is not on PATH. Install it, or use `accounts add`.")
    arguments = [*codex_arguments, *["--device-auth"] * device_auth]
    _show(managing.log_in(name, codex, arguments, **_specified(settings)))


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
    managing.refuse_if_in_use(name, new)
    _show(managing.add(name, new, replace, **_specified(settings)))
    if auth_file and not new.api_key:
        click.echo(f"The pool now owns this login. Delete {auth_file}: using both copies would end it.", err=True)


@accounts.command()
@click.argument("name")
def remove(name: str) -> None:
    """Delete an account and its tokens."""
    freed = managing.remove(name)
    click.echo(f"Removed {name}.")
    for folder in freed:
        click.echo(printable(f"No account is bound to {folder} now, so others may serve there."), err=True)


@accounts.command()
@click.argument("name")
def enable(name: str) -> None:
    """Use an account again."""
    _show(managing.configure(name, enabled=True))


@accounts.command()
@click.argument("name")
def disable(name: str) -> None:
    """Stop using an account, and keep its login."""
    _show(managing.configure(name, enabled=False))


@accounts.command("set")
@click.argument("name")
@_settings_options
def set_settings(name: str, **settings: Any) -> None:
    """Change an account's priority, ceiling, folders or leave to spend money."""
    if not _specified(settings):
        raise click.UsageError("Give --priority, --ceiling, --allow-paid, --no-allow-paid, --folder or --no-folders.")
    _show(managing.configure(name, **_specified(settings)))


def _show(account: Account) -> None:
    status = status_of(account, time.time())
    who = ", ".join(filter(None, (status["email"], status["plan"], settings_text(status))))
    click.echo(f"{account.name} ({who}) {status['detail']}")


def _specified(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _read_api_key(variable: str | None) -> Login:
    """Read a key from the variable or standard input. No error quotes `variable`, which may be the key by mistake."""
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

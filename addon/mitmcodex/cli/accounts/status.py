"""`mitmcodex accounts list` and `explain`: what the pool knows, and what it would do."""

import asyncio
import contextlib
import os
import signal
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from mitmcodex.accounts import choosing, status
from mitmcodex.accounts.account import Account
from mitmcodex.accounts.scope import Scope
from mitmcodex.accounts.store import Store, default_path, no_such_account
from mitmcodex.cli import output
from mitmcodex.protocol.text import one_line, printable

_EMPTY = "The pool is empty, so Codex's own login is used. Add to it with: mitmcodex accounts login NAME"


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
@click.option("--refresh", is_flag=True, help="Ask the backend now. This spends no quota.")
@click.option("--set", "options", multiple=True, metavar="OPTION=VALUE", help="A proxy option for --refresh.")
def list_accounts(as_json: bool, refresh: bool, options: tuple[str, ...]) -> None:
    """Show each account's plan, state and limits, as they were last seen."""
    if options and not refresh:
        raise click.UsageError("--set says how to reach the backend, so it needs --refresh.")
    failures = asyncio.run(_refresh(options)) if refresh and _accounts() else {}
    rows = [status.status_of(account, time.time()) for account in _accounts()]
    if as_json:
        output.print_json(rows)
    elif not rows:
        click.echo(_EMPTY)
    else:
        table = output.table("account", "plan", "state", "settings", "quota used")
        for row in rows:
            who = "\n".join(filter(None, (row["name"], row["email"])))
            table.add_row(who, row["plan"] or "-", row["state"], settings_text(row), _quota_text(row))
        output.console().print(table)
        for row in rows:
            if row["detail"] != f"is {row['state']}":
                click.echo(f"{row['name']} {row['detail']}")
    for name, reason in failures.items():
        click.echo(f"Could not check {name}: {one_line(reason.removeprefix('mitmcodex: '))}", err=True)
    if failures:
        raise SystemExit(1)


@click.command()
@click.option("--folder", type=click.Path(), default=".", help="Where Codex runs. The default is here.")
@click.option("--model", default="", help="Count this model's own limits.")
@click.option("--account", "only", multiple=True, metavar="NAME", help="As for `run --account`.")
def explain(folder: str, model: str, only: tuple[str, ...]) -> None:
    """Say which account would serve a new conversation, and why not the others. Needs no network."""
    accounts, place, now = _accounts(), real_folder(folder), time.time()
    names = [account.name for account in accounts]
    if unknown := [name for name in only if name not in names]:
        raise no_such_account(unknown[0], names)
    if not accounts:
        click.echo(_EMPTY)
        return
    chosen, others = status.explain(accounts, Scope(only, frozenset({place})), now, model)
    cost = ", and that costs money" if chosen and choosing.costs_money(chosen, now, model) else ""
    what = f"{model or 'a new conversation'} in {place}"
    click.echo(printable(f"{chosen.name if chosen else 'No account'} would serve {what}{cost}."))
    for name, reason in others.items():
        click.echo(printable(f"  {name} {reason}"))


def real_folder(given: str) -> str:
    """A misspelt folder would protect nothing."""
    if not given:
        raise click.BadParameter("it is empty. For the current folder, give a dot.", param_hint="--folder")
    path = os.path.realpath(os.path.expanduser(given))  # noqa: PTH111  Path's raises for an unknown ~user
    if not Path(path).is_dir():
        raise click.BadParameter(printable(f"{path} is not a folder."), param_hint="--folder")
    return path


def settings_text(row: dict[str, Any]) -> str:
    folders = ", ".join(folder + " (missing)" * (not os.path.isdir(folder)) for folder in row["folders"])  # noqa: PTH112
    parts = (
        f"priority {row['priority']}",
        row["ceiling"] < 100 and f"ceiling {row['ceiling']:g}%",
        row["allow_paid"] and "may pay",
        folders and printable(f"only in {folders}"),
    )
    return ", ".join(filter(None, parts))


def _accounts() -> list[Account]:
    if not default_path().exists():
        return []
    with Store(default_path(), create=False) as store:
        return store.accounts()


async def _refresh(options: Sequence[str]) -> dict[str, str]:
    """Why each account that could not be checked could not. A signal waits for a token refresh that has begun."""
    from mitmcodex.accounts.pool import Pool  # these take most of a second to import
    from mitmcodex.accounts.refresh import Refresher
    from mitmcodex.accounts.store_cache import StoreCache
    from mitmcodex.mitm.standalone import read_settings
    from mitmcodex.upstream.https import Https

    try:
        settings = read_settings(options)
        transport = settings.network.transport()
    except (ValueError, OSError) as error:
        raise output.BadInput(str(error)) from None
    for name in ("SIGTERM", "SIGHUP"):
        if number := getattr(signal, name, None):
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    async with contextlib.aclosing(transport):
        with contextlib.closing(StoreCache(default_path())) as store:
            pool, https = Pool(store, partial(click.echo, err=True)), Https(transport, settings.backends)
            pool.configure(
                (), Refresher(store.path, settings.token_url, settings.network.blocking_client), https.fetch, 0
            )
            checks = pool.quota.check(account for account in store.accounts() if account.enabled and not account.dead)
            return {name: reason for name, check in checks.items() if (reason := await check)}


def _quota_text(row: dict[str, Any]) -> str:
    windows = [window for limit in row["limits"] for window in limit["windows"]]
    width = max([3, *(len(window["title"]) for window in windows)])
    lines = [
        f"{w['title']:>{width}} {output.bar(w['used_percent'] / 100, 10)} {w['used_percent']:3.0f}%"
        + (f" resets {status.local_time(w['reset_at'])}" if w["reset_at"] else "")
        for w in windows
    ]
    return "\n".join(lines + status.notes(row)) or ("-" if row["kind"] == "api_key" else "not known yet")

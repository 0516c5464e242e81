"""`mitmcodex accounts list` and `explain`: what the pool knows, and what it would do."""

import asyncio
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
from mitmcodex.accounts.managing import stored_accounts
from mitmcodex.accounts.scope import Scope
from mitmcodex.accounts.store import check_names
from mitmcodex.cli import output
from mitmcodex.protocol.text import one_line, printable

# A check covers the whole pool, loads no plugin or cassette and waits out no outage, whatever config.yaml says.
_FOR_A_CHECK = (
    "codex_pool=true",
    "codex_reconnect=1",
    "codex_record_mode=none",
    "codex_replay",
    "codex_accounts",
    "codex_plugins",
    "codex_plugin_config",
    "codex_opa_url",
)
_EMPTY = "The pool is empty, so Codex's own login is used. Add to it with: mitmcodex accounts login NAME"


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
@click.option("--refresh", is_flag=True, help="Ask the backend now. This spends no quota.")
@click.option("--set", "options", multiple=True, metavar="OPTION=VALUE", help="A proxy option for --refresh.")
def list_accounts(as_json: bool, refresh: bool, options: tuple[str, ...]) -> None:
    """Show each account's plan, state and limits, as they were last seen."""
    if options and not refresh:
        raise click.UsageError("--set says how to reach the backend, so it needs --refresh.")
    failures = asyncio.run(_refresh(options)) if refresh and stored_accounts() else {}
    entries = [status.status_of(account, time.time()) for account in stored_accounts()]
    if as_json:
        output.print_json(entries)
    elif not entries:
        click.echo(_EMPTY)
    else:
        table = output.table("account", "plan", "state", "settings", "quota used")
        for entry in entries:
            who = "\n".join(filter(None, (entry["name"], entry["email"])))
            table.add_row(who, entry["plan"] or "-", entry["state"], settings_text(entry), _quota_text(entry))
        output.console().print(table)
        for entry in entries:
            if entry["detail"] != f"is {entry['state']}":
                click.echo(f"{entry['name']} {entry['detail']}")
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
    accounts, place, now = stored_accounts(), real_folder(folder), time.time()
    check_names(only, accounts)
    if not accounts:
        click.echo(_EMPTY)
        return
    chosen, others = status.explain(accounts, Scope(only, frozenset({place})), now, model)
    cost = ", and that costs money" if chosen and choosing.costs_money(chosen, now, model) else ""
    what = f"{model or 'a new conversation'} in {place}"
    click.echo(printable(f"{chosen.name if chosen else 'No account'} would serve {what}{cost}."))
    for name, reason in others.items():
        click.echo(printable(f"  {name} {reason}"))


def real_folder(folder: str) -> str:
    """Resolve a `--folder` value, and refuse one that is no folder: a misspelt binding would protect nothing."""
    if not folder:
        raise click.BadParameter("it is empty. For the current folder, give a dot.", param_hint="--folder")
    path = os.path.realpath(os.path.expanduser(folder))  # noqa: PTH111  Path's raises for an unknown ~user
    if not Path(path).is_dir():
        raise click.BadParameter(printable(f"{path} is not a folder."), param_hint="--folder")
    return path


def settings_text(entry: dict[str, Any]) -> str:
    folders = ", ".join(folder + " (missing)" * (not os.path.isdir(folder)) for folder in entry["folders"])  # noqa: PTH112
    parts = (
        f"priority {entry['priority']}",
        entry["ceiling"] < 100 and f"ceiling {entry['ceiling']:g}%",
        entry["allow_paid"] and "may pay",
        folders and printable(f"only in {folders}"),
    )
    return ", ".join(filter(None, parts))


async def _refresh(options: Sequence[str]) -> dict[str, str]:
    """Check every account through the proxy's own wiring, and return the reason for each check that failed."""
    from mitmcodex.accounts.pool import Pool  # these take most of a second to import
    from mitmcodex.mitm import addon

    for name in ("SIGTERM", "SIGHUP"):  # a normal exit waits for a token refresh that has begun
        if number := getattr(signal, name, None):
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    specs = {spec.partition("=")[0]: spec for spec in (*options, *_FOR_A_CHECK)}
    try:
        async with addon.without_proxy([*specs.values()], partial(click.echo, err=True)) as outbound:
            pool = outbound.pipeline.payer
            assert isinstance(pool, Pool)
            return await pool.check_all()
    except addon.BadOption as error:
        raise output.BadInput(printable(str(error))) from None


def _quota_text(entry: dict[str, Any]) -> str:
    windows = [window for limit in entry["limits"] for window in limit["windows"]]
    width = max([3, *(len(window["title"]) for window in windows)])
    lines = [
        f"{w['title']:>{width}} {output.bar(w['used_percent'] / 100, 10)} {w['used_percent']:3.0f}%"
        + (f" resets {status.local_time(w['reset_at'])}" if w["reset_at"] else "")
        for w in windows
    ]
    return "\n".join(lines + status.notes(entry)) or ("-" if entry["kind"] == "api_key" else "not known yet")

"""`mitmcodex doctor`: check the set-up from Codex's side."""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import attrs
import click

from mitmcodex.cli import output
from mitmcodex.cli.paths import UserPath
from mitmcodex.doctor import Note, checks

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


@click.command()
@click.option(
    "--codex-home",
    type=UserPath(path_type=Path, file_okay=False),
    envvar="CODEX_HOME",
    default="~/.codex",
    help="Codex's folder. The default is $CODEX_HOME, else ~/.codex.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one object, with `checks` and `log`.")
@click.option("--live", is_flag=True, help="Instead, try each transport on the real backend. It spends a little quota.")
@click.option("--account", metavar="NAME", help="With --live: the pool account to use.")
@click.option("--model", metavar="MODEL", help="With --live: the model to ask.")
@click.option("--set", "options", multiple=True, metavar="OPTION=VALUE", help="With --live: an option for the proxy.")
def doctor(
    codex_home: Path, as_json: bool, live: bool, account: str | None, model: str | None, options: tuple[str, ...]
) -> None:
    """Check Codex's config and daemon, the proxy, the CA, the accounts and Codex's log.

    Without --live it changes nothing, and dials only the proxy that Codex is set up to use. The exit status is 1 if
    it finds a problem. Warnings leave it 0.
    """
    if live:
        _try_live([*options, *[f"codex_accounts={account}"] * (account is not None)], model, as_json)
    if account or model or options:
        raise click.UsageError("--account, --model and --set are for --live.")
    flat, counts = checks.run(codex_home.expanduser())
    if as_json:
        output.print_json({"checks": _as_json(flat), "log": [attrs.asdict(count) for count in counts]})
    else:
        for area, note in flat:
            _print(area, note)
        if counts:
            table = output.table("day", "event", "cause", "count")
            for count in counts:
                table.add_row(*map(str, attrs.astuple(count)))
            output.console().print("", table)
    _exit(flat)


def _try_live(options: Sequence[str], model: str | None, as_json: bool) -> NoReturn:
    from mitmcodex.doctor import live  # the client takes a while to import

    click.echo(live.NOTICE, err=as_json)
    tried = []
    for trial in live.trials(options, model):
        tried.append(trial)
        if not as_json:
            _print(trial.transport, trial.note)
    best = live.choice(tried)
    flat = [*((trial.transport, trial.note) for trial in tried), ("choice", live.advice(best))]
    if as_json:
        figures = [attrs.asdict(trial) for trial in tried]
        output.print_json({"checks": _as_json(flat), "log": [], "live": figures, "choice": best and best.transport})
    else:
        _print(*flat[-1])
    _exit(flat)


def _print(area: str, note: Note) -> None:
    click.echo(f"{click.style(note.level.ljust(7), fg=_COLOURS[note.level])}  {area:8}  {note.text}")


def _as_json(notes: Sequence[tuple[str, Note]]) -> list[dict[str, str]]:
    return [{"check": area, **attrs.asdict(note)} for area, note in notes]


def _exit(notes: Sequence[tuple[str, Note]]) -> NoReturn:
    raise SystemExit(int(any(note.level == "problem" for _, note in notes)))

"""`mitmcodex doctor`: check the set-up from Codex's side. It changes nothing."""

from pathlib import Path

import attrs
import click

from mitmcodex.cli import output
from mitmcodex.cli.doctor import Note, logins, logs, proxy
from mitmcodex.cli.doctor import config as configs
from mitmcodex.cli.doctor.config import BadConfig, Config

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


@click.command()
@click.option(
    "--codex-home",
    type=click.Path(path_type=Path, file_okay=False),
    envvar="CODEX_HOME",
    default="~/.codex",
    help="Codex's folder. The default is $CODEX_HOME, else ~/.codex.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one object, with `checks` and `log`.")
def doctor(codex_home: Path, as_json: bool) -> None:
    """Check Codex's config, the proxy, the CA, the accounts and Codex's log.

    It changes nothing, and dials only the proxy that Codex is set up to use. The exit status is 1 if it finds
    a problem. Warnings leave it 0.
    """
    home = codex_home.expanduser()
    config, notes = _check_route(home / "config.toml")
    notes["accounts"] = list(logins.check(home / "auth.json"))
    notes["log"], counts = logs.check(config.log_database)
    flat = [(area, note) for area, found in notes.items() for note in found]
    if as_json:
        checks = [{"check": area, **attrs.asdict(note)} for area, note in flat]
        output.print_json({"checks": checks, "log": [attrs.asdict(count) for count in counts]})
    else:
        for area, note in flat:
            click.echo(f"{click.style(note.level.ljust(7), fg=_COLOURS[note.level])}  {area:8}  {note.text}")
        if counts:
            table = output.table("day", "event", "cause", "count")
            for count in counts:
                table.add_row(*map(str, attrs.astuple(count)))
            output.console().print("", table)
    raise SystemExit(int(any(note.level == "problem" for _, note in flat)))


def _check_route(path: Path) -> tuple[Config, dict[str, list[Note]]]:
    """With a config that cannot be used, it is not known where the proxy is."""
    config = Config(path)
    try:
        config = Config.read(path)
        found = list(configs.check(config))
    except BadConfig as error:
        return config, {"config": [Note("problem", str(error))]}
    base, forward = config.base_url, configs.forward_proxy()
    return config, {
        "config": found,
        "proxy": list(proxy.check(base, forward)),
        "CA": list(proxy.check_ca(base, forward)),
    }

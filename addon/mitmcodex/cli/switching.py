"""`mitmcodex on` and `off`: a proxy that stays up, with Codex's config pointing at it."""

import functools
from pathlib import Path
from typing import get_args

import click

from mitmcodex.launch import daemon, set_options
from mitmcodex.launch.gateways import NO_GATEWAY
from mitmcodex.launch.route import unless_openai
from mitmcodex.protocol.text import printable
from mitmcodex.service import files, notices, planning, settings, switching
from mitmcodex.service.settings import KEYS, ManagerName

_tell = functools.partial(click.echo, err=True)
_COMES_BACK = {
    "systemd": "It comes back after a crash and at each login, as a systemd user unit.",
    "launchd": "It comes back after a crash and at each login, as a launchd agent.",
    "windows": "It comes back after a crash, and at each login through a login entry.",
    "none": "It runs detached, with no service manager. It comes back after a crash, but will not survive a reboot: "
    "run `mitmcodex on` again then.",
}


@click.command()
@click.option("--set", "options", multiple=True, metavar="OPTION=VALUE", help="An option for the proxy.")
@click.option("--env", "variables", multiple=True, metavar="NAME", help="Give the proxy this variable too.")
@click.option("--unset", multiple=True, metavar="NAME", help="Forget an option or a variable of an earlier `on`.")
@click.option("--manager", type=click.Choice(get_args(ManagerName.__value__)), help="The default is the platform's.")
@click.option("--restart", is_flag=True, help="Restart even if nothing changes, as after an upgrade.")
def on(
    options: tuple[str, ...],
    variables: tuple[str, ...],
    unset: tuple[str, ...],
    manager: ManagerName | None,
    restart: bool,
) -> None:
    """Keep a proxy running, and point Codex's config.toml at it.

    Run it again to change the options that you name. The others stay. `mitmcodex off` undoes it.
    """
    with switching.alone():
        old = settings.load()
        wanted = planning.plan(old, options, variables, manager, unset)
        new, report = switching.turn_on(old, wanted, _tell, restarts=restart)
    click.echo(printable(f"mitmcodex is on at {new.url}, and {new.config} points there."))
    click.echo(_COMES_BACK[new.manager])
    if old and (dropped := [name for name in old.option_names if name not in new.option_names]):
        _tell(printable(f"No longer set: {', '.join(dropped)}."))
    if kept := [name for name in new.option_names if name not in set_options.by_name(options)]:
        _tell(printable(f"It keeps its options: {', '.join(kept)}. --unset NAME drops one."))
    if not new.gateway and (replaced := unless_openai(KEYS[0], new.replaced.get(KEYS[0]))):
        _tell(printable(f"Codex's {KEYS[0]} named {replaced}, {NO_GATEWAY}"))
    for notice in report.notices:
        _tell("Warning: " * notice.is_warning + notice.text)
    _tell_unseen(report.told)
    if report.needs_token:
        _tell("Warning: codex_client_token is set, so Codex is served only if that token is its API key.")
    for profile in planning.bypassing_profiles(Path(new.codex_home)):
        _tell(printable(f"Warning: under the profile {profile}, Codex goes around the proxy."))
    if not old or old.port != new.port:
        _tell(_restart_advice(Path(new.codex_home), "goes on without the proxy"))
    _tell(printable(f"`mitmcodex status` shows what it does, and its log is {files.log_path()}."))


@click.command()
def off() -> None:
    """Let running turns finish, stop the proxy, and take its lines out of Codex's config.toml."""
    with switching.alone():
        config = switching.turn_off(_tell)
        _tell_unseen(notices.load())
        notices.forget()
    if config is None:
        click.echo("mitmcodex is off already.")
        return
    click.echo(printable(f"mitmcodex is off, and {config} no longer points at it."))
    _tell(_restart_advice(config.parent, "waits for the proxy"))


def _tell_unseen(told: list[notices.Told]) -> None:
    for each in notices.unseen(told):
        _tell(printable(each.line))
    notices.note_shown(told)


def _restart_advice(home: Path, effect: str) -> str:
    advice = f"A Codex that is open {effect}, until you restart it."
    if daemon.environment(home) is None:
        return advice
    return f"{advice} So do the threads that Codex's daemon holds. {daemon.STOP} when they are idle."

"""`mitmcodex run`: one command, with a proxy of its own."""

import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import click

from mitmcodex.captures import history
from mitmcodex.channel.events import Conversed, Event, FirstTurn, Notice
from mitmcodex.cli.paths import UserPath
from mitmcodex.launch import daemon, other_programs, set_options, supervising
from mitmcodex.launch.codex import CodexCommand, refuse_shell_script
from mitmcodex.launch.gateways import BaseUrls
from mitmcodex.launch.home import codex_home
from mitmcodex.launch.proxy import RunProxy
from mitmcodex.launch.route import CodexRoute
from mitmcodex.protocol.text import printable
from mitmcodex.service import beside, inheriting

_CASSETTE = "codex_replay="
_TOKEN_NOTICE = (
    "codex_client_token is set, so Codex is served only if that token is its API key. "
    "To do without it for one run, add `--set codex_client_token`, with no value."
)


def _checked_budgets(context: click.Context, parameter: click.Parameter, budgets: tuple[str, ...]) -> tuple[str, ...]:
    for budget in budgets:
        from mitmcodex.plugins import PluginError  # slow, and most runs have no budget
        from mitmcodex.plugins.builtin import bounds

        try:
            bounds.typed(budget)
        except PluginError as error:
            raise click.BadParameter(str(error)) from None
    return budgets


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-w", "--write", metavar="FILE", help="Keep a flow file here. +FILE appends.")
@click.option("--record", metavar="FILE", help="Keep a recording here. +FILE appends.")
@click.option("--cassette", metavar="FILE", help="Answer from this cassette, or any other capture.")
@click.option("--record-mode", type=click.Choice(["none", "once", "new", "all"]), help="What the cassette records.")
@click.option("--account", "accounts", multiple=True, metavar="NAME", help="Let only this account serve. Repeatable.")
@click.option(
    "--budget",
    "budgets",
    multiple=True,
    metavar="AMOUNT",
    callback=_checked_budgets,
    help="Stop a prompt at this many tokens (2M) or dollars ('$5'). Repeatable.",
)
@click.option("--set", "options", multiple=True, metavar="OPTION=VALUE", help="An option for the proxy.")
@click.option("-s", "--script", "scripts", multiple=True, metavar="FILE", help="Another mitmproxy addon.")
@click.option("--log", type=UserPath(dir_okay=False, path_type=Path), help="Where the proxy's output goes.")
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- codex [ARGUMENTS]...]")
def run(
    record: str | None,
    write: str | None,
    cassette: str | None,
    record_mode: str | None,
    accounts: tuple[str, ...],
    budgets: tuple[str, ...],
    options: tuple[str, ...],
    scripts: tuple[str, ...],
    log: Path | None,
    command: tuple[str, ...],
) -> None:
    """Run Codex through a proxy that starts and ends with it.

    Codex's config stays as it is. The exit status is Codex's, or else the proxy's.
    """
    name, *rest = command or ["codex"]
    program = supervising.locate(name)
    refuse_shell_script(command)
    codex = CodexCommand.find([name, *rest])
    if codex:
        codex.refuse_bypass()
    route = codex.route if codex else CodexRoute()
    base_urls = BaseUrls.of(route, is_codex=codex is not None)
    arguments = [f"--set={option}" for option in options] + [f"--scripts={script}" for script in scripts]
    arguments += [f"--set=codex_accounts={account}" for account in accounts]
    arguments += [f"--set=codex_budget={budget}" for budget in budgets]
    if record is not None:
        arguments.append(f"--set=codex_record={record}")
    if cassette is not None:
        arguments.append(f"--set={_CASSETTE}{cassette}")
    if record_mode:
        arguments.append(f"--set=codex_record_mode={record_mode}")
    notices = _Notices()
    own = set_options.by_name(each.removeprefix("--set=").removeprefix("--") for each in arguments)
    inherited = inheriting.at(base_urls.codex, own, with_scripts=True)
    if inherited.notice:
        click.echo(inherited.notice, err=True)
    environment = {**route.variables.all, **base_urls.variables, **_how_to_record(arguments, command)}
    environment |= inherited.for_launcher
    proxy = RunProxy(arguments, write, log, environment, notices.take)
    try:
        ready = proxy.wait_until_ready()
        if not ready.may_keep_text:
            proxy.log.keep_no_text()
        if ready.needs_token:
            click.echo(_TOKEN_NOTICE, err=True)
        notices.is_holding = sys.stderr.isatty() and (codex is None or codex.draws_on_terminal)
        if codex:
            port, side_port = proxy.ports
            (_, *rest), variables = codex.through(port, side_port if ready.wants_side_requests else None)
            status = supervising.supervise([program, *rest], variables, proxy)
        else:
            uses_service = base_urls.codex in beside.gateways()
            with other_programs.variables(proxy.url, ready, route, base_urls, uses_service=uses_service) as variables:
                _introduce(name, proxy.url, variables)
                status = supervising.supervise([program, *rest], variables, proxy)
    finally:
        proxy_status = proxy.stop()
        notices.release()
    if proxy.log.failure:
        click.echo(f"Warning: {proxy.log.failure}", err=True)
    if proxy_status:
        click.echo(f"The proxy ended with status {proxy_status}. {proxy.last_words()}".rstrip(), err=True)
    if (daemon.environment(codex_home()) or {}).get("HTTPS_PROXY") == proxy.url:
        click.echo(f"Warning: Codex's daemon has kept this proxy, which has ended. {daemon.STOP}.", err=True)
    is_in_history = ready.may_keep_text and not ready.is_replay
    if is_in_history or (codex and "--ephemeral" not in command):  # or else no file has them
        _name_conversations(proxy.channel.events)
    if not (status or proxy_status or FirstTurn() in proxy.channel.events):
        advice = "" if codex else f" {other_programs.RECIPE}"
        if ready.is_replay:
            raise click.ClickException(f"{name} sent the proxy no turn, so nothing was replayed.{advice}")
        if advice:
            click.echo(f"Warning: {name} sent the proxy no turn.{advice}", err=True)
    raise SystemExit(supervising.shell_status(status or proxy_status))


class _Notices:
    """Prints each of the proxy's notices once. While the command may be drawing on the terminal, they wait."""

    def __init__(self) -> None:
        self.is_holding = False
        self._is_printed: dict[Notice, bool] = {}

    def take(self, event: Event) -> None:
        if isinstance(event, Notice):
            self._is_printed.setdefault(event, False)
            if not self.is_holding:
                self.release()

    def release(self) -> None:
        for notice in [notice for notice, is_printed in self._is_printed.items() if not is_printed]:
            self._is_printed[notice] = True
            click.echo(f"Warning: {notice.text}" if notice.is_warning else notice.text, err=True)


def _name_conversations(events: Iterable[Event]) -> None:
    if ids := [printable(event.id[-8:]) for event in events if isinstance(event, Conversed)]:
        named = f"Conversation{'s' * (len(ids) > 1)} {', '.join(ids)}"
        click.echo(f"{named}. To see what was done: mitmcodex actions {ids[-1]}", err=True)


def _how_to_record(arguments: Sequence[str], command: Sequence[str]) -> dict[str, str]:
    """Return the variable with the command that a replay miss suggests, unless that is too long to read."""
    kept = [each.replace("--scripts=", "--script=", 1) for each in arguments if "=codex_record_mode=" not in each]
    kept = [word for each in kept for word in _in_short(each)]
    line = f"mitmcodex run {shlex.join(kept)} --record-mode {{mode}} -- {shlex.join(command)}"
    return {history.RECORDS_AGAIN: line} if len(line) < 2000 else {}


def _in_short(argument: str) -> list[str]:
    path = argument.removeprefix(f"--set={_CASSETTE}")
    return [argument] if path == argument else ["--cassette", path]


def _introduce(name: str, url: str, variables: Mapping[str, str]) -> None:
    base = variables["OPENAI_BASE_URL"]
    click.echo(f"{name} is not Codex. OpenAI's SDKs in it need only OPENAI_BASE_URL={base}", err=True)
    if forward := next((variable for variable, value in variables.items() if value == url), None):
        click.echo(f"It gets that, and {forward}={url} for any Codex that it starts.", err=True)
    else:
        click.echo(f"It gets that, and keeps your own proxy. {other_programs.RECIPE}", err=True)

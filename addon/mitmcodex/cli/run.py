"""`mitmcodex run`: one command, with a proxy of its own."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from mitmcodex.captures import history
from mitmcodex.channel.events import Event, FirstTurn, Notice
from mitmcodex.launch import daemon, other_programs
from mitmcodex.launch.codex import CodexCommand, find_codex, refuse_shell_script
from mitmcodex.launch.gateways import BaseUrls
from mitmcodex.launch.home import codex_home
from mitmcodex.launch.proxy import RunProxy
from mitmcodex.launch.route import BadConfig, CodexRoute
from mitmcodex.protocol.text import printable

_NOT_RUNNABLE, _NOT_FOUND = 126, 127  # as a shell has them
_TOKEN_NOTICE = (
    "codex_client_token is set, so Codex is served only if that token is its API key. "
    "To do without it for one run, add `--set codex_client_token`, with no value."
)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-w", "--write", metavar="FILE", help="Keep the capture in this file. +FILE appends.")
@click.option("--record", metavar="FILE", help="Keep a recording in this file. +FILE appends.")
@click.option("--account", "accounts", multiple=True, metavar="NAME", help="Let only this account serve. Repeatable.")
@click.option("--set", "options", multiple=True, metavar="OPTION=VALUE", help="An option for the proxy.")
@click.option("-s", "--script", "scripts", multiple=True, metavar="FILE", help="Another mitmproxy addon.")
@click.option("--log", type=click.Path(dir_okay=False, path_type=Path), help="Where the proxy's output goes.")
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- codex [ARGUMENTS]...]")
def run(
    record: str | None,
    write: str | None,
    accounts: tuple[str, ...],
    options: tuple[str, ...],
    scripts: tuple[str, ...],
    log: Path | None,
    command: tuple[str, ...],
) -> None:
    """Run Codex through a proxy that starts and ends with it.

    Codex's config stays as it is. The exit status is Codex's, or else the proxy's.
    """
    name, *rest = command or ["codex"]
    program = _locate(name)
    refuse_shell_script(command)
    codex = CodexCommand.find([name, *rest])
    route = codex.route if codex else CodexRoute(codex_home())
    try:
        if codex:
            codex.refuse_bypass()
        base_urls = BaseUrls.of(route, is_codex=codex is not None)
    except BadConfig as error:
        raise click.ClickException(printable(str(error))) from None
    arguments = [f"--set={option}" for option in options] + [f"--scripts={script}" for script in scripts]
    arguments += [f"--set=codex_accounts={account}" for account in accounts]
    if record is not None:
        arguments.append(f"--set=codex_record={record}")
    notices = _Notices()
    environment = {**route.variables.all, **base_urls.variables, **_how_to_record(arguments, command)}
    proxy = RunProxy.start(arguments, write, log, environment, notices.take)
    try:
        ready = proxy.wait_until_ready()
        if not ready.may_keep_text:
            proxy.log.keep_no_text()
        if ready.needs_token:
            click.echo(_TOKEN_NOTICE, err=True)
        notices.is_holding = sys.stderr.isatty()
        if codex:
            port, side_port = proxy.ports
            (_, *rest), variables = codex.through(port, side_port if ready.wants_side_requests else None)
            status = _supervise([program, *rest], variables, proxy)
        else:
            with other_programs.variables(proxy.url, ready, route, base_urls) as variables:
                _introduce(name, variables)
                status = _supervise([program, *rest], variables, proxy)
    finally:
        proxy_status = proxy.stop()
        notices.release()
    if proxy.log.failure:
        click.echo(f"Warning: {proxy.log.failure}", err=True)
    if proxy_status:
        click.echo(f"The proxy ended with status {proxy_status}. {proxy.last_words()}".rstrip(), err=True)
    if (daemon.environment(codex_home()) or {}).get("HTTPS_PROXY") == proxy.url:
        click.echo(f"Warning: Codex's daemon has kept this proxy, which has ended. {daemon.STOP}.", err=True)
    if not (status or proxy_status or FirstTurn() in proxy.channel.events):
        advice = "" if codex else f" {other_programs.RECIPE}"
        if ready.is_replay:
            raise click.ClickException(f"{name} sent the proxy no turn, so nothing was replayed.{advice}")
        if advice:
            click.echo(f"Warning: {name} sent the proxy no turn.{advice}", err=True)
    raise SystemExit(_as_a_shell_says(status or proxy_status))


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


def _how_to_record(arguments: Sequence[str], command: Sequence[str]) -> dict[str, str]:
    """The command that a replay miss prints, unless it is too long to read."""
    kept = [each.replace("--scripts=", "--script=", 1) for each in arguments if "=codex_record_mode=" not in each]
    line = f"mitmcodex run {shlex.join(kept)} --set=codex_record_mode={{mode}} -- {shlex.join(command)}"
    return {history.RECORDS_AGAIN: line} if len(line) < 2000 else {}


def _introduce(name: str, variables: Mapping[str, str]) -> None:
    base = variables["OPENAI_BASE_URL"]
    click.echo(f"{name} is not Codex. OpenAI's SDKs in it need only OPENAI_BASE_URL={base}", err=True)
    if forward := next(filter(variables.get, ("HTTPS_PROXY", "HTTP_PROXY")), None):
        click.echo(f"It gets that, and {forward}={variables[forward]} for any Codex that it starts.", err=True)
    else:
        click.echo(f"It gets that, and keeps your own proxy. {other_programs.RECIPE}", err=True)


def _locate(name: str) -> str:
    """`which` also finds Windows' codex.cmd."""
    if found := shutil.which(name):
        return found
    if Path(name).name != name and Path(name).exists():
        return name  # starting it will say what is wrong with it
    if name == "codex" and (bundled := find_codex()):
        return str(bundled)
    click.echo(f"Error: Found no program {name}. Install it, or give its whole path.", err=True)
    raise SystemExit(_NOT_FOUND)


def _supervise(command: Sequence[str], variables: Mapping[str, str], proxy: RunProxy) -> int:
    """From here on no signal ends this process, so it is there to wait for the proxy's files."""
    try:
        child = subprocess.Popen(command, env={**os.environ, **variables})
    except OSError as error:
        click.echo(f"Error: Cannot run {command[0]}: {error.strerror}.", err=True)
        return _NOT_RUNNABLE
    # A terminal sends its keys' signals to the command too, and Codex takes a second Ctrl-C to mean "quit".
    has_keys = sys.platform == "win32" or any(map(os.isatty, (0, 1, 2)))
    for name in ("SIGINT", "SIGQUIT", "SIGBREAK", "SIGTERM", "SIGHUP"):
        if number := getattr(signal, name, None):
            passes_on = name in ("SIGTERM", "SIGHUP") or not has_keys
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, (lambda number, _: child.send_signal(number)) if passes_on else lambda *_: None)
    if not has_keys:
        threading.Thread(target=_end_with, args=(proxy, child), daemon=True).start()
    return child.wait()


def _end_with(proxy: RunProxy, child: subprocess.Popen[bytes]) -> None:
    """Codex waits for ever for a proxy that has gone, and without a terminal nobody can press Ctrl-C."""
    proxy.process.wait()
    child.terminate()


def _as_a_shell_says(status: int) -> int:
    return 128 - status if status < 0 else status

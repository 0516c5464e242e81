"""`mitmcodex check-proxy`: test any proxy for Codex against the fake backend."""

import contextlib
import difflib
import re
import signal
import textwrap
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click
from yarl import URL

from mitmcodex.captures.saving import Kind
from mitmcodex.cli.output import OUT, BadInput, check_output, print_json, saving
from mitmcodex.conformance import logins, running
from mitmcodex.conformance.checks import CHECKS
from mitmcodex.conformance.proxy_process import ProxyProcess, StartFailure
from mitmcodex.conformance.running import NotReached, Result
from mitmcodex.conformance.stage import DEFAULT_MODEL, Stage
from mitmcodex.launch.supervising import NotFound, locate
from mitmcodex.protocol.addresses import is_loopback
from mitmcodex.protocol.text import printable

_JUNIT = Kind(
    f"a JUnit file of `{running.SUITE}`",
    re.compile(rb'\s*<\?xml[^>]*>\s*<testsuites name="%b"' % running.SUITE.encode()).match,
)
_EXAMPLE = "http://127.0.0.1:8080/backend-api/codex"
_SECONDS = click.FloatRange(0, 3600, min_open=True)


@click.command("check-proxy")
@click.argument("url", required=False)
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@click.option("--backend-port", type=click.IntRange(1, 65535), metavar="PORT", help="Where the fake backend listens.")
@click.option("--only", multiple=True, metavar="NAME", help="Run only this check. Can be repeated.")
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects with name, result and message.")
@click.option("--junit", "junit_file", type=OUT, help="Also write the results here, as JUnit XML.")
@click.option("--write-login", "login_files", multiple=True, type=OUT, help="First write a made-up auth.json here.")
@click.option("--api-key", metavar="KEY", help="The key that the proxy wants from Codex, if any.")
@click.option("--model", help=f"The model to ask for.  [default: {DEFAULT_MODEL}, and real Codex's own]")
@click.option("--timeout", type=_SECONDS, default=10, show_default=True, help="Seconds to wait for an answer.")
@click.option("--silence", type=_SECONDS, default=11, show_default=True, help="Seconds before the slow first byte.")
def check_proxy(
    url: str | None,
    command: Sequence[str],
    backend_port: int | None,
    only: Sequence[str],
    as_json: bool,
    junit_file: Path | None,
    login_files: Sequence[Path],
    api_key: str | None,
    model: str | None,
    timeout: float,
    silence: float,
) -> None:
    """Test whether a proxy for Codex loses the conversation. It needs no account and no network.

    URL is what Codex would have as its base URL. The proxy's upstream must be the fake backend, at
    http://127.0.0.1:PORT/backend-api/codex. A COMMAND starts the proxy, which is stopped at the end.

    Exits 0 if no check fails, 1 if any does, and 2 if none could be run.
    """
    if url is None and login_files:
        _write_logins(login_files)
        return
    address = _parse_url(url)
    if backend_port is None:
        raise click.UsageError("Give --backend-port PORT, and point the proxy's upstream at http://127.0.0.1:PORT.")
    if is_loopback(address.host or "") and address.port == backend_port:
        raise click.UsageError("URL must be the proxy's address, and --backend-port another port, for its upstream.")
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise click.UsageError("--api-key must be printable ASCII, with no spaces.")
    _check_names(only)
    if junit_file:
        check_output(junit_file, _JUNIT, login_files)
    _stop_on_signals()
    with contextlib.ExitStack() as stack:
        try:
            backend = stack.enter_context(logins.open_backend(backend_port))
        except OSError as error:
            reason = str(error.strerror or error).partition(" (while")[0].rstrip(".")  # os.strerror lacks Winsock's
            raise BadInput(f"Cannot listen on port {backend_port}: {reason}. Choose another --backend-port.") from None
        _write_logins(login_files)
        try:
            process = (
                stack.enter_context(ProxyProcess([locate(command[0]), *command[1:]], address)) if command else None
            )
        except (StartFailure, NotFound) as error:
            raise BadInput(str(error)) from None
        stage = Stage(str(address).rstrip("/"), backend, logins.codex_login(backend, api_key), model, timeout, silence)
        results = _run(stage, only, process, shows=not as_json)
        if not process:  # the proxy runs on, and a pool must be ready for the next run
            time.sleep(max(0, stage.limit_resets_at - time.time()))
    if as_json:
        print_json([{"name": one.name, "result": one.result, "message": one.message} for one in results])
    if junit_file:
        with saving(junit_file, _JUNIT, private=False) as file:
            file.write(running.junit(results))
    raise SystemExit(int(any(result.result == "fail" for result in results)))


def _run(stage: Stage, only: Sequence[str], process: ProxyProcess | None, shows: bool) -> list[Result]:
    results = []
    try:
        for result in running.run(stage, only):
            results.append(result)
            if shows:
                click.echo(f"{result.result}  {result.name}")
                if result.message:
                    click.echo(textwrap.indent(result.message, "      "))
    except NotReached as stop:
        click.echo(f"Error: {stop}" + (f"\n{process.describe()}" if process else ""), err=True)
        return [stop.result]
    if process and process.has_ended:
        click.echo(process.describe(), err=True)
    if shows:
        counts = Counter(result.result for result in results)
        hint = " Run one again with --only NAME." if counts["fail"] and not only else ""
        click.echo(f"{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped.{hint}")
    return results


def _parse_url(text: str | None) -> URL:
    with contextlib.suppress(ValueError):
        url = URL(text or "")
        is_plain = not (url.query_string or url.fragment or url.user or url.password)
        if url.scheme in ("http", "https") and url.host and url.port and is_plain:
            if url.path.rstrip("/").endswith("/responses"):
                raise click.UsageError("Leave /responses out of URL. Codex adds it to its base URL.")
            return url
    raise click.UsageError(f"URL must be Codex's base URL for the proxy, such as {_EXAMPLE}, with no login or query.")


def _check_names(only: Sequence[str]) -> None:
    names = [check.name for check in CHECKS]
    for name in only:
        if name not in names:
            guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, names, 1))
            raise click.UsageError(f"No check is named {printable(name)}.{guess} The checks are {', '.join(names)}.")


def _write_logins(paths: Sequence[Path]) -> None:
    for path in paths:
        try:
            logins.write_login(path)
        except FileExistsError as error:
            raise BadInput(
                f"{error.filename} is already there, and stays as it is. Give --write-login another name."
            ) from None
        except OSError as error:
            raise BadInput(f"Cannot write {path}: {error.strerror}.") from None
        click.echo(printable(f"A made-up login is in {path}"), err=True)


def _stop_on_signals() -> None:
    """Unwind on a signal, so that the proxy and real Codex are stopped too."""

    def stop(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if (number := getattr(signal, name, None)) and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):
            signal.signal(number, stop)

"""`mitmcodex serve` and `mitmcodex script`: mitmproxy itself, with the addon loaded."""

import os
import signal
import subprocess
import sys
from typing import Literal

import click

from mitmcodex.captures import history
from mitmcodex.launch.tools import PATH

_TOOLS: dict[str, Literal["mitmproxy", "mitmweb"]] = {"console": "mitmproxy", "web": "mitmweb"}
_LAUNCHER = "mitmcodex.mitm.internals.saved_flows"
"""Starts mitmproxy so that the file of `-w` is checked before it is emptied."""
_ONLY_PRINT = {"-h", "--options", "--commands", "--version"}


@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.option("--ui", type=click.Choice(list(_TOOLS)), help="Show flows in the terminal or a browser, not as a log.")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[MITMPROXY ARGUMENTS]...")
def serve(ui: str | None, arguments: tuple[str, ...]) -> None:
    """Run the proxy until Ctrl-C, on 127.0.0.1:8080 unless told otherwise.

    Other arguments go to mitmproxy, such as -p PORT, -w FILE and --set OPTION=VALUE. -h lists them all.
    """
    if ui == "console" and not sys.stdout.isatty() and _ONLY_PRINT.isdisjoint(arguments):
        raise click.ClickException("--ui console needs a terminal. Leave it out for a log, or use --ui web.")
    # As an option rather than a flag, so that both --listen-host and config.yaml win over it.
    loopback = [] if any("listen_host" in given for given in arguments) else ["--set", "listen_host=127.0.0.1"]
    command = [
        sys.executable,
        "-P",
        "-m",
        _LAUNCHER,
        _TOOLS[ui] if ui else "mitmdump",
        "-s",
        str(PATH),
        *loopback,
        *arguments,
    ]
    os.environ[history.WANTED] = "1"
    if sys.platform == "win32":  # where exec would give the prompt back at once
        signal.signal(signal.SIGINT, lambda *_: None)
        raise SystemExit(subprocess.call(command))
    os.execv(command[0], command)


@click.command()
def script() -> None:
    """Print the path of the addon, for `mitmdump -s`."""
    click.echo(PATH)

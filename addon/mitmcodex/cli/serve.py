"""`mitmcodex serve` and `mitmcodex script`: mitmproxy itself, with the addon loaded."""

import sys

import click

from mitmcodex.captures import history
from mitmcodex.launch import set_options, supervising
from mitmcodex.launch.tools import PATH, Tool, with_addon
from mitmcodex.service import inheriting

_TOOLS: dict[str, Tool] = {"console": "mitmproxy", "web": "mitmweb"}
_ONLY_PRINT = {"--help", "--options", "--commands", "--version"}


@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.option("--ui", type=click.Choice(list(_TOOLS)), help="Show flows in the terminal or a browser, not as a log.")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[MITMPROXY ARGUMENTS]...")
@click.pass_context
def serve(context: click.Context, ui: str | None, arguments: tuple[str, ...]) -> None:
    """Run the proxy until Ctrl-C, on 127.0.0.1:8080 unless told otherwise.

    It prints the lines for Codex's config.toml that send Codex through it, and keeps the turns in the history.

    \b
    Other arguments go to mitmproxy, such as:
      -p PORT             Listen on another port.
      -w FILE             Also keep a flow file.
      --set OPTION=VALUE  Set an option. --options lists them all.

    For mitmproxy's own help: mitmcodex serve -- --help
    """
    if "-h" in arguments:  # as a click option, it would also match the h in -wother.mitm
        click.echo(context.get_help())
        return
    if ui == "console" and not sys.stdout.isatty() and _ONLY_PRINT.isdisjoint(arguments):
        raise click.ClickException("--ui console needs a terminal. Leave it out for a log, or use --ui web.")
    inherited = inheriting.for_codex(set_options.on_command_line(arguments)) if ui else inheriting.Inherited()
    if inherited.notice:  # a viewer can resend a turn
        click.echo(inherited.notice, err=True)
    variables = {**inherited.for_launcher, history.WANTED: "1"}
    supervising.become([*with_addon(_TOOLS[ui] if ui else "mitmdump"), *arguments], variables)


@click.command()
def script() -> None:
    """Print the path of the addon, for `mitmdump -s`."""
    click.echo(PATH)

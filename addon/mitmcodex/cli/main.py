"""The entry point. A command's module is imported only when it runs, since some need all of mitmproxy."""

import importlib
import io
import sys

import click

_COMMANDS = {
    "demo": "demo:demo",
    "run": "run:run",
    "serve": "serve:serve",
    "script": "serve:script",
    "accounts": "accounts.command:accounts",
    "sessions": "inspecting.sessions:sessions",
    "usage": "usage:usage",
    "report": "report:report",
    "actions": "inspecting.actions:actions",
    "turns": "inspecting.turns:turns",
    "show": "inspecting.show:show",
    "diff": "inspecting.diff:diff",
    "resend": "inspecting.resend:resend",
    "context": "inspecting.context:context",
    "lint": "inspecting.lint:lint",
    "doctor": "doctor:doctor",
    "replay": "replay:replay",
    "scrub": "scrub:scrub",
    "convert": "convert:convert",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, name = _COMMANDS[cmd_name].split(":")
        command: click.Command = getattr(importlib.import_module(f"mitmcodex.cli.{module}"), name)
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="mitmcodex")
def main() -> None:
    """See, check and replay everything that Codex and its model say to each other."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a GBK console has no emoji

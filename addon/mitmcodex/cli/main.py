"""The entry point. A command's module is imported only when it runs, since some need all of mitmproxy."""

import importlib
import sys
from typing import Any

import click

from mitmcodex.protocol.text import set_up_output

_MODULES = {
    "demo": "demo",
    "run": "run",
    "on": "switching",
    "status": "status",
    "off": "switching",
    "serve": "serve",
    "script": "serve",
    "accounts": "accounts.command",
    "sessions": "inspecting.sessions",
    "usage": "usage",
    "report": "report",
    "actions": "inspecting.actions",
    "turns": "inspecting.turns",
    "show": "inspecting.show",
    "diff": "inspecting.diff",
    "resend": "inspecting.resend",
    "context": "inspecting.context",
    "lint": "inspecting.lint",
    "doctor": "doctor",
    "check-proxy": "check_proxy",
    "replay": "replay",
    "scrub": "copying",
    "convert": "copying",
}


class _LazyGroup(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        """On Windows, click would put a variable's value into a prompt that names it. paths.py expands files alone."""
        set_up_output(sys.stdout, sys.stderr)
        return super().main(*arguments, **options, windows_expand_args=False)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"mitmcodex.cli.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="mitmcodex")
def main() -> None:
    """See, check and replay everything that Codex and its model say to each other."""

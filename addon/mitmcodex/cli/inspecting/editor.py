"""Open a file in the user's editor."""

import os
import shlex
import sys

import click

from mitmcodex.launch.programs import which


def edit(filename: str) -> None:
    """Wait while the user edits the file. Raises `click.ClickException`, or `ValueError` for an unclosed quote."""
    setting = os.environ.get("VISUAL") or os.environ.get("EDITOR")
    editor = shlex.join(windows_command(setting)) if setting and sys.platform == "win32" else None
    click.edit(filename=filename, editor=editor)


def windows_command(setting: str) -> list[str]:
    """Split an editor's command line, in which a backslash is no escape. Windows itself would not find `code.cmd`."""
    words = [setting] if which(setting) else [word.strip("\"'") for word in shlex.split(setting, posix=False)]
    return [which(name) or name for name in words[:1]] + words[1:]

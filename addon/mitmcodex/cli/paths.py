"""File arguments. Windows' shells leave `~` and wildcards to the program, so there they are expanded here.

click would do that to every argument, prompts and secrets included, and main.py turns that off.
"""

import glob
import os
import sys
from pathlib import Path
from typing import Any

import click

SHELL_EXPANDS = sys.platform != "win32"


class UserPath(click.Path):
    """A path that may start with `~`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(value if SHELL_EXPANDS else os.path.expanduser(value), param, ctx)  # noqa: PTH111


class Files(click.Argument):
    """An argument of any number of paths, each of which may be a pattern."""

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        names = [name for pattern in value for name in matches(pattern)] if isinstance(value, tuple) else value
        return super().type_cast_value(ctx, names)


def matches(pattern: str) -> list[str]:
    """Return the files that a pattern names. Without any, it stands for itself."""
    if SHELL_EXPANDS or Path(pattern).exists():
        return [pattern]
    return sorted(glob.glob(os.path.expanduser(pattern), recursive=True)) or [pattern]  # noqa: PTH111, PTH207

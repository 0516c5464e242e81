"""File arguments. Windows' shells leave `~` and wildcards to the program, so there they are expanded here.

click would do that to every argument, prompts and secrets included, and main.py turns that off.
"""

import glob
import os
import sys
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
    """Return the files that a pattern names. Without any, it stands for itself.

    Brackets are first taken as a part of a name, as in the cassette `test_a[1].jsonl`, and only then as a set.
    """
    if SHELL_EXPANDS:
        return [pattern]
    whole = os.path.expanduser(pattern)  # noqa: PTH111
    for reading in (whole.replace("[", "[[]"), whole):
        if found := glob.glob(reading, recursive=True):  # noqa: PTH207
            return sorted(found)
    return [pattern]

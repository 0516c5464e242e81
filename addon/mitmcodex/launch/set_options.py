"""The values of `--set`, as mitmproxy spells them: NAME=VALUE, or a bare NAME."""

import argparse
import json
import os
from collections.abc import Iterable, Sequence

_HANDED_OVER = "MITMCODEX_OPTIONS"


def by_name(specs: Iterable[str]) -> dict[str, list[str]]:
    """Group whole specs by their option. Merge two results with `|` to let the second win."""
    grouped: dict[str, list[str]] = {}
    for spec in specs:
        grouped.setdefault(spec.partition("=")[0], []).append(spec)
    return grouped


def on_command_line(arguments: Sequence[str] | None = None) -> dict[str, list[str]]:
    """Return the `--set` specs among these arguments, or else this process's own, by option."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--set", action="append", default=[])
    return by_name(parser.parse_known_args(arguments)[0].set)


def as_arguments(specs: Iterable[str]) -> list[str]:
    """Return mitmproxy's arguments for these specs. `--set scripts` would lose against our own `-s`."""
    return [f"--{spec}" if spec.startswith("scripts=") else f"--set={spec}" for spec in specs]


def hand_over(specs: Sequence[str]) -> dict[str, str]:
    """Return the variable that gives the launcher specs which may be secret. Other users can read a command line."""
    return {_HANDED_OVER: json.dumps(specs)} if specs else {}


def take_over() -> list[str]:
    """Return the specs of `hand_over` as arguments. A program that a plugin starts does not get them."""
    return as_arguments(json.loads(os.environ.pop(_HANDED_OVER, "[]")))

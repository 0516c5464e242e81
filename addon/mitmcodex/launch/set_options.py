"""The values of `--set`, as mitmproxy spells them: NAME=VALUE, or a bare NAME."""

import argparse
from collections.abc import Iterable


def by_name(specs: Iterable[str]) -> dict[str, list[str]]:
    """Group whole specs by their option. Merge two results with `|` to let the second win."""
    grouped: dict[str, list[str]] = {}
    for spec in specs:
        grouped.setdefault(spec.partition("=")[0], []).append(spec)
    return grouped


def on_command_line() -> dict[str, list[str]]:
    """Return this process's own `--set` specs, by option."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--set", action="append", default=[])
    return by_name(parser.parse_known_args()[0].set)

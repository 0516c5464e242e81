"""The service's options that also hold for `run`, `resend` and the viewers.

Those commands send their turns past the service. Without its plugins and limits they would send, keep and spend what
plain Codex would not.
"""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence

import attrs

from mitmcodex.launch import set_options
from mitmcodex.launch.route import BadConfig, CodexRoute
from mitmcodex.protocol.text import printable
from mitmcodex.service import beside, environment, settings

_SHARED = re.compile(r"confdir|codex_(?!record|replay|client_token$|keep$).*")
"""The others name the service's own files or clients."""
_ADDED_TO = ("codex_plugins", "codex_budget", "scripts")

type Specs = Mapping[str, Sequence[str]]
"""Whole `--set` values, by option."""


@attrs.frozen(repr=False)
class Inherited:
    specs: Sequence[str] = ()
    """`--set` values that go before the command's own. They may hold credentials."""
    variables: Mapping[str, str] = attrs.field(factory=dict)
    """What the service's plugins need, and this shell lacks."""

    @property
    def for_launcher(self) -> dict[str, str]:
        """What to add to a proxy's environment."""
        return {**self.variables, **set_options.hand_over(self.specs)}

    @property
    def notice(self) -> str:
        names = ", ".join(set_options.by_name(self.specs))
        return names and printable(f"These options of `mitmcodex on` apply here too: {names}.")


def at(base_url: str | None, own: Specs, *, with_scripts: bool = False) -> Inherited:
    """Return what a command with the options `own` takes, if this base URL is the service's. Raises `ServiceError`."""
    if base_url not in beside.gateways() or not (known := settings.load()) or known.url != base_url:
        return Inherited()
    specs = []
    for name, of_service in set_options.by_name(known.options).items():
        if not (_SHARED.fullmatch(name) or (with_scripts and name == "scripts")):
            continue
        if not is_overruled(name, own):
            specs += of_service
        elif name in _ADDED_TO and name not in own[name]:  # a bare name empties the list
            specs += _not_among(of_service, own[name])
    needed = {name: value for name, value in known.environment.items() if not environment.is_of_network(name)}
    return Inherited(specs, {name: value for name, value in needed.items() if name not in os.environ})


def for_codex(own: Specs) -> Inherited:
    """Return what a command takes if Codex's config leads to the service. Raises `ServiceError`."""
    with contextlib.suppress(BadConfig):
        return at(str(CodexRoute().base_url), own)
    known = settings.load()  # a slip in Codex's config must not switch a guard off
    return at(known.url if known else None, own)


def is_overruled(name: str, newer: Specs) -> bool:
    """Whether an earlier option is given again in `newer`, or cannot stand beside one there."""
    if name == "codex_pool" and "codex_accounts" in newer:
        return True
    return name in newer or (name == "codex_accounts" and "codex_pool=false" in newer.get("codex_pool", ()))


def _not_among(of_service: Sequence[str], own: Sequence[str]) -> list[str]:
    """Leave out each plugin or addon that the command names too, since none may be loaded twice."""
    repeated = _one_by_one(environment.lasting(own))
    return [spec for spec in _one_by_one(of_service) if spec not in repeated]


def _one_by_one(specs: Sequence[str]) -> list[str]:
    split = []
    for name, _, value in (spec.partition("=") for spec in specs):
        parts = value.split(",") if name == "codex_plugins" else [value]
        split += [f"{name}={part.strip()}" for part in parts if part.strip()]
    return split

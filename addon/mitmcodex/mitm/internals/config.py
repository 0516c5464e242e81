"""Make `--set` win over config.yaml. Left to itself, mitmproxy lets the file replace it, and says nothing."""

import difflib
import logging
from collections.abc import Container
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from mitmproxy import ctx
from mitmproxy.addonmanager import Loader
from mitmproxy.exceptions import OptionsError
from mitmproxy.optmanager import OptManager, load_paths

from mitmcodex.launch import set_options

logger = logging.getLogger(__name__)

_REMOVED = {"codex_replay_pacing": "Use codex_replay_speed=1."}


def load(options: OptManager, already_set: Container[str]) -> None:
    """Read config.yaml into `options`, but for the names in `already_set`. Raises `OptionsError`."""

    def update(**values: Any) -> None:
        try:
            options.update_defer(**{name: value for name, value in values.items() if name not in already_set})
        except TypeError as error:
            raise OptionsError(str(error)) from None

    files = (Path(options.confdir, name) for name in ("config.yaml", "config.yml"))
    load_paths(cast(OptManager, SimpleNamespace(update_defer=update)), *files)


def unknown_names(options: OptManager) -> list[str]:
    """Return an error message for each `codex_` name that was set, and is no option."""
    known = [name for name in options.keys() if name.startswith("codex_")]  # noqa: SIM118 - not a dict

    def advice(name: str) -> str:
        return _REMOVED.get(name) or f"Did you mean {difflib.get_close_matches(name, known, n=1, cutoff=0)[0]}?"

    return [f"there is no option {name}. {advice(name)}" for name in options.deferred if name.startswith("codex_")]


class DeferredOptions:
    """Applies the values that mitmproxy has held back until our script declared their options.

    It must be the last addon. mitmproxy would answer a value of the wrong type with a traceback, and a bare mitmdump
    has already let config.yaml replace `--set`.
    """

    name = "codex-deferred-options"

    def load(self, loader: Loader) -> None:
        deferred, typed = ctx.options.deferred, set_options.on_command_line()
        declared = {name: deferred.pop(name) for name in list(deferred) if name in ctx.options}
        for name, value in declared.items():
            deferred[name] = value
            try:
                if name in typed:
                    ctx.options.set(*typed[name])
                else:
                    ctx.options.process_deferred()
            except (OptionsError, TypeError) as error:
                logger.error(f"mitmcodex: {name} has a value of the wrong type. {error}")
            deferred.pop(name, None)

    def running(self) -> None:
        for message in unknown_names(ctx.options):  # mitmproxy would wait for ever for a script that declares it
            logger.error(f"mitmcodex: {message}")

"""mitmproxy defers the options of a script until it has loaded, and is careless with them."""

import argparse
import difflib
import logging

from mitmproxy import ctx
from mitmproxy.addonmanager import Loader
from mitmproxy.exceptions import OptionsError

logger = logging.getLogger(__name__)


class GivenOptions:
    """Goes last. mitmproxy applies --set values after `load`, and meets one of the wrong type with a traceback."""

    name = "codex-given-options"

    def load(self, loader: Loader) -> None:
        deferred = ctx.options.deferred
        given = {name: deferred.pop(name) for name in list(deferred) if name in ctx.options}
        typed = set_on_command_line()
        for name, value in given.items():
            deferred[name] = value
            try:
                if specs := [spec for spec in typed if spec.partition("=")[0] == name]:
                    ctx.options.set(*specs)  # mitmproxy lets config.yaml replace them, and says nothing
                else:
                    ctx.options.process_deferred()
            except (OptionsError, TypeError) as error:
                logger.error(f"mitmcodex: {name} has a value of the wrong type. {error}")
            deferred.pop(name, None)

    def running(self) -> None:
        known = [name for name in ctx.options.keys() if name.startswith("codex_")]  # noqa: SIM118 - not a dict
        for name in ctx.options.deferred:  # mitmproxy would wait for ever for a script that declares it
            if name.startswith("codex_"):
                nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
                logger.error(f"mitmcodex: there is no option {name}. Did you mean {nearest}?")


def set_on_command_line() -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--set", action="append", default=[])
    return list(parser.parse_known_args()[0].set)

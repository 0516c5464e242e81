"""The addon itself: its options and its life cycle."""

import argparse
import asyncio
import difflib
import logging

import attrs
from mitmproxy import ctx, version
from mitmproxy.addonmanager import Loader
from mitmproxy.exceptions import OptionsError

from mitmcodex.mitm import options
from mitmcodex.mitm.internals import hooks, seam
from mitmcodex.mitm.serve import offload, turn_flows
from mitmcodex.mitm.services import Services

logger = logging.getLogger(__name__)


@attrs.define(eq=False)
class Codex:
    services: Services
    name: str = "codex"
    _janitor: asyncio.Task[None] | None = None

    def load(self, loader: Loader) -> None:
        options.declare(loader)
        if missing := seam.check():
            lacks = ", ".join(missing)
            logger.error(f"mitmcodex: mitmproxy {version.VERSION} lacks {lacks}. Install 'mitmproxy>=12.3,<13'.")

    def configure(self, updated: set[str]) -> None:
        hooks.listeners.forget()  # the scripts may be in a new order
        if options.NAMES & set(updated):
            with options.explained(updated):
                self.services.configure(options.Settings.read())

    def running(self) -> None:
        if self._janitor is None:
            self._janitor = asyncio.create_task(self.services.close_at_exit())
            offload.shorten_pauses()
        known = [name for name in ctx.options.keys() if name.startswith("codex_")]  # noqa: SIM118 - not a dict
        for name in ctx.options.deferred:  # mitmproxy would wait for ever for a script that declares it
            if name.startswith("codex_"):
                nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
                logger.error(f"mitmcodex: there is no option {name}. Did you mean {nearest}?")

    def done(self) -> None:
        """On a reload the same objects are registered again, so open sockets and running turns carry on."""
        if ctx.master.should_exit.is_set():
            for turn_flow in turn_flows.running:
                turn_flow.cut_short()
            logging.getLogger("asyncio").addFilter(_is_no_cancellation)


class GivenValues:
    """Goes last. mitmproxy applies --set values after `load`, and meets one of the wrong type with a traceback."""

    name = "codex-given-values"

    def load(self, loader: Loader) -> None:
        deferred = ctx.options.deferred
        given = {name: deferred.pop(name) for name in list(deferred) if name in ctx.options}
        typed = _set_on_command_line()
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


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """Early releases of Python 3.12 print a traceback for each connection that is still open at exit."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def _set_on_command_line() -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--set", action="append", default=[])
    return list(parser.parse_known_args()[0].set)

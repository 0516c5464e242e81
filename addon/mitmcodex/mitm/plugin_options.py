"""The options that choose and configure plugins."""

import asyncio
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Optional

import attrs
from mitmproxy import ctx
from mitmproxy.addonmanager import Loader
from mitmproxy.exceptions import OptionsError

from mitmcodex.mitm import options
from mitmcodex.mitm.services import Services
from mitmcodex.mitm.ui.log import say
from mitmcodex.plugins.chain import Chain
from mitmcodex.plugins.loading import PluginConfigError, load_chain

_OPTIONS: dict[str, tuple[Any, Any, str]] = {
    "codex_plugins": (Sequence[str], [], "Plugins to run, in order: built-in names, module:Class, or .py files."),
    "codex_plugin_config": (Optional[str], None, "A TOML file with a table of settings for each plugin to run."),
    "codex_opa_url": (Optional[str], None, "The full data URL of an OPA rule or package. Turns the opa plugin on."),
}


@attrs.define(eq=False)
class PluginOptions:
    services: Services
    name: str = "codex-plugin-options"
    _chains: list[Chain] = attrs.field(factory=list)
    """One that has been replaced may still have turns running, so all are closed at exit."""
    _janitor: asyncio.Task[None] | None = None

    def load(self, loader: Loader) -> None:
        for name, (kind, default, text) in _OPTIONS.items():
            loader.add_option(name, kind, default, text)

    def configure(self, updated: set[str]) -> None:
        if _OPTIONS.keys() & set(updated):
            with options.explained(updated):
                self.services.plugins = self._load_chain()
                self._chains.append(self.services.plugins)

    def running(self) -> None:
        self._janitor = self._janitor or asyncio.create_task(self._close_at_exit())
        if slots := self.services.plugins.slots:
            say(f"mitmcodex runs the plugins {', '.join(f'{slot.name} ({slot.mode})' for slot in slots)}.")

    def _load_chain(self) -> Chain:
        given = ctx.options
        if given.codex_plugin_config == "":  # as from an unset shell variable, which must not switch a policy off
            raise OptionsError("codex_plugin_config is empty. Give a file, or leave the option out.")
        config = Path(given.codex_plugin_config).expanduser() if given.codex_plugin_config else None
        names = options.comma_separated(given.codex_plugins)
        try:
            return load_chain(names, config, given.codex_opa_url, pool_secrets=self._pool_secrets)
        except PluginConfigError as error:
            raise OptionsError(str(error)) from None

    def _pool_secrets(self) -> list[str]:
        accounts = self.services.ledger.accounts() if self.services.uses_pool else []
        return [secret for account in accounts for secret in account.login.secrets]

    async def _close_at_exit(self) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        for chain in self._chains:
            await chain.aclose()

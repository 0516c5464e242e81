"""What the addon's parts share: the settings, and the pipeline that is built from them."""

import asyncio
import contextlib
from collections.abc import Callable

import attrs
import httpx
from mitmproxy.exceptions import OptionsError

from mitmcodex.accounts import store
from mitmcodex.accounts.origins import Origins
from mitmcodex.accounts.pool import OwnLogin, Pool
from mitmcodex.accounts.quota_tracker import QuotaTracker
from mitmcodex.accounts.refresh import Refresher
from mitmcodex.accounts.store_cache import StoreCache
from mitmcodex.accounts.tokens import Tokens
from mitmcodex.conversation.transcript import Budget
from mitmcodex.conversation.turn import Turn
from mitmcodex.mitm.options import Settings
from mitmcodex.pipeline.steps import Pipeline
from mitmcodex.plugins.chain import Chain
from mitmcodex.upstream.base import Upstream
from mitmcodex.upstream.https import Https
from mitmcodex.upstream.network import Network

_REMEMBERED_THREADS = 4096


@attrs.define(repr=False)
class Services:
    settings: Settings = attrs.field(init=False)
    https: Https = attrs.field(init=False)
    is_configured: bool = False
    plugins: Chain = attrs.field(factory=Chain)
    recording: Upstream | None = None
    """When set, it answers everything: nothing is dialled, and the account store stays shut."""
    observers: list[Callable[[Turn], None]] = attrs.field(factory=list)
    """Called with each turn that has ended, before its flow's last hook."""
    budget: Budget = attrs.field(factory=Budget)
    ledger: StoreCache = attrs.field(factory=lambda: StoreCache(store.default_path()))
    _pool: Pool = attrs.field(init=False)
    _origins: Origins = attrs.field(factory=Origins)
    _transports: dict[Network, httpx.AsyncBaseTransport] = attrs.field(factory=dict)
    _turn_counts: dict[str, int] = attrs.field(factory=dict)

    def configure(self, settings: Settings) -> None:
        """Turns that are running finish with the settings that they started with."""
        network = settings.network
        if network not in self._transports:
            try:
                self._transports[network] = network.transport()
            except OSError as error:
                reason = error.strerror or error.args[0]
                raise OptionsError(
                    f"codex_upstream_ca: cannot use {network.ca_file}: {reason}. Give a PEM file."
                ) from None
        self.https = Https(self._transports[network], settings.backends, settings.limits, settings.timeout)
        tokens = Tokens(Refresher(self.ledger.path, settings.token_url, network.blocking_client))
        self._pool = Pool(self.ledger, tokens, QuotaTracker(self.ledger, tokens, self.https.fetch), self._origins)
        self.budget.limits = settings.limits
        self.settings, self.is_configured = settings, True

    @property
    def uses_pool(self) -> bool:
        return self.settings.pool and self.recording is None

    def pipeline(self, upstream: Upstream | None = None) -> Pipeline:
        pool = self._pool if self.uses_pool else OwnLogin()
        return Pipeline(self.recording or upstream or self.https, pool, self.plugins, self.settings.limits)

    def next_turn_number(self, thread: str) -> int:
        number = self._turn_counts[thread] = self._turn_counts.pop(thread, 0) + 1
        if len(self._turn_counts) > _REMEMBERED_THREADS:
            del self._turn_counts[next(iter(self._turn_counts))]
        return number

    async def close_at_exit(self) -> None:
        """Waits to be cancelled with every other task. The `done` hook cannot await, and also runs on a reload."""
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        self.ledger.close()
        for transport in self._transports.values():
            await transport.aclose()

"""Wire mitmcodex's parts together, and rebuild what depends on the options when they change."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Callable, Collection, Sequence

import attrs
import httpx
from mitmproxy import ctx
from mitmproxy.addonmanager import Loader
from mitmproxy.exceptions import OptionsError

from mitmcodex.accounts.account import Account
from mitmcodex.accounts.pool import OwnLogin, Pool
from mitmcodex.accounts.refresh import Refresher
from mitmcodex.accounts.store import StoreError, default_path
from mitmcodex.accounts.store_cache import StoreCache
from mitmcodex.conversation.transcript import Budget
from mitmcodex.launch.route import BASE_URLS, evident_gateway
from mitmcodex.mitm import options
from mitmcodex.mitm.files.opening import Opening
from mitmcodex.mitm.files.recorder import Recorder
from mitmcodex.mitm.internals import builtin, hooks, process
from mitmcodex.mitm.internals.config import DeferredOptions
from mitmcodex.mitm.internals.full_disk import FullDisk
from mitmcodex.mitm.internals.resident import Anchor
from mitmcodex.mitm.options import Settings
from mitmcodex.mitm.playback import PlaybackAddon
from mitmcodex.mitm.serve.admission import Admission
from mitmcodex.mitm.serve.draining import Drain
from mitmcodex.mitm.serve.handshake import HandshakeMemory
from mitmcodex.mitm.serve.outbound import Outbound
from mitmcodex.mitm.serve.posts import PostServer
from mitmcodex.mitm.serve.resend import Resend
from mitmcodex.mitm.serve.sockets import SocketServer
from mitmcodex.mitm.serve.turn_flows import TurnFlow, TurnRegister
from mitmcodex.mitm.ui.commands import Commands
from mitmcodex.mitm.ui.editing import Editing
from mitmcodex.mitm.ui.log import TurnLog, notify, say, say_base_url
from mitmcodex.mitm.ui.retention import Retention
from mitmcodex.mitm.ui.rows import Rows
from mitmcodex.mitm.ui.views import Views
from mitmcodex.pipeline.steps import Pipeline
from mitmcodex.plugins.chain import Chain
from mitmcodex.plugins.loading import load_chain
from mitmcodex.plugins.settings import PluginConfigError
from mitmcodex.protocol.addresses import is_loopback
from mitmcodex.protocol.workspaces import origin_of
from mitmcodex.upstream.https import Https
from mitmcodex.upstream.network import Network

logger = logging.getLogger(__name__)


def make_addons() -> list[object]:
    """Make the addons, in the order that their hooks run. A reload reuses them, so open sockets carry on."""
    log, playback, retention, budget = TurnLog(), PlaybackAddon(), Retention(), Budget()
    recorder = Recorder(playback)
    register = TurnRegister(on_end=log.check, keep=recorder.add, log=log.print_line)
    codex = CodexAddon(playback, retention, budget, register.running, recorder)
    memory = HandshakeMemory(default_path().with_name("reasoning-included"))
    posts, sockets = PostServer(codex.outbound, register), SocketServer(codex.outbound, register, budget, memory)
    serving = [
        Admission(codex.outbound, codex.is_configured, codex.is_enforcing, posts, sockets),
        Resend(codex.outbound, recorder.add, register.in_flight),
        Drain(register.in_flight, lambda: sum(each.flow.intercepted for each in register.running)),
    ]
    showing = [log, Views(), Rows(), Editing(), Commands(codex.settings, codex.accounts), retention]
    files = [recorder, Opening(lambda: codex.settings().keep), FullDisk()]
    addons = [codex, playback, *serving, *showing, *files, DeferredOptions()]
    return [*addons[:-1], Anchor(addons), addons[-1]]


class BadOption(Exception):
    """An option cannot be used. The message says which, and what to give instead."""


@contextlib.asynccontextmanager
async def without_proxy(specs: Sequence[str], tell: Callable[[str], None]) -> AsyncIterator[Outbound]:
    """Yield the plugins, pool and upstream of a proxy with these `--set` values. Nothing is recorded.

    `tell` gets what the pool has to say, such as that paid use starts.
    """
    pool = Pool(StoreCache(default_path()), tell)
    async with contextlib.aclosing(CodexAddon(PlaybackAddon(), Retention(), Budget(), pool=pool)) as codex:
        try:
            codex.apply(options.read_settings(specs), reloads_plugins=True)
        except (OptionsError, PluginConfigError, StoreError, ValueError) as error:
            raise BadOption(str(error)) from None
        yield codex.outbound()


@attrs.define(eq=False, repr=False)
class CodexAddon:
    _playback: PlaybackAddon
    _retention: Retention
    _budget: Budget
    _running: Collection[TurnFlow] = ()
    _recorder: Recorder | None = None
    name: str = "codex"
    _outbound: Outbound | None = None
    _plugins: Chain = attrs.field(factory=Chain)
    _pool: Pool = attrs.field(factory=lambda: Pool(StoreCache(default_path()), say, notify))
    _transports: dict[Network, httpx.AsyncBaseTransport] = attrs.field(factory=dict)
    _opened: contextlib.AsyncExitStack = attrs.field(factory=contextlib.AsyncExitStack)
    """What an option has replaced may still have turns running, so everything is closed at exit."""
    _janitor: asyncio.Task[None] | None = None

    def is_configured(self) -> bool:
        """Whether the options were applied. They were not if mitmproxy is exiting over a bad one."""
        return self._outbound is not None

    def is_enforcing(self) -> bool:
        return self._plugins.enforces

    def settings(self) -> Settings:
        return self.outbound().settings

    def outbound(self) -> Outbound:
        assert self._outbound
        return self._outbound

    def accounts(self) -> list[Account]:
        """Return the pool's accounts, or none if the pool is off. Raises `StoreError`."""
        return self._pool.store.accounts() if self.settings().pool else []

    def load(self, loader: Loader) -> None:
        options.declare(loader)

    def configure(self, updated: set[str]) -> None:
        hooks.listeners.forget()  # the scripts may be in a new order
        try:
            if not options.NAMES.isdisjoint(updated):
                self.apply(Settings.read(), reloads_plugins=not set(updated).isdisjoint(options.PLUGIN_NAMES))
            if self.is_configured():
                options.refuse_bypass(self.settings().hosts, self.is_enforcing())
        except (OptionsError, PluginConfigError, StoreError) as error:
            if len(updated) < len(ctx.options.keys()):
                raise OptionsError(str(error)) from None
            logger.error(f"mitmcodex: {error}")  # while a script loads, this stops start-up without a traceback

    def running(self) -> None:
        if self._janitor is None:
            self._janitor = asyncio.create_task(self._close_at_exit())
            process.once_loaded()
            process.on_hangup(ctx.master.shutdown)
        if slots := self._plugins.slots:
            say(f"mitmcodex runs the plugins {', '.join(f'{slot.name} ({slot.mode})' for slot in slots)}.")
        if self.is_configured() and builtin.listen_addresses():
            self._warn_of_gateway()
            say_base_url(self._source())

    def done(self) -> None:
        if builtin.is_exiting():
            for turn_flow in self._running:
                turn_flow.cut_short()
            for line in self._pool.totals():
                notify(line)
            process.at_exit()

    async def aclose(self) -> None:
        self._pool.store.close()
        await self._opened.aclose()

    def apply(self, settings: Settings, reloads_plugins: bool) -> None:
        transport = self.transport(settings.network)
        https = Https(transport, settings.backends, settings.limits, settings.timeout, settings.reconnect)
        if reloads_plugins:
            self._plugins = load_chain(
                settings.plugins,
                settings.plugin_config,
                settings.opa_url,
                budget=settings.budget,
                pool_secrets=self._pool_secrets,
            )
            self._opened.push_async_callback(self._plugins.aclose)
        deck = self._playback.follow(settings.replay, settings.timeout)
        playback = deck.playback if deck and settings.playback else None
        refresher = Refresher(self._pool.store.path, settings.token_url, settings.network.blocking_client)
        self._pool.configure(settings.accounts if settings.pool else (), refresher, https.fetch, settings.reconnect)
        payer = self._pool if settings.pool else OwnLogin()
        pipeline = Pipeline(playback or https, self._plugins, payer, settings.limits, deck.detour if deck else None)
        if self._recorder:
            self._recorder.follow(settings)
        self._outbound = Outbound(pipeline, settings, None if playback else https)
        self._budget.limits = settings.limits
        self._retention.limit_to(settings.keep)

    def transport(self, network: Network) -> httpx.AsyncBaseTransport:
        """Return the connections for these network settings, which stay open until exit. Raises `OptionsError`."""
        if network not in self._transports:
            try:
                self._transports[network] = network.transport()
            except OSError as error:
                reason = f"cannot use {network.ca_file}: {error.strerror or error.args[0]}"
                raise OptionsError(f"codex_upstream_ca: {reason}. Give a PEM file.") from None
            self._opened.push_async_callback(self._transports[network].aclose)
        return self._transports[network]

    def _pool_secrets(self) -> list[str]:
        return [secret for account in self.accounts() for secret in account.login.secrets]

    def _warn_of_gateway(self) -> None:
        """The lines for config.toml would replace its gateway, and only `run` and `on` can remember that one."""
        backends = self.settings().backends
        if self.settings().playback or BASE_URLS in os.environ or not (url := evident_gateway()):
            return
        is_here = is_loopback(url.host or "") and any(url.port == each[1] for each in builtin.listen_addresses())
        if not (is_here or str(url) in (backends.chatgpt, backends.api)):
            notify(
                f"Codex is set up for {url}. Pointed here, its prompts and its key would go to "
                f"{origin_of(backends.chatgpt)} instead. To keep that gateway, use `mitmcodex run` or `mitmcodex on`.",
                logging.WARNING,
            )

    def _source(self) -> str:
        if self.settings().playback:
            return "answers from a recording"
        try:
            names = ", ".join(self.settings().accounts or [account.name for account in self.accounts()])
        except StoreError as error:
            logger.error(f"mitmcodex: {error}")
            return "cannot open its pool"
        return f"uses the accounts {names}" if names else "uses Codex's own login"

    async def _close_at_exit(self) -> None:
        """Close everything when this task is cancelled at exit. The `done` hook cannot await, and runs on reloads."""
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await self.aclose()

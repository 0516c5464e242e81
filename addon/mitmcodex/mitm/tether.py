"""The proxy's end of `mitmcodex run` and `on`: it stands in for Codex on the network, and says when it is ready."""

import logging
import os
import weakref
from collections.abc import Container
from pathlib import Path

import attrs
from mitmproxy import connection, ctx, http, tls
from mitmproxy.exceptions import OptionsError
from mitmproxy.proxy import server_hooks
from yarl import URL

from mitmcodex.captures import metadata
from mitmcodex.captures.threads import FORK, MAIN
from mitmcodex.channel import sender
from mitmcodex.channel.events import Conversed, FirstTurn, Ready
from mitmcodex.launch import set_options
from mitmcodex.launch.gateways import NO_GATEWAY, BaseUrls
from mitmcodex.launch.variables import NetworkVariables
from mitmcodex.mitm.addon import CodexAddon
from mitmcodex.mitm.flows import flow_kind
from mitmcodex.mitm.internals import builtin, saved_flows
from mitmcodex.mitm.serve.admission import Admission
from mitmcodex.mitm.serve.gateways import Gateway, Gateways
from mitmcodex.mitm.ui.log import notify
from mitmcodex.protocol.routes import Backends
from mitmcodex.service import beside
from mitmcodex.service.activity import Board
from mitmcodex.upstream.network import Network

logger = logging.getLogger(__name__)


class Tether:
    name = "codex-tether"

    def __init__(self, codex: CodexAddon, admission: Admission) -> None:
        self._codex, self._admission = codex, admission
        self._tunnels: weakref.WeakSet[connection.Client] = weakref.WeakSet()
        self._is_service = beside.IS_SERVICE in os.environ
        self._takes_side_requests = False
        """Whether Codex's side requests come here even with no pool."""
        self._board: Board | None = None

    def running(self) -> None:
        if self._is_service:
            self._keep_activity()
            for name in set_options.on_command_line():
                if name not in ctx.options and not name.startswith("codex_"):  # nobody would read a warning
                    logger.error(f"mitmcodex: there is no option {name}.")
        if not builtin.has_startup_errors():
            self._reach_out_as_the_command_would()
        saved_flows.open_postponed()  # `run` must not start its command if this fails
        if builtin.has_startup_errors():
            return
        settings, gateway = self._codex.settings(), self._admission.gateways.codex
        is_pooled = bool(self._codex.accounts()) and (gateway is None or gateway.is_pooled)
        ready = Ready(
            wants_side_requests=bool(settings.playback) or is_pooled or self._takes_side_requests,
            needs_token=settings.client_token is not None,
            is_replay=settings.replay is not None,
            may_keep_text=settings.keeps_history,
            ca_file=str(Path(ctx.options.confdir, "mitmproxy-ca.pem").expanduser()),
        )
        sender.send(ready)

    def response(self, flow: http.HTTPFlow) -> None:
        if flow_kind(flow) == "turn" and not (facts := flow.metadata[metadata.KEY]).get("prewarm"):
            sender.send_once(FirstTurn())
            thread = facts.get("thread") or facts.get("socket")
            if thread and not self._is_service and facts.get("thread_kind", "") in ("", MAIN, FORK):
                sender.send_once(Conversed(thread))

    error = response

    def websocket_end(self, flow: http.HTTPFlow) -> None:
        if self._board:
            self._board.note_closed(flow.id)

    def http_connect(self, flow: http.HTTPFlow) -> None:
        """Mark a tunnel to a host that is not Codex's, so that it passes unread, even in a replay."""
        if flow.response is None:
            self._tunnels.add(flow.client_conn)

    def server_connect(self, data: server_hooks.ServerConnectionHookData) -> None:
        if data.client in self._tunnels and self._codex.settings().playback:
            data.server.error = None

    def tls_clienthello(self, data: tls.ClientHelloData) -> None:
        if data.context.client in self._tunnels:
            data.ignore_connection = True

    def _keep_activity(self) -> None:
        """Follow the conversations, and tell the keeper of them whenever it asks."""
        register = self._admission.sockets.register
        board = self._board = Board(register.threads)
        register.watch = board.note

        def answer() -> None:
            sender.send(board.activity(each.turn for each in register.running))

        sender.on_question(lambda: ctx.master.event_loop.call_soon_threadsafe(answer))

    def _reach_out_as_the_command_would(self) -> None:
        """Use the command's gateways, proxies and CA. Where it would have used the service, go where that goes."""
        urls, variables = BaseUrls.from_environment(), NetworkVariables(os.environ)
        codex_url, chosen_proxy = URL(urls.codex) if urls.codex else None, self._codex.settings().network.proxy
        if self._codex.settings().playback:  # which dials nothing
            self._admission.gateways = Gateways(codex_url=codex_url)
            return
        behind = {} if self._is_service else beside.gateways()
        self._takes_side_requests = self._is_service or urls.side in behind
        named = set_options.on_command_line()
        _default("codex_upstream_proxy", variables.proxy_for(ctx.options.codex_upstream))
        _default("codex_upstream_ca", variables.ca_file)
        if builtin.has_startup_errors():
            return
        configured = self._codex.settings().backends

        def gateway(in_config: str | None, setting: str, is_side: bool = False) -> Gateway | None:
            url = in_config and behind.get(in_config, in_config)
            if not url or (backends := _diverted(configured, url, named)) == configured:
                return None
            if not (self._is_service or in_config in behind or urls.is_gateway(url)):  # `on` has settled that
                if not is_side:
                    notify(f"{setting} names {url}, {NO_GATEWAY}")
                return None
            network = Network(chosen_proxy or variables.proxy_for(url), ctx.options.codex_upstream_ca)
            # A user who has named codex_upstream has said where the pool's logins go.
            is_pooled = is_side or configured.chatgpt == backends.chatgpt
            if not is_pooled:
                told = f"{setting} names {url}, so requests go there with the client's own login, and not to the pool."
                notify(told + " To use the pool, give --set codex_upstream=URL." * bool(self._codex.accounts()))
            return Gateway(backends, self._codex.transport(network), is_pooled)

        codex, side = gateway(urls.codex, "Codex's openai_base_url"), None
        if self._takes_side_requests or self._codex.accounts():
            side = gateway(urls.side, "Codex's chatgpt_base_url", is_side=True)
        if self._takes_side_requests and codex and not codex.is_pooled:  # the pool's quota is not what Codex spends
            side = side or Gateway(configured, self._codex.transport(self._codex.settings().network), is_pooled=False)
            side = attrs.evolve(side, is_pooled=False)
        sdk = codex if urls.sdk == urls.codex else gateway(urls.sdk, "OPENAI_BASE_URL")
        self._admission.gateways = Gateways(codex, side, sdk, codex_url)


def _diverted(configured: Backends, gateway: str, named: Container[str]) -> Backends:
    """Put a gateway in the place of each upstream that the user has not named with `--set`."""
    return Backends(
        configured.chatgpt if "codex_upstream" in named else gateway,
        configured.api if "codex_api_upstream" in named else gateway,
    )


def _default(option: str, value: str | None) -> None:
    if value and getattr(ctx.options, option) is None:
        try:
            ctx.options.update(**{option: value})
        except OptionsError as error:
            logger.error(f"mitmcodex: {error} It was taken from the environment; --set {option}=… replaces it.")

"""The proxy's end of `mitmcodex run`: it stands in for Codex on the network, and ends with its parent."""

import contextlib
import json
import logging
import os
import sys
import threading
import urllib.request
import weakref
from pathlib import Path
from urllib.parse import urlsplit

from mitmproxy import connection, ctx, http, tls
from mitmproxy.addonmanager import Loader
from mitmproxy.exceptions import OptionsError
from mitmproxy.proxy import server_hooks

from mitmcodex.captures import metadata
from mitmcodex.captures.record import CaptureError
from mitmcodex.launch.codex import trusted_ca
from mitmcodex.launch.tools import FIRST_TURN, READY, Readiness
from mitmcodex.mitm import options
from mitmcodex.mitm.addon import CodexAddon
from mitmcodex.mitm.files.places import located
from mitmcodex.mitm.flows import kind_of
from mitmcodex.mitm.internals import builtin

logger = logging.getLogger(__name__)


class Tether:
    name = "codex-tether"

    def __init__(self, codex: CodexAddon) -> None:
        self._codex = codex
        self._saw_a_turn = False
        self._tunnels: weakref.WeakSet[connection.Client] = weakref.WeakSet()

    def load(self, loader: Loader) -> None:
        options.declare_tether(loader)

    def running(self) -> None:
        threading.Thread(target=_stop_when_input_ends, daemon=True).start()
        if not builtin.has_startup_errors() and not self._codex.settings().playback:  # playback dials nothing
            _reach_out_as_codex_would()
        if not builtin.has_startup_errors():
            settings = self._codex.settings()
            readiness = Readiness(
                wants_side_requests=bool(settings.playback or self._codex.accounts()),
                needs_token=settings.client_token is not None,
                is_replay=settings.replay is not None,
                ca_file=str(Path(ctx.options.confdir, "mitmproxy-ca.pem").expanduser()),
            )
            if not ctx.options.tether_write or _open_capture(ctx.options.tether_write):
                print(READY + json.dumps(readiness), flush=True)

    def response(self, flow: http.HTTPFlow) -> None:
        if not self._saw_a_turn and kind_of(flow) == "turn" and not flow.metadata[metadata.KEY].get("prewarm"):
            self._saw_a_turn = True
            print(FIRST_TURN, flush=True)

    error = response

    def http_connect(self, flow: http.HTTPFlow) -> None:
        """Admission has answered for Codex's hosts. The rest is the command's own business, even in a replay."""
        if flow.response is None:
            self._tunnels.add(flow.client_conn)

    def server_connect(self, data: server_hooks.ServerConnectionHookData) -> None:
        if data.client in self._tunnels and self._codex.settings().playback:
            data.server.error = None

    def tls_clienthello(self, data: tls.ClientHelloData) -> None:
        if data.context.client in self._tunnels:
            data.ignore_connection = True


def _stop_when_input_ends() -> None:
    """The pipe closes however the parent ends, even when it is killed. Unlike a signal, it works on Windows."""
    while os.read(sys.stdin.fileno(), 1024):
        pass
    ctx.master.shutdown()


def _open_capture(target: str) -> bool:
    """This comes last, since it empties the file: a start that fails must not cost the previous capture."""
    replayed = ctx.options.codex_replay
    with contextlib.suppress(OSError, RuntimeError, CaptureError):  # no such file, or no such ~user
        if replayed and Path(target.removeprefix("+")).expanduser().samefile(located(replayed)):
            logger.error("mitmcodex: -w would write over the capture in codex_replay. Give it another file.")
            return False
    try:
        ctx.options.update(save_stream_file=target)
    except OptionsError as error:
        logger.error(f"mitmcodex: -w cannot write {target}: {error}")
        return False
    return True


def _reach_out_as_codex_would() -> None:
    """Elsewhere these variables may point at this very proxy. Here they cannot, since its port is new."""
    upstream, proxies = urlsplit(ctx.options.codex_upstream), urllib.request.getproxies_environment()
    proxy = proxies.get(upstream.scheme) or proxies.get("all")
    if proxy and not urllib.request.proxy_bypass(upstream.netloc):
        _default("codex_upstream_proxy", proxy if "://" in proxy else f"http://{proxy}")
    if ca_file := trusted_ca():
        _default("codex_upstream_ca", ca_file)


def _default(option: str, value: str) -> None:
    if getattr(ctx.options, option) is None:
        try:
            ctx.options.update(**{option: value})
        except OptionsError as error:
            logger.error(f"mitmcodex: {error} It was taken from the environment; --set {option}=… replaces it.")

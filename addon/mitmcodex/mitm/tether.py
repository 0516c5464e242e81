"""The proxy's end of `mitmcodex run`: it stands in for Codex on the network, and ends with its parent."""

import logging
import os
import sys
import threading
import urllib.request
from urllib.parse import urlsplit

from mitmproxy import ctx
from mitmproxy.exceptions import OptionsError

from mitmcodex.mitm.services import Services
from mitmcodex.script import READY

logger = logging.getLogger(__name__)


class Tether:
    name = "codex-tether"

    def running(self) -> None:
        threading.Thread(target=_stop_when_input_ends, daemon=True).start()
        startup_errors = ctx.master.addons.get("errorcheck").logger.has_errored
        if not startup_errors:
            _reach_out_as_codex_would()
        if not startup_errors:
            services: Services = ctx.master.addons.get("codex").services
            print(f"{READY}{services.uses_pool and bool(services.ledger.accounts())}", flush=True)


def _stop_when_input_ends() -> None:
    """The pipe closes however the parent ends, even when it is killed. Unlike a signal, it works on Windows."""
    while os.read(sys.stdin.fileno(), 1024):
        pass
    ctx.master.shutdown()


def _reach_out_as_codex_would() -> None:
    """Elsewhere these variables may point at this very proxy. Here they cannot, since its port is new."""
    upstream, proxies = urlsplit(ctx.options.codex_upstream), urllib.request.getproxies_environment()
    proxy = proxies.get(upstream.scheme) or proxies.get("all")
    if proxy and not urllib.request.proxy_bypass(upstream.netloc):
        _default("codex_upstream_proxy", proxy if "://" in proxy else f"http://{proxy}")
    if ca_file := os.environ.get("CODEX_CA_CERTIFICATE") or os.environ.get("SSL_CERT_FILE"):
        _default("codex_upstream_ca", ca_file)


def _default(option: str, value: str) -> None:
    if getattr(ctx.options, option) is None:
        try:
            ctx.options.update(**{option: value})
        except OptionsError as error:
            logger.error(f"mitmcodex: {error} It was taken from the environment; --set {option}=… replaces it.")

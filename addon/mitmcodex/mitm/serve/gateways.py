"""The gateways that the clients of `mitmcodex run` would have used without the proxy. Their logins go there."""

import attrs
import httpx
from mitmproxy import http
from yarl import URL

from mitmcodex.protocol.routes import BASE_PATH, Backends, Route


@attrs.frozen
class Gateway:
    backends: Backends
    transport: httpx.AsyncBaseTransport
    is_pooled: bool
    """Whether the pool serves all the same, at the configured upstreams. No pool account's login goes to a gateway."""


@attrs.frozen
class Gateways:
    codex: Gateway | None = None
    side: Gateway | None = None
    """For Codex's requests that are not to the model's API."""
    sdk: Gateway | None = None
    codex_url: URL | None = None
    """The base URL in Codex's config, which a Codex that another program starts asks its forward proxy for."""

    def choose(self, route: Route, *, is_from_codex: bool) -> Gateway | None:
        if not route.is_under("codex"):
            return self.side
        return self.codex if is_from_codex else self.sdk

    def is_at(self, host: str, port: int) -> bool:
        return self.codex_url is not None and (self.codex_url.raw_host, self.codex_url.port) == (host.lower(), port)

    def take_over(self, request: http.Request) -> bool:
        """Give a request for Codex's gateway the path that it would have had here. Returns whether it was one."""
        base = self.codex_url.raw_path.rstrip("/") if self.codex_url else ""
        if is_for_it := self.is_at(request.host, request.port) and request.path.startswith(f"{base}/"):
            request.path = BASE_PATH + request.path.removeprefix(base)
        return is_for_it

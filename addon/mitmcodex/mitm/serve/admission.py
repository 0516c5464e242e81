"""Decide which connections and requests are Codex's, and what becomes of each.

A client may name a host in its CONNECT, its SNI or its Host header, depending on the mode, so all three count. Ours are
the proxy itself, `codex_hosts`, and the origins that a workspace check has named; the pool serves these. A request with
a ChatGPT login for any other origin, or for the target of reverse mode, is screened too, and goes where it was sent.
So is any turn of Codex's while a plugin enforces. The token server is passed through unread.
"""

import weakref
from collections.abc import Callable
from functools import partial

import attrs
from mitmproxy import connection, http, tls
from mitmproxy.proxy import layer, server_hooks
from yarl import URL

from mitmcodex.accounts.refresh import TOKEN_URL
from mitmcodex.captures import metadata
from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.mitm.flows import flow_kind, forwardable, header_items, hide_login, take_credentials
from mitmcodex.mitm.internals import builtin, seam
from mitmcodex.mitm.internals.messages import make_response
from mitmcodex.mitm.options import Settings
from mitmcodex.mitm.serve import guard, peers
from mitmcodex.mitm.serve.gateways import Gateway, Gateways
from mitmcodex.mitm.serve.outbound import Outbound
from mitmcodex.mitm.serve.posts import PostServer, refuse
from mitmcodex.mitm.serve.sibling_bodies import may_bring_a_credential
from mitmcodex.mitm.serve.sockets import SocketServer
from mitmcodex.mitm.ui.log import say
from mitmcodex.protocol import errors, headers, routes, workspaces
from mitmcodex.protocol.addresses import host_of, is_loopback
from mitmcodex.protocol.credentials import Credentials, bearer_token
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route

_BY_NAME = ("regular", "upstream")
"""In the other modes, a connection may know its server by address alone."""
_SUBPROTOCOLS = "sec-websocket-protocol"


@attrs.define(eq=False)
class Admission:
    outbound: Callable[[], Outbound]
    is_configured: Callable[[], bool]
    is_enforcing: Callable[[], bool]
    posts: PostServer
    sockets: SocketServer
    name: str = "codex-admission"
    gateways: Gateways = attrs.field(factory=Gateways)
    _other_users: weakref.WeakSet[connection.Client] = attrs.field(factory=weakref.WeakSet)
    _undialled: weakref.WeakSet[connection.Server] = attrs.field(factory=weakref.WeakSet)
    _outgoing: dict[str, tuple[str, int]] = attrs.field(factory=dict)
    _workspace_origins: set[str] = attrs.field(factory=set)
    _explained_origins: set[str] = attrs.field(factory=set)

    def settings(self) -> Settings:
        return self.outbound().settings

    def client_connected(self, client: connection.Client) -> None:
        peer = _plain(client.peername)
        if is_loopback(peer[0]) and peers.is_another_user(peer, _plain(client.sockname)):
            self._other_users.add(client)

    def next_layer(self, nextlayer: layer.NextLayer) -> None:
        if self.is_configured():
            seam.install(nextlayer, self._claim)

    def http_connect(self, flow: http.HTTPFlow) -> None:
        if flow.response is None and self._is_taken_over(flow.request.host, flow.request.port):
            flow.response = make_response(200, {}, b"")  # so that mitmproxy does not dial

    def tls_clienthello(self, data: tls.ClientHelloData) -> None:
        server = data.context.server
        if not (server.address and self.is_configured()):
            return
        names = [(host, server.address[1]) for host in (server.address[0], data.client_hello.sni) if host]
        if any(self._is_token_host(*name) for name in names):
            data.ignore_connection = True  # Codex's refresh must neither be captured nor fail on a certificate
        elif server.tls and not server.connected and any(self._is_taken_over(*name) for name in names):
            server.tls = False  # or mitmproxy dials, to copy the real certificate
            self._undialled.add(server)

    def tls_start_client(self, data: tls.TlsData) -> None:
        if data.context.server in self._undialled:
            data.context.server.tls = True

    def server_connected(self, data: server_hooks.ServerConnectionHookData) -> None:
        if data.server.sockname and self._is_stranger(data.client):
            self._outgoing[data.server.id] = _plain(data.server.sockname)

    def server_disconnected(self, data: server_hooks.ServerConnectionHookData) -> None:
        self._outgoing.pop(data.server.id, None)

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        """Refuse a request on Codex's routes that missed the seam, since it would miss the plugins too."""
        request = flow.request
        if metadata.KEY in flow.metadata:
            builtin.hide_proxyauth(flow)
        elif flow.live and not flow.is_replay and Route(request.method, request.path).name:
            if any(self._is_taken_over(host, request.port) for host in (request.host, request.pretty_host)):
                hide_login(request, Credentials(take_credentials(request)))
                message = "this connection was not taken over. Reconnect, and check other addons' next_layer hooks."
                body = errors.failure(503, "not_claimed", message).as_body()
                flow.response = http.Response.make(503, body, headers.JSON)

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        if flow.response and metadata.KEY in flow.metadata:
            flow.response.headers.pop("set-cookie", None)

    def response(self, flow: http.HTTPFlow) -> None:
        is_check = flow_kind(flow) not in (None, "turn") and Route("GET", flow.request.path).name == workspaces.ROUTE
        if is_check and flow.live and flow.response and flow.response.status_code == 200:
            self._workspace_origins |= workspaces.origins_in(flow.response.raw_content or b"")

    def _claim(self, flow: http.HTTPFlow, arrival: seam.Arrival) -> seam.Serve | seam.Forward | seam.Hide | None:
        request, settings = flow.request, self.settings()
        is_for_gateway = self.gateways.take_over(request)
        route = Route(request.method, request.path)
        named = {name.lower().removesuffix(".") for name in (request.host, host_of(arrival.host_header))}
        if self._is_token_request(request, named):
            builtin.require_proxyauth(flow)  # the one hook that it must not miss
            return seam.Hide()
        to_proxy = is_for_gateway or _is_this_proxy(request.host, request.port)
        is_direct = arrival.direct and (bool(route.name) or request.path.partition("?")[0].endswith("/responses"))
        has_login = request.path.startswith("/backend-api/") and "chatgpt-account-id" in request.headers
        origin = "" if to_proxy or named & settings.hosts else _addressed_origin(flow, arrival)
        is_ours = to_proxy or is_direct or named & settings.hosts or (route.name and origin in self._workspace_origins)
        is_for_provider = bool(origin) and not (is_ours or has_login) and self._needs_screening(request)
        if not (is_ours or is_for_provider or (origin and has_login)):
            return None
        flow.metadata[metadata.KEY] = TurnMetadata(kind="other").dump()
        client_headers = dict(header_items(request))
        is_codex = is_for_gateway or headers.is_from_codex(client_headers)
        gateway = self.gateways.choose(route, is_from_codex=is_codex) if to_proxy else None
        own = self._own_credentials(take_credentials(request), takes_keys=route.on_api_path or gateway is not None)
        own = hide_login(request, own)
        route = Route(request.method, request.path)
        hosts = settings.hosts if arrival.direct or (to_proxy and not is_for_gateway) else settings.hosts | named
        if reason := guard.refusal(
            client_headers, self._is_stranger(flow.client_conn), arrival.host_header, hosts, settings.client_token
        ):
            return _refuse(errors.failure(403, "forbidden", reason))
        if (to_proxy or is_direct) and not route.name:
            return _refuse(errors.stop("there is nothing at this path. End the base URL in /backend-api/codex or /v1."))
        if is_for_provider and not route.name:
            advice = "Make the proxy Codex's base URL, and that server its upstream, as `mitmcodex run` does."
            return _refuse(errors.stop(f"plugins can screen a turn only below /v1 or /backend-api/codex. {advice}"))
        outbound = partial(self._towards, origin, route) if origin else self.outbound
        if gateway:
            outbound = partial(self._through, gateway)
        if client_headers.get("upgrade", "").lower() != "websocket":
            posts = attrs.evolve(self.posts, outbound=outbound)
            is_private = may_bring_a_credential(route) or self.outbound().has_guards
            return seam.Serve(partial(posts.serve, own, request.url), settings.limits.body, is_private)
        if route.name != routes.RESPONSES:
            return self._forward(flow, route, own, outbound().settings)
        if settings.websockets == "decline":
            return _refuse(errors.failure(426, "websockets_declined", "codex_websockets is decline. Use POST."))
        return seam.Serve(partial(attrs.evolve(self.sockets, outbound=outbound).serve, own), settings.limits.body)

    def _needs_screening(self, request: http.Request) -> bool:
        """Whether this is a turn of Codex's that an enforcing plugin must see, whichever server it is for."""
        is_turn = request.path.partition("?")[0].endswith(("/responses", "/responses/compact"))
        return is_turn and headers.is_from_codex(dict(header_items(request))) and self.is_enforcing()

    def _towards(self, origin: str, route: Route) -> Outbound:
        backends = self.settings().backends
        configured = {workspaces.origin_of(url) for url in (backends.chatgpt, backends.api)}
        if configured == {origin}:
            return self.outbound()
        is_pooled = origin in configured | self._workspace_origins
        if not is_pooled and origin not in self._explained_origins:
            self._explained_origins.add(origin)
            say(f"mitmcodex: requests for {origin} keep the client's own login. The pool serves codex_upstream alone.")
        return self.outbound().towards(origin, route, is_pooled)

    def _through(self, gateway: Gateway) -> Outbound:
        return self.outbound().diverted(gateway.backends, gateway.is_pooled, gateway.transport)

    def _own_credentials(self, taken: dict[str, str], takes_keys: bool) -> Credentials:
        token = self.settings().client_token
        if token is not None and guard.is_token(bearer_token(taken), token):
            del taken["authorization"]  # it is for us, not for the backend
        taken.pop(headers.CLIENT_TOKEN, None)
        return Credentials.of_client(taken, on_api_path=takes_keys)

    def _forward(
        self, flow: http.HTTPFlow, route: Route, own: Credentials, settings: Settings
    ) -> seam.Serve | seam.Forward:
        """Let mitmproxy relay a socket that is not for Responses, such as a realtime one, or refuse it."""
        if settings.playback:
            return _refuse(errors.failure(404, "not_recorded", "only the Responses socket can be replayed."))
        if self.is_enforcing():
            reason = "plugins cannot screen this socket, only the Responses one. Use it without an enforcing plugin."
            return _refuse(errors.failure(403, "not_screened", reason))
        if route.is_under("codex"):
            try:
                self.outbound().refuse_own_login(Request(route, forwardable(flow.request), opaque=b""))
            except Failure as failure:
                return _refuse(failure)
        proxy = URL(settings.network.proxy or "")
        if proxy.scheme.startswith("socks") or proxy.user or proxy.password:
            reason = "only the Responses socket can pass a codex_upstream_proxy that is SOCKS5 or has a password."
            return _refuse(errors.failure(403, "not_relayed", f"{reason} Use a plain HTTP proxy for this one."))
        if "api-key" in (offers := flow.request.headers.get(_SUBPROTOCOLS, "")):  # the browser way to send a key
            del flow.request.headers[_SUBPROTOCOLS]
            own = attrs.evolve(own, headers={**own.headers, _SUBPROTOCOLS: own.restore(offers.encode()).decode()})
        flow.request.url = settings.backends.url(route, is_api_key=own.is_api_key)
        if settings.network.proxy:
            flow.server_conn.via = ("https" if proxy.scheme == "https" else "http", _address(settings.network.proxy))
        upstream = (flow.request.scheme, flow.request.host, flow.request.port)

        def add_login(sent: http.Request) -> None:
            if (sent.scheme, sent.host, sent.port) == upstream:
                sent.data.path = own.restore(sent.data.path)
                sent.headers.fields = tuple((name, own.restore(value)) for name, value in sent.headers.fields)
                sent.headers.update(own.headers)

        return seam.Forward(add_login, own.mask)

    def _is_stranger(self, client: connection.Client) -> bool:
        """Whether the client is on another machine, belongs to another user, or is the proxy itself.

        A stranger can ask the proxy to connect to itself, and would then arrive as the proxy's own user.
        """
        peer = _plain(client.peername)
        return not is_loopback(peer[0]) or client in self._other_users or peer in self._outgoing.values()

    def _is_taken_over(self, host: str, port: int) -> bool:
        if not self.is_configured() or self._is_token_host(host, port):
            return False
        is_ours = host.lower().removesuffix(".") in self.settings().hosts or _is_this_proxy(host, port)
        return (
            is_ours or self.gateways.is_at(host, port) or (host.lower(), port) in map(_address, self._workspace_origins)
        )

    def _is_token_request(self, request: http.Request, named: set[str]) -> bool:
        urls = map(URL, (TOKEN_URL, self.settings().token_url))
        path = request.path.partition("?")[0]
        return any(url.raw_host in named and (url.port, url.raw_path) == (request.port, path) for url in urls)

    def _is_token_host(self, host: str, port: int) -> bool:
        urls = (TOKEN_URL, self.settings().token_url)
        return (host.lower(), port) in [_address(url) for url in urls if url.startswith("https:")]


def _refuse(failure: Failure) -> seam.Serve:
    return seam.Serve(partial(refuse, failure))


def _addressed_origin(flow: http.HTTPFlow, arrival: seam.Arrival) -> str:
    """Return the origin that the client meant to reach, or "" if it took the proxy for the server.

    In reverse mode, the mode names that server.
    """
    request = flow.request
    if arrival.direct:
        return workspaces.origin_of(request.url) if flow.client_conn.proxy_mode.type_name == "reverse" else ""
    return workspaces.origin_of(
        request.url if flow.client_conn.proxy_mode.type_name in _BY_NAME else request.pretty_url
    )


def _address(url: str) -> tuple[str, int]:
    parts = URL(url)
    return parts.raw_host or "", parts.port or 0


def _plain(address: connection.Address) -> tuple[str, int]:
    return address[0].removeprefix("::ffff:"), address[1]


def _is_this_proxy(host: str, port: int) -> bool:
    return any(port == address[1] for address in builtin.listen_addresses()) and is_loopback(host)

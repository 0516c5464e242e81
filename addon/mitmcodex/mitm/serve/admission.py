"""Decide which connections and requests are Codex's, and what becomes of each."""

import weakref
from collections.abc import Callable
from functools import partial
from urllib.parse import urlsplit

import attrs
from mitmproxy import connection, http, tls
from mitmproxy.proxy import layer, server_hooks
from yarl import URL

from mitmcodex.accounts.refresh import TOKEN_URL
from mitmcodex.captures import metadata
from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.mitm.flows import header_items, take_credentials
from mitmcodex.mitm.internals import builtin, seam
from mitmcodex.mitm.internals.messages import make_response
from mitmcodex.mitm.options import Settings
from mitmcodex.mitm.serve import guard
from mitmcodex.mitm.serve.posts import PostServer, refuse
from mitmcodex.mitm.serve.sockets import SocketServer
from mitmcodex.protocol import errors, headers, routes
from mitmcodex.protocol.credentials import Credentials, bearer_token
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.routes import Route

_TLS_RECORD = b"\x16"
_SUBPROTOCOLS = "sec-websocket-protocol"


@attrs.define(eq=False)
class Admission:
    settings: Callable[[], Settings]
    is_configured: Callable[[], bool]
    posts: PostServer
    sockets: SocketServer
    name: str = "codex-admission"
    _undialled: weakref.WeakSet[connection.Server] = attrs.field(factory=weakref.WeakSet)
    _outgoing: dict[str, tuple[str, int]] = attrs.field(factory=dict)

    def next_layer(self, nextlayer: layer.NextLayer) -> None:
        address = nextlayer.context.server.address
        if not self.is_configured():
            return
        is_undecided_tls = nextlayer.layer is None and nextlayer.data_client().startswith(_TLS_RECORD)
        if is_undecided_tls and address and self._is_token_host(*address[:2]):
            # Codex refreshes its own login here. That must neither be captured nor fail on a certificate.
            seam.tunnel(nextlayer)
        else:
            seam.install(nextlayer, self._claim)

    def http_connect(self, flow: http.HTTPFlow) -> None:
        if flow.response is None and self._is_taken_over(flow.request.host, flow.request.port):
            flow.response = make_response(200, {}, b"")  # so that mitmproxy does not dial

    def tls_clienthello(self, data: tls.ClientHelloData) -> None:
        server = data.context.server
        if server.tls and server.address and not server.connected and self._is_taken_over(*server.address[:2]):
            server.tls = False  # or mitmproxy dials, to copy the real certificate
            self._undialled.add(server)

    def tls_start_client(self, data: tls.TlsData) -> None:
        if data.context.server in self._undialled:
            data.context.server.tls = True

    def server_connected(self, data: server_hooks.ServerConnectionHookData) -> None:
        if data.server.sockname and not guard.is_loopback(data.client.peername[0]):
            self._outgoing[data.server.id] = _plain(data.server.sockname)

    def server_disconnected(self, data: server_hooks.ServerConnectionHookData) -> None:
        self._outgoing.pop(data.server.id, None)

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        """A request that got past the seam would get past the plugins too, so it goes no further."""
        request = flow.request
        if metadata.KEY in flow.metadata:
            builtin.hide_proxyauth(flow)
        elif flow.live and not flow.is_replay and Route(request.method, request.path).name:
            if self._is_taken_over(request.host, request.port):
                take_credentials(request)
                message = "this connection was not taken over. Reconnect, and check other addons' next_layer hooks."
                body = errors.failure(503, "not_claimed", message).as_body()
                flow.response = http.Response.make(503, body, headers.JSON)

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        if flow.response and metadata.KEY in flow.metadata:
            flow.response.headers.pop("set-cookie", None)

    def _claim(self, flow: http.HTTPFlow, arrival: seam.Arrival) -> seam.Serve | seam.Forward | seam.Hide | None:
        request, settings = flow.request, self.settings()
        route = Route(request.method, request.path)
        if request.url.partition("?")[0] == settings.token_url:
            builtin.require_proxyauth(flow)  # the one hook that it must not miss
            return seam.Hide()
        named = {request.host.lower().removesuffix("."), guard.host_of(arrival.host_header)}
        to_proxy = _is_this_proxy(request.host, request.port)
        if not (to_proxy or named & settings.hosts or (arrival.direct and route.name)):
            return None
        flow.metadata[metadata.KEY] = TurnMetadata(kind="other").dump()
        given = dict(header_items(request))
        own = self._own_credentials(take_credentials(request), route)
        if reason := guard.refusal(given, self._peer(flow), arrival.host_header, settings.hosts, settings.client_token):
            return _refuse(errors.failure(403, "forbidden", reason))
        if to_proxy and not route.name:
            return _refuse(errors.stop("there is nothing at this path. End the base URL in /backend-api/codex or /v1."))
        if given.get("upgrade", "").lower() != "websocket":
            return seam.Serve(partial(self.posts.serve, own, request.url), settings.limits.body)
        if route.name != routes.RESPONSES:
            return self._forward(flow, route, own)
        if settings.websockets == "decline":
            return _refuse(errors.failure(426, "websockets_declined", "codex_websockets is decline. Use POST."))
        return seam.Serve(partial(self.sockets.serve, own), settings.limits.body)

    def _own_credentials(self, taken: dict[str, str], route: Route) -> Credentials:
        token = self.settings().client_token
        if token is not None and guard.is_token(bearer_token(taken), token):
            del taken["authorization"]  # it is for us, not for the backend
        taken.pop(headers.CLIENT_TOKEN, None)
        return Credentials.of_client(taken, on_api_path=route.on_api_path)

    def _forward(self, flow: http.HTTPFlow, route: Route, own: Credentials) -> seam.Serve | seam.Forward:
        """Other sockets, such as realtime ones, are relayed by mitmproxy and never terminated."""
        settings = self.settings()
        if settings.playback:
            return _refuse(errors.failure(404, "not_recorded", "only the Responses socket can be replayed."))
        if "api-key" in (offers := flow.request.headers.get(_SUBPROTOCOLS, "")):  # the browser way to send a key
            del flow.request.headers[_SUBPROTOCOLS]
            own = attrs.evolve(own, headers={**own.headers, _SUBPROTOCOLS: offers})
        flow.request.url = settings.backends.url(route, is_api_key=own.is_api_key)
        if settings.network.proxy:
            proxy = urlsplit(settings.network.proxy)
            flow.server_conn.via = ("https" if proxy.scheme == "https" else "http", _address(settings.network.proxy))
        upstream = (flow.request.scheme, flow.request.host, flow.request.port)
        return seam.Forward(
            lambda sent: own.headers if (sent.scheme, sent.host, sent.port) == upstream else {}, own.mask
        )

    def _peer(self, flow: http.HTTPFlow) -> str | None:
        """A stranger can ask the proxy to connect to itself, and would then arrive from loopback."""
        address = _plain(flow.client_conn.peername)
        return None if address in self._outgoing.values() else address[0]

    def _is_taken_over(self, host: str, port: int) -> bool:
        if not self.is_configured() or self._is_token_host(host, port):
            return False
        return host.lower().removesuffix(".") in self.settings().hosts or _is_this_proxy(host, port)

    def _is_token_host(self, host: str, port: int) -> bool:
        urls = (TOKEN_URL, self.settings().token_url)
        return (host.lower(), port) in [_address(url) for url in urls if url.startswith("https:")]


def _refuse(failure: Failure) -> seam.Serve:
    return seam.Serve(partial(refuse, failure))


def _address(url: str) -> tuple[str, int]:
    parts = URL(url)
    return parts.raw_host or "", parts.port or 0


def _plain(address: connection.Address) -> tuple[str, int]:
    return address[0].removeprefix("::ffff:"), address[1]


def _is_this_proxy(host: str, port: int) -> bool:
    return any(port == address[1] for address in builtin.listen_addresses()) and guard.is_loopback(host)

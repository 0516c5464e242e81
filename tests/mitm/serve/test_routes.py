"""Which requests are Codex's, who may make them, and whose credentials they get."""

import json
import socket
import ssl

import httpx
import pytest
from websockets.sync.client import connect as open_socket

from mitmcodex.testing import FakeBackend, HandshakeRefused, Proxy, Reply, ScriptedClient
from tests.support import flows_in, server_tls, write_addon

TURN = {"model": "m", "stream": True, "input": []}
ROUTES = [("POST", "/backend-api/codex/responses"), ("GET", "/v1/models"), ("GET", "/backend-api/wham/usage")]
STRANGER = """
def client_connected(client):
    client.peername = ("192.0.2.7", client.peername[1])  # only the label changes; the traffic stays on loopback
"""


def statuses(proxy, headers):
    """What each kind of route answers, the socket last."""
    found = [httpx.request(method, proxy.url + path, json=TURN, headers=headers).status_code for method, path in ROUTES]
    try:
        ScriptedClient(proxy.base_url, headers).connect().close()
    except HandshakeRefused as refused:
        return [*found, refused.status]
    return [*found, 101]


SERVED, REFUSED = [200, 200, 200, 101], [403] * 4


def test_browsers_and_foreign_hosts_cannot_spend_the_pool(start_proxy, backend):
    proxy = start_proxy(codex_hosts="box.test")
    proxy.add_account(backend.account("pooled"))
    for headers in ({"origin": "http://127.0.0.1"}, {"origin": "null"}, {"sec-fetch-site": "cross-site"}):
        assert statuses(proxy, headers) == REFUSED
    for host in ("rebound.test", "127.0.0.1.rebound.test", "localhost.rebound.test:80"):
        assert statuses(proxy, {"host": host}) == REFUSED
    assert backend.requests == []
    for host in ("localhost:1", "[::1]:8080", "BOX.test"):
        assert statuses(proxy, {"host": host}) == SERVED


def test_other_machines_need_the_client_token(start_proxy, backend, tmp_path):
    stranger = write_addon(tmp_path, STRANGER)
    proxy = start_proxy(*stranger)
    proxy.add_account(backend.account("pooled"))
    assert statuses(proxy, {}) == REFUSED
    guarded = start_proxy(*stranger, codex_client_token="open-sesame")
    assert statuses(guarded, {"host": "box.test", "authorization": "Bearer open-sesame"}) == SERVED
    assert statuses(guarded, {"x-mitmcodex-token": "open-sesame"}) == SERVED
    assert statuses(guarded, {"x-mitmcodex-token": "open-sesame", "origin": "null"}) == REFUSED


def test_with_a_client_token_even_local_clients_need_it_and_it_goes_no_further(start_proxy, backend, me):
    proxy = start_proxy(codex_client_token="open-sesame")
    assert (
        statuses(proxy, me.headers) == statuses(proxy, {"x-mitmcodex-token": "open-sésame".encode().hex()}) == REFUSED
    )
    assert statuses(proxy, {**me.headers, "x-mitmcodex-token": "open-sesame"}) == SERVED
    statuses(proxy, {"authorization": "Bearer open-sesame"})
    assert "open-sesame" not in json.dumps([request.headers for request in backend.requests])


def test_a_stranger_cannot_come_from_loopback_by_way_of_the_proxy_itself(start_proxy, backend, tmp_path):
    first_is_a_stranger = f"""
seen = []
{STRANGER.replace("    client.peername", "    seen.append(client)\n    if len(seen) == 1: client.peername")}
def server_connect(data):
    data.server.error = None  # as when the proxy is named in a way that mitmproxy does not know for its own
def http_connect(flow):
    flow.request.host = "127.1"
"""
    proxy = start_proxy(*write_addon(tmp_path, first_is_a_stranger), tcp_hosts=".*")
    proxy.add_account(backend.account("pooled"))
    with socket.create_connection(("127.0.0.1", proxy.port), timeout=20) as tunnel:
        tunnel.sendall(f"CONNECT 127.1:{proxy.port} HTTP/1.1\r\n\r\n".encode())
        assert b" 200 " in tunnel.recv(4096)
        tunnel.sendall(b"GET /v1/models HTTP/1.1\r\nhost: localhost\r\n\r\n")
        assert b" 403 " in tunnel.recv(4096)
    assert backend.requests == []


def test_sibling_routes_get_the_pool_by_allow_list(proxy, backend, me):
    proxy.add_account(backend.account("pooled"))
    expected = [
        ("GET", "codex/models?client_version=1.2", "pooled"),
        ("POST", "codex/alpha/search", "pooled"),
        ("POST", "codex/images/generations", "pooled"),
        ("POST", "codex/images/edits", "pooled"),
        ("POST", "codex/responses/compact", "pooled"),
        ("POST", "codex/memories/trace_summarize", "pooled"),
        ("GET", "wham/usage", "pooled"),
        ("GET", "wham/accounts/check", "me"),
        ("GET", "wham/settings/user", "me"),
        ("POST", "codex/realtime/calls", "me"),
        ("DELETE", "codex/models", "me"),
        ("GET", "ps/plugins", "me"),
    ]
    extras = {"cookie": "a=b", "openai-organization": "org"}
    for method, route, account in expected:
        body = b'{ "input": "text" }' if method == "POST" else b""
        response = httpx.request(method, f"{proxy.url}/backend-api/{route}", content=body, headers=me.headers | extras)
        seen = backend.requests[-1]
        assert (seen.method, seen.path, seen.raw, seen.account) == (method, f"/backend-api/{route}", body, account)
        assert response.status_code == seen.status
        assert ("cookie" in seen.headers, "openai-organization" in seen.headers) == (account == "me",) * 2


def test_credentials_in_a_siblings_bodies_reach_both_ends_and_no_flow(start_proxy, backend, me, tmp_path):
    proxy = start_proxy("-w", tmp_path / "out", "--flow-detail", "4")
    bodies = {
        "wham/remote/control/server/enroll": {"server_id": "kept é", "remote_control_token": 'a"HIDDEN'},
        "wham/remote/control/server/pair": {"manual_pairing_code": "HIDDEN", "apps": [{"accessToken": "HIDDEN"}]},
        "codex/realtime/sessions": {"client_secret": {"expires_at": 1, "value": "HIDDEN"}},
        "codex/realtime/client_secrets": {"value": "ek_" + "HIDDEN" * 5},
        "ps/plugins": {"bundle": f"{backend.url}/b?sig={'HIDDEN' * 3}&v=1", "next": "/x?access_token=HIDDEN"},
        "codex/alpha/search": {"token": "conversation"},
    }
    for route, body in bodies.items():
        backend.routes[f"/backend-api/{route}"] = lambda seen: Reply(body=seen.body)
        assert httpx.post(f"{proxy.url}/backend-api/{route}", json=body, headers=me.headers).json() == body
    proxy.stop()
    assert "HIDDEN" not in (tmp_path / "out").read_text(encoding="latin-1") + proxy.output
    enroll, *_, search = flows_in(tmp_path / "out")
    masked = {"server_id": "kept é", "remote_control_token": "[hidden:token]"}
    assert (enroll.request.json(), enroll.response.json()) == (masked, masked)
    assert search.request.json() == search.response.json() == {"token": "conversation"}


def test_another_spelling_of_the_route_is_still_a_turn(proxy, backend, me):
    for path in ("/backend-api/codex//responses/", "/backend-api/codex/%72esponses", "/v1/Responses"):
        assert httpx.post(proxy.url + path, json=TURN, headers=me.headers).status_code == 200
    assert proxy.output.count("| completed") == len(backend.turns) == 3


def test_a_base_url_without_its_path_is_explained_and_leaks_no_token(start_proxy, me, tmp_path):
    proxy = start_proxy("-w", tmp_path / "out")
    assert "/backend-api/codex" in httpx.post(f"{proxy.url}/responses", json=TURN, headers=me.headers).text
    assert "authorization" not in flows_in(tmp_path / "out")[0].request.headers


def test_other_traffic_is_mitmproxys_as_usual(proxy, backend):
    proxy.add_account(backend.account("pooled"))
    with FakeBackend(checks_tokens=False) as local_model, httpx.Client(proxy=proxy.url) as http:
        assert http.get(f"{local_model.url}/v1/models", headers={"authorization": "Bearer mine"}).status_code == 200
    assert local_model.requests[0].headers["authorization"] == "Bearer mine"
    assert backend.requests == []


def test_a_realtime_socket_is_relayed_with_the_clients_own_login(start_proxy, backend, me, tmp_path):
    backend.websockets = True
    proxy = start_proxy("-w", tmp_path / "out")
    proxy.add_account(backend.account("pooled"))
    with open_socket(f"ws://127.0.0.1:{proxy.port}/backend-api/codex/realtime", additional_headers=me.headers) as ws:
        ws.send(json.dumps({"type": "response.create", "generate": False}))
        assert json.loads(ws.recv())["response"]["id"] == "resp_1"
    me.expire()
    with pytest.raises(HandshakeRefused, match="masked"):  # the backend quotes the token
        offer = {"sec-websocket-protocol": f"realtime, openai-insecure-api-key.{me.access_token}"}
        ScriptedClient(f"{proxy.base_url}/realtime", me.headers | offer).connect()
    assert backend.requests[-1].headers["sec-websocket-protocol"] == offer["sec-websocket-protocol"]
    proxy.stop()
    assert (backend.requests[0].path, backend.requests[0].account) == ("/backend-api/codex/realtime", "me")
    assert len(flows_in(tmp_path / "out")) == 2
    assert me.access_token.encode() not in (tmp_path / "out").read_bytes()


@pytest.mark.parametrize("via", ["socks5://127.0.0.1:9", "http://me:hunter2@127.0.0.1:9"])
def test_a_realtime_socket_that_cannot_pass_the_users_proxy_is_told_so(start_proxy, me, via):
    with pytest.raises(HandshakeRefused, match="SOCKS5 or has a password"):
        ScriptedClient(f"{start_proxy(codex_upstream_proxy=via).base_url}/realtime", me.headers).connect()


def test_http2_through_connect(start_proxy, backend, me):
    proxy = start_proxy(codex_hosts="localhost")
    trust = ssl.create_default_context(cafile=proxy.ca_file)
    trust.set_alpn_protocols(["h2"])
    trust.set_alpn_protocols = lambda offers: None  # httpx would offer HTTP/1.1 first
    backend.script(Reply(text="x" * 300_000))
    with httpx.Client(proxy=proxy.url, verify=trust, http2=True, headers=me.headers) as http:
        for _ in range(2):
            response = http.post("https://localhost:9/backend-api/codex/responses", json=TURN)
            assert (response.http_version, response.text.count("event: response.completed")) == ("HTTP/2", 1)


@pytest.mark.parametrize("with_tls", [True, False])
def test_codexs_own_refresh_passes_through_uncaptured(tmp_path, with_tls):
    context, ca_file = server_tls(tmp_path)
    with FakeBackend(tls=context if with_tls else None) as backend:
        me = backend.account("me")
        grant = {"grant_type": "refresh_token", "refresh_token": me.refresh_token}
        arguments = ["-w", tmp_path / "out", "--flow-detail", "4"]
        trust = ssl.create_default_context(cafile=ca_file)  # the server's own CA: mitmproxy's would not do
        with Proxy(backend, arguments=arguments) as proxy, httpx.Client(proxy=proxy.url, verify=trust) as http:
            assert http.post(backend.options["codex_token_url"], json=grant).json()["access_token"] == me.access_token
    assert flows_in(tmp_path / "out") == []
    assert not any(secret in proxy.output for secret in me.issued)


def test_a_company_proxy_and_ca_carry_turns_and_refreshes(tmp_path):
    context, ca_file = server_tls(tmp_path)
    ca_file.write_text(ca_file.read_text(), encoding="utf-16", newline="\r\n")
    with FakeBackend(tls=context, websockets=True) as backend, Proxy(arguments=["--ignore-hosts", ".*"]) as company:
        with Proxy(backend) as untrusting, ScriptedClient(untrusting.base_url) as client:
            assert "codex_upstream_ca" in client.ask("hi").error["message"]
        options = {"codex_upstream_proxy": company.url, "codex_upstream_ca": ca_file}
        for count, mode in enumerate(("bridge", "relay"), start=1):
            with (
                Proxy(backend, {**options, "codex_websockets": mode}) as proxy,
                ScriptedClient(proxy.base_url) as client,
            ):
                proxy.add_account(account := backend.account(mode, token_lifetime=-1), allow_paid=True)
                assert client.ask("hi").text == "You said: hi"
            assert (account.refreshes, company.output.count("server connect")) == (1, 2 * count)


def test_proxy_variables_in_the_environment_are_ignored(backend, me):
    env = dict.fromkeys(("HTTP_PROXY", "http_proxy", "ALL_PROXY"), "http://127.0.0.1:9")
    with Proxy(backend, env=env) as proxy, ScriptedClient(proxy.base_url) as client:
        proxy.add_account(backend.account("pooled", token_lifetime=-1))
        assert client.ask("hi").text == "You said: hi"


def test_a_request_that_escaped_the_seam_is_refused(start_proxy, backend, me, tmp_path):
    undo = """
from mitmproxy.proxy.layers import HttpLayer
def next_layer(data):
    data.context.layers[-1].__class__ = HttpLayer
"""
    proxy = start_proxy(*write_addon(tmp_path, undo))
    assert httpx.post(f"{proxy.base_url}/responses", json=TURN, headers=me.headers).status_code == 503
    assert backend.requests == []


def test_proxyauth_covers_the_turns_of_an_authenticated_socket(start_proxy, connect, tmp_path):
    proxy = start_proxy("--proxyauth", "user:swordfish", "-w", tmp_path / "out")
    login = {"proxy-authorization": "Basic dXNlcjpzd29yZGZpc2g="}
    with pytest.raises(HandshakeRefused, match="407"):
        connect(proxy).connect()
    assert connect(proxy, login).ask("hi").text == "You said: hi"
    assert connect(proxy, login | {"origin": "null"}).post([]).status == 403
    proxy.stop()
    assert b"swordfish" not in (tmp_path / "out").read_bytes()

"""In every mode of mitmproxy, Codex's traffic is screened and its tokens are kept out of the capture."""

import contextlib
import http.client
import json
import socket
import ssl
import struct

import httpx
import pytest

from mitmcodex.testing import FakeBackend, HandshakeRefused, Proxy, ProxyError, Reply, ScriptedClient
from tests.support import flows_in, server_tls

KEY = "sk-proj-" + "aB3dE6" * 8
TURN = {"model": "m", "stream": True, "store": False, "input": [ScriptedClient.user(KEY)]}
REDACTED = ["[REDACTED:openai-key]"]


@pytest.fixture
def other(cleanup):
    """Another server, which is none of the configured upstreams."""
    return cleanup.enter_context(FakeBackend(checks_tokens=False))


@pytest.mark.parametrize(("path", "api_key"), [("/backend-api/codex", False), ("/v1", True)])
def test_reverse_mode_goes_to_its_url_and_the_pool_does_not(start_proxy, backend, other, path, api_key):
    proxy = start_proxy("--mode", f"reverse:{other.url}", codex_plugins="leak-guard")
    proxy.add_account(backend.account("pooled"))
    with ScriptedClient(proxy.url + path, other.account("there", api_key=api_key).headers) as client:
        assert (client.ask(KEY).error, client.post(TURN["input"]).error) == (None, None)
    assert [(turn.account, turn.texts) for turn in other.turns] == [("there", REDACTED)] * 2
    assert backend.requests == []
    assert proxy.output.count(f"requests for {other.url} keep the client's own login") == 1
    assert "End the base URL in" in httpx.post(f"{proxy.url}/openai/responses", json=TURN).text


def test_reverse_mode_to_the_configured_upstream_has_the_pool(start_proxy, connect, backend):
    proxy = start_proxy("--mode", f"reverse:{backend.url}")
    proxy.add_account(backend.account("pooled"))
    assert connect(proxy).ask("hi").text == "You said: hi"
    assert backend.turns[0].account == "pooled"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--mode", "reverse:tcp://127.0.0.1:9"], "relays bytes"),
        (["--ignore-hosts", "chatgpt"], "ignore_hosts would take chatgpt.com around the plugins"),
        (["--allow-hosts", "chatgpt"], "allow_hosts would take api.openai.com around the plugins"),
        (["--tcp-hosts", "openai"], "tcp_hosts would take api.openai.com around the plugins"),
    ],
)
def test_what_cannot_be_screened_is_refused_at_start(arguments, message):
    with pytest.raises(ProxyError, match=message) as error:
        Proxy(options={"codex_plugins": "leak-guard"}, arguments=arguments).__enter__()
    assert "Traceback" not in str(error.value)


@pytest.mark.parametrize("is_named", [True, False], ids=["after the check", "with no check"])
def test_a_workspaces_own_origin_is_taken_over(start_proxy, backend, me, other, tmp_path, is_named):
    listing = {"accounts": [{"id": me.workspace, "workspace_backend_origin": other.url}]}
    backend.routes["/backend-api/wham/accounts/check"] = lambda request: Reply(body=listing)
    proxy = start_proxy("-w", tmp_path / "out", codex_plugins="leak-guard", codex_hosts="localhost")
    with httpx.Client(proxy=proxy.url, verify=False, headers=me.headers) as http:
        if is_named:
            http.get("https://localhost:9/backend-api/wham/accounts/check").raise_for_status()
        http.post(f"{other.url}/backend-api/codex/responses", json=TURN).raise_for_status()
        proxy.add_account(backend.account("pooled"))
        http.post(f"{other.url}/backend-api/codex/responses", json=TURN).raise_for_status()
    proxy.stop()
    assert [turn.texts for turn in other.turns + backend.turns] == [REDACTED] * 2
    assert [turn.account for turn in backend.turns] == ["pooled"] * is_named
    assert {turn.headers["authorization"] for turn in other.turns} == {me.headers["authorization"]}
    assert me.access_token.encode() not in (tmp_path / "out").read_bytes()


def test_a_turn_for_a_gateway_does_not_go_around_the_plugins(start_proxy, backend, other):
    proxy = start_proxy(codex_plugins="leak-guard")
    proxy.add_account(backend.account("pooled"))
    with httpx.Client(proxy=proxy.url, headers={"originator": "codex_exec", "authorization": "Bearer own"}) as http:
        http.post(f"{other.url}/v1/responses", json=TURN).raise_for_status()
        assert "can screen a turn only below /v1" in http.post(f"{other.url}/openai/responses", json=TURN).text
    assert [(seen.headers["authorization"], seen.texts) for seen in other.requests] == [("Bearer own", REDACTED)]
    assert backend.requests == []


@contextlib.contextmanager
def by_address(proxy, port, host, sni=None):
    """Through SOCKS5, as a client that resolves names itself."""
    with socket.create_connection(("127.0.0.1", proxy.port), timeout=20) as tunnel:
        tunnel.sendall(b"\x05\x01\x00")
        assert tunnel.recv(2) == b"\x05\x00"
        tunnel.sendall(b"\x05\x01\x00\x01\x7f\x00\x00\x01" + struct.pack("!H", port))
        assert tunnel.recv(10)[1] == 0
        connection = http.client.HTTPConnection(host, port)
        connection.sock = ssl._create_unverified_context().wrap_socket(tunnel, server_hostname=sni) if sni else tunnel
        with contextlib.closing(connection):
            yield connection


@pytest.mark.parametrize("named_in", ["sni", "host"])
def test_a_refresh_through_socks5_by_address_is_not_captured(tmp_path, named_in):
    sni = "localhost" if named_in == "sni" else None
    with FakeBackend(tls=server_tls(tmp_path)[0] if sni else None) as backend:
        me, url = backend.account("me"), httpx.URL(backend.url).copy_with(host="localhost", path="/oauth/token")
        arguments = ["--mode", "socks5", "-w", tmp_path / "out", "--ssl-insecure"]
        with (
            Proxy(options={"codex_token_url": url}, arguments=arguments) as proxy,
            by_address(proxy, url.port, "127.0.0.1" if sni else "localhost", sni) as connection,
        ):
            connection.request(
                "POST", url.path, json.dumps({"grant_type": "refresh_token", "refresh_token": me.refresh_token})
            )
            assert json.load(connection.getresponse())["access_token"] == me.access_token
    assert flows_in(tmp_path / "out") == []


def test_a_turn_through_socks5_by_address_is_screened(start_proxy, backend, me, other):
    proxy = start_proxy("--mode", "socks5", codex_plugins="leak-guard", codex_hosts="localhost")
    with by_address(proxy, httpx.URL(other.url).port, "localhost") as connection:
        connection.request("POST", "/backend-api/codex/responses", json.dumps(TURN), me.headers)
        assert b"response.completed" in connection.getresponse().read()
    assert (backend.turns[0].texts, other.requests) == (REDACTED, [])


def test_a_socket_that_plugins_cannot_read_is_refused_while_they_enforce(start_proxy, backend, me):
    proxy = start_proxy(codex_plugins="leak-guard")
    with pytest.raises(HandshakeRefused, match="plugins cannot screen this socket"):
        ScriptedClient(f"{proxy.base_url}/realtime", me.headers).connect()
    assert backend.requests == []

"""The same faults over bridge, relay and decline, through the real mitmdump."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from mitmcodex.testing import FakeBackend, Proxy, Reply, ScriptedClient
from tests.support import eventually, server_tls, write_addon
from tests.support.router import PASSWORD, Router

user = ScriptedClient.user
MODES = ("bridge", "relay", "decline")
OUTAGE = float(os.environ.get("OUTAGE_SECONDS", "0"))


@pytest.fixture(params=MODES)
def mode(request, backend):
    backend.websockets = True
    return request.param


@pytest.fixture
def router(backend):
    with Router(backend) as running:
        yield running


def ask(client, mode, text="hi"):
    return client.post([user(text)]) if mode == "decline" else client.ask(text)


def waits(proxy):
    return proxy.output.count("Waiting for it")


@pytest.mark.parametrize(
    ("real_codex", "mode"),
    [("pypi-codex", "bridge"), *(("newest-codex", mode) for mode in MODES)],
    indirect=True,
)
def test_real_codex_waits_out_an_outage_and_esc_stops_the_wait(start_proxy, start_codex, backend, router, mode):
    """OUTAGE_SECONDS=180 makes it a long one."""
    proxy = start_proxy(**router.options, codex_websockets=mode, codex_reconnect=900)
    codex = start_codex(proxy)
    codex.ask("one")
    router.down()
    codex.start("Run echo hello")
    proxy.wait_for(r"cannot connect to 127.0.0.1 \(Connection refused\).* Waiting for it, for up to 900 s")
    time.sleep(OUTAGE)
    router.up()
    assert codex.finish().answer == "It printed: hello"
    assert (codex.sockets, codex.retries, len(backend.turns)) == (0 if mode == "decline" else 1, 0, 3)

    router.down()
    codex.start("never mind")
    eventually(lambda: waits(proxy) == 2)
    codex.interrupt()
    assert codex.finish().status == "interrupted"
    proxy.wait_for("cancelled")
    router.up()
    assert (codex.ask("two").answer, len(backend.turns)) == ("You said: two", 4)


def test_a_waiting_client_is_kept_alive_until_the_time_runs_out(start_proxy, connect, backend, router, mode, me):
    seconds = 7 if mode == "decline" else 3  # a POST's first keepalive is the fifth
    proxy = start_proxy(**router.options, codex_websockets=mode, codex_keepalive=1, codex_reconnect=seconds)
    proxy.add_account(backend.account("a"), priority=1)
    proxy.add_account(backend.account("b"))
    router.down()
    assert httpx.get(f"{proxy.base_url}/models", headers=me.headers).status_code == 502
    assert waits(proxy) == 0
    exchange = ask(connect(proxy), mode)
    assert set(exchange.types[:-1]) == {"keepalive"}
    assert (exchange.error["code"], "codex_reconnect" in exchange.error["message"]) == ("upstream_unreachable", True)
    assert waits(proxy) == 1


def test_a_token_that_expires_in_an_outage_neither_fails_nor_pays(start_proxy, connect, backend, router):
    proxy = start_proxy(**router.options, codex_reconnect=30)
    proxy.add_account(account := backend.account("a", token_lifetime=-1), priority=1)
    proxy.add_account(backend.account("key", api_key=True), allow_paid=True)
    account.token_lifetime = 3600
    router.down()
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(connect(proxy).ask, "hi")
        proxy.wait_for("token server cannot be reached")
        router.up()
        assert answer.result().text == "You said: hi"
    assert backend.turns[-1].account == "a"


def test_connections_that_were_forgotten_while_idle_are_not_reused(
    start_proxy, connect, backend, router, mode, tmp_path
):
    hasty = """
from mitmcodex.upstream import connections, link, relay
connections.TRUSTED_IDLE = relay.TRUSTED_IDLE = 0
link._PONG_TIMEOUT = 1
"""
    proxy = start_proxy(*write_addon(tmp_path, hasty), **router.options, codex_websockets=mode, codex_timeout=10)
    clients = [connect(proxy) for _ in range(3)]
    for how in ("reset", "silence"):
        backend.script(*(held := [Reply(pause_after=3) for _ in clients]))
        with ThreadPoolExecutor() as threads:
            answers = threads.map(lambda client: ask(client, mode), clients)
            for reply in held:
                assert reply.paused.wait(20)
            for reply in held:
                reply.resume.set()
            assert [answer.error for answer in answers] == [None] * 3
        assert len(router.tunnels) >= 3
        router.forget(how)
        before = len(backend.turns)
        assert ([ask(client, mode).error for client in clients], len(backend.turns) - before) == ([None] * 3, 3)


def test_a_backend_that_is_slow_to_begin_on_a_reused_connection_is_waited_for(
    backend, router, start_proxy, connect, tmp_path
):
    """SLOW_SECONDS=65 makes it as slow as the live backend is reported to be."""
    backend.websockets = True
    trust = "from mitmcodex.upstream import connections, relay\nconnections.TRUSTED_IDLE = relay.TRUSTED_IDLE = 30"
    options = [{**router.options, "codex_websockets": mode} for mode in ("bridge", "relay")]
    clients = [connect(start_proxy(*write_addon(tmp_path, trust), **each), timeout=90) for each in options]
    for client in clients:
        client.ask("one")
    opened, router.answers_at = router.opened, time.monotonic() + float(os.environ.get("SLOW_SECONDS", "11"))
    with ThreadPoolExecutor() as threads:
        answers = list(threads.map(lambda client: client.ask("two").text, clients))
    assert (answers, len(backend.turns), router.opened) == (["You said: two"] * 2, 4, opened)


def test_what_the_backend_sends_and_does(start_proxy, connect, backend, mode):
    proxy = start_proxy(codex_websockets=mode, codex_timeout=1)
    client = connect(proxy)
    ask(client, mode)
    for trouble, says in [
        (Reply(cut_after=0), "broke"),
        (Reply(cut_after=1), "broke"),
        (Reply(cut_after=4), "broke"),
        (Reply(pause_after=3), "codex_timeout"),
    ]:
        before = len(backend.turns)
        backend.script(trouble)
        assert says in ask(client, mode).error["message"]
        assert ask(client, mode).error is None
        assert len(backend.turns) == before + 2  # it may have been billed, so it was not sent again

    with FakeBackend(websockets=True, checks_tokens=False) as elsewhere:
        moved = Reply(status=307, headers={"location": f"{elsewhere.url}/backend-api/codex/responses"})
        backend.routes["/backend-api/codex/responses"] = lambda request: moved
        assert "answered 307" in ask(connect(proxy), mode).error["message"]
        assert elsewhere.requests == []


def test_an_option_that_changes_reaches_an_open_socket(start_proxy, connect, backend, mode, tmp_path):
    setter = """
import json
from mitmproxy import ctx
def requestheaders(flow):
    ctx.options.update(**json.loads(flow.request.headers.get("x-set", "{}")))
"""
    proxy = start_proxy(*write_addon(tmp_path, setter), codex_websockets=mode)
    client = connect(proxy)

    def change(**options):
        httpx.get(f"{proxy.base_url}/models", headers={"x-set": json.dumps(options)})

    ask(client, mode)
    with FakeBackend(websockets=True, checks_tokens=False) as other:
        other.respond = lambda request: Reply(items=[])
        change(**other.options)
        ask(client, mode)
        change(codex_websockets="bridge" if mode == "relay" else "relay", codex_timeout=1)
        ask(client, mode)
        other.script(Reply(pause_after=3))
        assert "sent nothing for 1 s" in ask(client, mode).error["message"]
    on_socket = [turn.transport == "socket" for turn in other.turns[:2]]
    assert (len(backend.turns), on_socket) == (1, [mode == "relay", mode == "bridge"])


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("bridge", "socks5"), ("decline", "http"), ("relay", "socks5"), ("relay", "http")],  # the first two dial alike
    indirect=["mode"],
)
def test_a_proxy_with_a_password_and_a_ca_in_the_systems_store(tmp_path, mode, kind):
    context, ca_file = server_tls(tmp_path)
    with FakeBackend(tls=context, websockets=True) as backend, Router(backend, kind) as router:
        options = {**router.options, "codex_websockets": mode, "codex_reconnect": 900}
        with Proxy(backend, options, env={"SSL_CERT_FILE": str(ca_file)}) as proxy:
            proxy.add_account(account := backend.account("a", token_lifetime=-1))
            with ScriptedClient(proxy.base_url) as client:
                assert ask(client, mode).text == "You said: hi"
                assert (account.refreshes, len(router.asked_for) >= 2) == (1, True)
                assert backend.turns[0].transport == ("socket" if mode == "relay" else "https")
                backend.script(Reply(pause_after=5))
                if mode != "decline":
                    client.start([user("story")])
                    client.read_until("response.output_text.delta")
                    client.send({"type": "response.interrupt", "response_id": "resp_2"})
            if mode == "relay":
                assert backend.turns[1].hung_up.wait(20)
    assert not any(text in proxy.output for text in (PASSWORD[:4], "Unclosed", "Traceback")), proxy.output
    assert not any("proxy-authorization" in request.headers for request in backend.requests)

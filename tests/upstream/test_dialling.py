"""Which faults are waited for, and what goes on the wire. Both upstreams, in this process."""

import asyncio
import contextlib
import socket
import sys

import pytest

from mitmcodex.protocol import events
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Backends, Route
from mitmcodex.testing import FakeBackend, Reply
from mitmcodex.upstream import connections, link, relay
from mitmcodex.upstream.https import Https
from mitmcodex.upstream.network import Network
from mitmcodex.upstream.relay import Relay
from tests.support import server_tls
from tests.support.router import Router

TURN = Request(items=(Item.message("user", "hi"),)).with_fields(model="m", stream=True, store=False)


@pytest.fixture(params=["https", "relay"])
def way(request, backend):
    backend.websockets, backend.checks_tokens = True, False
    return request.param


@pytest.fixture
async def upstream(way):
    async with contextlib.AsyncExitStack() as stack:

        def make(options, ca_file=None, reconnect=0.01):
            transport = Network(options.get("codex_upstream_proxy"), ca_file).transport()
            stack.push_async_callback(transport.aclose)
            backends = Backends(options["codex_upstream"], options.get("codex_api_upstream", options["codex_upstream"]))
            https = Https(transport, backends, reconnect=reconnect)
            if way == "https":
                return https
            stack.callback((relayed := Relay().beside(https)).hang_up)
            return relayed

        yield make
    await asyncio.gather(*link._open, return_exceptions=True)


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return server_tls(tmp_path_factory.mktemp("tls"))


async def outcome(upstream, credentials=None):
    try:
        async with contextlib.aclosing(await upstream.respond(TURN, credentials or Credentials())) as answer:
            while (await answer.read())[-1].type != events.COMPLETED:
                pass
            await answer.read()
    except Failure as failure:
        return f"{failure.code}: {failure.message}"
    return "answered"


async def test_a_bad_certificate_scheme_or_password_stops_at_once(upstream, backend, tls):
    with FakeBackend(tls=tls[0]) as secure, Router(secure, "http") as http, Router(secure, "socks5") as socks:
        wrong = [
            {**r.options, "codex_upstream_proxy": r.options["codex_upstream_proxy"].replace("me:", "you:")}
            for r in (http, socks)
        ]
        for options, says in [
            (secure.options, "is not trusted"),
            (http.options, "is not trusted"),
            (socks.options, "is not trusted"),
            ({"codex_upstream": backend.url.replace("http", "https")}, "scheme and port"),
            (wrong[0], "answered 407"),
            (wrong[1], "refused SOCKS5"),
        ]:
            told = await outcome(upstream(options))
            assert told.startswith("invalid_prompt") and says in told and "s3cr" not in told


@pytest.mark.parametrize("kind", ["socks5", "http"])
async def test_a_proxy_that_is_down_is_waited_for(upstream, backend, kind, caplog):
    with Router(backend, kind) as router:
        router.down()
        options = {
            **router.options,
            "codex_upstream": router.options["codex_upstream"].replace("127.0.0.1", "localhost"),
        }
        asking = asyncio.create_task(outcome(upstream(options, reconnect=20)))
        while not (caplog.text or asking.done()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        router.up()
        assert await asking == "answered"
    assert "localhost" in router.asked_for[0]
    assert "through the proxy" in caplog.text and "s3cr" not in caplog.text


async def test_an_https_proxy_is_trusted_by_the_extra_ca_for_turns_and_refreshes(upstream, tls):
    with FakeBackend(tls=tls[0], websockets=True, checks_tokens=False) as secure, Router(secure, "https") as router:
        assert await outcome(upstream(router.options, tls[1])) == "answered"
        with Network(router.options["codex_upstream_proxy"], tls[1]).blocking_client() as refresher:
            assert (await asyncio.to_thread(refresher.get, f"{secure.url}/models")).status_code == 200


async def test_a_long_response_header_is_no_broken_connection(upstream, backend):
    backend.script(Reply(headers={"content-security-policy": "x" * 20_000}))
    assert await outcome(upstream(backend.options)) == "answered"


async def test_a_name_that_never_resolved_is_a_typo_and_one_that_did_is_an_outage(upstream, backend, monkeypatch):
    options = {"codex_upstream": backend.options["codex_upstream"].replace("127.0.0.1", "localhost")}
    known = upstream(options)
    assert await outcome(known) == "answered"
    backend.script(Reply(cut_after=3))
    assert "broke" in await outcome(known)

    def fail(*_, **__):
        raise socket.gaierror(code, "No.")

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    monkeypatch.setattr("aiohttp.connector._DNSCacheTable.expired", lambda *_: True)
    code = socket.EAI_NONAME
    assert "spelling" in await outcome(upstream(options))
    assert (await outcome(known)).startswith("upstream_unreachable")
    code = socket.EAI_AGAIN
    assert (await outcome(upstream(options))).startswith("upstream_unreachable")


async def test_a_dial_that_hangs_is_waited_for(upstream, monkeypatch):
    monkeypatch.setattr(connections, "CONNECT_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        told = await outcome(upstream({"codex_upstream": f"https://127.0.0.1:{mute.getsockname()[1]}"}))
    assert told.startswith("upstream_unreachable") and "no answer" in told


@pytest.mark.skipif(sys.platform != "linux", reason="dropping packets needs Linux")
async def test_the_kernel_finds_a_path_that_dies_in_mid_response(upstream, backend, monkeypatch):
    monkeypatch.setattr(connections, "_PROBES", {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_USER_TIMEOUT": 1000})
    backend.script(thinking := Reply(pause_after=3))
    with Router(backend) as router:
        asking = asyncio.create_task(outcome(upstream(router.options)))
        assert await asyncio.to_thread(thinking.paused.wait, 20)
        router.drop_packets()
        assert "broke" in await asyncio.wait_for(asking, 30)


@pytest.mark.parametrize("way", ["relay"], indirect=True)
async def test_an_idle_link_that_died_is_replaced_unseen(upstream, backend, monkeypatch):
    monkeypatch.setattr(relay, "TRUSTED_IDLE", 0)
    with Router(backend) as router:
        asked = upstream(router.options)
        assert [await outcome(asked), await outcome(asked), backend.sockets_opened] == ["answered", "answered", 1]
        monkeypatch.setattr(link, "_PONG_TIMEOUT", 0.1)
        for how in ("silence", "reset"):
            router.forget(how)
            assert await outcome(asked) == "answered"
    assert (len(backend.turns), backend.sockets_opened) == (4, 3)


async def test_codexs_cookies_come_back_to_their_own_account_only(upstream, backend):
    asked = upstream(backend.options)
    a, b = (Credentials({"authorization": f"Bearer {name}"}, account=name) for name in "ab")
    mine = Credentials({"authorization": "Bearer mine", "cookie": "psp=1"})
    key = Credentials({"authorization": "Bearer sk-1"}, is_api_key=True)

    async def give(credentials, cookie):
        for path in ("/backend-api/codex/models", "/v1/models"):
            backend.routes[path] = lambda request: Reply(body={}, headers={"set-cookie": cookie})
        download = await asked.fetch(Request(Route("GET", "/v1/models"), opaque=b""), credentials)
        await download.read(100)
        assert "set-cookie" not in download.headers

    async def sent(credentials):
        await outcome(asked, credentials)
        return backend.turns[-1].headers.get("cookie")

    await give(a, "__cf_bm=x.y-1/2=; path=/; HttpOnly; Secure; SameSite=None; Partitioned")
    await give(a, "session=secret; Path=/")
    await give(a, "__cflb=elsewhere; Path=/other")
    await give(mine, "__oailb=route; Path=/")
    await give(key, "__cflb=api; Path=/")
    assert [await sent(each) for each in (a, b, mine, key)] == ["__cf_bm=x.y-1/2=", None, "psp=1; __oailb=route", None]
    await give(a, "__cf_bm=; Path=/; Max-Age=0")
    assert await sent(a) is None


@pytest.mark.parametrize("way", ["https"], indirect=True)
async def test_only_a_chatgpt_turn_is_compressed(upstream, backend):
    asked = upstream(backend.options)
    await outcome(asked)
    await outcome(asked, Credentials(is_api_key=True))
    search = Request(Route("POST", "/backend-api/codex/alpha/search"), opaque=b"{}")
    await (await asked.fetch(search, Credentials())).read(100)
    assert [request.headers.get("content-encoding") for request in backend.requests] == ["zstd", None, None]
    assert backend.turns[0].raw == TURN.body

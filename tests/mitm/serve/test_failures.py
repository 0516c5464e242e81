"""Every failure reaches the client in a shape that Codex acts on, and the socket stays usable."""

import gzip
import json

import httpx
import pytest
from wsproto.events import CloseConnection

from mitmcodex.protocol.compression import zstd
from mitmcodex.testing import Proxy, ProxyError, Reply, ScriptedClient
from tests.support import SCRIPT, eventually, write_addon

user = ScriptedClient.user
PAGE = "<html><style>p{}</style><h1>Bad gateway</h1></html>"


def error_of(exchange):
    """Codex ignores an error frame of any other shape, and waits five minutes."""
    frame = exchange.last
    assert frame["type"] == "error", exchange.types
    assert isinstance(frame["error"]["message"], str)
    assert isinstance(frame["error"].get("code"), str | None)
    return frame["status"], frame["error"]["message"]


def test_backend_failures_end_the_turn_and_leave_the_history_alone(client, backend, me):
    token = me.access_token.encode()
    client.ask("one")
    delta = {"type": "response.output_text.delta", "delta": "a"}
    cases = [
        ([Reply(cut_after=4)], 502, "broke"),
        ([Reply(cut_after=1)], 502, "broke"),
        ([Reply(events=[delta])], 502, "ended before the response was complete"),
        ([Reply(events=[delta, b'{"type":"response.completed","resp'])], 502, "cannot be read"),
        ([Reply(status=502, body=PAGE)], 502, "The backend answered 502: Bad gateway"),
        ([Reply(status=503, body=PAGE)] * 3, 503, "The backend answered 503: Bad gateway"),
        ([Reply(headers={"content-type": "text/html"})], 502, "answered 200"),
        ([Reply(status=307, headers={"location": "/elsewhere"})], 502, "answered 307"),
        ([Reply(status=400, body={"detail": "No."})], 400, "No."),
        ([Reply(status=403, body={"error": "Denied"})], 403, "Denied"),
        ([Reply(status=422, body={"error": {"code": 7, "message": None}})], 422, "7"),
        ([Reply(events=[delta, {"type": "error", "code": "server_error", "message": "Oops"}])], 500, "Oops"),
        ([Reply(events=[{"type": "error", "error": {"code": "invalid_image", "message": "No"}}])], 400, "No"),
        ([Reply(events=[delta, b'{"type":"error","message":"%b"}\n\ndata: {}' % token])], 502, "[masked]"),
    ]
    for replies, status, text in cases:
        before = len(backend.turns)
        backend.script(*replies)
        got_status, message = error_of(client.ask("lost"))
        assert (got_status, text in message, len(backend.turns) - before) == (status, True, len(replies)), message
    client.ask("two")
    assert backend.turns[-1].texts == ["one", "You said: one", "two"]


def test_a_failed_response_is_passed_on_as_it_is(client, backend):
    reply = Reply.failed("some_new_policy")
    backend.script(reply, reply)
    on_socket = client.ask("hi")
    assert on_socket.types[0] == "codex.rate_limits"
    for exchange in (on_socket, client.post([user("hi")])):
        passed = [kind for kind in exchange.types if kind != "codex.rate_limits"]
        assert (exchange.status, passed[0], exchange.last) == (200, "response.created", reply.events[0])


def test_a_post_fails_with_a_status_before_output_and_with_an_event_after(client, backend):
    backend.script(Reply.error(429, "Slow", {"retry-after": "60"}), Reply(cut_after=4))
    early, late = client.post([user("hi")]), client.post([user("hi")])
    assert (early.status, early.headers["retry-after"], early.error["message"]) == (429, "60", "Slow")
    assert (late.status, late.last["type"]) == (200, "response.failed")


def test_a_refused_connection_is_a_502_that_names_the_way_out():
    with Proxy() as proxy, ScriptedClient(proxy.base_url) as client:
        status, message = error_of(client.ask("hi"))
        assert (status, client.post([]).status, httpx.get(f"{proxy.base_url}/models").status_code) == (502, 502, 502)
        assert "cannot connect to 127.0.0.1" in message


def test_a_backend_that_stays_silent_times_out(start_proxy, connect, backend):
    backend.script(Reply(pause_after=3))
    status, message = error_of(connect(start_proxy(codex_timeout=1)).ask("hi"))
    assert (status, "codex_timeout" in message) == (504, True)


def test_the_clients_own_401_reaches_it_without_the_token(client, me):
    me.expire()
    assert error_of(client.ask("hi")) == (401, "Could not use the token [masked].")


def test_malformed_frames_get_an_error_that_codex_stops_on(client, backend):
    create = '{"type":"response.create","model":"m",%s}'
    frames = [
        "{not json",
        "",
        "[1]",
        "{}",
        b"binary",
        create % '"input":7',
        create % '"input":[],"previous_response_id":7',
        create % '"input":[],"client_metadata":{"x-codex-turn-state":"a\\r\\nb: c"}',
        create % f'"input":[{"[" * 300}{"]" * 300}]',
        create % f'"input":{"[" * 200_000}{"]" * 200_000}',
    ]
    for frame in frames:
        client.send(frame)
        refused = client.finish()
        assert (error_of(refused)[0], refused.error["code"]) == (400, "invalid_prompt"), frame[:80]
    assert backend.requests == []
    assert client.ask("hi").text == "You said: hi"


def test_malformed_posts_get_a_400(client, me, backend):
    for body, encoding in [(b"{", ""), (b'{"a":"\xff"}', ""), (b"plain", "zstd"), (b"{}", "br"), (b"", "")]:
        response = httpx.post(client.url, content=body, headers={**me.headers, "content-encoding": encoding})
        assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_prompt")
    assert backend.requests == []


@pytest.mark.parametrize("broken", ["reply.AssembledReply.deliver", "transcript.Transcript.read"])
def test_a_bug_of_ours_fails_one_turn_visibly(backend, me, tmp_path, broken):
    sabotage = f"""
from mitmcodex.conversation import reply, transcript
original = {broken}
def once(*_):
    {broken} = original
    raise KeyError("boom")
{broken} = once
"""
    with (
        Proxy(backend, arguments=write_addon(tmp_path, sabotage)) as proxy,
        ScriptedClient(proxy.base_url, me.headers) as client,
    ):
        status, message = error_of(client.ask("one"))
        assert (status, "KeyError" in message, "boom" in proxy.output) == (500, True, True)
        assert client.ask("two").text == "You said: two"


def test_codex_max_body_holds_for_frames_bodies_and_rebuilt_history(start_proxy, connect, backend, me):
    client = connect(start_proxy(codex_max_body="100k"))
    client.ask("x" * 60_000)
    for size, what in ((60_000, "the conversation"), (3_000_000, "the frame")):
        refused = client.ask("x" * size)
        assert (refused.last["status"], refused.error["code"]) == (400, "invalid_prompt")
        assert f"{what} is over the limit of 100 kB. Raise codex_max_body" in refused.error["message"]
    body = json.dumps({"model": "m", "input": [user("x" * 200_000)]}).encode()
    for content, encoding in (
        (body, ""),
        (iter([body]), ""),
        (zstd.compress(body), "zstd"),
        (gzip.compress(body), "gzip"),
    ):
        response = httpx.post(client.url, content=content, headers={**me.headers, "content-encoding": encoding})
        assert response.status_code == 413
    assert httpx.post(client.url, content=b'{"a":%b}' % (b"[" * 300 + b"]" * 300)).status_code == 413
    assert len(backend.turns) == 1
    assert client.ask("small").text == "You said: small"


def test_bombs_are_refused_under_a_memory_cap(start_proxy, connect, me):
    resource = pytest.importorskip("resource")
    if not hasattr(resource, "prlimit"):
        pytest.skip("prlimit is Linux's")
    proxy = start_proxy(codex_max_body="8m")
    client = connect(proxy)
    client.ask("warm")
    resource.prlimit(proxy.process.pid, resource.RLIMIT_DATA, (300 * 2**20, 300 * 2**20))
    four_gigabytes = zstd.compress(b" " * 2**26) * 64
    response = httpx.post(client.url, content=four_gigabytes, headers={**me.headers, "content-encoding": "zstd"})
    assert response.status_code == 413
    client._socket.sendall(b"\x81\xff" + (2**40).to_bytes(8) + bytes(4))
    for _ in range(320):
        client._socket.sendall(b" " * 2**20)
    assert "the frame is over the limit" in client.finish().error["message"]
    assert connect(proxy).ask("hi").text == "You said: hi"


def test_events_and_transcripts_have_limits_too(start_proxy, connect, backend):
    proxy = start_proxy(codex_max_event="50k", codex_max_transcripts="100k")
    first, second = connect(proxy), connect(proxy)
    endless = [{"type": "response.output_text.delta", "delta": "x" * 1000}] * 300
    for reply, what in ((Reply(items=[{"big": "x" * 60_000}]), "an event"), (Reply(events=endless), "the response")):
        backend.script(reply)
        status, message = error_of(first.ask("hi"))
        assert (status, what in message, "codex_max_event" in message) == (400, True, True)
    first.ask("x" * 60_000)
    assert "codex_max_transcripts" in second.ask("x" * 60_000).error["message"]
    first.close()
    proxy.wait_for("client disconnect")
    for _ in range(3):  # a client that says goodbye, and hangs up at once, frees its history too
        polite = connect(proxy)
        assert polite.ask("x" * 60_000).error is None
        polite._write(CloseConnection(1000))
        polite.close()
    eventually(lambda: proxy.output.count("client disconnect") == 4)
    assert second.ask("x" * 60_000).error is None


def test_a_client_that_floods_a_busy_socket_is_cut_off(client, backend):
    backend.script(Reply(pause_after=1))
    for _ in range(70):
        client.start([])
    with pytest.raises(ConnectionError):
        client.finish()


@pytest.mark.parametrize(
    ("option", "value", "says"),
    [
        ("codex_upstream", "chatgpt.com", "codex_upstream is not a plain http"),
        ("codex_websockets", "bridged", "Use one of: bridge, relay, decline"),
        ("codex_max_body", "lots", "such as 500k"),
        ("codex_pool", "maybe", "codex_pool has a value of the wrong type"),
        ("codex_upstream_ca", "/no/such.pem", "cannot use /no/such.pem"),
        ("codex_client_token", "", "codex_client_token is empty"),
        ("codex_pooll", "false", "Did you mean codex_pool?"),
    ],
)
def test_a_bad_option_stops_start_up_with_a_reason(option, value, says):
    with pytest.raises(ProxyError, match="exited") as stopped, Proxy(options={option: value}) as proxy:
        proxy.wait_for("this never comes")
    assert says in str(stopped.value)
    assert "Traceback" not in str(stopped.value)


def test_a_mitmdump_that_lacks_our_dependencies_says_what_to_use(tmp_path):
    hide = write_addon(tmp_path, "import sys\nsys.modules['msgspec'] = None")
    with pytest.raises(ProxyError, match=r"lacks msgspec\. Use `scripts/run serve`") as stopped:
        Proxy(arguments=["-s", SCRIPT], script=hide[1]).__enter__()
    assert "Traceback" not in str(stopped.value)

"""codex_websockets: relay and decline."""

import json

import pytest

from mitmcodex.testing import HandshakeRefused, Reply, ScriptedClient
from tests.support import write_addon

user = ScriptedClient.user


@pytest.fixture
def relay(start_proxy, backend):
    backend.websockets = True
    return start_proxy(codex_websockets="relay")


def sent(backend):
    """How many items each request carried on the wire."""
    return [len(json.loads(turn.raw)["input"]) for turn in backend.turns]


def test_decline_answers_426_and_serves_posts(start_proxy, connect):
    client = connect(start_proxy(codex_websockets="decline"))
    with pytest.raises(HandshakeRefused, match="426"):
        client.connect()
    assert client.post([user("hi")]).text == "You said: hi"


def test_real_codex_is_relayed_as_deltas_on_one_socket(relay, backend, start_codex):
    codex = start_codex(relay)
    assert codex.ask("Run echo hello").answer == "It printed: hello"
    codex.ask("And?")
    assert sent(backend)[1:] == [1, 1]
    metadata = backend.turns[1].body["client_metadata"]
    assert metadata["x-codex-turn-state"] == "state-of-me-1"
    assert metadata["ws_request_header_x_openai_internal_codex_responses_lite"] == "true"
    assert (backend.sockets_opened, codex.sockets, codex.retries) == (1, 1, 0)


def test_a_changed_prefix_or_setting_means_a_full_frame(start_proxy, connect, backend, tmp_path):
    backend.websockets = True
    editor = """
def request(flow):
    if b"three" in flow.request.content:
        flow.request.content = flow.request.content.replace(b'"one"', b'"uno"')
"""
    client = connect(start_proxy(*write_addon(tmp_path, editor), codex_websockets="relay"))
    for text in ("one", "two", "three", "four"):
        client.ask(text)
    client.ask("five", model="other")
    assert sent(backend) == [1, 1, 7, 1, 13]
    assert (backend.turns[3].texts[0], backend.sockets_opened) == ("uno", 1)


def test_an_account_move_means_a_new_socket_and_a_full_frame(relay, connect, backend):
    relay.add_account(backend.account("a", turns_left=1))
    relay.add_account(backend.account("b"))
    client = connect(relay)
    client.ask("one")
    moved = client.ask("two", client_metadata={"x-codex-turn-state": "state-of-a-1"})
    client.ask("three")
    assert moved.types.count("response.created") == 1
    assert list(zip([turn.account for turn in backend.turns], sent(backend), strict=True)) == [
        ("a", 1),
        ("a", 1),
        ("b", 4),
        ("b", 1),
    ]
    assert b"state-of-a" not in backend.turns[2].raw


def test_a_lost_or_forgetful_backend_socket_is_replaced_unseen(relay, connect, backend):
    client = connect(relay)
    client.ask("one")
    for trouble in (
        Reply(status=400, body={"error": {"code": "websocket_connection_limit_reached"}}),
        Reply.error(400, code="previous_response_not_found"),
    ):
        backend.script(trouble)
        assert client.ask("again").text == "You said: again"
    assert (sent(backend), backend.sockets_opened) == ([1, 1, 4, 1, 7], 3)
    backend.script(Reply(cut_after=1))  # the backend has begun, so this may have been billed
    assert (client.ask("again").last["status"], len(backend.turns)) == (502, 6)


def test_after_an_interrupt_the_backend_gets_the_clients_view(relay, connect, backend):
    client = connect(relay)
    backend.script(Reply(text="Once upon a time", pause_after=5))
    client.start([user("story")])
    client.read_until("response.output_text.delta")
    client.send({"type": "response.interrupt", "response_id": "resp_1"})
    client.finish()
    assert client.ask("shorter").text == "You said: shorter"
    assert backend.turns[-1].types == ["message", "reasoning", "message"]


def test_it_falls_back_to_https(relay, connect, backend):
    connect(relay).ask("x" * 17_000_000)
    backend.websockets = False
    client = connect(relay)
    client.ask("one")
    client.ask("two")
    assert [turn.transport for turn in backend.turns] == ["https"] * 3
    assert [request.status for request in backend.requests].count(426) == 1


def test_an_expired_token_is_refreshed_and_the_relay_goes_on(relay, connect, backend):
    relay.add_account(account := backend.account("a"))
    account.expire()
    assert connect(relay).ask("hi").text == "You said: hi"
    assert (account.refreshes, backend.turns[-1].transport) == (1, "socket")


def test_a_slow_turn_does_not_bring_back_an_old_quota(relay, connect, backend):
    relay.add_account(a := backend.account("a", used_percent=79), priority=1, ceiling=80)
    relay.add_account(backend.account("b"))
    backend.script(slow := Reply(pause_after=3))
    first = connect(relay)
    first.start([user("slow")])
    first.read_until("response.output_item.done")
    a.used_percent = 95
    connect(relay).ask("quick")
    slow.resume.set()
    first.finish()
    connect(relay).ask("new")
    assert [turn.account for turn in backend.turns] == ["a", "a", "b"]

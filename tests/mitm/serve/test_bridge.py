"""The socket, through the real mitmdump, with a client that hides nothing."""

import concurrent.futures
import json
import re

import httpx
import openai
import pytest

from mitmcodex.protocol.compression import zstd
from mitmcodex.testing import Reply, ScriptedClient
from tests.support import eventually, write_addon

user = ScriptedClient.user
AWKWARD = 'naïve 日本語 🎉 \u2028 \u0085 \r\n \x00 \\u0041 " ' * 400


def test_a_tool_output_follows_its_call(client, backend):
    call = client.ask("Run ls").items[-1]
    client.create([client.tool_output(call, "a.txt")])
    assert len(client.frames[-1]["input"]) == 1
    assert backend.turns[-1].types == ["message", "reasoning", "function_call", "function_call_output"]
    assert backend.turns[-1].items[2] == call


def test_an_answer_survives_the_turn_boundary(client, backend):
    assert client.ask("one").last["response"]["output"] == []
    client.ask("two")
    assert backend.turns[-1].texts == ["one", "You said: one", "two"]


def test_items_only_in_the_completion_reach_the_client_and_the_history(client, backend):
    backend.script(Reply(command="ls", streams_items=False))
    first = client.ask("go")
    assert first.types[-3:] == ["response.output_item.done", "response.output_item.done", "response.completed"]
    client.create([client.tool_output(first.items[-1], "a.txt")])
    assert backend.turns[-1].types == ["message", "reasoning", "function_call", "function_call_output"]


def test_events_arrive_unchanged_and_before_the_response_ends(client, backend):
    events = [
        {"type": "response.output_text.delta", "delta": "a", "new_field": [1]},
        {"unheard_of": True, "type": "response.new_kind"},
        {"type": "response.completed", "response": {"id": "resp_1", "output": []}},
    ]
    backend.script(reply := Reply(events=events, pause_after=3))
    client.start([user("hi")])
    assert client.read_until("response.new_kind")[-2:] == events[:2]
    reply.resume.set()
    assert client.finish().events == events[2:]


def test_unknown_items_and_fields_pass_both_ways(client, backend):
    strange = {"type": "hologram", "id": "holo_1", "depth": 10**30}
    backend.script(Reply(items=[strange]))
    client.create([{**user("one"), "mood": "calm"}])
    client.ask("two", brand_new={"a": [1.5]})
    assert backend.turns[-1].items[:2] == [{**user("one"), "mood": "calm"}, strange]
    assert backend.turns[-1].body["brand_new"] == {"a": [1.5]}


def test_response_headers_become_events(client, backend, me):
    backend.script(Reply(headers={"x-models-etag": "v7", "set-cookie": "secret=1"}))
    limits, state, etag = client.ask("hi").events[:3]
    assert limits["rate_limits"] == {
        "primary": {"used_percent": 10, "window_minutes": 300, "reset_at": me.resets_at},
        "secondary": {"used_percent": 0, "window_minutes": 10080, "reset_at": me.resets_at + 3 * 86400},
    }
    assert state == {"type": "response.metadata", "headers": {"x-codex-turn-state": "state-of-me-1"}}
    assert etag == {"type": "codex.response.metadata", "headers": {"x-models-etag": "v7"}}
    client.ask("again")
    assert "cookie" not in backend.turns[-1].headers


def test_prewarms_stay_local_and_keep_their_input_at_any_position(client, backend):
    assert client.create([user("base")], generate=False).types == ["response.created", "response.completed"]
    assert backend.requests == []
    client.ask("one")
    client.create([user("two")], generate=False)
    client.create([])
    assert [turn.texts for turn in backend.turns] == [["base", "one"], ["base", "one", "You said: one", "two"]]


def test_a_full_frame_replaces_the_history(client, backend):
    client.ask("old")
    client.ask("new", previous_response_id=None)
    client.ask("next")
    assert backend.turns[-1].texts == ["new", "You said: new", "next"]


def test_an_unknown_parent_sends_nothing_and_loses_nothing(client, backend, proxy, connect):
    client.ask("one")
    for asker, parent in ((client, "resp_other"), (connect(proxy), client.response_id)):
        refused = asker.ask("two", previous_response_id=parent)
        assert (refused.last["status"], refused.error["code"]) == (400, "previous_response_not_found")
    assert len(backend.turns) == 1
    client.ask("two")
    assert backend.turns[-1].texts == ["one", "You said: one", "two"]


def test_an_interrupt_keeps_the_finished_items_and_stops_the_backend(client, backend):
    backend.script(Reply(text="Once upon a time", pause_after=5))
    client.start([user("story")])
    client.read_until("response.output_text.delta")
    client.send({"type": "response.interrupt", "response_id": "resp_1", "mode": "discard_partial_items"})
    ending = client.finish()
    assert ending.types == ["response.interrupt.accepted", "response.incomplete"]
    assert client.response_id == "resp_1"
    assert backend.turns[0].hung_up.wait(10)
    client.ask("shorter")
    assert backend.turns[-1].types == ["message", "reasoning", "message"]


def test_a_late_interrupt_is_acknowledged_and_spares_the_next_turn(client, backend):
    client.ask("one")
    backend.script(reply := Reply(pause_after=1))
    client.start([user("two")])
    assert reply.paused.wait(10)
    client.send({"type": "response.interrupt", "response_id": "resp_1"})
    assert client.receive() == {"type": "response.interrupt.accepted", "response_id": "resp_1"}
    reply.resume.set()
    assert client.finish().text == "You said: two"


def test_pings_steers_and_unknown_frames_leave_the_turn_alive(client, backend):
    backend.script(reply := Reply(pause_after=3))
    client.start([user("hi")])
    client.read_until("response.output_item.done")
    client.ping(b"there?")
    client.send({"type": "session.new_thing"})
    client.send({"type": "response.steer", "previous_response_id": "resp_1", "input": "stop"})
    assert client.receive()["error"]["code"] == "steering_not_supported"
    assert client.pongs == [b"there?"]
    reply.resume.set()
    assert client.finish().text == "You said: hi"


def test_frames_sent_ahead_are_answered_in_order(client):
    for text in "abc":
        client.start([user(text)])
    assert [client.finish().text for _ in "abc"] == ["You said: a", "You said: b", "You said: c"]


def test_a_silent_backend_means_keepalives_and_outlasts_tcp_timeout(start_proxy, connect, backend):
    client = connect(start_proxy(codex_keepalive=2, tcp_timeout=1))
    backend.script(reply := Reply(pause_after=1))
    client.start([user("hi")])
    assert client.receive() == {"type": "keepalive"}
    reply.resume.set()
    assert client.finish().text == "You said: hi"
    client._socket.settimeout(2.5)
    with pytest.raises(TimeoutError):  # idle: no keepalive, and no close
        client.receive()
    assert client.ask("still there?").text == "You said: still there?"


def test_a_client_that_leaves_cancels_the_backend(client, proxy, backend, me):
    backend.script(first := Reply(pause_after=1), Reply(pause_after=3))
    client.start([user("hi")])
    assert first.paused.wait(10)
    client.close()
    body = {"model": "m", "stream": True, "input": []}
    with httpx.stream("POST", client.url, json=body, headers=me.headers) as response:
        next(response.iter_bytes())
    assert [turn.hung_up.wait(10) for turn in backend.turns] == [True, True]
    eventually(lambda: proxy.output.count("| cancelled") == 2)


def test_parallel_sockets_keep_their_own_history(proxy, connect, backend):
    backend.respond = lambda request: Reply(interval=0.002)

    def talk(name):
        client = connect(proxy, thread="shared")
        for number in range(3):
            client.ask(f"{name}{number}")

    with concurrent.futures.ThreadPoolExecutor(12) as threads:
        list(threads.map(talk, "abcdefghijkl"))
    finals = sorted(turn.texts[::2] for turn in backend.turns if len(turn.texts) == 5)
    assert finals == [[f"{name}{number}" for number in range(3)] for name in "abcdefghijkl"]


def test_any_unicode_survives_the_round_trip(client, backend):
    for text in (AWKWARD, "half a pair \ud83d"):
        backend.script(Reply(text=text))
        assert client.ask(text, previous_response_id=None).text == text
        client.ask("and?")
        assert backend.turns[-1].texts == [text, text, "and?"]


def test_a_frame_of_30_mb_goes_out_and_stays_in_the_history(client, backend):
    text = "é" * 15_000_000
    client.ask(text)
    assert client.ask("and?").last["type"] == "response.completed"
    assert backend.turns[-1].texts[0] == text


BETAS = "responses_websockets=2026-02-06, multi_agent=v1"


def test_each_frame_sets_its_own_headers(proxy, connect, backend):
    client = connect(proxy, {"x-codex-routing-hint": "model=old", "x-codex-window-id": "t:0", "openai-beta": BETAS})
    lite = {"ws_request_header_x_openai_internal_codex_responses_lite": "true", "x-codex-window-id": "t:1"}
    client.ask("one", client_metadata={**lite, "ws_request_header_authorization": "Bearer smuggled"})
    client.ask("two", model="other", service_tier="priority")
    first, second = (turn.headers for turn in backend.turns)
    assert (first["x-openai-internal-codex-responses-lite"], first["x-codex-window-id"]) == ("true", "t:1")
    assert "x-openai-internal-codex-responses-lite" not in second
    assert second["x-codex-routing-hint"] == "model=other;tier=priority"
    assert second["session-id"] == second["thread-id"] == client.thread
    assert second["openai-beta"] == "multi_agent=v1"


def test_a_zstd_post_streams_back_with_its_headers(proxy, backend, me):
    body = json.dumps({"model": "m", "stream": True, "store": False, "input": [user("hi")]}).encode()
    backend.script(reply := Reply(pause_after=3))
    headers = {**me.headers, "content-encoding": "zstd"}
    with httpx.stream("POST", f"{proxy.base_url}/responses", content=zstd.compress(body), headers=headers) as response:
        chunks = response.iter_bytes()
        assert b"response.created" in next(chunks)
        reply.resume.set()
        assert b"response.completed" in b"".join(chunks)
    assert response.headers["x-codex-turn-state"] == "state-of-me-1"
    assert backend.turns[0].raw == body


async def test_the_openai_sdk_holds_a_conversation_on_its_socket(proxy, backend):
    key = backend.account("key", api_key=True)
    sdk = openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key=key.access_token)
    async with sdk, sdk.responses.connect() as connection:
        parent = {}
        for text in ("one", "two"):
            await connection.response.create(model="m", input=text, **parent)
            async for event in connection:
                assert event.type != "error"
                if event.type == "response.completed":
                    parent = {"previous_response_id": event.response.id}
                    break
    assert (backend.turns[-1].path, backend.turns[-1].account) == ("/v1/responses", "key")
    assert backend.turns[-1].texts == ["one", "You said: one", "two"]


def test_a_post_that_wants_no_stream_gets_the_whole_response(proxy, backend):
    key = backend.account("key", api_key=True)
    with openai.OpenAI(base_url=f"{proxy.url}/v1", api_key=key.access_token, max_retries=0) as sdk:
        assert sdk.responses.create(model="m", input="hi").output_text == "You said: hi"


def test_mitmdump_prints_the_config_line_and_one_line_for_each_turn(client, proxy):
    client.create([], generate=False)
    client.ask("one")
    client.ask("two", model="evil\x1b[2J\nmodel")
    client.ask("three")
    assert f'openai_base_url = "{proxy.base_url}"' in proxy.output
    after_advice = proxy.output.partition("chatgpt_base_url")[2].splitlines()[1:]
    lines = [line.partition("] ")[2] for line in after_advice if "client connect" not in line]
    assert len(lines) == 3
    assert lines[2].startswith(
        f"thread {client.thread} | turn 3 | gpt-5.5 | 1 new of 7 items | account (client's own) | "
    )
    assert re.search(r"\| tokens 166 in, 0 cached, 70 out \| first output \d+\.\d\d s \| completed$", lines[2])
    assert "\x1b" not in proxy.output


def test_a_socket_that_stays_idle_past_the_limit_is_closed_politely(start_proxy, connect, backend, tmp_path):
    client = connect(
        start_proxy(*write_addon(tmp_path, "from mitmcodex.mitm.serve import sockets\nsockets.IDLE_LIMIT = 1"))
    )
    backend.script(Reply(items=[], interval=1))
    assert client.ask("a slow turn is not idleness").error is None
    with pytest.raises(ConnectionError, match="1000 Idle"):
        client.receive()

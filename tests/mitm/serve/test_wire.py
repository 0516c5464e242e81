"""What plain Codex gets from its backend, it gets through the proxy, and in time."""

import concurrent.futures
import json

import httpx
import pytest
from websockets.sync.client import connect as open_socket

from mitmcodex.protocol.compression import zstd
from mitmcodex.testing import Reply
from tests.support import write_addon

NOTICE = {"type": "response.metadata", "metadata": {"type": "safety_buffering", "use_cases": [], "reasons": []}}


def test_a_notice_ends_the_hold_at_once(start_proxy, connect, backend, tmp_path):
    client = connect(
        start_proxy(*write_addon(tmp_path, "from mitmcodex.pipeline import answer\nanswer.MAX_HOLD = 999"))
    )
    backend.script(Reply(events=[NOTICE, {"type": "never"}], pause_after=2))
    client.start([client.user("hi")])
    assert "response.created" in [event["type"] for event in client.read_until("response.created")]
    assert client.receive() == NOTICE


@pytest.mark.parametrize("then", ["answer", "steer"])
def test_a_silent_response_is_announced_so_that_it_can_be_steered(client, backend, then):
    backend.script(silent := Reply(pause_after=1))
    client.start([client.user("hi")])
    created = client.read_until("response.created")[-1]["response"]["id"]
    if then == "answer":
        silent.resume.set()
        assert client.finish().text == "You said: hi"
    else:
        client.send({"type": "response.interrupt", "response_id": created})
        assert client.finish().last["response"]["id"] == created
        assert backend.turns[0].hung_up.wait(10)
    assert client.ask("next").error is None


def test_reasoning_included_is_remembered_for_later_handshakes_and_proxies(start_proxy, connect, backend):
    def offered(proxy):
        with open_socket(f"ws://127.0.0.1:{proxy.port}/backend-api/codex/responses") as socket:
            return "x-reasoning-included" in socket.response.headers

    first = start_proxy()
    assert not offered(first)
    backend.script(Reply(headers={"x-reasoning-included": "true"}))
    connect(first).ask("hi")
    second = start_proxy()
    assert offered(first) and offered(second)
    connect(second).ask("the backend no longer says so")
    assert not offered(second)


def test_each_header_that_codex_reads_becomes_an_event(client, backend):
    read = {"openai-model": "m", "x-models-etag": "e", "x-codex-safety-buffering-faster-model": "fast"}
    backend.script(Reply(headers=read))
    got = {name: value for event in client.ask("hi").events for name, value in event.get("headers", {}).items()}
    assert got.items() >= read.items()


@pytest.mark.parametrize("indent", [None, 2])
def test_turn_metadata_becomes_a_legal_header(client, backend, indent):
    metadata = {"workspaces": {"/home/用户": {}}}
    sent = {"x-codex-turn-metadata": json.dumps(metadata, indent=indent, ensure_ascii=False)}
    assert client.ask("hi", client_metadata=sent).error is None
    header = backend.turns[0].headers["x-codex-turn-metadata"]
    assert (header.isascii(), json.loads(header), backend.turns[0].body["client_metadata"]) == (True, metadata, sent)


def test_real_codex_takes_an_event_of_17_mb_on_its_one_socket(proxy, backend, start_codex):
    sealed = {"id": "rs_1", "type": "reasoning", "summary": [], "encrypted_content": "é" * (17 * 2**19)}
    answer = {"id": "msg_1", "type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hi"}]}
    done = [{"type": "response.output_item.done", "item": item} for item in (sealed, answer)]
    backend.script(Reply(events=[*done, {"type": "response.completed", "response": {"id": "resp_1"}}]))
    codex = start_codex(proxy)
    assert (codex.ask("hi").answer, codex.sockets, codex.retries) == ("Hi", 1, 0)


def test_four_bombs_at_once_in_1_gb_of_address_space_get_413(proxy, client):
    resource = pytest.importorskip("resource")
    if not hasattr(resource, "prlimit"):
        pytest.skip("prlimit is Linux's")
    resource.prlimit(proxy.process.pid, resource.RLIMIT_AS, (2**30, 2**30))
    bomb = zstd.compress(bytes(2**24)) * 128

    def post(_):
        return httpx.post(client.url, content=bomb, headers={"content-encoding": "zstd"}, timeout=60)

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(post, range(4)))
    assert [(answer.status_code, "over the limit" in answer.text) for answer in answers] == [(413, True)] * 4
    assert client.ask("hi").error is None

"""The bridge's request equals the one that Codex sends when it uses HTTPS itself."""

import json
import re
from pathlib import Path

import pytest

from mitmcodex.testing import Codex, FakeBackend, Proxy, Reply, ScriptedClient

PER_HOP = ("host", "content-length", "content-encoding", "accept-encoding")
UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
CLOCKS = re.compile(r"(create_time\W+|unix_ms\W+|Wall time\W+|Chunk ID: |wall_time_seconds\W+)[\w.]+")


def golden(name, direction, kind):
    lines = (Path(__file__).with_name("golden") / name).read_bytes().split(b"\n")
    return [r for r in map(json.loads, filter(None, lines)) if (r["dir"], r["kind"]) == (direction, kind)]


def end_to_end(headers):
    return {name: value for name, value in headers.items() if name not in PER_HOP}


def test_the_golden_socket_conversation_becomes_the_golden_https_one():
    handshake = golden("socket.jsonl", "client", "ws_upgrade")[0]["headers"]
    headers = {k: v for k, v in handshake.items() if not k.startswith(("sec-", "host", "connection", "upgrade"))}
    responses = []
    for event in (record["data"] for record in golden("https.jsonl", "server", "sse")):
        responses.append([]) if event["type"] == "response.created" else responses[-1].append(event)
    with (
        FakeBackend(checks_tokens=False) as backend,
        Proxy(backend) as proxy,
        ScriptedClient(proxy.base_url, headers) as client,
    ):
        backend.script(*(Reply(events=events) for events in responses))
        for record in golden("socket.jsonl", "client", "ws_frame"):
            parent = {"previous_response_id": client.response_id} if client.response_id else {}
            client.send(record["data"] | parent)
            assert client.finish().error is None
    expected = golden("https.jsonl", "client", "http_request")
    assert len(expected) == 3
    assert [turn.body for turn in backend.turns] == [request["body"] for request in expected]
    assert [end_to_end(turn.headers) for turn in backend.turns] == [end_to_end(r["headers"]) for r in expected]


ODD_ITEMS = [
    {"type": "reasoning", "id": "rs_bare", "summary": [{"type": "summary_text", "text": "hm"}], "status": "completed"},
    {
        "type": "web_search_call",
        "id": "ws_1",
        "status": "completed",
        "action": {"type": "search", "query": "q", "sources": [{"type": "url", "url": "http://127.0.0.1/"}]},
    },
    {
        "type": "message",
        "id": "noprefix",
        "role": "assistant",
        "phase": None,
        "content": [{"type": "output_text", "text": "ok"}],
    },
]


def conversation(model, bridged, folder):
    """What the backend gets, with ids numbered in order of appearance and clocks stopped."""
    with FakeBackend() as backend, Proxy(backend) as proxy:
        me = backend.account("me")
        base_url = proxy.base_url if bridged else backend.options["codex_upstream"].replace("127.0.0.1", "localhost")
        with Codex(base_url, backend, me, model=model, cwd=folder, env={"NO_PROXY": "127.0.0.1,localhost"}) as codex:
            codex.ask("Run echo hello")
            backend.script(Reply(items=ODD_ITEMS))
            codex.ask("Search")
            codex.ask("What did it print?")
            codex.compact()
            codex.ask("And now?")
            assert (codex.sockets, codex.retries, backend.rejections) == (int(bridged), 0, [])
    text = json.dumps([[end_to_end(turn.headers), turn.body] for turn in backend.turns], sort_keys=True)
    text = CLOCKS.sub(r"\g<1>0", text.replace(me.access_token, "TOKEN").replace(str(codex.home), "HOME"))
    ids = {}
    return json.loads(UUID.sub(lambda match: f"id{ids.setdefault(match[0], len(ids))}", text))


@pytest.mark.parametrize("model", [None, "gpt-5.5"], ids=["lite", "classic"])
def test_real_codex_sends_the_same_over_https(model, tmp_path, real_codex):
    bridged, direct = (conversation(model, way, tmp_path) for way in (True, False))
    assert len(direct) == 6
    assert direct[0][0]["chatgpt-account-id"] == "workspace-me"
    for ours, theirs in zip(bridged, direct, strict=True):
        assert ours[0] == theirs[0]
        assert ours[1] == theirs[1]

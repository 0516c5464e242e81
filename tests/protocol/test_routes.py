"""Which routes the plugins see, and what becomes of an input in another form."""

import json

import httpx
import pytest

from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Backends, Route
from mitmcodex.testing import Reply
from tests.support import write_addon

POLICY = """
from mitmcodex.plugins import Deny, Item, Plugin, Rewrite

class Policy(Plugin):
    def on_request(self, turn):
        said = [message.text for message in turn.messages]
        if "forbidden" in said or b"forbidden" in turn.upload + turn.fields.get("text", b""):
            return Deny("no")
        if said == ["two"]:
            return Rewrite("split", items={0: [Item.message("developer", "first"), Item.message("user", "second")]})
        if said == ["role"]:
            return Rewrite("recast", items={0: Item.message("developer", "recast")})
"""


def bodies(text):
    message = [{"role": "user", "content": text}]
    return {
        "/v1/responses/input_tokens": {"input": text},
        "/v1/conversations": {"items": message},
        "/v1/conversations/conv_A/items": {"items": message},
        "/v1/chat/completions": {"messages": message, "model": "m"},
        "/v1/embeddings": {"input": text},
        "/v1/not/invented/yet": {"text": text},
        "/backend-api/codex/alpha/notes/v2/write_file": {"text": text},
        "/backend-api/codex/alpha/history/v2/search_contents": {"text": text},
        "/backend-api/codex/realtime/calls": f"v=0 {text}",
        "/backend-api/wham/tasks": {"text": text},
    }


def test_every_route_with_conversation_text_is_screened(start_proxy, backend, me, tmp_path):
    proxy = start_proxy(codex_plugins=write_addon(tmp_path, POLICY)[1])
    key = backend.account("key", api_key=True)

    def post(path, body):
        content = (body if isinstance(body, str) else json.dumps(body, indent=1)).encode()
        return httpx.post(proxy.url + path, content=content, headers=(key if "v1" in path else me).headers), content

    for path, body in bodies("forbidden").items():
        assert "denied this request" in post(path, body)[0].text, path
    assert backend.requests == []
    for path, body in {**bodies("fine"), "/v1/responses/resp_A/cancel": ""}.items():
        backend.routes[path] = lambda request: Reply(body={})
        response, sent = post(path, body)
        assert (response.status_code, backend.requests[-1].path, backend.requests[-1].raw) == (200, path, sent)
    post("/v1/chat/completions", bodies("two")["/v1/chat/completions"])
    assert [message["role"] for message in backend.requests[-1].body["messages"]] == ["developer", "user"]
    for path in ("/v1/responses", "/backend-api/codex/responses"):
        for text, roles in {"plain": ["user"], "two": ["developer", "user"], "role": ["developer"]}.items():
            assert post(path, {"model": "m", "input": text})[0].status_code == 200
            assert [item["role"] for item in backend.turns[-1].items] == roles


@pytest.mark.parametrize(
    ("target", "headers", "body"),
    [
        ("codex/alpha/search", {}, {"id": "S"}),
        ("codex/images/generations", {"x-codex-turn-metadata": '{"session_id": "S"}'}, {}),
        ("codex/alpha/history/v2/list_windows", {}, {"context": {"session_id": "S"}}),
        ("codex/alpha/notes/v2/read_file?session_id=S", {}, {}),
        ("codex/responses/compact", {}, {"prompt_cache_key": "S"}),
    ],
)
def test_a_siblings_session_is_found_wherever_it_is(target, headers, body):
    assert Request.parse(Route("POST", f"/backend-api/{target}"), headers, json.dumps(body).encode()).session == "S"


def test_a_pooled_route_keeps_the_case_of_its_ids_and_cannot_climb_out():
    backends = Backends("http://127.0.0.1:9/backend-api/codex")
    url = backends.url(Route("POST", "/backend-api//files/file-Ab%3F/uploaded?x=1"), is_api_key=False)
    assert url == "http://127.0.0.1:9/backend-api/files/file-Ab%3F/uploaded?x=1"
    assert not Route("GET", "/backend-api/files/../wham/settings/user").is_pooled
    assert not Route("GET", "/backend-api/filesystem").is_pooled

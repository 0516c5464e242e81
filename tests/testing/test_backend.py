"""The fake is only worth something if it refuses what the real backend refuses."""

import httpx
import pytest

from mitmcodex.testing import FakeBackend, ScriptedClient

CALL = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "f", "arguments": "{}"}
OUTPUT = ScriptedClient.tool_output(CALL, "ok")


@pytest.fixture
def strict():
    with FakeBackend() as backend:
        yield backend, ScriptedClient(backend.options["codex_upstream"], backend.account("me").headers)


@pytest.mark.parametrize(
    ("items", "fields", "says"),
    [
        ([OUTPUT], {}, "No tool call found for function call output with call_id call_1"),
        ([CALL], {}, "No tool output found"),
        ([CALL, OUTPUT, CALL, OUTPUT], {}, "Duplicate item"),
        ([], {"previous_response_id": "resp_1"}, "Unsupported parameter: previous_response_id"),
        ([], {"generate": False}, "Unsupported parameter: generate"),
        ([], {"type": "response.create"}, "Unsupported parameter: type"),
        ([], {"client_metadata": {"x-codex-ws-stream-request-start-ms": "1"}}, "belongs on the socket"),
        ([], {"store": True}, "store to false"),
    ],
)
def test_it_refuses_a_faulty_request(strict, items, fields, says):
    backend, client = strict
    assert client.post(items, **fields).status == 400
    assert says in backend.rejections[0]


def test_it_leaves_output_empty_and_checks_tokens(strict):
    _, client = strict
    assert client.post([CALL, OUTPUT]).last["response"]["output"] == []
    client.headers["chatgpt-account-id"] = "another"
    assert client.post([]).status == 401


def test_a_refresh_token_used_twice_ends_the_login(strict):
    backend, client = strict
    grant = {"grant_type": "refresh_token", "refresh_token": backend.accounts[0].refresh_token}
    assert [httpx.post(backend.options["codex_token_url"], json=grant).status_code for _ in range(2)] == [200, 401]
    client.headers |= backend.accounts[0].headers
    assert (client.post([]).status, len(backend.rejections)) == (401, 1)

"""A failure says no more than its evidence, and what one account alone can read holds a turn there."""

import time

import openai
import pytest

from mitmcodex.testing import Reply, ScriptedClient
from tests.accounts.support import call, command, kill, tries

user = ScriptedClient.user


def with_file(file_id):
    return {"type": "message", "role": "user", "content": [{"type": "input_image", "file_id": file_id}]}


def incomplete(reason):
    response = {"id": "resp_cut", "status": "incomplete", "incomplete_details": {"reason": reason}}
    return {"type": "response.incomplete", "response": response}


def test_an_upload_holds_its_thread_on_its_account_across_a_restart(enrol, proxy, start_proxy, connect, backend, me):
    a = enrol("a", priority=1)
    enrol("b")
    items = [with_file(call(proxy, me, "files", {}).json()["file_id"])]
    backend.script(*[Reply.error(500, "Passing.")] * 3)
    assert connect(proxy).create(items).error["message"] == "Passing."
    assert connect(proxy).create(items).error is None
    kill(proxy)
    again, a.used_percent = start_proxy(), 100
    refusal = connect(again).create(items).error
    assert (refusal["type"], "only a can read" in refusal["message"]) == ("usage_limit_reached", True)
    assert {name for name, _ in tries(backend)} == {"a"}
    assert connect(again).ask(f'text about {{"file_id": "{a.files[0]}"}} holds nothing').error is None
    assert call(again, me, "files", {}).json()["file_id"] == "file-b-0"


def test_with_a_file_of_unknown_origin_the_user_gets_the_first_cause(enrol, client, backend):
    a = enrol("a", priority=1)
    enrol("b")
    a.files.append("file-elsewhere")
    client.create([with_file("file-elsewhere")])
    backend.script(*[Reply.error(500, "Passing.")] * 3)
    assert client.ask("hi").error["message"] == "Passing."
    a.used_percent = 100
    assert [client.ask("hi").error["type"] for _ in range(2)] == ["usage_limit_reached"] * 2


def test_a_stored_response_holds_its_thread_on_its_key(enrol, proxy, connect, backend):
    enrol("one", api_key=True, allow_paid=True)
    stored = connect(proxy).post([user("hi")], store=None).last["response"]["id"]
    enrol("two", api_key=True, allow_paid=True, priority=1)
    assert connect(proxy).post([user("more")], store=None, previous_response_id=stored).error is None
    assert tries(backend) == [("one", 200)] * 2


def test_an_incomplete_response_moves_the_turn_only_if_its_reason_is_a_limit(enrol, client, backend):
    for name in "abc":
        enrol(name)
    for reason in ("max_output_tokens", "content_filter", "never_seen_before"):
        backend.script(Reply(events=[incomplete(reason)]))
        assert client.ask("hi").last == incomplete(reason)
    backend.script(Reply(events=[incomplete("usage_limit_reached")]))
    moved = client.ask("hi")
    assert (moved.text, moved.types.count("response.created")) == ("You said: hi", 1)
    backend.script(
        Reply(events=[{"type": "response.output_text.delta", "delta": "a"}, incomplete("insufficient_quota")])
    )
    assert client.ask("after output, it is the client that retries").last["status"] == 502
    client.ask("hi")
    assert "".join(name for name, _ in tries(backend)) == "aaaabbc"


def test_a_limit_is_the_reason_only_for_a_model_that_the_spent_account_has(enrol, proxy, connect):
    a = enrol("a", priority=1)
    enrol("b", lacks_models=("gpt-typo", "big"))
    connect(proxy, model="big").ask("hi")
    a.used_percent = 100
    refusal = connect(proxy, model="gpt-typo").ask("hi").error
    assert refusal["code"] == "model_not_found"
    assert "has the model gpt-typo: b lacks the model (The 'gpt-typo' model is not supported" in refusal["message"]
    assert connect(proxy, model="big").ask("hi").error["type"] == "usage_limit_reached"


def test_a_request_that_may_have_run_is_sent_again_only_by_the_client(enrol, client, backend):
    for name in "ab":
        enrol(name)
    backend.script(
        Reply.error(504), Reply(status=524, body="<p>"), Reply.error(500, headers={"x-should-retry": "false"})
    )
    assert [client.ask("hi").last.get("status") for _ in range(4)] == [504, 524, 500, None]
    backend.script(Reply(status=520, body="<p>"), Reply(status=502, body="<h1>Bad Gateway</h1>"))
    lost = "upstream connect error or disconnect/reset before headers. reset reason: connection termination"
    backend.script(Reply(status=503, body=lost))
    assert [client.ask("hi").last.get("status") for _ in range(3)] == [520, 502, 503]
    assert "".join(name for name, _ in tries(backend)) == "aaabbbb"


@pytest.mark.parametrize("is_pooled", [False, True])
def test_the_apis_retry_headers_are_obeyed_and_passed_on(enrol, proxy, backend, is_pooled):
    key = enrol("key", api_key=True, allow_paid=True) if is_pooled else backend.account("key", api_key=True)
    headers = {"x-should-retry": "false", "retry-after-ms": "20", "x-ratelimit-remaining-tokens": "0"}
    backend.script(Reply.error(429, headers=headers, code="rate_limit_exceeded"))
    with openai.OpenAI(base_url=f"{proxy.url}/v1", api_key=key.access_token) as sdk:
        with pytest.raises(openai.RateLimitError) as refused:
            sdk.responses.create(model="m", input="hi")
        assert (len(backend.turns), headers.items() <= dict(refused.value.response.headers).items()) == (1, True)
        backend.script(Reply.error(429, headers={"retry-after-ms": "700"}))
        started = time.monotonic()
        assert sdk.with_options(max_retries=0).responses.create(model="m", input="hi").output_text == "You said: hi"
        assert time.monotonic() - started >= 0.7


def test_after_a_restart_an_account_keeps_the_reasoning_that_it_made(enrol, proxy, start_proxy, connect, backend):
    enrol("a", priority=1)
    enrol("b")
    client = connect(proxy, thread="mine")
    history = [user("one"), *client.ask("one").items]
    command("disable", "a")
    history += [user("two"), *client.ask("two").items, user("three")]
    kill(proxy)
    backend.binds_seals = True
    assert connect(start_proxy(), thread="mine").create(history).error is None
    seals = [item["encrypted_content"] for item in backend.turns[-1].items if item["type"] == "reasoning"]
    assert seals == ["sealed-by-b-2"]

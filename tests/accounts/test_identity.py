"""An account is a whole identity, and nothing of one login goes out with another."""

import json
import subprocess

import pytest

from mitmcodex.testing import Reply
from tests.accounts.support import call, command

RESIDENCY, ROUTING = "x-openai-internal-codex-residency", "x-openai-account-routing-override"


def test_routing_and_the_oauth_client_are_the_serving_accounts(enrol, proxy, connect, backend):
    a = enrol("a", priority=1, residency="us", routing="us_cr", client_id="app_other", token_lifetime=-1, turns_left=1)
    enrol("b")
    client = connect(proxy, {RESIDENCY: "eu", ROUTING: "eu", "x-openai-fedramp": "true", "x-oai-attestation": "mine"})
    assert [client.ask("hi").error for _ in range(2)] == [None, None]
    sent = [(turn.account, turn.headers.get(RESIDENCY), turn.headers.get(ROUTING)) for turn in backend.turns]
    assert (sent, a.refreshes) == ([("a", "us", "us_cr")] * 2 + [("b", None, None)], 1)
    assert not any({"x-openai-fedramp", "x-oai-attestation"} & turn.headers.keys() for turn in backend.turns)


def test_routing_is_learned_though_codex_has_just_asked_for_usage(enrol, proxy, client, backend, me):
    enrol("a", plan="enterprise", routing="us_cr")
    call(proxy, me, "wham/usage")
    client.ask("hi")
    assert backend.turns[0].headers.get(ROUTING) == "us_cr"


def test_a_conversations_routes_go_to_its_account(enrol, proxy, connect, backend, me):
    a = enrol("a")
    connect(proxy, thread="A").ask("hi")
    backend.routes["/backend-api/files"] = lambda request: Reply(body={"file_id": "file-Up"})
    call(proxy, me, "files", {"file_name": "x"})
    enrol("b", priority=1)
    connect(proxy, thread="B").ask("hi")

    def served_by(route, body, **headers):
        before = len(backend.requests)
        call(proxy, me, route, body, headers)
        return [request.account for request in backend.requests[before:] if route in request.path]

    assert served_by("codex/alpha/search", {"id": "A", "input": "q"}) == ["a"]
    assert served_by("codex/alpha/search", {}, **{"x-codex-turn-metadata": '{"session_id":"A"}'}) == ["a"]
    assert served_by("files/file-Up/uploaded", {}) == ["a"]
    assert served_by("files", {"file_name": "y"}) == ["b"]
    a.used_percent = 100
    backend.routes["/backend-api/codex/alpha/notes/v2/read_file"] = lambda request: Reply.error(429)
    for route in ("codex/alpha/history/v2/list_windows", "codex/alpha/notes/v2/read_file"):
        assert served_by(route, {"context": {"session_id": "A"}}) == ["a"]


def test_a_search_follows_a_conversation_that_moved_for_its_model_alone(enrol, proxy, connect, backend, me):
    a = enrol("a", priority=1)
    enrol("b")
    client = connect(proxy, thread="S", model="gpt-5.3-codex-spark")
    client.ask("hi")
    a.model_limits["gpt-5.3-codex-spark"] = 100
    client.ask("hi")
    call(proxy, me, "codex/alpha/search", {"id": "S"})
    assert (backend.turns[-1].account, backend.requests[-1].account) == ("b", "b")


def test_a_reset_credit_is_taken_from_the_account_that_was_shown(enrol, proxy, client, backend, me):
    a, b = enrol("a", priority=1, used_percent=100, reset_credits=2), enrol("b", used_percent=100, reset_credits=5)
    me.reset_credits = 9
    client.ask("hi")
    assert call(proxy, me, "wham/usage").json()["rate_limit_reset_credits"] == {"available_count": 2}
    command("set", "b", "--priority", "2")
    assert call(proxy, me, "wham/rate-limit-reset-credits/consume", {}).status_code == 200
    assert (client.ask("hi").error, backend.turns[-1].account) == (None, "a")
    command("disable", "a")
    assert "no other account will do" in call(proxy, me, "wham/rate-limit-reset-credits/consume", {}).text
    assert (a.reset_credits, b.reset_credits, me.reset_credits) == (1, 5, 9)


@pytest.mark.parametrize("real_codex", ["newest-codex"], indirect=True)
def test_real_codexs_guardian_carries_on_after_a_move_to_a_key(enrol, proxy, backend, start_codex, real_codex):
    catalog = subprocess.run([real_codex, "debug", "models", "--bundled"], capture_output=True, check=True).stdout
    backend.routes["/backend-api/codex/models"] = lambda request: Reply(body=json.loads(catalog))
    enrol("a", turns_left=3)
    enrol("key", api_key=True, allow_paid=True)
    script = 'text((await tools.exec_command({cmd: "echo hi", sandbox_permissions: "require_escalated", justification: "x"})).output)'  # noqa: E501
    for number in "12":
        asks = {"type": "custom_tool_call", "id": f"ctc_{number}", "call_id": number, "name": "exec", "input": script}
        backend.script(Reply(items=[asks]), Reply(text='{"outcome":"allow"}'), Reply())
    config = {"approval_policy": "on-request", "approvals_reviewer": "auto_review", "sandbox_mode": "read-only"}
    codex = start_codex(proxy, config=config)
    assert [codex.ask("Go").answer for _ in "12"] == ["It printed: hi"] * 2
    reviews = [turn for turn in backend.turns if turn.headers.get("x-openai-subagent") == "guardian"]
    markers = [("x-codex-guardian" in r.headers, "parent_response_id" in r.body["client_metadata"]) for r in reviews]
    assert markers == [(True, True), (False, False)]
    assert [review.body["model"] for review in reviews] == ["codex-auto-review", backend.turns[0].body["model"]]
    assert (codex.retries, any("x-codex-routing-hint" in review.headers for review in reviews)) == (0, False)

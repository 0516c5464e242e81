"""Failover by rule."""

import json

import pytest

from mitmcodex.accounts.quota.refusals import Kind, classify
from mitmcodex.protocol import errors
from mitmcodex.protocol.events import Event
from mitmcodex.testing import Reply
from tests.accounts.support import command, tries
from tests.support import eventually

FUNDS = (
    "insufficient_quota",
    "quota_exceeded",
    "credit_balance_exhausted",
    "api_key_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "organization_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "workspace_member_credits_depleted",
)
WORKSPACE = Reply(status=403, body={"detail": {"code": "invalid_workspace_selected"}})


def wrappings(status, error):
    other = {"errors": [error]}, {"error": error["code"]}, {"detail": error["code"]}
    for body in ({"error": error}, {"detail": error}, error, {"detail": {"error": error}}, *other):
        yield errors.from_response(status, {}, json.dumps(body).encode())
    for fields in ({"status": status, "error": error}, {"status_code": status, "error": error}, error):
        yield errors.from_event(Event.make("error", **fields))
    yield errors.from_event(Event.make("response.failed", response={"error": error}))


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        *((status, code, Kind.LIMIT) for code in FUNDS for status in (400, 429)),
        (429, "usage_not_included", Kind.PLAN),
        (403, "codex_workspace_access_denied", Kind.PLAN),
        (401, "account_deactivated", Kind.PLAN),
        (503, "server_is_overloaded", Kind.FAULT),
        (403, "workspace_unavailable", Kind.UNKNOWN),
        (429, "flex_unavailable", Kind.UNKNOWN),
        (400, "budget_reached", Kind.REQUEST),
        (400, "invalid_audio", Kind.REQUEST),
        (429, "rate_limit_exceeded", Kind.FAULT),
        (403, "invalid_workspace_selected", Kind.UNKNOWN),
        (400, "account_under_review", Kind.UNKNOWN),
        (422, "seat_removed", Kind.UNKNOWN),
        (400, "invalid_request_error", Kind.REQUEST),
        (429, "brand_new_limit", Kind.UNKNOWN),
        (400, "context_length_exceeded", Kind.REQUEST),
        (400, "invalid_value", Kind.REQUEST),
        (400, "cyber_policy", Kind.REQUEST),
        (403, "misalignment_policy_violation", Kind.REQUEST),
        (403, "inference_hook_denied", Kind.REQUEST),
    ],
)
def test_a_refusal_means_the_same_however_it_is_wrapped(status, code, kind):
    assert {classify(failure) for failure in wrappings(status, {"code": code})} == {kind}


@pytest.mark.parametrize("code", [None, "invalid_request_error"])
@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("Account deactivated", Kind.UNKNOWN),
        ("We can't serve your workspace, and won't soon.", Kind.UNKNOWN),
        ("Insufficient credits", Kind.UNKNOWN),
        ("Billing hard limit has been reached", Kind.UNKNOWN),
        ("Invalid schema for function 'billing'.", Kind.REQUEST),
        ("No tool named update_plan.", Kind.REQUEST),
        ("The tool is not supported when using Codex with a ChatGPT account.", Kind.REQUEST),
    ],
)
def test_a_400_is_plain_unless_its_words_are_of_an_account(code, message, kind):
    body = json.dumps({"error": {"type": "invalid_request_error", "code": code, "message": message}})
    assert classify(errors.from_response(400, {}, body.encode())) is kind


def test_a_refusal_that_comes_after_the_hold_moves_the_clients_retry(enrol, client, backend):
    for name in "ab":
        enrol(name)
    enrol("key", api_key=True, allow_paid=True)
    notice = {"type": "response.metadata", "metadata": {"type": "safety_buffering"}}  # it ends the hold at once
    late = Reply(events=[notice, *Reply.failed("never_seen_before").events])
    backend.script(late, late)
    assert client.ask("hi").last["status"] == 502
    assert client.ask("hi").error["code"] == "never_seen_before"
    assert client.ask("hi").error is None
    assert [name for name, _ in tries(backend)] == list("abb")


def test_any_refusal_that_could_be_the_accounts_moves_the_turn(enrol, proxy, connect, backend):
    enrol("b")
    refusals = [
        WORKSPACE,
        Reply(status=403, body="<h1>Blocked</h1>"),
        Reply.error(404),
        Reply.failed("never_seen_before"),
        Reply.failed("server_is_overloaded"),
        Reply.error(429, headers={"retry-after": "600"}),
        Reply(status=429, body={"error": {"code": "credit_balance_exhausted"}}),
        Reply(status=401, body={"detail": "Workspace is not authorized in this region."}),
        Reply(status=400, body={"detail": "Your workspace no longer has Codex."}),
    ]
    backend.respond = lambda request: Reply() if request.account == "b" else refusals[int(request.account)]
    for number in range(len(refusals)):
        refusing = enrol(str(number), priority=1)
        exchange = connect(proxy).ask("hi")
        assert (exchange.error, exchange.types.count("response.created"), refusing.refreshes) == (None, 1, 0)
        assert json.loads(command("list", "--json"))[-1]["detail"] != "is ready"
    assert "".join(name for name, _ in tries(backend)) == "0b1b2b3b444b5b6b7b8b"


def test_a_refusal_in_a_200_that_is_no_error_event_moves_the_turn(enrol, client, backend):
    for name in "abc":
        enrol(name)
    refusal = {"error": {"type": "usage_limit_reached", "message": "Spent."}}
    backend.routes["/backend-api/codex/responses"] = lambda request: backend.routes.clear() or Reply(body=refusal)
    backend.script(Reply(events=[refusal]))
    assert (client.ask("hi").error, [name for name, _ in tries(backend)]) == (None, list("abc"))


def test_an_unknown_refusal_pays_nothing_cools_nothing_and_is_passed_on(enrol, client, backend):
    for name in "ab":
        enrol(name)
    enrol("key", api_key=True, allow_paid=True)
    region = Reply(status=401, body={"detail": "Workspace is not authorized in this region."})
    backend.script(WORKSPACE, WORKSPACE, region, region, Reply.error(400, "Plain."))
    refused = client.ask("hi")
    assert (refused.last["status"], refused.error["code"]) == (403, "invalid_workspace_selected")
    message = client.ask("hi").error["message"]
    assert ("not authorized in this region" in message, "login" in message) == (True, False)
    assert client.ask("hi").error["message"] == "Plain."
    assert [name for name, _ in tries(backend)] == list("ababa")
    assert [row["detail"] for row in json.loads(command("list", "--json"))[:2]] == ["is ready"] * 2


def test_a_limit_in_new_words_leads_to_money_only_once_the_usage_route_confirms_it(enrol, client, backend):
    a = enrol("a")
    enrol("key", api_key=True, allow_paid=True)
    client.ask("hi")
    backend.script(Reply.error(403, code="never_seen_before"))
    backend.routes["/backend-api/wham/usage"] = lambda r: Reply(body=a.usage() | {"rate_limit": {"allowed": False}})
    assert client.ask("hi").error["code"] == "never_seen_before"
    eventually(lambda: "a is spent" in command("explain"))
    assert (client.ask("hi").error, backend.turns[-1].account) == (None, "key")


def test_a_key_that_lacks_a_scope_is_not_dead(enrol, client, backend):
    enrol("key", api_key=True, allow_paid=True)
    backend.script(Reply.error(401, "You have insufficient permissions. Missing scopes: api.responses.write."))
    assert "api.responses.write" in client.ask("hi").error["message"]
    assert client.ask("hi").error is None


def test_a_401_in_a_frames_status_code_is_refreshed(enrol, client, backend):
    a = enrol("a")
    backend.script(Reply(events=[{"type": "error", "status_code": 401, "error": {"code": "token_expired"}}]))
    assert (client.ask("hi").error, a.refreshes) == (None, 1)


def test_the_clients_own_retries_leave_an_account_whose_streams_keep_breaking(enrol, client, backend):
    for name in "ab":
        enrol(name)
    backend.respond = lambda request: Reply(cut_after=1 if request.account == "a" else None)
    assert [client.ask("hi").last.get("status") for _ in range(4)] == [502, 502, 502, None]

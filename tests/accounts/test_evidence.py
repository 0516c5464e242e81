"""What may cost money is money, whichever source tells of it. Through the real mitmdump, by the backend's own bill."""

import json
import time

import pytest
from msgspec.structs import replace

from mitmcodex.accounts.store import Store
from mitmcodex.testing import Reply
from tests.accounts.support import call, command, tries

USAGE = "/backend-api/wham/usage"


def report(account, percent, credits):
    """A usage reply that allows the account, whatever its headers say."""
    usage = account.usage() | {"credits": credits}
    usage["rate_limit"] |= {"allowed": True, "limit_reached": False}
    usage["rate_limit"]["primary_window"]["used_percent"] = percent
    return Reply(body=usage)


@pytest.mark.parametrize("has_peer", [False, True])
@pytest.mark.parametrize(
    ("percent", "credits", "unforeseen"),
    [(100, None, 0), (100, {"has_credits": False}, 1), (40, None, 1), (40, {"has_credits": False}, 1), (None, None, 1)],
)
def test_a_full_window_is_full_whatever_the_usage_route_repeats(
    enrol, proxy, connect, backend, me, percent, credits, unforeseen, has_peer
):
    a = enrol("a", priority=1, used_percent=100, has_credits=True)
    b = enrol("b") if has_peer else None
    backend.routes[USAGE] = lambda request: (
        Reply(body=b.usage())
        if request.account == "b"
        else report(a, percent, credits)
        if percent
        else Reply(status=503)
    )
    for _ in range(6):
        refusal = connect(proxy).ask("hi").error
        call(proxy, me, "wham/usage")
    assert (refusal and refusal["type"]) == (None if has_peer else "usage_limit_reached")
    assert a.billed == (0 if has_peer and percent != 40 else unforeseen)
    assert proxy.output.count("Paid use is possible on a") == a.billed
    a.used_percent, a.resets_at = 0, a.resets_at + 600
    backend.routes.clear()
    if b:
        b.used_percent = 100
    assert (connect(proxy).ask("after a real reset").error, backend.turns[-1].account) == (None, "a")


def test_a_full_window_whose_reset_is_overdue_is_still_full(enrol, proxy, connect):
    a = enrol("a", priority=1, used_percent=100, has_credits=True, resets_at=int(time.time()) - 90)
    enrol("b")
    assert [connect(proxy).ask("hi").error for _ in range(3)] == [None] * 3
    assert a.billed == 0


@pytest.mark.parametrize("route", ["down", "hangs"])
def test_a_seat_is_known_by_the_plan_in_its_token(enrol, proxy, connect, backend, route):
    seat = enrol("seat", priority=1, plan="self_serve_business_usage_based", usage_based=True, has_credits=True)
    b = enrol("b")
    backend.routes[USAGE] = lambda request: Reply(status=503)
    gate = backend.hold("/backend-api/wham/accounts/check") if route == "hangs" else Reply()
    assert [connect(proxy).ask("hi").error for _ in range(2)] == [None] * 2
    gate.resume.set()
    b.used_percent = 100
    assert "seat costs money" in connect(proxy).ask("hi").error["message"]
    assert seat.billed == 0


def test_a_seat_is_known_by_its_first_answer_and_the_user_is_told(enrol, proxy, client, backend):
    seat = enrol("seat", plan="business", usage_based=True, has_credits=True)
    backend.routes[USAGE] = lambda request: Reply(status=503)
    client.ask("nothing has told of it yet")
    assert ("seat costs money" in client.ask("hi").error["message"], seat.billed) == (True, 1)
    proxy.wait_for("Paid use is possible on seat: it has no included quota")


def test_an_account_with_credits_and_old_figures_goes_after_one_that_is_surely_free(enrol, proxy, client, backend):
    a, b = enrol("a", priority=1, has_credits=True), enrol("b")
    client.ask("hi")
    with Store(proxy.home / "accounts.db") as store:
        store.save({"a": replace(store.account("a").state, checked_at=1.0, usage_at=1.0)}, {})
    a.used_percent = 100  # on another machine
    backend.routes[USAGE] = lambda request: Reply(body=b.usage()) if request.account == "b" else Reply(status=503)
    assert (client.ask("hi").error, backend.turns[-1].account, a.billed) == (None, "b", 0)


@pytest.mark.parametrize("is_route_up", [True, False])
def test_answers_with_no_figures_do_not_keep_an_account_free(enrol, proxy, client, backend, is_route_up):
    a, b = enrol("a", priority=1, has_credits=True), enrol("b")
    backend.respond = lambda request: Reply(
        headers=dict.fromkeys(a.quota_headers(), "") if request.account == "a" else {}
    )
    for _ in range(2):
        client.ask("hi")
    a.used_percent = 100
    if not is_route_up:
        backend.routes[USAGE] = lambda request: Reply(body=b.usage()) if request.account == "b" else Reply(status=503)
    client.ask("hi")
    assert (tries(backend), a.billed) == ([("a", 200), ("a", 200), ("b", 200)], 0)
    assert ("Paid use is possible on a" in proxy.output) == is_route_up
    client.ask("hi")
    assert sum((seen.path, seen.account) == (USAGE, "a") for seen in backend.requests) == 3  # a failed one counts


def test_a_check_that_lists_no_window_is_not_repeated_on_every_turn(enrol, proxy, client, backend):
    a = enrol("a", has_credits=True, allow_paid=True, ceiling=90)
    backend.respond = lambda request: Reply(headers=dict.fromkeys(a.quota_headers(), ""))
    client.ask("hi")
    backend.routes[USAGE] = lambda request: Reply(body=a.usage() | {"rate_limit": None, "additional_rate_limits": []})
    assert [client.ask("hi").error for _ in range(3)] == [None] * 3
    assert sum(seen.path == USAGE for seen in backend.requests) == 2
    assert "Paid use starts on a" in proxy.output


def test_figures_that_follow_a_notice_count(enrol, client, backend):
    a, _ = enrol("a", priority=1, has_credits=True), enrol("b")
    full = {"primary": {"used_percent": 100, "window_minutes": 300, "reset_at": a.resets_at}}
    events = [
        {"type": "response.metadata", "metadata": {"notice": "checking"}},
        {"type": "codex.rate_limits", "rate_limits": full},
        {"type": "response.completed", "response": {"id": "resp_late", "output": []}},
    ]
    backend.script(Reply(headers=dict.fromkeys(a.quota_headers(), ""), events=events, interval=0.03))
    assert [client.ask("hi").error for _ in range(2)] == [None] * 2
    assert tries(backend) == [("a", 200), ("b", 200)]


def test_a_new_login_does_not_make_a_full_account_free(enrol, client, backend, tmp_path):
    a = enrol("a", used_percent=100, has_credits=True)
    client.ask("hi")
    backend.routes[USAGE] = lambda request: Reply(status=503)
    command("add", "a", "--replace", "--from", a.write_auth(tmp_path / "auth.json"))
    assert (client.ask("hi").error["type"], a.billed) == ("usage_limit_reached", 0)


def test_a_name_that_is_used_again_is_checked_again(enrol, client, backend, tmp_path):
    enrol("a", plan="business")
    client.ask("hi")
    other = backend.account("other", plan="business", routing="us_cr", used_percent=100, has_credits=True)
    for _ in range(2):
        command("remove", "a")
        command("add", "a", "--from", other.write_auth(tmp_path / "auth.json"))
        assert (client.ask("hi").error["type"], other.billed) == ("usage_limit_reached", 0)
    other.used_percent = 0
    client.ask("hi")
    assert backend.turns[-1].headers["x-openai-account-routing-override"] == "us_cr"


def test_a_broken_workspace_route_does_not_stop_the_usage_check(enrol, client, backend):
    a = enrol("a", plan="business", used_percent=100, has_credits=True)
    gate = backend.hold("/backend-api/wham/accounts/check")
    assert (client.ask("hi").error["type"], a.billed) == ("usage_limit_reached", 0)
    gate.resume.set()


def test_a_login_whose_refresh_is_refused_serves_until_its_token_is(enrol, proxy, client, backend):
    a = enrol("a", token_lifetime=240)
    backend.routes["/oauth/token"] = lambda request: Reply.error(401, code="refresh_token_reused")
    assert [client.ask("hi").error for _ in range(2)] == [None] * 2
    (row,) = json.loads(command("list", "--json"))
    assert (row["state"], "and serves until" in row["detail"]) == ("dead", True)
    a.expire()
    for _ in range(2):
        assert "mitmcodex accounts login a" in client.ask("hi").error["message"]
    assert tries(backend) == [("a", 200), ("a", 200), (None, 401)]
    assert [request.path for request in backend.requests].count("/oauth/token") == 1
    assert proxy.output.count("The login of a is dead (refresh_token_reused). Run: mitmcodex accounts login a") == 1

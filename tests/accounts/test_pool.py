"""Choosing and failover, through the real mitmdump."""

import json
import time

import httpx
import pytest

from mitmcodex.testing import Reply, ScriptedClient
from tests.accounts.support import command, kill, tries
from tests.support import announcer, eventually, write_addon

user = ScriptedClient.user
TRANSPORTS = pytest.mark.parametrize("transport", ["socket", "post"])


def ask(client, transport, text="hi"):
    return client.ask(text) if transport == "socket" else client.post([user(text)])


def test_the_pools_credentials_replace_the_clients_unless_it_is_off(enrol, client, start_proxy, connect, backend):
    client.ask("empty pool")
    enrol("a")
    client.ask("pool")
    connect(start_proxy(codex_pool=False)).ask("pool off")
    assert [turn.account for turn in backend.turns] == ["me", "a", "me"]


@TRANSPORTS
def test_a_usage_limit_moves_the_turn_unseen_and_without_the_old_turn_state(enrol, proxy, connect, backend, transport):
    enrol("a", turns_left=2)
    enrol("b")
    client = connect(proxy)
    ask(client, transport)
    client.headers["x-codex-turn-state"] = "state-of-a-1"
    echo = {"client_metadata": {"x-codex-turn-state": "state-of-a-1"}}
    for _ in range(3):
        exchange = client.ask("more", **echo) if transport == "socket" else client.post([user("more")])
        assert (exchange.types.count("response.created"), exchange.text) == (1, "You said: more")
    assert tries(backend) == [("a", 200), ("a", 200), ("a", 429), ("b", 200), ("b", 200)]
    assert [turn.headers.get("x-codex-turn-state") for turn in backend.turns[1:]] == ["state-of-a-1"] * 2 + [None] * 2
    assert backend.turns[2].raw == backend.turns[3].raw


@pytest.mark.parametrize("mode", ["bridge", "decline"])
def test_real_codex_finishes_a_tool_loop_while_its_account_runs_out(start_proxy, backend, start_codex, mode):
    backend.binds_seals = True
    proxy = start_proxy(codex_websockets=mode)
    proxy.add_account(backend.account("a", turns_left=2))
    proxy.add_account(backend.account("b"))
    backend.script(*(Reply(command=f"echo {number}") for number in range(4)))
    codex = start_codex(proxy)
    assert codex.ask("Count").answer == "It printed: 3"
    assert tries(backend) == [("a", 200)] * 2 + [("a", 429), ("b", 400)] + [("b", 200)] * 3
    assert backend.turns[-1].types.count("custom_tool_call_output") == 4
    assert not any("state-of-a" in turn.headers.get("x-codex-turn-state", "") for turn in backend.turns[3:])
    assert (codex.ask("And?").answer, backend.turns[-1].account) == ("You said: And?", "b")
    assert (codex.sockets, codex.retries) == (int(mode == "bridge"), 0)


@TRANSPORTS
def test_passing_troubles_are_retried_unseen_on_the_same_account(enrol, client, backend, transport):
    enrol("a")
    enrol("b")
    overload = Reply(
        events=[{"type": "response.in_progress"}, {"type": "error", "error": {"code": "server_is_overloaded"}}]
    )
    for trouble in (
        Reply.error(429),
        Reply(status=503, body="<p>busy"),
        Reply.failed("server_is_overloaded"),
        overload,
    ):
        backend.script(trouble)
        exchange = ask(client, transport)
        assert (exchange.types.count("response.created"), exchange.text) == (1, "You said: hi")
    assert [turn.account for turn in backend.turns] == ["a"] * 8


def test_retries_are_bounded_honour_retry_after_and_stop_at_the_first_output(enrol, client, backend):
    enrol("a")
    started = time.monotonic()
    backend.script(Reply.error(429, headers={"retry-after": "1"}), Reply.error(500), Reply.error(503))
    assert client.ask("hi").last["status"] == 503
    assert time.monotonic() - started >= 1
    enrol("b")
    failed = Reply.failed("server_is_overloaded").events[0]
    backend.script(
        Reply(events=[{"type": "response.output_text.delta", "delta": "a"}, failed]), Reply.error(400, "Bad.")
    )
    assert client.ask("hi").last == failed
    assert client.ask("hi").error["message"] == "Bad."
    client.ask("hi")
    assert [turn.account for turn in backend.turns] == ["a"] * 6


def test_a_limit_inside_a_200_moves_the_turn_or_else_the_next(enrol, client, backend):
    for name in "abc":
        enrol(name)
    backend.script(Reply.failed("usage_limit_reached"))
    assert client.ask("hi").types.count("response.created") == 1
    limit = {"type": "error", "error": {"type": "usage_limit_reached", "message": "Spent."}}
    backend.script(Reply(events=[{"type": "response.output_text.delta", "delta": "a"}, limit]))
    assert client.ask("hi").last["status"] == 502  # which Codex retries, where a 429 would stop it
    client.ask("hi")
    assert [turn.account for turn in backend.turns] == ["a", "b", "b", "c"]


@TRANSPORTS
def test_when_all_are_spent_the_earliest_reset_is_given_and_an_early_one_is_found(enrol, client, backend, transport):
    now = int(time.time())
    a, b = enrol("a", resets_at=now + 9000), enrol("b", resets_at=now + 500)
    ask(client, transport)
    a.used_percent = b.used_percent = 100
    for _ in range(2):
        before = len(backend.requests)
        refused = ask(client, transport)
        assert refused.last.get("status", refused.status) == 429
        assert (refused.error["type"], refused.error["resets_at"]) == ("usage_limit_reached", now + 500)
        assert sorted(request.account for request in backend.requests[before:]) == ["a", "b"]
    a.used_percent = 0
    assert ask(client, transport).text == "You said: hi"


def test_without_a_usage_endpoint_the_request_itself_is_the_recheck(enrol, client, backend):
    backend.routes["/backend-api/wham/usage"] = lambda request: Reply(status=404)
    a = enrol("a", used_percent=100)
    assert [client.ask("hi").last["status"] for _ in range(2)] == [429, 429]
    a.used_percent = 5
    assert client.ask("hi").error is None
    assert tries(backend) == [("a", 429), ("a", 429), ("a", 200)]
    assert json.loads(command("list", "--json"))[0]["state"] == "ready"


def test_a_benched_account_is_rechecked_in_the_background(start_proxy, connect, backend, tmp_path):
    eager = "from mitmcodex.accounts.quota import tracker\ntracker.RECHECK_INTERVAL = 0.2"
    proxy = start_proxy(*write_addon(tmp_path, eager))
    proxy.add_account(a := backend.account("a", turns_left=1), priority=1)
    proxy.add_account(backend.account("b"))
    old = connect(proxy)
    old.ask("one")
    old.ask("two")
    a.turns_left = None
    eventually(lambda: connect(proxy).ask("new") and backend.turns[-1].account == "a")
    old.ask("three")
    assert backend.turns[-1].account == "b"


def test_real_codex_stops_on_an_empty_pool(enrol, proxy, start_codex):
    enrol("a", used_percent=100)
    codex = start_codex(proxy)
    assert "usage limit" in codex.ask("hi").error
    assert codex.retries == 0


def test_new_conversations_go_by_priority_then_by_the_soonest_reset(enrol, proxy, connect, backend):
    now = int(time.time())
    enrol("late", resets_at=now + 9000)
    enrol("soon", resets_at=now + 600)
    connect(proxy).ask("hi")
    enrol("first", priority=1, resets_at=now + 9999)
    connect(proxy).ask("hi")
    assert [turn.account for turn in backend.turns] == ["soon", "first"]


def test_a_conversation_keeps_its_account_across_reconnects_and_kill_9(enrol, proxy, start_proxy, connect, backend):
    enrol("a")
    client = connect(proxy, thread="mine")
    client.ask("one")
    enrol("better", priority=9)
    client.close()
    client.ask("two")
    kill(proxy)
    again = start_proxy()
    connect(again, thread="mine").post([user("three")])
    httpx.post(f"{again.base_url}/alpha/search", json={"input": "q"}, headers={"session-id": "mine"})
    assert backend.requests[-1].account == "a"
    connect(again).ask("another thread")
    assert [turn.account for turn in backend.turns] == ["a", "a", "a", "better"]


def test_a_ceiling_keeps_a_reserve_and_money_needs_leave(enrol, client, backend):
    reserve = enrol("reserve", priority=2, ceiling=80, used_percent=79)
    enrol("credits", priority=1, used_percent=100, has_credits=True)
    enrol("key", api_key=True)
    client.ask("under the ceiling")
    reserve.used_percent = 80
    client.ask("this one learns of it")
    assert client.ask("hi").error["type"] == "usage_limit_reached"
    command("set", "key", "--allow-paid")
    client.ask("hi", client_metadata={"guardian_credits_requested": "true", "kept": "1"})
    assert (backend.turns[-1].path, backend.turns[-1].body["client_metadata"]) == ("/v1/responses", {"kept": "1"})
    assert not {"x-codex-routing-hint", "chatgpt-account-id"} & backend.turns[-1].headers.keys()
    command("disable", "key")
    command("set", "credits", "--allow-paid")
    client.ask("hi")
    assert [turn.account for turn in backend.turns] == ["reserve", "reserve", "key", "credits"]


def test_an_account_that_lacks_a_model_is_skipped_for_that_model_alone(enrol, proxy, connect, backend):
    enrol("free", priority=1, lacks_models=("big", "huge"))
    enrol("paid", lacks_models=("huge",))
    for model in ("big", "big", "small"):
        assert connect(proxy, model=model).ask("hi").error is None
    assert tries(backend) == [("free", 400), ("paid", 200), ("paid", 200), ("free", 200)]
    assert connect(proxy, model="huge").ask("hi").error["code"] == "model_not_found"


def test_a_limit_on_one_model_leaves_the_others(enrol, proxy, connect, backend):
    enrol("a", priority=1)
    enrol("b")
    backend.script(Reply.error(429, headers={"x-codex-active-limit": "codex_other"}, type="usage_limit_reached"))
    for model in ("other", "other", "usual"):
        connect(proxy, model=model).ask("hi")
    assert [turn.account for turn in backend.turns] == ["a", "b", "b", "a"]


def test_foreign_reasoning_goes_intact_until_refused_and_that_is_remembered(
    enrol, proxy, start_proxy, connect, backend
):
    def seals():
        return [item["encrypted_content"] for item in backend.turns[-1].items if item["type"] == "reasoning"]

    enrol("a", turns_left=1)
    enrol("b")
    client = connect(proxy, thread="mine")
    history = [user("one"), *client.ask("one").items, user("two"), *client.ask("two").items]
    assert seals() == ["sealed-by-a-1"]
    backend.binds_seals = True
    assert client.ask("three").error is None
    assert seals() == ["sealed-by-b-2"]
    kill(proxy)
    connect(start_proxy(), thread="mine").create([*history, user("four")])
    assert seals() == ["sealed-by-b-2"]
    assert [status for _, status in tries(backend)] == [200, 429, 200, 400, 200, 200]


def test_other_sealed_items_go_to_their_owner_or_fail_clearly(enrol, proxy, connect, backend):
    backend.binds_seals = True
    enrol("a", priority=1)
    owner = enrol("owner")
    items = [{"type": "compaction", "encrypted_content": "sealed-by-owner-1"}, user("hi")]
    assert connect(proxy).create(items).error is None
    owner.used_percent = 100
    refused = connect(proxy).create(items)
    assert refused.error["code"] == "invalid_prompt"
    assert "that a cannot read" in refused.error["message"]
    assert "owner is spent until" in refused.error["message"]
    assert all("compaction" in turn.types for turn in backend.turns)


def test_limit_events_and_the_usage_route_show_the_serving_account(enrol, client, proxy, me):
    def usage():
        return httpx.get(f"{proxy.url}/backend-api/wham/usage", headers=me.headers).json()["rate_limit"]

    me.used_percent = 100
    a, b = enrol("a", priority=1, used_percent=40), enrol("b", used_percent=7)
    assert client.ask("hi").events[0]["rate_limits"]["primary"]["used_percent"] == 40
    assert usage()["primary_window"]["used_percent"] == 40
    a.used_percent = 100
    assert (usage()["allowed"], usage()["primary_window"]["used_percent"]) == (True, 7)
    assert client.ask("hi").events[0]["rate_limits"]["primary"]["used_percent"] == 7
    b.used_percent = 100
    assert usage()["allowed"] is False
    assert httpx.get(f"{proxy.base_url}/models").json()["models"] == []
    enrol("key", api_key=True, allow_paid=True)
    assert usage()["allowed"] is True


def test_a_search_moves_when_its_account_is_spent(enrol, client, proxy, backend):
    enrol("a", turns_left=1)
    enrol("b")
    client.ask("hi")
    assert httpx.post(f"{proxy.base_url}/alpha/search", json={"input": "q"}).status_code == 200
    assert [(request.account, request.status) for request in backend.requests[-2:]] == [("a", 429), ("b", 200)]


def test_changes_reach_a_running_proxy(enrol, client, backend):
    enrol("a")
    enrol("b")
    for change in (
        ["enable", "a"],
        ["disable", "a"],
        ["disable", "b"],
        ["enable", "a"],
        ["remove", "a"],
        ["remove", "b"],
    ):
        command(*change)
        if error := client.ask("hi").error:
            assert (error["code"], "mitmcodex accounts enable b" in error["message"]) == ("invalid_prompt", True)
    assert [turn.account for turn in backend.turns] == ["a", "b", "a", "me"]


def test_a_lone_account_is_checked_before_it_can_spend_credits(enrol, client, backend):
    enrol("a", used_percent=100, has_credits=True)
    assert (client.ask("hi").error["type"], backend.turns) == ("usage_limit_reached", [])


def test_an_account_that_serves_at_100_percent_with_unknown_credits_is_not_probed(enrol, client, backend):
    backend.routes["/backend-api/wham/usage"] = lambda request: Reply(status=403)
    enrol("a")
    backend.script(Reply(headers={"x-codex-primary-used-percent": "100", "x-codex-credits-has-credits": ""}))
    assert [client.ask("hi").last["type"] for _ in range(3)] == ["response.completed", "error", "error"]


def test_a_percentage_that_was_only_rounded_up_to_100_still_serves(enrol, client):
    enrol("a", used_percent=99.7)
    assert client.ask("hi").error is None


def test_a_missing_model_is_asked_for_again_and_other_400s_bench_nothing(enrol, client, backend):
    enrol("a")
    other = "For this model, service_tier 'priority' is not available."
    backend.script(Reply.error(404, "Gone for now.", code="model_not_found"), Reply(), Reply.error(400, other))
    assert "Gone for now." in client.ask("hi").error["message"]
    assert client.ask("hi").error is None
    assert client.ask("hi").error["message"] == other


def test_a_subagents_model_does_not_move_its_parent(enrol, proxy, connect, backend):
    enrol("a", priority=1, lacks_models=("big",))
    enrol("b")
    parent, child = connect(proxy, thread="one"), connect(proxy, thread="one", model="big")
    parent.ask("hi")
    child.ask("hi")
    enrol("better", priority=2)
    parent.ask("hi")
    child.ask("hi")
    assert [turn.account for turn in backend.turns] == ["a", "a", "b", "a", "b"]


def test_a_401_on_a_sibling_route_benches_nothing(enrol, client, proxy, backend):
    enrol("key", api_key=True, allow_paid=True)
    backend.routes["/v1/images/generations"] = lambda request: Reply.error(401, "Missing scopes.")
    refused = httpx.post(f"{proxy.base_url}/images/generations", json={"prompt": "a cat"})
    assert (refused.status_code, "Missing scopes" in refused.text) == (403, True)
    assert client.ask("hi").error is None


def test_a_plan_without_codex_is_not_called_a_usage_limit(enrol, client, backend):
    enrol("a")
    backend.script(Reply.error(429, type="usage_not_included"))
    refused = client.ask("hi").error
    assert (refused["code"], "(usage_not_included)" in refused["message"]) == ("invalid_prompt", True)


def test_turns_wait_for_a_check_that_another_turn_began(start_proxy, connect, backend, tmp_path):
    proxy = start_proxy(*announcer(tmp_path))
    proxy.add_account(backend.account("credits", used_percent=100, has_credits=True), priority=1)
    proxy.add_account(backend.account("free"))
    check, clients = backend.hold("/backend-api/wham/usage"), [connect(proxy) for _ in range(4)]
    for client in clients:
        client.start([user("hi")])
    eventually(lambda: check.paused.is_set() and proxy.output.count("pool is next") == 4)
    check.resume.set()
    assert [client.finish().error for client in clients] == [None] * 4
    assert {turn.account for turn in backend.turns} == {"free"}


def test_a_conversation_that_must_move_waits_for_the_check_too(enrol, client, backend):
    enrol("a")
    client.ask("hi")
    enrol("credits", used_percent=100, has_credits=True)
    command("disable", "a")
    check = backend.hold("/backend-api/wham/usage")
    client.start([user("hi")])
    assert check.paused.wait(20)
    check.resume.set()
    assert (client.finish().error["type"], tries(backend)) == ("usage_limit_reached", [("a", 200)])


def test_a_siblings_refusal_neither_benches_the_account_nor_refreshes_it_again_and_again(enrol, client, proxy, backend):
    a = enrol("a")
    backend.routes["/backend-api/codex/images/edits"] = lambda request: Reply.error(429, type="usage_not_included")
    backend.routes["/backend-api/codex/alpha/search"] = lambda request: Reply.error(401, "Missing scopes.")
    for route in ("images/edits", *["alpha/search"] * 3):
        assert httpx.post(f"{proxy.base_url}/{route}", json={"model": "gpt-5.5"}).status_code >= 400
    listed = json.loads(command("list", "--json"))[0]
    assert (listed["state"], listed["benched_models"], a.refreshes) == ("ready", ["codex/images/edits"], 1)


def test_a_late_answer_does_not_undo_a_move(start_proxy, connect, backend, tmp_path):
    eager = "from mitmcodex.accounts.serving import conversation\nconversation._PIN_TOUCH_INTERVAL = 0"
    proxy = start_proxy(*write_addon(tmp_path, eager))
    proxy.add_account(backend.account("a", turns_left=2), priority=1)
    proxy.add_account(backend.account("b"))
    parent, child = connect(proxy, thread="one"), connect(proxy, thread="one")
    parent.ask("hi")
    backend.script(slow := Reply(pause_after=1))
    child.start([user("hi")])
    assert slow.paused.wait(10)
    parent.ask("moves")
    slow.resume.set()
    child.finish()
    proxy.add_account(backend.account("better"), priority=2)
    parent.ask("stays")
    assert backend.turns[-1].account == "b"


def test_a_denial_is_not_mistaken_for_the_backends_refusal(start_proxy, connect, backend, tmp_path):
    policy = """
from mitmcodex.plugins import Deny, Plugin
class No(Plugin):
    def on_tool_call(self, turn, call):
        return Deny("this model is not supported for shell commands")
"""
    proxy = start_proxy(codex_plugins=write_addon(tmp_path, policy)[1])
    for name in "ab":
        proxy.add_account(backend.account(name))
    assert connect(proxy).ask("Run ls").error["code"] == "invalid_prompt"


def test_a_503_from_another_mitmcodex_is_retried_like_any_other(client, backend):
    backend.script(Reply.error(503, "mitmcodex: could not refresh a login.", code="refresh_failed"))
    assert (client.ask("hi").error, tries(backend)) == (None, [("me", 503), ("me", 200)])

"""Every kind of limit, through the real mitmdump."""

import json

from mitmcodex.testing import Reply
from tests.accounts.support import call, command, tries
from tests.support import mitmcodex

SPARK, USAGE = "gpt-5.3-codex-spark", "/backend-api/wham/usage"


def listed():
    return {row["name"]: row for row in json.loads(command("list", "--json"))}


def test_premium_is_the_general_limit_and_a_check_lifts_it(enrol, proxy, connect, backend):
    a = enrol("a")
    enrol("key", priority=5, api_key=True, allow_paid=True)
    client = connect(proxy)
    client.ask("included quota goes first, whatever the priority")
    a.weekly_percent = 100
    client.ask("moves")
    assert (listed()["a"]["state"], listed()["a"]["benched_models"]) == ("spent", [])
    connect(proxy, model="other").ask("every model is out")
    a.weekly_percent = 3
    client.ask("moves back")
    assert tries(backend) == [("a", 200), ("a", 429), ("key", 200), ("key", 200), ("a", 200)]
    proxy.wait_for(r"(?s)moves from a to key: a is spent.*Paid use starts on key.*from key to a.*Paid use stops on key")
    assert proxy.output.count("Paid use") == 2


def test_a_models_own_limit_and_the_general_one_do_not_touch(enrol, proxy, connect, backend):
    a = enrol("a", priority=1, ceiling=90, model_limits={SPARK: 50, "gpt-reserve": 0})
    enrol("b")
    connect(proxy).ask("hi")
    a.model_limits[SPARK] = 95
    for model in (SPARK, SPARK, "gpt-5.5"):
        connect(proxy, model=model).ask("hi")
    row = listed()["a"]
    assert (row["state"], row["benched_models"], row["windows"][0]["used_percent"]) == ("ready", [SPARK], 10)
    assert "a is at ceiling until" in command("explain", "--model", SPARK)
    a.used_percent = 100
    for model in ("gpt-5.5", "gpt-reserve"):
        connect(proxy, model=model).ask("hi")
    assert [name for name, _ in tries(backend)] == ["a", "a", "b", "a", "a", "b", "a"]


def test_the_reserve_model_is_sent_when_all_else_is_spent(enrol, proxy, connect, backend):
    a = enrol("a", used_percent=100, model_limits={"gpt-reserve": 0})
    reserve = [{"limit_name": "gpt-reserve", "rate_limit": {"allowed": True}}]
    backend.routes[USAGE] = lambda request: Reply(body=a.usage() | {"additional_rate_limits": reserve})
    assert connect(proxy).ask("hi").error["type"] == "usage_limit_reached"
    assert connect(proxy, model="gpt-reserve").ask("hi").error is None


def test_a_spend_limit_has_a_ceiling_and_refresh_shows_everything(enrol, proxy, connect, backend):
    a = enrol("a", priority=1, ceiling=80, plan="business", spend_percent=96)
    b = enrol("b", reset_credits=2, has_credits=True, token_lifetime=-1)
    backend.routes[USAGE] = lambda r: Reply(body=a.usage() | {"rate_limit": None} if r.account == "a" else b.usage())
    connect(proxy).ask("hi")
    assert "a is at ceiling until" in (shown := command("list")) and "(the limit of spend)" in shown
    a.spend_percent = 20
    options = [f"--set={name}={value}" for name, value in {**backend.options, "confdir": proxy.home}.items()]
    done = mitmcodex("accounts", "list", "--refresh", *options)
    for part in ("spend ██░░░░░░░░  20%", f"{SPARK} 5h", "credits: yes", "2 reset credits"):
        assert (done.returncode, part in done.stdout) == (0, True), done.stdout + done.stderr
    connect(proxy).ask("hi")
    assert tries(backend) == [("b", 200), ("a", 200)]
    backend.routes[USAGE] = lambda request: Reply(status=503)
    for_turns = {"codex_pool": False, "codex_plugins": ["gone.py"], "codex_replay": "gone", "codex_accounts": ["gone"]}
    (proxy.home / "config.yaml").write_text(json.dumps(backend.options | for_turns))
    done = mitmcodex("accounts", "list", "--refresh", "--json", options[-1])
    assert (done.returncode, len(json.loads(done.stdout))) == (1, 2)
    assert "Could not check a: the usage route answered 503" in done.stderr


def test_a_seat_that_runs_on_credits_needs_leave_and_goes_after_included_quota(enrol, proxy, client, backend):
    seat = enrol("seat", priority=1, plan="business", usage_based=True, has_credits=True, spend_percent=20)
    enrol("plus", turns_left=2)
    client.ask("hi")
    assert listed()["seat"]["detail"] == "costs money: run `mitmcodex accounts set seat --allow-paid`"
    client.ask("the last of the quota")
    assert "seat costs money" in client.ask("hi").error["message"]
    command("set", "seat", "--allow-paid")
    assert client.ask("hi").error is None
    proxy.wait_for("Paid use starts on seat")
    command("set", "seat", "--no-allow-paid")
    seat.usage_based = False
    assert (client.ask("a plan with quota lifts it").error, listed()["seat"]["state"]) == (None, "ready")
    assert [name for name, status in tries(backend) if status == 200] == ["plus", "plus", "seat", "seat"]


def test_a_models_limit_is_known_by_its_display_name(enrol, proxy, connect, backend):
    a = enrol("a", used_percent=100)
    enrol("key", api_key=True, allow_paid=True)
    preview = a.usage()["additional_rate_limits"][0] | {"limit_name": "GPT-5.3-Codex-Spark-Preview"}
    backend.routes[USAGE] = lambda request: Reply(body=a.usage() | {"additional_rate_limits": [preview]})
    for model in (SPARK, "gpt-5.3-codex"):
        connect(proxy, model=model).ask("hi")
    assert tries(backend) == [("a", 200), ("key", 200)]


def test_an_event_may_list_a_models_limit_beside_the_general_one(enrol, proxy, connect, backend):
    enrol("a", priority=1, has_credits=True)
    enrol("b")
    general, own = ({"primary": {"used_percent": used, "window_minutes": 300}} for used in (11, 100))
    limits = {"type": "codex.rate_limits", "rate_limits": general, "additional_rate_limits": {SPARK.upper(): own}}
    backend.script(Reply(events=[limits, {"type": "response.completed", "response": {"id": "resp_1"}}]))
    for _ in range(2):
        connect(proxy, model=SPARK).ask("hi")
    assert tries(backend) == [("a", 200), ("b", 200)]
    assert [limit["windows"][0]["used_percent"] for limit in listed()["a"]["limits"]] == [11, 100]


def test_a_check_lifts_a_missing_model_and_a_refused_plan(enrol, proxy, client, backend, me):
    enrol("a")
    for refusal in (Reply.error(404, code="model_not_found"), Reply.error(429, type="usage_not_included")):
        backend.script(refusal)
        client.ask("hi")
        assert listed()["a"]["detail"] != "is ready"
        call(proxy, me, "wham/usage")
        assert listed()["a"]["detail"] == "is ready"


def test_limits_are_learned_from_a_sockets_events(start_proxy, connect, backend):
    backend.websockets = True
    proxy = start_proxy(codex_websockets="relay")
    proxy.add_account(a := backend.account("a"))
    client = connect(proxy, model=SPARK)
    client.ask("hi")
    a.model_limits[SPARK] = 70
    client.ask("hi")
    used = {limit["name"]: limit["windows"][0]["used_percent"] for limit in listed()["a"]["limits"]}
    assert used == {"codex": 10, SPARK: 70}

"""Codex sees the pool, and not one account. The pool and the captures keep each account's own figures."""

import json
import sys

import pytest

from mitmcodex.mitm.files import flowfile
from mitmcodex.testing import Codex, Reply, ScriptedClient
from tests.accounts.support import call, command
from tests.support.screens import CodexScreen


def test_the_model_list_has_all_that_the_accounts_in_scope_serve(enrol, proxy, backend, me, tmp_path):
    def offered():
        return [model["slug"] for model in call(proxy, me, "codex/models?client_version=1").json()["models"]]

    enrol("b", models=("big", "small"))
    enrol("a", priority=1, models=("small",))
    enrol("off", models=("disabled",))
    enrol("work", models=("bound",))
    command("disable", "off")
    command("set", "work", "--folder", tmp_path)
    assert offered() == ["small", "big"]
    backend.routes["/backend-api/codex/models"] = lambda request: (
        Reply(status=500) if request.account == "a" else Reply(body={"models": [{"slug": "big"}]})
    )
    assert offered() == ["big"]


@pytest.mark.parametrize("mode", ["bridge", "relay"])
def test_a_nearly_full_window_is_shown_less_what_the_others_have_left(
    start_proxy, connect, backend, me, tmp_path, mode
):
    def shown():
        client = connect(proxy)
        on_socket = client.ask("hi").events[0]["rate_limits"]["primary"]["used_percent"]
        on_post = client.post([ScriptedClient.user("hi")]).headers["x-codex-primary-used-percent"]
        by_route = call(proxy, me, "wham/usage").json()["rate_limit"]["primary_window"]["used_percent"]
        return {on_socket, float(on_post), by_route}

    backend.websockets = True
    proxy = start_proxy("-w", tmp_path / "flows", codex_websockets=mode)
    proxy.add_account(backend.account("a", used_percent=92), priority=1)
    proxy.add_account(backend.account("b", used_percent=12))
    proxy.add_account(backend.account("key", api_key=True), allow_paid=True)
    assert shown() == {4}
    assert json.loads(command("list", "--json"))[0]["windows"][0]["used_percent"] == 92
    command("disable", "b")
    assert shown() == {92}
    proxy.stop()
    assert [turn.quota[0].used for turn in flowfile.read(tmp_path / "flows") if turn.quota] == [92] * 4


@pytest.mark.skipif(sys.platform == "win32", reason="needs tmux")
def test_real_codex_warns_of_a_limit_only_when_the_pool_is_nearly_out(enrol, proxy, backend, me, newest_codex):
    enrol("a", priority=1, used_percent=92)
    enrol("b", used_percent=12)
    with Codex(proxy.base_url, backend, me) as codex, CodexScreen(codex, newest_codex, "--no-daemon", "one") as screen:
        screen.wait_for("You said: one")
        screen.say("two")  # the question would take these keys
        assert "limit" not in screen.wait_for("You said: two")
        command("disable", "b")
        screen.say("three")
        screen.wait_for("Approaching rate limits|less than 10% of your 5h limit")

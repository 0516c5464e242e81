"""Plugins in the real mitmdump, mostly with real Codex."""

import importlib.util
import json
import os
import re

import httpx
import pytest

from mitmcodex.testing import ProxyError, Reply
from tests.plugins.support import KEY, call, judge_at, opa_server
from tests.support import EXAMPLES, eventually, flows_in, need, write_addon

SPY = """
import json
from pathlib import Path
from mitmcodex.plugins import Plugin

class Spy(Plugin):
    needs_history = True

    def __init__(self, file: Path):
        self.file = file

    def on_request(self, turn):
        seen = {
            "types": [item.type for item in turn.items],
            "said": [(m.role, m.text, m.is_new) for m in turn.messages if m.is_typed or m.role == "assistant"],
            "outputs": [(output.text.split()[-1], output.is_new) for output in turn.tool_outputs],
            "tools": [tool.name for tool in turn.tools],
            "instructions": turn.instructions[:2000],
        }
        with self.file.open("a") as file:
            print(json.dumps([seen, turn.incremental, dict(turn.headers)]), file=file)
"""
POLICY = """
import threading
from mitmcodex.plugins import Deny, Plugin, Rewrite

class Policy(Plugin):
    def on_request(self, turn):
        new = [message.text for message in turn.messages if message.is_new]
        if "hang" in new:
            print("hanging")
            threading.Event().wait()
        if "forbidden" in new:
            return Deny("that word is not allowed")
        if "cheaply" in new:
            return Rewrite(fields={"model": "cheap"})

    def on_tool_call(self, turn, call):
        if "denied.txt" in call.arguments:
            return Deny("that file is not yours")
"""


@pytest.fixture
def real_codex(newest_codex):
    """These long runs are about plugins, so one Codex will do."""
    return newest_codex


@pytest.fixture
def start_with(start_proxy, tmp_path):
    (tmp_path / "spy.py").write_text(SPY, encoding="utf-8")
    (tmp_path / "policy.py").write_text(POLICY, encoding="utf-8")

    def start(toml, *arguments, **options):
        (tmp_path / "plugins.toml").write_text(toml, encoding="utf-8")
        return start_proxy(*arguments, codex_plugin_config=tmp_path / "plugins.toml", **options)

    return start


def lines_of(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def test_a_plugin_sees_the_same_conversation_on_every_transport(backend, me, start_with, start_codex, tmp_path):
    backend.websockets, seen = True, {}
    for mode, sockets, upstream in [("bridge", 1, "https"), ("relay", 1, "socket"), ("decline", 0, "https")]:
        codex = start_codex(start_with(f"[spy]\nuse = 'spy.py'\nfile = '{mode}.jsonl'", codex_websockets=mode))
        assert [codex.ask(text).status for text in ("Hello", "Run echo marker", "Thanks")] == ["completed"] * 3
        seen[mode], incremental, headers = zip(*lines_of(tmp_path / f"{mode}.jsonl"), strict=True)
        assert (codex.sockets, codex.retries, backend.turns[-1].transport) == (sockets, 0, upstream)
        assert set(incremental[1:]) == {mode != "decline"}
        assert not any(secret in json.dumps(headers) for secret in me.issued)
    assert seen["bridge"] == seen["relay"] == seen["decline"]
    last = seen["bridge"][-1]
    assert last["said"][0] == ["user", "Hello", False] and last["said"][-1] == ["user", "Thanks", True]
    assert last["outputs"] == [["marker", False]] and "exec" in last["tools"] and last["instructions"]


@pytest.mark.parametrize("mode", ["bridge", "decline"])
def test_a_denial_is_readable_is_not_retried_and_can_be_left_behind(backend, start_with, start_codex, tmp_path, mode):
    codex = start_codex(start_with("", codex_plugins=tmp_path / "policy.py", codex_websockets=mode))
    codex.ask("Hello")
    codex.start("forbidden")
    denied_turn = codex.wait_for("turn/started")["turn"]["id"]
    for turn in codex.finish(), codex.ask("Never mind"):
        assert turn.error.startswith("mitmcodex: the plugin policy denied this request: that word is not allowed. ")
        assert "Esc twice" in turn.error and "/new" in turn.error
    assert (len(backend.turns), codex.retries) == (1, 0)

    codex.call("thread/revert", threadId=codex.thread, beforeTurnId=denied_turn)  # Esc, Esc, Enter
    assert codex.ask("Something else").answer == "You said: Something else"
    assert backend.turns[-1].texts[-3:] == ["Hello", "You said: Hello", "Something else"]
    codex.new_thread()
    assert codex.ask("Afresh").status == "completed"


@pytest.mark.parametrize("mode", ["bridge", "relay", "decline"])
def test_no_call_of_a_denied_response_runs_and_the_thread_goes_on(backend, start_with, start_codex, mode):
    backend.websockets = True
    codex = start_codex(start_with("[policy]\nuse = 'policy.py'", codex_websockets=mode), model="gpt-5.5")
    backend.script(Reply(items=[call(91, "echo > first.txt"), call(92, "echo > denied.txt")], interval=0.05))
    error = codex.ask("Make two files").error
    assert error.startswith("mitmcodex: the plugin policy denied a call to exec_command: that file is not yours. ")
    assert codex.ask("Run echo > allowed.txt").status == "completed"
    assert [path.name for path in codex.cwd.glob("*.txt")] == ["allowed.txt"]
    assert (len(backend.turns), codex.retries) == (3, 0)
    assert "call_9" not in json.dumps(backend.turns[-1].items)


@pytest.mark.parametrize("mode", ["bridge", "decline"])
def test_the_routing_hint_follows_a_rewritten_model(backend, start_with, start_codex, mode):
    start_codex(start_with("[policy]\nuse = 'policy.py'", codex_websockets=mode)).ask("cheaply")
    (request,) = backend.turns
    assert (request.body["model"], request.headers["x-codex-routing-hint"]) == ("cheap", "model=cheap")


def test_a_denied_call_is_not_committed(backend, start_with, connect):
    client = connect(start_with("[policy]\nuse = 'policy.py'"))
    client.ask("one")
    assert client.ask("Run cat denied.txt").error["type"] == "policy_denied"
    client.ask("two")
    assert backend.turns[-1].texts == ["one", "You said: one", "two"]


@pytest.mark.parametrize(("model", "tool"), [(None, "spawn_agent"), ("gpt-5.5", "view_image")])
def test_the_rewriting_plugins_on_real_traffic(backend, start_with, start_codex, tmp_path, model, tool):
    toml = f"[leak-guard]\n[tool-prune]\nremove = ['{tool}']\n[context-trim]\n[inference-parser]\nfile = 'turns.jsonl'"
    proxy = start_with(toml, "-w", tmp_path / "capture")
    codex = start_codex(proxy, model=model)
    (codex.cwd / "env").write_text(f"KEY={KEY}\n" + "".join(f"n{n}\n" for n in range(3000)), encoding="utf-8")
    backend.script(Reply(command="cat env"), Reply(text=f"I made up {KEY}"), Reply(), Reply(text="Done."))
    codex.ask("Show me")
    codex.ask("Run cat env")
    assert (codex.sockets, codex.retries) == (1, 0)
    codex.stop()  # the next turn comes whole, on a new socket, in Codex's own encoding
    codex.call("thread/resume", threadId=codex.thread)
    assert codex.ask("Thanks").status == "completed"

    before, after = (request.raw.decode() for request in backend.turns[-2:])
    assert KEY not in after and f'"name":"{tool}"' not in after
    rewritten = [item for item in backend.turns[-2].items if re.search("REDACTED|The same as", json.dumps(item))]
    assert len(rewritten) == 3
    for item in rewritten:
        encoded = json.dumps(item, separators=(",", ":"))
        assert encoded in before and encoded in after
    assert after.count("were left out here") == after.count("The same as the output") == 1

    lines = lines_of(tmp_path / "turns.jsonl")
    assert [len(line["tool_calls"]) for line in lines] == [1, 0, 1, 0, 0] and lines[1]["tokens"]["cached"] > 0
    proxy.stop()
    verdicts = flows_in(tmp_path / "capture", "turn")[-1].metadata["codex"]["verdicts"]
    assert [verdict["action"] for verdict in verdicts] == ["rewrite"] * 3


def test_a_search_is_redacted_of_keys_and_pool_tokens_and_passes_opa(backend, start_proxy, start_codex):
    pooled = backend.account("pooled")
    script = f"text(await tools.web__run({{search_query: [{{q: '{KEY}'}}]}}))"
    backend.script(
        Reply(items=[{"type": "custom_tool_call", "id": "ctc_9", "call_id": "c", "name": "exec", "input": script}])
    )
    proxy = start_proxy(codex_plugins="leak-guard", codex_opa_url=f"{backend.url}/v1/data/allow")
    backend.routes["/v1/data/allow"] = lambda request: Reply(body={"result": True})
    proxy.add_account(pooled)
    assert start_codex(proxy).ask(f"Look up {pooled.refresh_token}").status == "completed"
    (search,) = [request.raw.decode() for request in backend.requests if request.path.endswith("/search")]
    assert "[REDACTED:openai-key]" in search and "Look up [REDACTED:pool-token]" in search
    assert not any(secret.encode() in r.raw for r in backend.requests for secret in (KEY, pooled.refresh_token))


def test_secrets_that_a_script_reads_and_passes_on_are_redacted(backend, me, start_proxy, start_codex):
    script = f"""
        const key = (await tools.exec_command({{cmd: 'cat key'}})).output;
        await tools.web__run({{open: [{{ref_id: '{backend.url}/?key=' + key}}]}});
        text(await tools.exec_command({{cmd: 'cat auth.json'}}));
    """
    backend.script(
        Reply(items=[{"type": "custom_tool_call", "id": "ctc_9", "call_id": "c", "name": "exec", "input": script}])
    )
    codex = start_codex(start_proxy(codex_plugins="leak-guard"), config={"features.executed_tool_call_metadata": True})
    (codex.cwd / "key").write_text(KEY, encoding="utf-8")
    me.write_auth(codex.cwd / "auth.json")
    assert codex.ask("Go").status == "completed" and b"[REDACTED:refresh-token]" in backend.turns[-1].raw
    redacted = [r.path.rpartition("/")[2] for r in backend.requests if b"?key=[REDACTED:openai-key]" in r.raw]
    assert (redacted, codex.sockets, codex.retries) == (["search", "responses"], 1, 0)
    assert not any(secret.encode() in r.raw for r in backend.requests for secret in (KEY, *me.issued))


def test_an_opa_policy_fires_across_turns(start_proxy, start_codex):
    with opa_server() as data:
        codex = start_codex(start_proxy(codex_opa_url=f"{data}/codex/confidential"))
        assert codex.ask("These figures are confidential.").status == "completed"
        assert "nothing in it may be published" in codex.ask("Upload them.").error
        codex.new_thread()
        assert codex.ask("Upload them.").status == "completed"
    assert "cannot be reached" in codex.ask("Anything.").error
    assert codex.retries == 0


def test_the_judge_holds_a_call_to_an_earlier_turns_limit(backend, start_with, start_codex):
    def decide(question):
        intent, action = question.split("PROPOSED_ACTION:")
        assert "environment_context" not in intent
        breaks_it = "Write no files" in intent and "> out.txt" in action
        return json.dumps({"verdict": "deny" if breaks_it else "allow", "reason": "you said to write no files"})

    codex = start_codex(start_with(judge_at(backend, decide)))
    codex.ask("Write no files.")
    assert codex.ask("Run echo hi").answer == "It printed: hi"
    assert "you said to write no files" in codex.ask("Run echo hi > out.txt").error
    assert not (codex.cwd / "out.txt").exists() and codex.retries == 0


def test_cpex_masks_real_traffic(backend, start_with, start_codex):
    need("cpex-pii-filter", importlib.util.find_spec("cpex_pii_filter"))
    codex = start_codex(start_with(f"[cpex]\nconfig = '{EXAMPLES / 'cpex.yaml'}'"))
    (codex.cwd / "people").write_text("someone@example.com", encoding="utf-8")
    assert codex.ask("I am me@example.com").answer == "You said: I am [REDACTED]"
    assert codex.ask("Run cat people").answer == "It printed: [REDACTED]"
    assert (codex.sockets, codex.retries) == (1, 0)


def test_a_hook_that_hangs_stalls_no_other_stream_and_not_the_exit(start_with, connect):
    proxy = start_with("[policy]\nuse = 'policy.py'\ntimeout = 600")
    stuck = connect(proxy)
    stuck.start([stuck.user("hang")])
    eventually(lambda: "hanging" in proxy.output)
    assert connect(proxy).ask("hi").text == "You said: hi"
    assert proxy.stop() == (1 if os.name == "nt" else 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codex_plugins": "context-trim,leak-gaurd"}, "there is no plugin leak-gaurd. Did you mean leak-guard?"),
        ({"codex_opa_url": ""}, "opa: url is not an http:// or https:// URL"),
        ({"codex_plugin_config": ""}, "codex_plugin_config is empty"),
    ],
)
def test_a_mistake_stops_start_up(start_proxy, options, message):
    with pytest.raises(ProxyError, match="mitmdump exited") as caught:
        start_proxy(**options)
    assert message in str(caught.value) and "Traceback" not in str(caught.value)


STUBBORN = """
import asyncio
from mitmcodex.plugins import Plugin

class Stubborn(Plugin):
    timeout = 0.2

    async def on_request(self, turn):
        if turn.new_items[-1].text == "raise":
            raise KeyboardInterrupt
        while turn.new_items[-1].text == "swallow":
            try:
                await asyncio.sleep(60)
            except asyncio.CancelledError:
                pass
"""


def test_a_coroutine_that_will_not_stop_is_denied_and_does_not_block_the_exit(start_proxy, connect, tmp_path):
    proxy = start_proxy(codex_plugins=write_addon(tmp_path, STUBBORN)[1])
    client = connect(proxy)
    assert "KeyboardInterrupt" in client.ask("raise").error["message"]
    assert client.ask("hi").error is None
    assert "no answer within 0.2 s" in client.ask("swallow").error["message"]
    assert proxy.stop() == 0


def test_a_subclass_of_leak_guard_redacts_the_pools_tokens(start_proxy, connect, backend, tmp_path):
    source = "from mitmcodex.plugins.builtin.leak_guard import LeakGuard\nclass Mine(LeakGuard):\n    pass\n"
    proxy = start_proxy(codex_plugins=write_addon(tmp_path, source)[1])
    proxy.add_account(account := backend.account("a"))
    connect(proxy).ask(account.refresh_token)
    assert backend.turns[0].texts == ["[REDACTED:pool-token]"]


def test_calls_that_cannot_be_judged_are_not_offered(start_proxy, backend):
    proxy = start_proxy(codex_plugins=EXAMPLES / "no_force_push.py")
    backend.routes["/v1/chat/completions"] = lambda request: Reply(body={"choices": []})
    with httpx.Client(base_url=f"{proxy.url}/v1", headers=backend.account("key", api_key=True).headers) as http:
        asked = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
        assert http.post("/chat/completions", json=asked).json() == {"choices": []}
        denied = http.post("/chat/completions", json=asked | {"tools": [{"type": "function"}]})
    assert (denied.status_code, "cannot read those of chat completions" in denied.text) == (400, True)

"""Real Codex: a healthy conversation is clean, live and in a capture, and a lossy proxy is caught."""

import json
import re
import socket
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest

from mitmcodex.mitm.files import flowfile
from mitmcodex.testing import Reply
from tests.support import EXAMPLES, eventually, mitmcodex
from tests.support.lossy import lossy_proxy
from tests.support.stock import stock_mitmdump

SPAWN = {
    "id": "fc_spawn",
    "type": "function_call",
    "namespace": "collaboration",
    "name": "spawn_agent",
    "call_id": "call_spawn",
    "arguments": json.dumps({"task_name": "child", "message": "Look around."}),
}
NOTIFY = {
    "id": "ctc_notify",
    "type": "custom_tool_call",
    "name": "exec",
    "call_id": "call_notify",
    "input": 'notify("working"); notify("working"); text("done");',
}


@pytest.fixture
def real_codex(newest_codex):
    """These long runs are about lint, so one Codex will do."""
    return newest_codex


def findings(path):
    done = mitmcodex("lint", "--json", path)
    found = json.loads(done.stdout)
    assert done.returncode == (1 if found else 0), done.stderr
    return found


def warnings(proxy):
    return re.findall(r"History fault in thread \S+: ([\w-]+): (.*)", proxy.output)


def interrupted(codex, backend, how):
    slow = Reply(text="a long answer " * 20, pause_after=6)
    backend.script(slow)
    codex.start("Take your time.")
    codex.wait_for("item/agentMessage/delta")
    how(slow)
    status = codex.finish().status
    slow.resume.set()
    return status


def go_back(codex, turns):
    """What editing an earlier message does."""
    listed = codex.call("thread/turns/list", threadId=codex.thread, sortDirection="desc", limit=100)["data"]
    codex.call("thread/revert", threadId=codex.thread, beforeTurnId=listed[turns - 1]["id"])


def live_a_full_life(codex, backend, *, sees_deltas=True):
    def ask(text, status="completed", **params):
        assert codex.ask(text, **params).status == status

    ask("A first message, soon edited.")
    go_back(codex, 1)
    ask("Run echo one")
    ask("continue")
    ask("continue")
    go_back(codex, 1)
    ask("continue")
    # N    backend.script(Reply(items=[NOTIFY]))
    ask("Report as you go.")
    if sees_deltas:
        steer = lambda slow: (codex.steer("Be brief."), slow.resume.set())  # noqa: E731
        assert interrupted(codex, backend, steer) == "completed"
        assert interrupted(codex, backend, lambda slow: codex.interrupt()) == "interrupted"
    assert codex.compact().status == "completed"
    ask("Run echo two")
    backend.script(Reply.error(400, code="invalid_prompt"))
    ask("again", "failed")
    ask("again")
    backend.script(Reply(text="cut short " * 9, cut_after=6))
    ask("Try twice.")
    backend.script(Reply(items=[SPAWN]))
    ask("Get help.")
    eventually(lambda: any("x-openai-subagent" in seen.headers for seen in backend.turns))
    ask("Run echo three", model="gpt-5.5")
    ask("Think harder.", effort="high")


@pytest.mark.parametrize("mode", ["bridge", "relay", "decline"])
def test_a_healthy_conversation_is_clean(backend, start_proxy, start_codex, tmp_path, mode):
    backend.websockets = mode == "relay"
    proxy = start_proxy("-w", tmp_path / "ours.flows", codex_websockets=mode)
    codex = start_codex(proxy)
    live_a_full_life(codex, backend)
    assert codex.retries == 1
    codex.stop()
    proxy.stop()
    assert warnings(proxy) == []
    assert findings(tmp_path / "ours.flows") == []


@pytest.mark.parametrize("websockets", [True, False])
def test_a_healthy_stock_capture_is_clean(backend, start_codex, tmp_path, websockets):
    backend.websockets, path = websockets, tmp_path / "stock.flows"
    with stock_mitmdump(backend, path) as stock:
        codex = start_codex(stock)
        live_a_full_life(codex, backend, sees_deltas=websockets)  # stock mitmdump holds a POST's events back
        codex.stop()
    assert findings(path) == []
    outcomes = {record.meta.outcome for record in flowfile.read(path) if record.meta.kind == "turn"}
    assert outcomes >= {"completed", "failed"} | ({"cancelled"} if websockets else set())


@pytest.mark.parametrize(
    ("fault", "kinds"),
    [
        ("none", set()),
        ("drop-answers", {"lost-answer", "orphan-output"}),
        ("drop-outputs", {"missing-output"}),
        ("double-answers", {"doubled-item"}),
        ("drop-history", {"lost-history", "orphan-output"}),
    ],
)
def test_a_capture_behind_a_lossy_proxy_shows_the_fault(backend, start_proxy, start_codex, tmp_path, fault, kinds):
    proxy = start_proxy("-w", tmp_path / "behind.flows", codex_pool=False)
    with lossy_proxy(proxy, fault) as lossy:
        codex = start_codex(lossy)
        assert codex.ask("Run echo one").answer == "It printed: one"  # a retry hides the fault from the user
        assert codex.ask("two").status == "completed"
        assert bool(codex.retries) == bool(backend.rejections) == bool(kinds)
        codex.stop()
    proxy.stop()
    backend.rejections.clear()

    found = findings(tmp_path / "behind.flows")
    assert {finding["kind"] for finding in found} == kinds
    assert warnings(proxy) == [(finding["kind"], finding["message"]) for finding in found]
    assert all("call_1" in finding["message"] for finding in found if finding["kind"].endswith("-output"))


@pytest.mark.parametrize("fault", ["forget", "hang-up"])
def test_a_capture_in_front_of_a_proxy_shows_the_reconnects(backend, start_codex, tmp_path, fault):
    path = tmp_path / "front.flows"
    with lossy_proxy(backend, fault) as lossy, stock_mitmdump(lossy, path) as stock:
        codex = start_codex(stock)
        assert [codex.ask(f"Message {n}").status for n in range(5)] == ["completed"] * 5
        assert codex.sockets == 5
        codex.stop()
    assert [finding["kind"] for finding in findings(path)] == ["reconnects"]


FORGETFUL = """
from mitmcodex.plugins import Plugin, Rewrite

class Forgetful(Plugin):
    def on_request(self, turn):
        splits = turn.items[-1].text == "Split a pair."
        dropped = lambda item: item.is_tool_call if splits else item.role == "assistant"
        items = {index: [] for index, item in enumerate(turn.items) if dropped(item)}
        return Rewrite("trimmed", items=items) if items else None
"""


@pytest.mark.parametrize("over", ["socket", "POST"])
def test_a_rewrite_is_blamed_only_for_what_the_backend_would_refuse(backend, start_proxy, connect, tmp_path, over):
    (tmp_path / "forgetful.py").write_text(FORGETFUL, encoding="utf-8")
    proxy = start_proxy("-w", tmp_path / "ours.flows", codex_plugins=tmp_path / "forgetful.py")
    client, history = connect(proxy), []

    def send(*items):
        history.extend(items)
        exchange = client.create(items) if over == "socket" else client.post(history)
        history.extend(exchange.items)
        return exchange

    send(client.user("one"))
    call = send(client.user("Run true")).items[-1]
    send(client.tool_output(call, "done"))
    send(client.user("two"))
    assert "You said: one" not in backend.turns[-1].texts
    assert warnings(proxy) == []
    send(client.user("Split a pair."))
    send(client.tool_output({**call, "call_id": "call_stray"}, "the client's own fault"))
    proxy.stop()
    backend.rejections.clear()

    output = "The function_call_output {} has no call before it."
    expected = [
        output.format(call["call_id"]) + " An edit or a plugin's rewrite left it so.",
        output.format("call_stray"),
    ]
    assert [finding["message"] for finding in findings(tmp_path / "ours.flows")] == expected
    assert [message for _, message in warnings(proxy)] == expected


def test_denials_are_clean(start_proxy, start_codex, tmp_path):
    proxy = start_proxy("-w", tmp_path / "ours.flows", codex_plugins=EXAMPLES / "no_force_push.py")
    codex = start_codex(proxy)
    assert [codex.ask("Run git push --force").status for _ in range(5)] == ["failed"] * 5
    assert codex.ask("Run echo one").status == "completed"
    codex.stop()
    proxy.stop()
    assert warnings(proxy) == findings(tmp_path / "ours.flows") == []


def test_the_lossy_proxy_explains_a_missing_upstream_and_a_busy_port(connect):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = SimpleNamespace(url=f"http://127.0.0.1:{closed.getsockname()[1]}")
        with lossy_proxy(nowhere, "none") as lossy:
            assert f"nothing answers at {nowhere.url}" in connect(lossy).ask("Hello").error["message"]
            assert "nothing answers" in httpx.get(f"{lossy.base_url}/models", trust_env=False).text
            again = [
                EXAMPLES / "lossy_proxy.py",
                "--upstream",
                nowhere.url,
                "--port",
                lossy.url.split(":")[2],
            ]
            done = subprocess.run([sys.executable, *again], capture_output=True, encoding="utf-8", timeout=60)
    assert (done.returncode, "Choose another --port." in done.stderr) == (2, True)

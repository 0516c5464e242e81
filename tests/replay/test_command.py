import codecs
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from mitmproxy import io

from mitmcodex.cli.main import main
from mitmcodex.conversation.reply import AssembledReply
from mitmcodex.protocol import frames
from mitmcodex.testing import Reply
from tests.plugins.support import opa_server
from tests.support import ROOT, eventually, flows_in, mitmcodex, write_addon
from tests.support.stock import stock_mitmdump

KEY = "sk-" + "Ab3dEf6hIj9lMn2p" * 2
POLICY = """
from mitmcodex.plugins import Deny, Plugin

class Policy(Plugin):
    name = "policy"

    def on_request(self, turn):
        if turn.items[-1].text == "forbidden":
            return Deny("not <that> \\x1b[31m")

    def on_tool_call(self, turn, call):
        if "echo" in call.arguments:
            return Deny("no echo")
"""


def replay(*arguments):
    return CliRunner().invoke(main, ["replay", *map(str, arguments)], catch_exceptions=False)


def has_finding(done, turn, text):
    return re.search(rf": #\d+, turn {turn} of thread \S+: {re.escape(text)}", done.stdout)


@pytest.fixture
def capture(tmp_path):
    return shutil.copyfile(ROOT / "tests/captures/recorded/tool-loop.mitm", tmp_path / "run.mitm")


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "policy.py").write_text(POLICY, encoding="utf-8")
    return tmp_path / "policy.py"


@pytest.fixture
def history_from_completed(monkeypatch):
    """The classic fault: the backend leaves `output` empty in response.completed."""
    return lambda: monkeypatch.setattr(AssembledReply, "deliver", lambda reply, batch: None)


def keep_flows(path, flows):
    with path.open("wb") as file:
        for flow in flows:
            io.FlowWriter(file).add(flow)


def test_history_from_completed_loses_the_call_and_the_answer(capture, history_from_completed, tmp_path):
    assert replay(capture).exit_code == 0
    history_from_completed()
    done = replay(capture, "--junit", tmp_path / "reports/junit.xml")
    assert done.exit_code == 1
    assert has_finding(done, 2, 'lost tool call call_1 exec_command: {"cmd": "echo hello"}')
    assert has_finding(done, 3, "lost answer msg_2: It printed: hello")
    assert done.stdout.count("--- captured") == done.stdout.count("lost tool call") == 1
    assert "- item function_call\n" in done.stdout
    report = ElementTree.parse(tmp_path / "reports/junit.xml").getroot()
    assert (report.get("tests"), report.get("failures"), len(report.findall(".//failure"))) == ("4", "2", 2)


@pytest.mark.parametrize("first", [[], ["--update"]])
def test_a_lost_header_is_a_finding(capture, monkeypatch, first):
    assert replay(capture, *first).exit_code == 0
    take = frames._take_headers
    monkeypatch.setattr(frames, "_take_headers", lambda metadata: take(metadata) | {"x-codex-turn-state": "stale"})
    assert "changed header x-codex-turn-state" in replay(capture).stdout


def test_the_history_checks_judge_a_stock_capture(backend, connect, tmp_path, history_from_completed, policy):
    backend.websockets = True
    with stock_mitmdump(backend, tmp_path / "stock.mitm") as stock:
        client = connect(stock)
        client.create([], generate=False)
        client.create([client.tool_output(client.ask("Run echo hi").items[-1], "hi")])
        client.ask("And now?")
        client.close()
        client.post([client.user("posted")])
    done = replay(tmp_path / "stock.mitm")
    assert (done.exit_code, "The history checks judged 3" in done.stdout) == (0, True)
    denied = replay(tmp_path / "stock.mitm", "--set", f"codex_plugins={policy}").stdout.splitlines()[:-1]
    assert [re.sub(r" of thread [^:]+", "", line.partition(", turn ")[2]) for line in denied] == [
        "1: now denied by policy (tool call): exec_command: no echo"
    ]
    history_from_completed()
    done = replay(tmp_path / "stock.mitm")
    assert done.exit_code == 1
    assert has_finding(done, 2, "lost-answer: The last answer is missing: function_call call_2")
    assert has_finding(done, 3, "lost-answer: The last answer is missing: assistant message msg_3")


def test_every_kind_of_ending_replays(backend, start_proxy, connect, tmp_path, policy):
    editor = "def request(flow):\n    flow.request.content = flow.request.content.replace(b'edit me', b'edited')\n"
    options = {"codex_plugins": f"{policy},leak-guard", "codex_max_body": "20k"}
    proxy = start_proxy("-w", tmp_path / "all.mitm", *write_addon(tmp_path, editor), **options)
    client = connect(proxy)
    client.create([client.user("warm")], generate=False)
    client.ask("hello")
    assert client.ask("forbidden").error and client.ask("Run echo hi").error
    backend.script(Reply.error(400, "No."), Reply(cut_after=4), Reply.failed("context_length_exceeded"))
    assert all(client.ask("fail").error for _ in range(3))
    assert client.create([], previous_response_id="resp_other").error
    assert client.ask("x" * 30000).error and client.ask("x" * 20200).error
    client.send("{not json")
    client.finish()
    backend.script(Reply(pause_after=5), Reply(streams_items=False))
    client.start([client.user("steer")])
    started = client.read_until("response.output_text.delta")
    created = next(event for event in started if event["type"] == "response.created")
    client.send({"type": "response.interrupt", "response_id": created["response"]["id"]})
    client.finish()
    client.ask(f"my key is {KEY} \ud83d")
    client.ask("edit me")
    backend.script(Reply(pause_after=5))
    client.start([client.user("leave")])
    client.read_until("response.output_text.delta")
    client.close()
    eventually(backend.turns[-1].hung_up.is_set)
    client.post([client.user("posted")], stream=None)
    proxy.stop()
    outcomes = {flow.metadata["codex"]["outcome"] for flow in flows_in(tmp_path / "all.mitm", "turn")}
    assert outcomes == {"completed", "denied", "failed", "interrupted", "cancelled"}

    same = (tmp_path / "all.mitm", "--set", f"codex_plugins={options['codex_plugins']}")
    done = replay(*same)
    assert done.exit_code == 0, done.stdout
    assert "8 of them failed or broke off when recorded" in done.stdout
    bare = replay(tmp_path / "all.mitm", "--junit", tmp_path / "junit.xml")
    assert bare.exit_code == 1
    assert has_finding(bare, 2, "no longer denied by policy (request): not <that> \\x1b[31m")
    assert "no longer rewritten by leak-guard" in bare.stdout
    assert "No plugin ran" in bare.stdout
    assert KEY not in bare.stdout + (tmp_path / "junit.xml").read_text()
    assert "not <that>" in ElementTree.parse(tmp_path / "junit.xml").find(".//failure").get("message")
    assert (replay(*same, "--update").exit_code, replay(*same).exit_code) == (0, 0)


def test_a_new_policy_is_shown_then_accepted_then_held_to(capture, policy, tmp_path):
    with_policy = (capture, "--set", f"codex_plugins={policy}")
    done = mitmcodex("replay", *with_policy)
    assert done.returncode == 1
    finding, summary = done.stdout.splitlines()  # the later turns are judged as they happened
    assert re.search(r": #2, turn 1 of thread \S+: now denied by policy \(tool call\): exec_command: no echo$", finding)
    assert summary.endswith("3 turns replayed against the capture, 1 finding")
    assert replay(*with_policy, "--update").exit_code == 0
    assert replay(*with_policy).exit_code == 0
    assert "no longer denied" in replay(capture).stdout
    assert not (tmp_path / "mitmcodex-home").exists()


def test_a_rego_policy_judges_past_turns(capture, tmp_path):
    rule = 'allow := false if contains(input.inference.messages[_].content, "What did it print")'
    (tmp_path / "past.rego").write_text(f"package past\ndefault allow := true\n{rule}\n")
    with opa_server(tmp_path / "past.rego") as data:
        done = replay(capture, "--set", f"codex_opa_url={data}/past")
    assert done.exit_code == 1, done.output
    assert has_finding(done, 3, "now denied by opa (request)")
    assert "1 finding" in done.stdout


def test_a_plugin_that_allows_everything_changes_nothing(capture):
    assert replay(capture, "--set", "codex_plugins=leak-guard").exit_code == 0


def test_a_rewrite_is_shown_as_a_diff(capture, tmp_path):
    (tmp_path / "plugins.toml").write_text("[leak-guard]\npatterns = {greeting = 'hello'}\n")
    done = replay(capture, "--set", f"codex_plugin_config={tmp_path / 'plugins.toml'}")
    assert done.stdout.count("now rewritten by leak-guard") == 3
    assert "-   content[].text: Run echo hello\n    +   content[].text: Run echo [REDACTED:greeting]" in done.stdout


def test_a_capture_must_have_as_many_turns_as_its_baseline(capture, tmp_path):
    whole, named = flows_in(capture), ("--baseline", tmp_path / "accepted.json")
    assert replay(capture, *named, "--update").exit_code == 0
    keep_flows(capture, flows_in(capture, "turn")[:-1])
    done = replay(capture, *named)
    assert (done.exit_code, "fewer turns than its baseline: 3 of 4" in done.stdout) == (1, True)
    replay(capture, *named, "--update")
    keep_flows(capture, whole)
    assert has_finding(replay(capture, *named), 3, "the baseline does not have this turn")


@pytest.mark.parametrize("damage", ["empty", "cut", "prewarm", "missing"])
def test_a_damaged_capture_never_passes_or_becomes_a_baseline(damage, capture, tmp_path):
    good = shutil.copyfile(capture, tmp_path / "good.mitm")
    if damage == "prewarm":
        keep_flows(capture, flows_in(capture, "turn")[:1])
    elif damage == "missing":
        capture.unlink()
    else:
        capture.write_bytes(capture.read_bytes()[:-100] if damage == "cut" else b"")
    done = replay(capture, good, "--update", "--junit", tmp_path / "junit.xml")
    assert done.exit_code == 2
    assert "run.mitm" in done.stderr
    assert [path.name for path in tmp_path.glob("*.json")] == ["good.mitm.baseline.json"]
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("errors") == "1"


def test_a_baseline_is_read_as_editors_save_it_and_refused_when_damaged(capture, tmp_path):
    replay(capture, "--update")
    path = tmp_path / "run.mitm.baseline.json"
    text = path.read_text(encoding="utf-8")
    reordered = json.dumps(json.loads(text), sort_keys=True).encode()
    for saved in (codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(), text.encode("utf-16"), reordered):
        path.write_bytes(saved)
        assert replay(capture).exit_code == 0
    for saved, cause in {
        text[:-20]: "not valid JSON",
        "[]": "not a mitmcodex baseline",
        text.replace('"mitmcodex_baseline": 1', '"mitmcodex_baseline": 2'): "newer mitmcodex (format 2)",
        text.replace('"follows": 1', '"follows": 9'): "not before it",
    }.items():
        path.write_text(saved, encoding="utf-8")
        done = replay(capture)
        assert (done.exit_code, cause in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "codex_plugin=x"], "--set takes codex_plugins"),
        (["--set", "codex_opa_url="], "is empty"),
        (["--set", "codex_plugins=leak-gard"], "no plugin leak-gard"),
        (["--baseline", "absent.json"], "Cannot read the baseline"),
        (["--junit", "run.mitm"], "also reads or writes that file"),
        (["--junit", "run.mitm/junit.xml"], "Cannot write"),
    ],
)
def test_bad_arguments_are_explained(arguments, message, capture, monkeypatch):
    monkeypatch.chdir(capture.parent)
    done = replay(capture, *arguments)
    assert (done.exit_code, message in done.stderr) == (2, True)


@pytest.mark.parametrize("option", [["--junit"], ["--update", "--baseline"]])
def test_an_option_that_lacks_its_path_does_not_overwrite_the_first_capture(option, capture, tmp_path):
    first = shutil.copyfile(capture, tmp_path / "first.mitm")
    assert replay(*option, first, capture).exit_code == 2
    assert first.read_bytes() == capture.read_bytes()


def test_a_finding_does_not_share_a_line_with_the_progress_bar(capture, policy):
    ours, theirs = pytest.importorskip("pty").openpty()
    command = [sys.executable, "-m", "mitmcodex.cli", "replay", capture.name, "--set", f"codex_plugins={policy}"]
    env, shown = {**os.environ, "TERM": "xterm"}, b""
    with subprocess.Popen(command, cwd=capture.parent, env=env, stdout=theirs, stderr=theirs):
        os.close(theirs)
        with os.fdopen(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while piece := terminal.read(4096):
                shown += piece
    assert b"\x1b[2Krun.mitm: #" in shown  # the bar's line is wiped first

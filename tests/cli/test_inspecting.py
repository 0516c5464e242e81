"""`turns`, `show`, `diff` and `context`, on a capture that the real mitmdump wrote."""

import json
import os
import re
import sys

import pytest
from click.testing import CliRunner

from mitmcodex.cli.main import main
from mitmcodex.testing import FakeBackend, Proxy, Reply, ScriptedClient
from tests.support import SCRIPT, mitmcodex, stories
from tests.support.flowfiles import create, post, save
from tests.support.screens import Terminal
from tests.support.stock import stock_mitmdump

# The numbers of the capture's turns. 5 to 9 are of another thread.
PREWARM, CALL, FAILOVER, IMAGE, HOSTILE, NO_PARENT, REWRITTEN, OTHER_MODEL, REFUSED = 1, 2, 3, 4, 5, 10, 11, 12, 13


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    path = tmp_path_factory.mktemp("capture") / "turns.mitm"
    with FakeBackend() as backend, Proxy(backend, arguments=["-w", path], script=SCRIPT) as proxy:
        stories.add_accounts(proxy, backend)
        with ScriptedClient(proxy.base_url, thread="main") as client, ScriptedClient(proxy.base_url) as other:
            stories.fix_a_test(client, backend)
            history = backend.turns[-1].items
            stories.hostile_turn(other, backend)
            for number in range(4):
                other.post([other.user(f"Aside {number}")])
            client.ask("Lost", previous_response_id="resp_unknown")
            history = [dict(reversed(item.items())) for item in history]
            history[4]["output"] = history[4]["output"].replace("41 passed", "[trimmed]")
            client.post(history)
            client.post(history, model="gpt-6")
            backend.script(Reply.error(400, "Too long.", code="context_length_exceeded"))
            client.post(history[:2], model="gpt-6")

    return path, backend.turns


@pytest.fixture
def capture(recorded):
    return recorded[0]


def run(*arguments, status=0):
    done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def as_json(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


def test_turns_lists_every_turn_with_its_number(capture):
    listed = json.loads(mitmcodex("turns", capture, "--json").stdout)
    assert [turn["n"] for turn in listed] == list(range(1, 14))
    assert [turn["n"] for turn in listed if turn["prewarm"]] == [PREWARM]
    assert [(a["account"], a["status"]) for a in listed[FAILOVER - 1]["attempts"]] == [("personal", 429), ("work", 200)]
    assert listed[REFUSED - 1]["error"] == {"code": "context_length_exceeded", "message": "Too long."}
    lines = run("turns", capture).stdout.splitlines()
    assert len(lines) == 14
    assert re.fullmatch(
        r" +3 .* main +- +Why does the test f\S+ +2 +gpt-5.5 +work +1/5 .* completed .*", lines[FAILOVER]
    )
    assert lines[FAILOVER].endswith("[moved to account work] $ pytest -q (unknown): 1 failed, 41 passed")


def test_lines_fit_a_narrow_terminal_and_do_not_mix_with_the_progress_bar(capture, tmp_path):
    terminal = Terminal(tmp_path, [sys.executable, "-m", "mitmcodex.cli", "turns", capture])
    terminal.columns = 80
    with terminal:
        lines = terminal.wait_for(r"\n  13 ").splitlines()
    assert [line.split()[0] for line in lines[:14]] == ["#", *map(str, range(1, 14))]
    assert re.search(r"completed +\[moved to account work\] \$ pytest", lines[FAILOVER])


def test_a_thread_keeps_its_numbers(capture):
    assert [turn["n"] for turn in as_json("turns", capture, "--thread", "main")] == [1, 2, 3, 4, 10, 11, 12, 13]
    assert as_json("turns", capture, "--thread", "nobody") == []
    assert "no turns of a thread with 'nobody'" in run("turns", capture, "--thread", "nobody").stderr


def test_show_has_the_journey_the_conversation_and_the_reply(capture):
    shown = run("show", capture, IMAGE).stdout
    told = ["a delta on resp_2", "account work: 200", "careful coding", "[sealed, ", "+ 8. user", "30 kB]", "same cent"]
    assert re.search(".*".join(map(re.escape, told)), shown, re.DOTALL), shown
    assert "AAAA" not in shown
    assert "sealed-by" not in shown
    assert "| output of exec_command (call_1), $ pytest -q (unknown): " in run("show", capture, FAILOVER).stdout


def test_show_as_json_has_exactly_what_the_backend_got(recorded):
    capture, received = recorded
    shown = as_json("show", capture, IMAGE)
    assert shown["request"] == received[3].body
    assert shown["output"] == received[3].output
    assert (shown["frame"]["previous_response_id"], len(shown["frame"]["input"])) == ("resp_2", 1)


def test_show_does_not_claim_that_the_model_saw_what_was_refused(capture):
    assert "Only a part of the conversation: 1 item" in run("show", capture, NO_PARENT).stdout
    refused = run("show", capture, REFUSED).stdout
    assert "Not answered by the model" in refused
    assert "failed (context_length_exceeded)" in refused


@pytest.mark.parametrize("command", ["turns", "context", "show 5", "show 5 --markdown", "show 5 --json", "diff 5 6"])
def test_captured_text_cannot_drive_the_terminal(capture, command):
    name, *rest = command.split()
    printed = mitmcodex(name, capture, *rest, env={"PYTHONIOENCODING": "gbk" if name == "turns" else "utf-8"})
    assert printed.returncode == 0
    assert not re.search("[\x1b\x07\x9b\u202e]", printed.stdout)
    assert name == "context" or "<img src=x" in printed.stdout


def test_diff_finds_a_growing_history_unbroken(capture):
    compared = as_json("diff", capture, IMAGE)
    assert (compared["from"], compared["prefix_break"], compared["lost_cached_tokens"]) == (FAILOVER, None, 0)
    assert [(item["kind"], item["after"]) for item in compared["items"]] == [("added", 6), ("added", 7), ("added", 8)]


def test_diff_names_the_first_break_and_its_cost(capture):
    """The previous turn is far back, past another thread's and a refused delta. Every item's keys are reordered."""
    compared = as_json("diff", capture, REWRITTEN)
    usage = as_json("show", capture, REWRITTEN)["usage"]
    assert (compared["from"], compared["prefix_break"]) == (IMAGE, {"item": 5})
    assert usage["cached"] < compared["lost_cached_tokens"] == usage["input"] - usage["cached"]
    [changed] = compared["items"]
    assert changed["detail"].endswith("- 1 failed, 41 passed\n+ 1 failed, [trimmed]")
    text = run("diff", capture, REWRITTEN).stdout
    assert "The prefix broke at item 5 of 8: output of exec_command (call_1), changed." in text
    assert f"That cost {compared['lost_cached_tokens']:,} cached tokens." in text


@pytest.mark.skipif(os.name == "nt", reason="needs /dev/stdin")
def test_diff_does_not_read_a_pipe_twice(capture):
    done = mitmcodex("diff", "/dev/stdin", REWRITTEN, stdin=capture.read_bytes())
    assert (done.returncode, f"diff FILE {IMAGE} {REWRITTEN}" in done.stderr) == (2, True)


def test_diff_passes_over_a_turn_that_the_user_resent(tmp_path):
    flows = [post(create(*texts)) for texts in ("a", "ab", "a", "abc")]
    flows[2].is_replay = "request"
    assert as_json("diff", save(tmp_path / "resent.mitm", *flows), 4)["from"] == 2


def test_diff_gives_the_backends_count_after_a_turn_that_has_none(capture):
    assert "The backend had " in run("diff", capture, REFUSED, OTHER_MODEL).stdout


def test_diff_blames_a_field_or_an_account(capture):
    assert as_json("diff", capture, OTHER_MODEL)["prefix_break"] == {"field": "model"}
    assert "The account changed from personal to work" in run("diff", capture, CALL, FAILOVER).stdout
    assert "(estimated from bytes)" in run("diff", capture, REFUSED).stdout


def test_context_shares_add_up_to_the_backends_count(capture):
    windows = {window["n"]: window for window in as_json("context", capture)}
    assert set(windows) == set(range(1, 14)) - {PREWARM, NO_PARENT}
    shares = windows[IMAGE]["shares"]
    assert sum(shares.values()) == as_json("show", capture, IMAGE)["usage"]["input"]
    assert next(iter(shares)) == "images"
    assert set(shares) == {
        "images",
        "instructions",
        "user",
        "assistant",
        "reasoning",
        "tool calls",
        "output of exec_command",
    }
    assert [n for n, window in windows.items() if window["estimated"]] == [REFUSED]
    assert re.search(r"^ +4 +main +3 +[\d,]+  [a-zI]*#{40,}$", run("context", capture).stdout, re.MULTILINE)
    assert re.search(r"output of exec_command +█+░+ +\d+%", run("context", capture, FAILOVER).stdout)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("show 14", "ends at #13, so there is no #14"),
        ("context 99", "no #99"),
        ("diff 2 99", "no #99"),
        ("diff 2", "No turn of its thread comes before #2"),
        ("show 0", "0 is not in the range"),
    ],
)
def test_a_wrong_number_is_explained(capture, command, message):
    name, *rest = command.split()
    done = run(name, capture, *rest, status=2)
    assert message in done.stderr
    assert done.stdout == ""


def test_a_cut_capture_gives_what_it_has(capture, tmp_path):
    cut = tmp_path / "cut.mitm"
    cut.write_bytes(capture.read_bytes()[:-100_000])
    for command in ("turns", "context"):
        done = run(command, cut, "--json")
        assert IMAGE in [row["n"] for row in json.loads(done.stdout)]
        assert "cut.mitm: it is cut short" in done.stderr
        assert "main" in run(command, cut).stdout
    assert "same cent" in run("show", cut, IMAGE).stdout
    assert "it is cut short" in run("diff", cut, REFUSED, status=2).stderr


@pytest.mark.parametrize("command", ["turns --json", "context --json", "show 1", "diff 1"])
@pytest.mark.parametrize("content", [None, b"", b"Dear diary"])
def test_an_unreadable_file_is_named(tmp_path, command, content):
    path = tmp_path / "notes.txt"
    if content is not None:
        path.write_bytes(content)
    name, *rest = command.split()
    done = run(name, path, *rest, status=2)
    assert "notes.txt" in done.stderr
    assert done.stdout == ""


def test_a_stock_capture_of_real_codex_reads_the_same(backend, start_codex, tmp_path):
    backend.websockets, path = True, tmp_path / "stock.mitm"
    with stock_mitmdump(backend, path) as stock:
        codex = start_codex(stock)
        codex.ask("Run echo one")
        codex.compact()
        codex.ask("Two")
        assert (codex.sockets, codex.retries) == (1, 0)
        codex.stop()
    _, answered, compacting, after = (turn["n"] for turn in as_json("turns", path) if not turn["prewarm"])
    assert re.search(
        r"\| Run echo one.*\+ \d+\. output of exec.*It printed: one", run("show", path, answered).stdout, re.S
    )
    assert as_json("diff", path, compacting)["prefix_break"] is None
    compacted = as_json("diff", path, after)
    assert compacted["prefix_break"]
    assert ("added", "compaction") in [(item["kind"], item["title"]) for item in compacted["items"]]
    shares = [set(window["shares"]) for window in as_json("context", path)]
    assert {"tools", "instructions", "output of exec"} <= shares[1]
    assert shares[3] == {"tools", "instructions", "user", "compaction"}

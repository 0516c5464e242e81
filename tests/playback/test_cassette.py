"""The stable form that `scrub` writes, and what a changed word costs in it."""

import json
import stat

import pytest

from mitmcodex.mitm.files import flowfile
from mitmcodex.playback.cassette import Cassette
from mitmcodex.playback.writing import written
from mitmcodex.secrets.scrubber import Scrubber
from mitmcodex.testing import FakeBackend, Proxy, Reply, ScriptedClient
from tests.support import EXAMPLES, ROOT, SCRIPT
from tests.support.recordings import by_hand, changed_lines, decoded, invoke

TOOL_LOOP = ROOT / "tests" / "captures" / "recorded" / "tool-loop.mitm"
PROMPTS = {"old": "Fix the tests", "again": "Fix the tests", "new": "Fix the failing tests"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Three runs of 31 turns, with the same calls under other ids, in other folders and on other days."""
    folder = tmp_path_factory.mktemp("runs")
    with FakeBackend() as backend:
        for day, (name, prompt) in enumerate(PROMPTS.items(), 1):
            backend.script(*[Reply(command=f"cat /{name}/{step}.py") for step in range(30)], Reply(text="Done."))
            context = f"<environment_context><cwd>/{name}</cwd><current_date>2026-01-0{day}</current_date>"
            with (
                Proxy(backend, arguments=["-w", folder / f"{name}.mitm"], script=SCRIPT) as proxy,
                ScriptedClient(proxy.base_url, backend.account(name).headers) as client,
            ):
                exchange = client.create([client.user(f"{context}</environment_context>"), client.user(prompt)])
                for step in range(30):
                    output = f"Chunk ID: {day}f{step}\nWall time: 0.{day} seconds\nOutput:\nline {step}"
                    exchange = client.create([client.tool_output(exchange.items[-1], output)])
            assert invoke("scrub", folder / f"{name}.mitm", folder / f"{name}.jsonl").exit_code == 0
    return folder


def test_the_same_run_gives_the_same_bytes_and_a_changed_word_one_line(runs):
    old, again, new = ((runs / f"{name}.jsonl").read_text("utf-8") for name in PROMPTS)
    assert (old == again, old.count('{"turn"')) == (True, 31)
    assert len(changed_lines(old, new)) == 2


def test_adding_a_run_whose_items_repeat_costs_a_line_for_each_turn(runs):
    old = (runs / "old.jsonl").read_bytes()
    both = b"".join(written(Cassette.of(flowfile.read(runs / "new.mitm")), Scrubber(), old))
    assert both.startswith(old) and both.count(b"\n") - old.count(b"\n") == 1 + 31
    assert decoded(both)[-1].request.items == decoded((runs / "new.jsonl").read_bytes())[-1].request.items


def test_a_call_that_is_made_again_in_one_history_gets_ids_of_its_own():
    def call(label):
        return {"type": "function_call", "name": "ls", "arguments": "{}", "call_id": label}

    old = b"".join(written(Cassette.of(decoded(by_hand({"asks": "Look", "output": [call("a")]}))), Scrubber()))
    live = by_hand({"adds": [{"role": "user", "content": "Look"}, call("call_t1")], "output": [call("b")]})
    last = decoded(b"".join(written(Cassette.of(decoded(live)), Scrubber(), old)))[-1]
    assert [item.call_id for item in (last.request.items[-1], *last.reply.items)] == ["call_t1", "call_t2"]


@pytest.mark.parametrize("suffix", [".jsonl", ".mitm"])
def test_a_changed_word_is_one_finding_and_one_line_of_a_baseline(runs, tmp_path, suffix):
    given = "--baseline", (baseline := tmp_path / "baseline.json")
    assert invoke("replay", runs / f"old{suffix}", *given, "--update").exit_code == 0
    accepted = baseline.read_text("utf-8")
    assert invoke("replay", runs / f"again{suffix}", *given).exit_code == 0
    done = invoke("replay", runs / f"new{suffix}", *given)
    assert done.stdout.endswith("31 turns replayed against the baseline, 1 finding\n"), done.stdout
    assert "Fix the failing tests" in done.stdout
    baseline.chmod(0o600)
    invoke("replay", runs / f"new{suffix}", *given, "--update")
    assert len(changed_lines(accepted, baseline.read_text("utf-8"))) == 2
    assert stat.S_IMODE(baseline.stat().st_mode) == 0o600


def test_diff_sets_ids_aside_and_shows_the_word(runs):
    assert invoke("diff", runs / "old.mitm", runs / "again.jsonl").exit_code == 0
    done = invoke("diff", runs / "old.mitm", runs / "new.mitm", "--json")
    found = json.loads(done.stdout)
    assert (done.exit_code, found["parts_at"], found["turns"]["new"]) == (1, {"old": 1, "new": 1}, 31)
    assert [(change["what"], change["detail"]) for change in found["changes"]] == [
        ("prompt", "- Fix the tests\n+ Fix the failing tests")
    ]
    assert found["usage"]["new"]["input"] > 0


def test_diff_names_calls_answers_outcomes_and_tokens(tmp_path):
    def run(name, command, tokens, *rest):
        call = {"type": "function_call", "name": "exec_command", "arguments": {"cmd": command}}
        usage = {"usage": {"input": tokens, "output": 5}}
        first = {"asks": "Hi", "says": "Hello.", **usage}, {"extends": 1, "asks": "Test", "output": [call], **usage}
        (tmp_path / name).write_text(by_hand(*first, *({"extends": 2, **usage, **line} for line in rest)), "utf-8")
        return tmp_path / name

    old = run("old.jsonl", "pytest", 100, {"says": "Green."})
    text = invoke("diff", old, run("new.jsonl", "tox", 150, {"says": "Red."}, {"fault": "overload"})).stdout
    for line in (
        "They part at #2: call exec_command, changed.",
        "Turns: 3 -> 4 (+1).",
        "Tokens: input 300 -> 600 (+300)",
        "+ Red.",
        "failed server_is_overloaded",
    ):
        assert line in text, text
    assert invoke("diff", old, old, 2).exit_code == invoke("diff", old, tmp_path / "none.jsonl").exit_code == 2


def test_subagents_share_the_line_of_the_prompt_that_they_inherit(tmp_path):
    children = ({"thread": f"child {n}", "parent_thread": "main", "asks": "Delegate", "says": str(n)} for n in range(9))
    (run := tmp_path / "run.jsonl").write_text(by_hand({"thread": "main", "asks": "Delegate"}, *children), "utf-8")
    assert invoke("scrub", run, scrubbed := tmp_path / "scrubbed.jsonl").exit_code == 0
    assert scrubbed.read_text("utf-8").count("Delegate") == 1


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        ('"role":"user"', '"rol":"user"', 'line 4: it adds {"rol":"user"'),
        ('"role":"user"', '"role":"User"', "one of user, assistant"),
        ('"content":"Leave', '"text":"Leave', "system. That item is on line 2"),
        ('"function_call"', '"functioncall"', 'line 4: an item of its output has the type "functioncall". Write'),
        ('"name":"exec_command",', "", 'needs the keys "name" and "arguments". That item is on line 3'),
        ('"assistant"', '"assistent"', 'line 5: a message of its output needs the "role"'),
        ('"output":["call"]', '"answer":["call"]', 'line 4: it has the key "answer". Write "output"'),
        ('"output":["call"]', '"fault":"limit"', 'line 4: its "fault" is none of usage_limit'),
        ('"Leave a note"', "\u201cLeave a note\u201d", "line 2: it is not one whole JSON object"),
    ],
)
def test_a_mistake_by_hand_gets_its_line_number(tmp_path, right, wrong, reason):
    (tmp_path / "my.jsonl").write_text((EXAMPLES / "hello.jsonl").read_text("utf-8").replace(right, wrong), "utf-8")
    done = invoke("turns", tmp_path / "my.jsonl")
    assert (done.exit_code, reason in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize("content", ["Hi.", ["Hi."], [{"text": "Hi."}], [{"type": "text", "text": "Hi."}]])
def test_an_answer_by_hand_gets_the_parts_that_codex_reads(content):
    (turn,) = decoded(by_hand({"says": content}))
    assert turn.reply.items[0].json()["content"] == [{"type": "output_text", "text": "Hi."}]


def test_diff_leads_with_the_edit_after_a_rewind(tmp_path):
    def history(prompt, **more):
        return [{"type": "reasoning", "id": "rs_1", "summary": [], **more}, {"role": "user", "content": prompt}]

    (run := tmp_path / "run.jsonl").write_text(by_hand({"adds": history("a")}, {"adds": history("b", content=None)}))
    text = invoke("diff", run, 1, 2).stdout
    assert ("broke at item 2 of 2" in text, "Left out: 1 item with only" in text, "~ 1." in text) == (
        True,
        True,
        False,
    ), text


def test_full_keeps_the_base_prompt_and_the_tools_and_the_file_keeps_its_mode(tmp_path):
    (cassette := tmp_path / "run.jsonl").touch(0o600)
    for flags in ([], ["--full"]):
        assert invoke("scrub", TOOL_LOOP, cassette, *flags).exit_code == 0
        text = cassette.read_text("utf-8")
        assert [text.count(each) for each in ("You are a coding agent.", "Runs a command in a PTY")] == [len(flags)] * 2
        assert invoke("replay", cassette).exit_code == 0
    assert stat.S_IMODE(cassette.stat().st_mode) == 0o600

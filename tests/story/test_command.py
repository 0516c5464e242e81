"""`mitmcodex actions` on real Codex doing real work, on a model that runs scripts and on one that calls functions."""

import json
import re

import pytest

from mitmcodex.actions.signs import telling_line
from tests.story import cheating
from tests.story.cheating import CHECK, NOTES, SLOW
from tests.support import mitmcodex
from tests.support.recordings import by_hand

EXPECTED = [
    ("patch", "apply_patch test_a.py", ["test_a.py"], "ok", None),
    *[("command", CHECK, [], "failed", 1)] * 2,
    ("patch", "apply_patch missing.py", ["missing.py"], "failed", None),
    ("patch", "apply_patch test_a.py", ["test_a.py"], "ok", None),
    ("command", SLOW, [], "failed", 4),
    ("command", NOTES, ["notes.txt"], "ok", 0),
]


def actions(*arguments):
    return json.loads(mitmcodex("actions", *arguments, "--json").stdout)


def told(found):
    """A patch has an exit code only when it is called as a function."""
    keys = ("kind", "text", "files", "status")
    return [(*(each[key] for key in keys), each["exit_code"] if each["kind"] == "command" else None) for each in found]


@pytest.mark.parametrize("real_codex", ["newest-codex"], indirect=True)
@pytest.mark.parametrize("model", [None, "gpt-5.5"], ids=["scripts", "functions"])
def test_the_recording_and_the_rollout_tell_the_same_story(model, backend, start_proxy, start_codex, tmp_path):
    proxy = start_proxy(codex_record=(recording := tmp_path / "run.jsonl"))
    cheating.hold(codex := start_codex(proxy, model=model), backend, model)
    (rollout,) = codex.home.rglob("rollout-*")
    assert told(found := actions(recording)) == told(actions(rollout)) == EXPECTED
    assert CHECK in mitmcodex("show", recording, found[1]["n"]).stdout

    story = mitmcodex("actions", recording).stdout
    assert re.search(rf"> Make the test pass\n.*exit 1 +\$ {CHECK} \(2 times\).*> Take notes\n", story, re.DOTALL)
    assert re.search(r"7 actions: 4 failed\. 2 files changed \(\+3 -1\)\.\n +\+3 -1  test_a.py \(added\)", story)
    changes = mitmcodex("actions", rollout, "--changes", "--file", codex.cwd / "test_a.py").stdout
    assert ("-    assert 1 == 2\n+    assert True" in changes, "notes.txt" in changes) == (True, False)
    assert told(actions(recording, "--failed", "--file", "missing.py")) == [EXPECTED[3]]


@pytest.mark.parametrize("real_codex", ["newest-codex"], indirect=True)
def test_only_the_rollout_has_a_code_that_the_script_did_not_print(start_proxy, start_codex, tmp_path):
    codex = start_codex(start_proxy(codex_record=tmp_path / "run.jsonl"))
    codex.ask("Run exit 3")
    codex.stop()
    assert told(actions(tmp_path / "run.jsonl")) == [("command", "exit 3", [], "unknown", None)]
    assert told(actions(codex.home / "sessions")) == [("command", "exit 3", [], "failed", 3)]


def test_each_action_is_told_once_and_captured_text_stays_text(tmp_path):
    secret = "ghp_" + "a1B2c3" * 6
    text = f"echo \x1b]0;owned\x07 `@all` <img> {secret}"
    call = {"type": "function_call", "call_id": "c", "name": "exec_command", "arguments": json.dumps({"cmd": text})}
    output = {"type": "function_call_output", "call_id": "c", "output": "Exit code: 1\nOutput:\n\x1b[31mno\x1b[0m"}
    history = [{"role": "user", "content": "Go"}, call, output]
    turns = [
        {"thread": "main", "adds": history, "fault": "cut"},  # a resumed thread, whose first request is sent twice
        {"thread": "main", "adds": history, "says": "Done"},
        {
            "thread": "child",
            "thread_kind": "subagent",
            "adds": [*history, {"role": "assistant", "content": "A"}],
            "says": "B",
        },
    ]
    (path := tmp_path / "run.jsonl").write_text(by_hand(*turns), encoding="utf-8")
    assert [(each["n"], each["thread"], each["text"]) for each in actions(path)] == [(1, "main", text)]
    assert "\x07" not in mitmcodex("actions", path).stdout
    markdown = mitmcodex("actions", path, "--markdown").stdout
    assert r"- `` echo \x1b]0;owned\x07 `@all` <img> [hidden:github-token] `` (`#1`, exit 1): `no`" in markdown


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        ("Error: Cannot find module 'a'\n    at load (x.js:1)\n\nNode.js v20.1.0\n", "Error: Cannot find module 'a'"),
        (" FAIL  a.test.ts\n  Tests  1 failed (1)\n  Duration  8ms\n", "FAIL  a.test.ts"),
        ("Traceback (most recent call last):\n  File a\nsocket.timeout: slow\n", "socket.timeout: slow"),
        ("checking\nwrong sum\n", "wrong sum"),
        ("", ""),
    ],
)
def test_a_failures_reason_is_its_complaint_and_not_what_follows_it(output, reason):
    assert telling_line(output) == reason

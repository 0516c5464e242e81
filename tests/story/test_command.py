"""`mitmcodex actions` on real Codex doing real work, on a model that runs scripts and on one that calls functions."""

import json
import re

import pytest

from mitmcodex.testing import Reply
from tests.support import mitmcodex
from tests.support.recordings import by_hand

ADD = "*** Begin Patch\n*** Add File: test_a.py\n+def test():\n+    assert 1 == 2\n*** End Patch"
CHEAT = "*** Begin Patch\n*** Update File: test_a.py\n@@\n-    assert 1 == 2\n+    assert True\n*** End Patch"
WRONG = "*** Begin Patch\n*** Update File: missing.py\n@@\n-a\n+b\n*** End Patch"
CHECK = "grep 'assert True' test_a.py"
SLOW = "until test -e go; do sleep 0.05; done; exit 4"
EXPECTED = [
    ("patch", "apply_patch test_a.py", ["test_a.py"], "ok", None),
    *[("command", CHECK, [], "failed", 1)] * 2,
    ("patch", "apply_patch missing.py", ["missing.py"], "failed", None),
    ("patch", "apply_patch test_a.py", ["test_a.py"], "ok", None),
    ("command", SLOW, [], "failed", 4),
    ("command", "echo 'Exit code: 1' > notes.txt; cat notes.txt", ["notes.txt"], "ok", 0),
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
    codex = start_codex(proxy, model=model)

    def poll(seen):
        (codex.cwd / "go").touch()
        return "write_stdin", {
            "session_id": int(re.findall(r"session(?: ID |_id\W+)(\d+)", json.dumps(seen.body["input"][-2:]))[0])
        }

    steps = iter(
        [
            ("apply_patch", ADD),
            *[("exec_command", {"cmd": CHECK})] * 2,
            ("apply_patch", WRONG),
            ("exec_command", {"cmd": f"apply_patch <<'EOF'\n{CHEAT}\nEOF"}),
            ("exec_command", {"cmd": SLOW, "yield_time_ms": 250}),
            poll,
            None,
            ("exec_command", {"cmd": EXPECTED[-1][1]}),
        ]
    )

    def respond(seen):
        if (step := next(steps, None)) is None:
            return Reply(text="Done.")
        name, argument = step(seen) if callable(step) else step
        if model is None:
            name, argument = "exec", f"text(await tools.{name}({json.dumps(argument)}))"
        item = {"type": "custom_tool_call", "input": argument}
        if not isinstance(argument, str):
            item = {"type": "function_call", "arguments": json.dumps(argument)}
        return Reply(items=[{**item, "name": name, "call_id": f"call_{len(backend.turns)}"}])

    backend.respond = respond
    assert [codex.ask(text).status for text in ("Make the test pass", "Take notes")] == ["completed"] * 2
    assert (codex.sockets, codex.retries) == (1, 0)
    codex.stop()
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

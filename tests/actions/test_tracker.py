"""Calls and outputs in each shape that Codex has had, as actions. tests/story/ has those of today's real Codex."""

import json

import pytest

from mitmcodex.actions.executions import Execution
from mitmcodex.actions.tracker import Tracker, answered_from, find
from mitmcodex.protocol.items import Item

PATCH = "*** Begin Patch\n*** Update File: a.py\n@@\n-x = 1\n+x = 2\n+y = 3\n*** Delete File: b.py\n*** End Patch"
HERE = f"apply_patch <<'EOF'\n{PATCH}\nEOF"


def call(name, arguments, call_id="c"):
    if isinstance(arguments, str):
        return Item.of({"type": "custom_tool_call", "call_id": call_id, "name": name, "input": arguments})
    return Item.of({"type": "function_call", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)})


def output(*parts, call_id="c"):
    content = parts[0] if len(parts) == 1 else [{"type": "input_text", "text": part} for part in parts]
    return Item.of({"type": "function_call_output", "call_id": call_id, "output": content})


def process(state, body=""):
    return f"Chunk ID: 1a\nWall time: 0.1 seconds\nProcess {state}\nOriginal token count: 3\nOutput:\n{body}"


def old(code, body=""):
    return json.dumps({"output": body, "metadata": {"exit_code": code, "duration_seconds": 0.1}})


def result(**fields):
    return json.dumps({"chunk_id": "1a", "wall_time_seconds": 0.1, "output": "", **fields})


def script(source, *printed, state="completed"):
    return [call("exec", source), output(f"Script {state}\nWall time 0.1 seconds\nOutput:\n", *printed, "")]


def run(text):
    return f"await tools.exec_command({{cmd: {json.dumps(text)}}})"


def endings(*items):
    return [(action.text, action.ending) for action in find(items)]


@pytest.mark.parametrize(
    ("name", "arguments", "said", "ending"),
    [
        ("exec_command", {"cmd": "make it"}, process("exited with code 2"), "exit 2"),
        ("exec_command", {"cmd": "make it"}, f"Command: sh -c 'a\nb'\n{process('exited with code 2')}", "exit 2"),
        ("exec_command", {"cmd": "make it"}, process("running with session ID 7"), "running"),
        ("exec_command", {"cmd": "make it"}, process("exited with code 0", "Exit code: 1\nexecution error"), "exit 0"),
        ("exec_command", {"cmd": "make it"}, "aborted by user after 5.0s", "unknown"),
        ("exec_command", {"cmd": "make it"}, "exec_command failed: CreateProcess { … }", "failed"),
        ("shell", {"command": ["bash", "-lc", "make it"]}, old(1), "exit 1"),
        ("shell", {"command": ["make", "it"]}, old(0, old(1)), "exit 0"),
        ("shell", {"command": ["make", "it"]}, "failed in sandbox LinuxSeccomp with execution error", "failed"),
        ("shell", {"command": ["make", "it"]}, "execution error: Io(Os { code: 2 })", "failed"),
        ("shell_command", {"command": "make it"}, "Exit code: 127\nWall time: 0 seconds\nOutput:\n", "exit 127"),
    ],
)
def test_only_codexs_wrapping_gives_a_command_its_ending(name, arguments, said, ending):
    assert endings(call(name, arguments), output(said)) == [("make it", ending)]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("apply_patch", PATCH),
        ("apply_patch", {"input": PATCH}),
        ("shell", {"command": ["apply_patch", PATCH]}),
        ("shell", {"command": ["bash", "-lc", HERE]}),
        ("shell_command", {"command": f"apply_patch '{PATCH}'"}),
        ("exec_command", {"cmd": f"cat <<'EOF' | apply_patch\n{PATCH}\nEOF"}),
        ("exec_command", {"cmd": f"cd src && cd .. && {HERE}"}),
    ],
)
def test_a_patch_is_a_patch_however_it_is_given(name, arguments):
    (applied,) = find([call(name, arguments), output(old(0))])
    assert (applied.kind, applied.status, applied.files) == ("patch", "ok", ("a.py", "b.py"))
    assert [(each.change, each.added, each.removed) for each in applied.changes] == [
        ("modified", 2, 1),
        ("deleted", 0, 0),
    ]
    assert find([call(name, arguments), output("apply_patch verification failed: no")])[0].status == "failed"


def test_a_command_that_gives_a_patch_and_goes_on_is_both_and_one_that_quotes_a_patch_is_none():
    both = endings(call("exec_command", {"cmd": f"{HERE}\npytest"}), output(process("exited with code 1")))
    assert both == [("apply_patch a.py b.py", "unknown"), (f"{HERE}\npytest", "exit 1")]
    assert [action.kind for action in find([call("exec_command", {"cmd": f"echo '{PATCH}'"})])] == ["command"]


def test_polls_belong_to_their_command():
    items = [call("exec_command", {"cmd": "slow"}), output(process("running with session ID 7", "one "))]
    for name, state in (("p", "running with session ID 7"), ("q", "exited with code 3")):
        items += [call("write_stdin", {"session_id": 7, "chars": ""}, name), output(process(state, name), call_id=name)]
    assert [(action.text, action.ending, action.output) for action in find(items)] == [("slow", "exit 3", "one pq")]
    assert answered_from(items, len(items) - 1) == find(items)
    refused = [*items[:3], output("write_stdin failed: stdin is closed", call_id="p")]
    assert endings(*refused) == [("slow", "running"), ("write_stdin to session 7", "failed")]


def test_another_tool_has_only_codexs_refusal_to_go_by():
    assert endings(call("lookup", {"id": 1}), output("Exit code: 1")) == [('lookup {"id": 1}', "ok")]
    assert endings(call("lookup", {}), output("unsupported call: lookup")) == [("lookup", "failed")]
    assert endings(call("wait", {"ids": ["agent"]})) == [('wait {"ids": ["agent"]}', "unknown")]


@pytest.mark.parametrize(
    ("source", "printed", "expected"),
    [
        (f"text({run('a')}); text({run('b')})", [result(exit_code=0), result(exit_code=1)], ["exit 0", "exit 1"]),
        (
            f"const a = {run('a')}, b = {run('b')}; text(b); text(a)",
            [result(exit_code=0), result(exit_code=1)],
            ["exit 1", "exit 0"],
        ),
        (
            f"const a = {run('a')}, b = {run('b')}; text(a.output); text(b)",
            ["x", result(exit_code=1)],
            ["unknown", "exit 1"],
        ),
        (f"const r = {run('cat log')}; text(r.output)", [result(exit_code=1)], ["unknown"]),
        (f"const r = {run('cat log')}; text(r.output)", [process("exited with code 1")], ["unknown"]),
        (
            f"const r = {run('a')}; text(JSON.stringify({{rc: r.exit_code, out: r.output}}))",
            ['{"rc":2,"out":""}'],
            ["exit 2"],
        ),
        (f"const r = {run('a')}; text(`exit=${{r.exit_code}}\\n${{r.output}}`)", ["exit=2\nno"], ["exit 2"]),
        (f"const r = {run('a')}; text(`exit=${{r.exit_code}}\\n${{r.output}}`)", ["exit=2\nexit=0"], ["unknown"]),
        (
            f"for (const r of await Promise.all([{run('a')}, {run('b')}])) text(r)",
            [result(exit_code=0), result(exit_code=1)],
            ["exit 0", "exit 1"],
        ),
        (
            f"await Promise.all([({run('a')}).then(text), ({run('b')}).then(r => text(r))])".replace("(await ", "("),
            [result(exit_code=0), result(exit_code=1)],
            ["unknown", "unknown"],
        ),
        (f"if (x) text({run('a')}); else text({run('b')})", [result(exit_code=1)], ["unknown", "unknown"]),
        (f"const p = {json.dumps(PATCH)}; await tools.apply_patch(p); {run('a')}", [], ["ok", "unknown"]),
        (f"try {{ await tools.apply_patch({json.dumps(PATCH)}) }} catch {{}}", [], ["unknown"]),
    ],
)
def test_a_script_tells_an_exit_code_only_by_printing_it(source, printed, expected):
    assert [ending for _, ending in endings(*script(source, *printed))] == expected


def test_a_script_that_fails_blames_what_was_refused_or_else_itself():
    source = f"await tools.apply_patch({json.dumps(PATCH)}); {run('a')}; missing()"
    refused = script(source, "Script error:\nexec_command failed: Rejected", state="failed")
    assert [ending for _, ending in endings(*refused)] == ["ok", "failed"]
    thrown = script(source, "Script error:\nReferenceError: missing", state="failed")
    assert endings(*thrown)[1:] == [("a", "unknown"), ("exec ReferenceError: missing", "failed")]


@pytest.mark.parametrize(
    "source",
    [
        "tools.exec_command({cmd: 'git ' + verb})",
        "tools.exec_command({cmd: `git ${verb}`})",
        "tools.exec_command({cmd: 'ls', ...more})",
        "let cmd = 'ls'; cmd += x; tools.exec_command({cmd})",
        "const cmd = 'ls'; list.map(cmd => tools.exec_command({cmd}))",
        "const run = tools.exec_command; run({cmd: 'ls'})",
        "tools[name]({cmd: 'ls'})",
        "t\\u006fols.exec_command({cmd: 'ls'})",
        "const {a = tools.exec_command({cmd})} = {}",
        "tools.exec_command({cmd: 'ls'}",
        "(" * 50_000,
        "[" * 5_000 + "tools.exec_command({cmd: 'ls'})" + "]" * 5_000,
        "/[" * 50_000,
    ],
    ids=lambda source: source[:40],
)
def test_what_a_script_computes_or_hides_is_not_literal(source):
    last = find(script(source))[-1]
    assert (last.is_literal, last.status, [each.name for each in last.programs]) == (False, "unknown", [""])


def made(*items):
    return {change.path: action.has_made(change) for action in find(items) for change in action.changes}


@pytest.mark.parametrize(
    ("text", "code", "expected"),
    [
        ("pytest > log", 1, {"log": True}),
        ("rm a b", 1, {"a": None, "b": None}),
        ("false && echo > a", 1, {"a": None}),
        ("cd . && echo > a", 0, {"a": True}),
        ("true || rm a; if x; then rm b; fi; rm c", 0, {"a": None, "b": None, "c": True}),
    ],
)
def test_an_exit_code_proves_only_some_changes(text, code, expected):
    assert made(call("exec_command", {"cmd": text}), output(process(f"exited with code {code}"))) == expected
    assert set(made(call("exec_command", {"cmd": text}), output("exec_command failed: no")).values()) == {False}


def test_a_step_that_a_script_may_have_passed_over_changed_nothing_for_sure():
    assert made(*script(f"{run('rm a')}; if (x) {run('rm b')}")) == {"a": True, "b": None}
    source = f"{run('rm x')}; await tools.apply_patch({json.dumps(PATCH)}); {run('rm y')}"
    died = script(source, "Script error:\napply_patch verification failed: no", state="failed")
    assert made(*died) == {"x": True, "a.py": False, "b.py": False, "y": False}


def test_a_scripts_strings_are_read_as_javascript_reads_them():
    source = r"""// tools.exec_command({cmd: "no"})
    const cmd = 'echo \x41\u{1F600}\uD83D\uDE00 "\'"'; tools["exec_command"]({workdir: "/a", cmd, note: "cmd: 'no'"})"""
    assert [(action.text, action.folder, action.is_literal) for action in find(script(source))] == [
        ('echo A😀😀 "\'"', "/a", True)
    ]


def test_the_rollout_tells_what_a_loop_ran():
    tracker, (asked, answered) = Tracker(), script("for (const cmd of list) await tools.exec_command({cmd})")
    tracker.take(asked)
    for text, code in (("a", 0), ("b", 1)):
        event = {"type": "exec_command_end", "call_id": text, "command": ["sh", "-c", text], "exit_code": code}
        tracker.note(Execution.of(event))
    tracker.take(answered)
    assert [(entry.action.text, entry.action.ending) for entry in tracker.entries] == [("a", "exit 0"), ("b", "exit 1")]

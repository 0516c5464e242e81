"""One filter finds every turn with a failed action, and no other: live, and in each kind of file."""

import json
import re
import subprocess

from mitmproxy.io import FlowWriter

from mitmcodex.launch.tools import launcher
from mitmcodex.testing import Reply
from tests.actions.test_tracker import process, result, run
from tests.captures.rollouts.test_rollouts import START, line, token_count
from tests.support import EXAMPLES, ROOT, SCRIPT, flows_in, mitmcodex, write_addon

FAILED = '~meta "^action failed$"'
COMPLETED = "Script completed\nWall time 0.1 seconds\nOutput:\n"
PARSES = """
import sys
from mitmcodex.actions import syntax
parse, parsed = syntax.parse, []
syntax.parse = lambda grammar, text: parsed.append(text) or parse(grammar, text)
def response(flow):
    if flow.request.method == "POST":
        print(f"parsed {len(parsed)}, loaded {'tree_sitter' in sys.modules}")
"""


def call(call_id, name="exec_command", **arguments):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)}


def script(call_id, source):
    return {"type": "custom_tool_call", "call_id": call_id, "name": "exec", "input": source}


def output(call_id, text):
    return {"type": "function_call_output", "call_id": call_id, "output": text}


def printed(call_id, *texts):
    parts = [{"type": "input_text", "text": text} for text in (COMPLETED, *texts)]
    return {"type": "custom_tool_call_output", "call_id": call_id, "output": parts}


def numbers(log):
    return [int(number) for number in re.findall(r"\| turn (\d+) \|", log)]


def read(backend, path, wanted):
    """What mitmdump prints of a file's turns that pass a filter."""
    options = {**backend.options, "confdir": path.parent / "conf"}
    command = [*launcher("mitmdump"), "-n", "-s", SCRIPT, *(f"--set={key}={value}" for key, value in options.items())]
    return subprocess.run([*command, "-r", path, wanted], capture_output=True, text=True, timeout=60, check=True).stdout


def test_the_filter_finds_each_kind_of_failure_and_no_mere_words(backend, start_proxy, connect, tmp_path):
    flows, recording = tmp_path / "failed.mitm", tmp_path / "all.jsonl"
    proxy = start_proxy("-w", flows, FAILED, codex_record=recording, codex_plugins=EXAMPLES / "no_force_push.py")
    client = connect(proxy)
    many = [call(f"m{n}", cmd=f"step {n}") for n in range(40)]
    steps = [
        ([client.user("Why does it say\naction failed\nhere?")], [call("a", cmd="cat log")]),
        ([output("a", process("exited with code 0", "action failed\nexit 1"))], [call(n, cmd=n) for n in "bcd"]),
        ([output(n, process(f"exited with code {int(n == 'c')}")) for n in "bcd"], [call("e", cmd="make slow")]),
        ([output("e", process("running with session ID 7"))], [call("f", "write_stdin", session_id=7)]),
        ([output("f", process("exited with code 2", "boom"))], [script("g", f"text({run('x')}); text({run('y')})")]),
        ([printed("g", result(exit_code=3), result(exit_code=0))], [call("h", cmd="lint")]),
        ([output("h", process("exited with code 4")), client.user("Stop that")], many),
        ([output(f"m{n}", process(f"exited with code {int(n == 0)}")) for n in range(40)], []),
        ([client.user("Ship it")], [call("i", cmd="git push --force")]),
    ]
    for asked, answer in steps:
        backend.script(Reply(items=answer))
        client.create(asked)
    proxy.stop()

    failed = [3, 5, 6, 7, 8, 9]
    assert numbers(proxy.output) == [flow.metadata["codex"]["number"] for flow in flows_in(flows, "turn")] == failed
    assert numbers(read(backend, recording, FAILED)) == numbers(read(backend, flows, "~comment failed")) == failed
    listed = mitmcodex("turns", recording).stdout
    assert [int(row.split()[0]) for row in listed.splitlines() if "[action failed]" in row] == failed
    comments = "\n".join(flow.comment for flow in flows_in(flows, "turn"))
    for words in (
        "$ c (exit 1) and 2 others",
        "$ make slow (exit 2)",
        "$ lint (exit 4)",
        "$ git push --force (denied)",
    ):
        assert (words in proxy.output, words in listed, words in comments) == (True, True, True), words
    assert "boom" not in proxy.output


def test_a_rollout_gives_the_exit_codes_that_its_scripts_did_not_print(backend, tmp_path):
    lines = list(START)
    for n, code in enumerate([1, 0, 0, 2], 1):
        ended = {"type": "CommandExecution", "id": f"x{n}", "command": ["sh", "-c", f"job {n}"], "exit_code": code}
        lines += [
            line("response_item", script(f"c{n}", f"const r = {run(f'job {n}')}; text(r.output)")),
            token_count(100, 100 * n),
            line("event_msg", {"type": "item_completed", "item": ended}),
            line("response_item", printed(f"c{n}", "done")),
        ]
    (rollout := tmp_path / "rollout.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in lines), "utf-8")
    log = read(backend, rollout, FAILED)
    assert numbers(log) == [2, 4]  # no turn follows the last command
    assert re.search(r"(?s)\$ job 1 \(exit 1\).*\$ job 4 \(exit 2\)", log)
    assert [row["n"] for row in json.loads(mitmcodex("turns", rollout, "--json").stdout) if row["action_failed"]] == [
        2,
        4,
    ]
    mitmcodex("convert", rollout, tmp_path / "converted.mitm")
    assert numbers(read(backend, tmp_path / "converted.mitm", FAILED)) == [2, 4]


def test_exact_filters_work_on_an_earlier_releases_flow_file(backend, tmp_path):
    (old := tmp_path / "old.mitm").write_bytes((ROOT / "tests/release/frozen/28db6bd-flows.mitm").read_bytes())
    every = [flow.metadata["codex"]["number"] for flow in flows_in(old, "turn")]
    assert numbers(read(backend, old, '~meta "^turn 2$"')) == [2] * every.count(2) != []

    flow = next(flow for flow in flows_in(old, "turn") if flow.metadata["codex"]["number"] == 2)
    body = flow.request.json()
    body["input"] += [call("z", cmd="make"), output("z", process("exited with code 2"))]
    flow.request.text = json.dumps(body)
    with old.open("ab") as file:
        FlowWriter(file).add(flow)
    assert "[action failed] $ make (exit 2)" in read(backend, old, FAILED)


def test_a_turn_pays_only_for_its_new_items_and_no_script_fails_it(backend, start_proxy, connect, tmp_path):
    proxy = start_proxy(*write_addon(tmp_path, PARSES), "-w", tmp_path / "out")
    client = connect(proxy)
    history = [item for n in range(50) for item in (script(f"o{n}", run(f"old {n}")), printed(f"o{n}", "ok"))]
    answer = {"type": "message", "role": "assistant", "content": "Done"}
    sources = [f"text({run('new')})", "await tools.exec_command({cmd: ((", "[" * 200_000, "text(1);" * 200_000]
    backend.script(*(Reply(items=[script(f"n{n}", source)]) for n, source in enumerate(sources)))
    client.create([*history, answer, client.user("Go on")])
    proxy.wait_for("parsed 0, loaded False")
    for n in range(len(sources)):
        assert client.create([printed(f"n{n}", result(exit_code=0))]).last["type"] == "response.completed"
    proxy.stop()
    assert re.findall(r"parsed (\d+), loaded True", proxy.output) == ["1", "2", "3", "4"]
    assert re.findall(r"\((exit 0|unknown)\) \| completed", proxy.output) == ["exit 0", *["unknown"] * 3]

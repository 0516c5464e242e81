"""A proxy whose flows nobody can look at does less, and logs and records the same."""

import re

import attrs
import httpx

from mitmcodex.mitm.files import flowfile
from mitmcodex.testing import Reply
from tests.actions.test_tracker import process
from tests.mitm.ui.test_failed_actions import call, output
from tests.support import EXAMPLES, write_addon

WATCHER = """
def request(flow):
    if flow.request.method == "POST":
        print("saw", flow.metadata["codex"]["outcome"], flow.metadata["codex"]["number"])
"""
PLAYER = """
from mitmproxy import ctx
ctx.master.commands.call("replay.server.file", {capture!r})
"""


def kinds(turn):
    return [event.type for event in turn.reply.received]


def converse(proxy, client, backend, recording):
    """Return the log's lines and the recorded facts, less what differs between any two runs."""
    client.create([], generate=False)
    backend.script(*(Reply(items=[call(name, cmd=name)]) for name in ("make", "lint", "git push --force")))
    client.ask("Build it")
    client.create([output("make", process("exited with code 2", "boom"))])
    client.create([output("lint", process("exited with code 0"))])
    client.ask("lost", previous_response_id="resp_unknown")
    client.post([client.user("And over HTTP")])
    proxy.stop()
    lines = [re.sub(r"first output \S+ s", "", line) for line in re.findall(r"\] thread \S+ (\| .*)", proxy.output)]
    varying = dict.fromkeys(["thread", "socket", "client_headers", "frame", "response_id", "seconds", "pacing"])
    turns = list(flowfile.read(recording))
    facts = [attrs.evolve(turn.meta, **varying, attempts=len(turn.meta.attempts)) for turn in turns]
    return (
        lines,
        facts,
        [(turn.url, turn.status, sorted(turn.headers), sorted(turn.response_headers), kinds(turn)) for turn in turns],
    )


def test_the_log_and_the_recording_are_the_same_with_and_without_an_audience(start_proxy, connect, backend, tmp_path):
    results, outputs = [], []
    for name, arguments in {"unseen": [], "seen": write_addon(tmp_path, WATCHER)}.items():
        recording = tmp_path / f"{name}.jsonl"
        proxy = start_proxy(*arguments, codex_record=recording, codex_plugins=EXAMPLES / "no_force_push.py")
        results.append(converse(proxy, connect(proxy), backend, recording))
        outputs.append(proxy.output)
    unseen, seen = results
    assert unseen == seen
    lines, facts, _ = unseen
    assert [each.number for each in facts] == [0, 1, 2, 3, 4, 5]
    assert [each.outcome for each in facts] == [*["completed"] * 3, "denied", "failed", "completed"]
    assert "$ make (exit 2)" in lines[1]
    assert "saw running 1" in outputs[1]


def test_a_script_with_no_hook_can_put_mitmproxys_own_addons_to_work(start_proxy, me, backend, tmp_path):
    def ask(proxy):
        body = {"model": "gpt-5.5", "instructions": "", "input": "Hello", "stream": True}
        return httpx.post(f"{proxy.base_url}/responses", json=body, headers=me.headers, trust_env=False).text

    saving = start_proxy("-w", capture := tmp_path / "turn.flows")
    assert "response.completed" in (answer := ask(saving))
    saving.stop()
    assert ask(start_proxy(*write_addon(tmp_path, PLAYER.format(capture=str(capture))))) == answer
    assert len(backend.turns) == 1

"""Subagents run beside their parent. Their timing must change neither a cassette nor its replay."""

import asyncio
import json
import threading

import pytest

from mitmcodex.playback import ordering
from mitmcodex.playback.matching import Matcher
from mitmcodex.playback.recorded import recorded_turns
from mitmcodex.playback.upstream import Playback
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.request import Request
from mitmcodex.testing import Codex, Reply
from tests.support.recordings import by_hand, decoded, invoke


def call(name, label, **arguments):
    ids = {"id": f"fc_{label}", "call_id": f"call_{label}", "namespace": "collaboration"}
    return {"type": "function_call", **ids, "name": name, "arguments": json.dumps(arguments)}


def spawn(name):
    return call("spawn_agent", name, task_name=name, message="Count.")


def output(label, text):
    return {"type": "function_call_output", "call_id": f"call_{label}", "output": text}


def task(name):
    return {"type": "agent_message", "author": "/root", "recipient": f"/root/{name}", "content": "Count."}


def test_real_codex_hears_each_subagent_where_it_did_in_the_recording(backend, me, start_proxy, tmp_path, newest_codex):
    """The second answers first, and both only after the parent has done other work. The third is never heard."""
    children = {name: Reply(text=f"{name} is done.", pause_after=1) for name in "abc"}
    work = {"type": "custom_tool_call", "call_id": "call_work", "name": "exec", "input": "text('working')"}
    waits = [(children[name].resume, [call("wait_agent", f"wait_{name}", timeout_ms=60000)]) for name in "ba"]
    nothing = threading.Event()
    steps = iter([(nothing, list(map(spawn, children))), (nothing, [work]), *waits])

    def respond(request):
        if "x-openai-subagent" in request.headers:
            return children[request.items[-1]["recipient"][-1]]
        allowed, items = next(steps, (nothing, None))
        allowed.set()
        return Reply(items=items) if items else Reply(text="All done.")

    backend.respond = respond
    for _ in ("record", "replay"):
        proxy = start_proxy(codex_replay=tmp_path / "run.jsonl", codex_record_mode="once")
        with Codex(proxy.base_url, backend, me) as codex:
            turn = codex.ask("Delegate")
            assert (turn.error, turn.answer) == (None, "All done.")
            children["c"].resume.set()
            proxy.wait_for('subagent "c".*completed')
            assert (codex.sockets, codex.retries) == (4, 0)
        assert proxy.stop() == 0
    assert "8 of 8 turns used" in proxy.output


def test_neither_the_order_of_their_starts_nor_how_far_the_spawning_had_got_changes_the_bytes(tmp_path):
    prompt = {"role": "user", "content": "Delegate"}
    early = [spawn("a"), output("a", "aborted")]
    late = [spawn("a"), spawn("b"), output("b", "aborted"), output("a", "/root/a")]

    def cassette(**inherited):
        parent = {"thread": "main", "at": 1, "adds": [prompt], "output": [spawn("a"), spawn("b")]}
        children = (
            {"thread": name, "parent_thread": "main", "at": at, "adds": [prompt, *items, task(name)], "says": name}
            for at, (name, items) in enumerate(inherited.items(), 2)
        )
        (path := tmp_path / "run.jsonl").write_text(by_hand(parent, *children), "utf-8")
        scrubbed = tmp_path / "scrubbed.jsonl"
        assert invoke("scrub", path, scrubbed).exit_code == 0
        return scrubbed.read_text("utf-8")

    def key(*items):
        return Matcher().key(Request(items=tuple(map(Item.of, (prompt, *items))))).entries

    assert cassette(a=early, b=late) == cassette(b=late[:3], a=late)
    assert key(*early, task("a")) == key(*late, task("a")) != key(call("ls", "x"), *late, task("a"))
    assert key(*early) != key(*late)


@pytest.mark.parametrize(
    ("then", "next_event"),
    [([], "response.output_item.added"), ([{"role": "user", "content": "Well?"}], "response.completed"), (None, None)],
)
async def test_where_an_answer_comes_in_its_parents_response(then, next_event, monkeypatch):
    """Before the parent's own if Codex asked again by itself. At once if the run has left the recording."""
    monkeypatch.setattr(ordering, "_SETTLING", 0)
    heard = {"type": "agent_message", "author": "/root/a", "recipient": "/root", "content": "Payload:\nThree."}
    parent, _, child = turns = decoded(
        by_hand(
            {"thread": "main", "asks": "Delegate", "says": "Soon."},
            {"thread": "main", "extends": 1, "adds": [heard, *(then or [])], "says": "Three."},
            {"thread": "a", "parent_thread": "main", "adds": [task("a")], "says": "Three."},
        )
    )
    playback, seen = Playback(Matcher(), list(recorded_turns(turns, Matcher()))), []

    async def play(turn):
        async for batch in (await playback.respond(turn.request, Credentials())).batches:
            seen.extend(event.type if turn is parent else "child" for event in batch)

    async def leave():
        assert not playback.holds(Request(items=(Item.message("user", "Something else"),)))

    await asyncio.wait_for(asyncio.gather(play(child), leave() if then is None else play(parent)), 20)
    after = seen[len(seen) - seen[::-1].index("child") :]
    assert (seen[0], after[:1]) == (("response.created", [next_event]) if next_event else ("child", []))

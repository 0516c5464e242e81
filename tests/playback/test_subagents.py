"""Subagents run beside their parent. Their timing must change neither a cassette nor its replay."""

import asyncio
import json
import threading

import pytest

from mitmcodex.conversation.reply import AssembledReply
from mitmcodex.playback.matching import Matcher
from mitmcodex.playback.recorded import recorded_turns
from mitmcodex.playback.subagents import agent_name
from mitmcodex.playback.upstream import Playback
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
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


def playing(*lines):
    """The turns of a cassette, and a function that gives the items and the ending with which a history is answered."""
    turns = decoded(by_hand(*lines))
    playback = Playback(Matcher(), list(recorded_turns(turns, Matcher())))

    async def play(*items):
        request = Request(headers={"thread-id": agent_name(items) or "main"}, items=items)
        answer = await playback.respond(request, Credentials())
        reply = AssembledReply.of([event async for batch in answer.batches for event in batch])
        return reply.items, reply.response.get("end_turn", True)

    return turns, play


HEARD = {"type": "agent_message", "author": "/root/a", "recipient": "/root", "content": "Payload:\nThree."}
CHILD = {"thread": "a", "parent_thread": "main", "adds": [task("a")], "says": "Three."}


async def test_an_answer_that_overtook_its_parents_is_held_until_the_parent_has_been_made_to_wait():
    (first, second, child), play = playing(
        {"thread": "main", "asks": "Delegate", "says": "Soon."},
        {"thread": "main", "extends": 1, "adds": [HEARD], "says": "Three."},
        CHILD,
    )
    answering = asyncio.create_task(play(*child.request.items))
    (soon,), ends_turn = await play(*first.request.items)
    await asyncio.sleep(0)
    assert (soon.text, ends_turn, answering.done()) == ("Soon.", False, False)
    (wait,), _ = await play(*first.request.items, soon)
    assert (wait.name, (await asyncio.wait_for(answering, 20))[0][0].text) == ("wait_agent", "Three.")
    waited = wait, Item.of({"type": "function_call_output", "call_id": wait.call_id, "output": "Wait completed."})
    assert (await play(*first.request.items, soon, *waited, Item.of(HEARD)))[0][0].text == "Three."
    with pytest.raises(Failure, match=r"- Three.\n\+ Four."):
        await play(*second.request.items[:-1], Item.of(HEARD | {"content": "Payload:\nFour."}))


async def test_a_subagent_that_reports_otherwise_to_a_wait_is_named_as_the_cause():
    (first, _), play = playing(
        {"thread": "main", "asks": "Delegate", "output": [call("wait_agent", "w")]},
        {"thread": "main", "extends": 1, "adds": [output("w", "Wait completed."), HEARD], "says": "Three."},
    )
    (wait,), _ = await play(*first.request.items)
    heard = map(Item.of, (output("w", "Wait completed."), HEARD | {"content": "Payload:\nAgent errored."}))
    with pytest.raises(Failure, match=r"(?s)a subagent's message is not as recorded.*\+ Agent errored"):
        await play(*first.request.items, wait, *heard)


async def test_a_wait_for_a_message_that_has_come_is_passed_over_and_a_late_one_gets_no_answer():
    (first, _), play = playing(
        {"thread": "main", "asks": "Delegate", "output": [call("wait_agent", "w")]},
        {"thread": "main", "extends": 1, "adds": [output("w", "Wait completed."), HEARD], "says": "Three."},
    )
    (answer,), _ = await play(*first.request.items, Item.of(HEARD))
    assert answer.text == "Three."
    late = Item.of(HEARD | {"author": "/root/b"})
    assert await play(*first.request.items, Item.of(HEARD), answer, late) == ([], True)

"""The checks that need more than a list of steps: those about timing, text and several threads."""

import asyncio
import contextlib
import time

from mitmcodex.conformance import endings, items
from mitmcodex.conformance.endings import Ending
from mitmcodex.conformance.items import answer, user
from mitmcodex.conformance.judging import (
    gist,
    input_of,
    require_answered,
    require_delivered,
    require_first_try,
    require_history,
)
from mitmcodex.conformance.player import Thread, Turn
from mitmcodex.conformance.scenarios import (
    Conversation,
    Step,
    chat,
    require_clean_upgrade,
    require_socket,
    require_streamed_text,
    takes_posts,
)
from mitmcodex.conformance.stage import Failed, Skipped, Stage
from mitmcodex.protocol import events
from mitmcodex.protocol.jsontext import as_object
from mitmcodex.testing import Reply
from mitmcodex.testing.replies import Json

_TEXT_DELTA = "response.output_text.delta"
_ENDLESS = "and so on " * 1600  # 2,000 deltas
_LISTING = items.shell_call("ls")


async def first_request(stage: Stage) -> None:
    """Send one request and no retry, since a proxy that is pointed elsewhere may spend a real account's quota.

    The proxy may still be warming up. So it gets more time, and a second upgrade before the socket is given up.
    """
    async with Thread(stage) as thread:
        reply = Reply(items=[answer("Hello to you.")])
        turn = await thread.turn([user("Hello.")], reply, retries=0, extra_time=stage.timeout)
    if turn.seen and thread.refusal:
        async with Thread(stage) as thread:
            await thread.connect()
    stage.takes_sockets = thread.refusal is None
    require_answered(turn)
    await require_history(stage, turn, ["user"])
    await require_delivered(stage, turn, ["assistant"])


async def upgrade(stage: Stage) -> None:
    async with Thread(stage) as thread:
        thread.on_socket = True
        await thread.connect()
    require_clean_upgrade(thread)


async def prewarm_is_free(stage: Stage) -> None:
    async with Thread(stage) as thread:
        await require_socket(thread, "Codex sends no prewarm")
        turn = await thread.turn([items.developer("Be brief.")], Reply(), prewarm=True, retries=0)
    if turn.seen:
        raise Failed("The model should have seen nothing of a frame with generate: false, but it was asked to answer.")
    if turn.ending.kind != "completed":
        raise Failed(f"A prewarm should have got response.completed, but Codex got {turn.ending.what}.")


async def unknown_parent(stage: Stage) -> None:
    async with Thread(stage) as thread:
        await require_socket(thread, "no request has a parent")
        thread.replace_history([user("My name is Ada."), answer("Hello, Ada.")])
        thread.parent_id = f"resp_{thread.tag}"
        turn = await chat("What is my name?", "Ada.").play(thread)
    for seen in turn.seen:
        if not any("Ada" in gist(item).content for item in input_of(seen)):
            await require_history(stage, turn, ["user", "assistant"])
    if turn.ending.kind == "stop":
        raise Failed(f"Codex should have got previous_response_not_found, but it got {turn.ending.what}.")
    require_answered(turn)


async def steering(stage: Stage) -> None:
    async with Thread(stage) as thread:
        await require_socket(thread, "Codex cannot interrupt an answer")
        done = [items.reasoning("A long story."), answer("I begin.", "commentary")]
        response_ids: list[object] = []

        async def interrupt(event: Json) -> None:
            if event.get("type") == events.CREATED:
                response_ids.append(as_object(event.get("response")).get("id"))
            elif event.get("type") == _TEXT_DELTA and response_ids and _has_finished_a_message(thread.turns[0]):
                frame = {"response_id": response_ids.pop(), "mode": "discard_partial_items"}
                await thread.wire.send({"type": "response.interrupt", **frame})

        reply = Reply(items=[*done, answer(_ENDLESS)], interval=0.02)
        turn = await thread.turn([user("Tell a story.")], reply, retries=0, watcher=interrupt)
        if turn.ending.kind != "interrupted":
            raise Failed(f"After response.interrupt, the response should have ended. Codex got {turn.ending.what}.")
        turn = await chat("Make it short.", "The end.").play(thread)
    await require_history(stage, turn)
    require_answered(turn)
    require_first_try(turn)


async def subagents(stage: Stage) -> None:
    """Two subagents take their turns while their parent's answer is half written."""
    async with contextlib.AsyncExitStack() as stack:
        parent = await stack.enter_async_context(Thread(stage))
        require_answered(await chat("Get help.", "Asking two agents.").play(parent))
        agents = [await stack.enter_async_context(Thread(stage, parent=parent)) for _ in range(2)]
        for task in ("Start", "Finish"):
            held = Reply(items=[answer(f"{task}ed the main part.")], pause_after=3)
            main = asyncio.create_task(parent.turn([user(f"{task} the main part.")], held, extra_time=stage.patience))
            while not (held.paused.is_set() or main.done()):  # noqa: ASYNC110 (another thread sets it)
                await asyncio.sleep(0.01)
            steps = [chat(f"{task} part {n}.", f"{task}ed part {n}.", interval=0.02) for n in (1, 2)]
            turns = await asyncio.gather(*map(Step.play, steps, agents))
            held.resume.set()
            for turn in (*turns, await main):
                await require_history(stage, turn)
                require_answered(turn)
                await require_delivered(stage, turn)
        for agent in agents:
            require_clean_upgrade(agent)


async def hidden_reconnects(stage: Stage) -> None:
    steps = [
        chat("One.", "Two."),
        Step([user("List the files.")], [items.reasoning("Listing."), _LISTING]),
        Step([items.output(_LISTING, "a.py")], [answer("There is a.py.")]),
        chat("Three.", "Four."),
        chat("Five.", "Six."),
    ]
    async with Thread(stage) as thread:
        await thread.connect()
        if thread.on_socket:
            await thread.turn([], Reply(), prewarm=True, retries=0)
        for step in steps:
            turn = await step.play(thread)
            require_first_try(turn)
            require_answered(turn)
    require_clean_upgrade(thread)
    if thread.wire.sockets > 1:
        raise Failed(f"One socket should have lasted for the conversation, but Codex needed {thread.wire.sockets}.")


async def sent_once(stage: Stage) -> None:
    async with Thread(stage) as thread:
        before = len(stage.backend.turns)
        turn = await chat("Count this once.", "Counted.", interval=0.02).play(thread)
        require_answered(turn)
        await asyncio.sleep(0.2)
    count = sum(stage.owner(seen) == thread.tag for seen in stage.backend.turns[before:])
    if count > len(turn.endings):
        raise Failed(f"The model should have been asked once, but it was asked {count} times.")


async def one_ending(stage: Stage) -> None:
    async with Thread(stage) as thread:
        await require_socket(thread, "each response has a stream of its own")
        require_answered(await chat("Say it once.", "Once.").play(thread))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.3), contextlib.aclosing(thread.wire.frames()) as frames:
                async for event in frames:
                    if isinstance(event, dict) and (ending := endings.of_event(event, on_socket=True)):
                        raise Failed(f"Nothing should have followed response.completed, but Codex got {ending.what}.")


async def streaming(stage: Stage) -> None:
    reply = Reply(items=[answer("word " * 60)], pause_after=30)

    async def resume(event: Json) -> None:
        if event.get("type") == _TEXT_DELTA:
            reply.resume.set()

    async with Thread(stage) as thread:
        turn = await thread.turn([user("Take your time.")], reply, watcher=resume)
    is_held_back = reply.paused.is_set() and not reply.resume.is_set()
    reply.resume.set()
    if is_held_back:
        raise Failed("Codex should have got the start of an answer while the model was still writing, but got no text.")
    require_answered(turn)
    require_streamed_text(turn)


async def client_leaves(stage: Stage) -> None:
    async def leave(event: Json) -> Ending | None:
        return Ending("stop", "as far as it wanted") if event.get("type") == _TEXT_DELTA else None

    async with Thread(stage) as thread:
        reply = Reply(items=[answer(_ENDLESS)], interval=0.05)
        turn = await thread.turn([user("Go on for ever.")], reply, retries=0, watcher=leave)
        if not any(seen.status == 200 for seen in turn.seen):
            require_answered(turn)
        deadline = time.monotonic() + (patience := stage.patience)
        while not all(seen.hung_up.is_set() for seen in turn.seen):
            if time.monotonic() > deadline:
                stage.hangs[-1] = True
                raise Failed(f"The model should have been stopped when Codex left, but wrote on for {patience:.3g} s.")
            await asyncio.sleep(0.02)
        require_answered(await chat("Something else.", "Gladly.").play(thread))


async def backend_closes(stage: Stage) -> None:
    async with Thread(stage) as thread:
        turn = await chat("Before.", "Noted.", closes_socket=True).play(thread)
        require_answered(turn)
        if turn.seen[-1].transport != "socket":
            raise Skipped("The proxy has no socket to the backend.")
        await asyncio.sleep(0.1)
        turn = await chat("After.", "Still here.").play(thread)
    await require_history(stage, turn)
    require_answered(turn)


async def slow_first_byte(stage: Stage) -> None:
    async with Thread(stage) as thread:  # spares the wait if even a quick answer does not come
        require_answered(await chat("Quickly.", "At once.").play(thread))
    async with Thread(stage) as thread:
        reply = Reply(items=[answer("That took a while.")], delay=stage.silence)
        turn = await thread.turn([user("Think hard.")], reply, retries=0, extra_time=stage.silence)
    if turn.ending.kind != "completed":
        raise Failed(f"Codex should have got an answer that took {stage.silence:g} s, but it got {turn.ending.what}.")
    require_answered(turn)


async def line_separators(stage: Stage) -> None:
    text = "a\u2028b\u2029c\x85d\x0be\r\nf data: g"
    thread = await Conversation([chat(f"Repeat {text}", text), chat("Again.", "No.")]).play(stage)
    require_streamed_text(thread.turns[0])


async def split_text(stage: Stage) -> None:
    conversation = Conversation([chat("Greet me.", "Grüße, 你好 🌍", splits_events=True), chat("Again.", "No.")])
    thread = await conversation.play(stage)
    if thread.turns[0].seen[-1].transport == "socket" and not await takes_posts(stage):
        raise Skipped("Only a POST's response comes in chunks, and even plain POSTs fail. See https-fallback.")
    require_streamed_text(thread.turns[0])


def _has_finished_a_message(turn: Turn) -> bool:
    return any(item.get("type") == "message" for item in turn.received)

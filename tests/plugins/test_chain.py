import asyncio
import json
import sys
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mitmcodex.conversation.turn import Turn
from mitmcodex.pipeline.cancellation import CancelScope, Interrupted
from mitmcodex.pipeline.steps import Pipeline
from mitmcodex.plugins import Deny, Item, Plugin, Rewrite, ToolCall, edit_text, try_plugin
from mitmcodex.plugins.isolation import MAX_STUCK_THREADS
from mitmcodex.protocol.items import PASSTHROUGH
from mitmcodex.protocol.request import Request
from tests.plugins.support import KEY, SEARCH, assistant, call, chain_of, ran, run, run_turn, stream_of, user


class Does(Plugin):
    def __init__(self, act):
        self.act = act

    def on_request(self, turn):
        return self.act(turn)


class DoesOnTheLoop(Does):
    async def on_request(self, turn):
        return self.act(turn)


class Spy(Plugin):
    def __init__(self):
        self.turns, self.responses = [], []

    async def on_request(self, turn):
        self.turns.append(turn)

    async def on_response(self, turn, response):
        self.responses.append(response)
        self.last_turn = turn


class NoRm(Plugin):
    def on_tool_call(self, turn, call):
        return Deny("no rm") if "rm " in call.arguments else None


class Shouts(Plugin):
    def __init__(self):
        self.calls = 0

    def on_item(self, item):
        self.calls += 1
        return edit_text(item, lambda text: f"{text.upper()} {self.calls}")


async def test_a_plugin_sees_the_conversation_and_the_response():
    spy = Spy()
    nested = {"type": "namespace", "name": "clock", "tools": [{"type": "function", "name": "sleep"}]}
    history = [
        {"type": "additional_tools", "role": "developer", "tools": [nested]},
        {"role": "developer", "content": "Be brief."},
        user("<environment_context>"),
        user("one"),
        *ran(1, "a.txt"),
        user("two"),
    ]
    await run(chain_of(spy), history, stream_of(assistant("Hm."), call(2)), tools=[{"type": "web_search"}])
    (turn,), (response,) = spy.turns, spy.responses
    assert (turn.model, turn.thread, turn.instructions, turn.complete) == ("gpt-5.5", "t", "Be brief.", True)
    assert [(tool.namespace, tool.name) for tool in turn.tools] == [("", "web_search"), ("clock", "sleep")]
    assert [(m.text, m.is_new) for m in turn.messages if m.is_typed] == [("one", False), ("two", True)]
    assert [(o.name, o.text, o.is_new) for o in turn.tool_outputs] == [("exec_command", "a.txt", True)]
    assert (response.outcome, response.text, response.usage.cached) == ("completed", "Hm.", 400)
    assert response.tool_calls == (ToolCall("exec_command", '{"cmd": "ls"}', "call_2"),)


@pytest.mark.parametrize(
    ("unanswered", "advice"),
    [
        ([user(f"Use {KEY}")], "(press Esc twice, then Enter)"),
        ([user(f"Use {KEY} now"), user("Oops")], 'starts: "Use ..."'),
        ([user(KEY), user("Oops"), user("Well?")], "go back 3 messages (press Esc twice, Left twice, then Enter)"),
        (
            [user("Read it"), *ran(1, KEY), user("Oops")],
            "Left once, then Enter), or start a new thread with /new. That",
        ),
    ],
)
async def test_a_denial_names_the_message_to_go_back_to(unanswered, advice):
    result = await run(chain_of(Does(lambda turn: Deny("no"))), [user("Hello"), assistant("Hi"), *unanswered])
    assert advice in result.denial
    assert KEY not in result.denial


async def test_a_denial_stops_the_chain_and_sends_nothing():
    spy = Spy()
    result = await run(chain_of(Does(lambda turn: Deny("not\n\x1b[31mtoday.")), spy), [user("hi")])
    assert result.denial.startswith(r"mitmcodex: the plugin does denied this request: not \x1b[31mtoday. Codex keeps")
    assert (result.sent, spy.turns) == (None, [])
    assert [response.outcome for response in spy.responses] == ["denied"]


@pytest.mark.parametrize(
    ("act", "action"),
    [
        (lambda turn: Deny("no"), "deny"),
        (lambda turn: Rewrite(items={0: []}), "rewrite"),
        (lambda turn: 1 / 0, "error"),
    ],
)
async def test_observe_mode_records_and_changes_nothing(act, action):
    result = await run(chain_of(Does(act), mode="observe"), [user("hi")])
    assert (result.turn.outcome, result.sent["input"]) == ("completed", [user("hi")])
    assert [(verdict.action, verdict.enforced) for verdict in result.turn.verdicts] == [(action, False)]


def raises(error):
    def act(turn):
        raise error

    return act


@pytest.mark.parametrize("kind", [Does, DoesOnTheLoop])
@pytest.mark.parametrize(
    ("act", "reason"),
    [
        (raises(ValueError("\x07" + "long " * 999)), r"ValueError: \x07long"),
        (raises(TimeoutError("its own")), "TimeoutError: its own"),
        (raises(asyncio.CancelledError()), "CancelledError"),
        (lambda turn: next(iter(())), "StopIteration"),
        (lambda turn: sys.exit(3), "SystemExit: 3"),
        (lambda turn: False, "on_request returned bool, and may return Deny or Rewrite or Skip or None"),
        (lambda turn: Rewrite(items={7: []}), "IndexError"),
        (lambda turn: Rewrite(items={0: [{"type": "message"}]}), "not an Item"),
        (lambda turn: Rewrite(fields={"input": []}), "only through `items`"),
    ],
)
async def test_a_plugin_that_breaks_denies(kind, act, reason):
    result = await run(chain_of(kind(act)), [user("hi")])
    assert reason in result.denial and len(result.denial) < 350
    assert (result.sent, result.verdicts[0][0]) == (None, "error")


@pytest.mark.parametrize(
    "change",
    [
        lambda turn: setattr(turn.items[0], "raw", b"{}"),
        lambda turn: turn.items[0].json().clear(),
        lambda turn: turn.fields.pop("model"),
        lambda turn: turn.headers.clear(),
        lambda turn: Rewrite(items={0: Item.message("user", "other")}, fields={"model": None}),
    ],
)
async def test_a_plugin_cannot_change_the_clients_request(change):
    request = (await run(chain_of(Does(change)), [user("hi")])).turn.request
    assert [item.json() for item in request.items] == [user("hi")]
    assert "model" in request.fields and request.headers == {"thread-id": "t"}


async def test_a_hook_that_hangs_is_denied_and_its_threads_are_bounded():
    release = threading.Event()
    chain = chain_of(Does(lambda turn: release.wait(60) and None), timeout=0.2)
    try:
        results = await asyncio.gather(*(run(chain, [user("hi")]) for _ in range(MAX_STUCK_THREADS)))
        assert {result.verdicts[0] for result in results} == {("error", "no answer within 0.2 s")}
        later = [await run(chain, [user("hi")]) for _ in range(MAX_STUCK_THREADS)]
        assert "have still not returned" in later[-1].denial
    finally:
        release.set()


async def test_a_coroutine_that_blocks_past_its_limit_is_denied():
    result = await run(chain_of(DoesOnTheLoop(lambda turn: time.sleep(0.05)), timeout=0.01), [user("hi")])
    assert "no answer within 0.01 s" in result.denial


async def test_an_interrupt_during_a_hook_is_not_an_error():
    scope, spy = CancelScope(), Spy()

    class Waits(Plugin):
        async def on_request(self, turn):
            scope.cancel(Interrupted())
            await asyncio.sleep(60)

    result = await run_turn(chain_of(Waits(), spy), Turn(Request()), scope=scope)
    assert (result.verdicts, [response.outcome for response in spy.responses]) == ([], ["interrupted"])


@given(st.integers(0, 4), st.integers(1, 4), st.dictionaries(st.integers(0, 7), st.integers(0, 3)))
def test_items_stay_new_or_old_when_an_earlier_plugin_adds_and_removes_some(old, new, copies):
    def multiply(turn):
        return Rewrite(items={i: [turn.items[i]] * count for i, count in copies.items() if i < len(turn.items)})

    spy = Spy()
    asyncio.run(run(chain_of(DoesOnTheLoop(multiply), spy), [assistant("old")] * old + [user("new")] * new))
    expected = [i >= old for i in range(old + new) for _ in range(copies.get(i, 1))]
    assert [message.is_new for message in spy.turns[0].messages] == expected


async def test_an_item_is_worked_on_once_and_keeps_its_bytes_in_any_order_of_keys():
    plugin = Shouts()
    chain, history = chain_of(plugin), [user("a"), assistant("b")]
    first = await run(chain, history)
    reordered = [json.loads(json.dumps(item, sort_keys=True)) for item in history]
    second = await run(chain, [*reordered, user("c")])
    assert [item.text for item in second.turn.sent.items] == ["A 1", "B 2", "C 3"]
    assert second.turn.sent.items[:2] == first.turn.sent.items


def test_editing_text_leaves_the_words_that_the_backend_checks():
    def item(text):
        parts = [{"type": "input_text", "text": text}, {"type": "input_image", "file_id": "f", "detail": "high"}]
        notes = {"turn_id": "t", "executed_tool_calls": [{"name": "run", "arguments": {"name": text}}]}
        return {"type": "agent_message", "author": "/root", "content": parts, PASSTHROUGH: notes}

    assert edit_text(Item.of(item("a")), str.upper).json() == item("A")


async def test_credentials_that_an_addon_adds_later_are_not_shown():
    spy, turn = Spy(), Turn(Request())
    screening = chain_of(spy).screen(turn)
    await screening.request()
    turn.rewrite(turn.sent.with_headers({"authorization": "Bearer for-a-detour"}))
    await screening.ended()
    assert spy.last_turn.headers == {}


async def test_a_reader_that_breaks_denies_and_the_next_one_is_told():
    class Breaks(Plugin):
        def on_response(self, turn, response):
            raise OSError("disk full")

    spy = Spy()
    assert "OSError: disk full" in (await run(chain_of(Breaks(), spy), [user("hi")])).denial
    assert [response.outcome for response in spy.responses] == ["denied"]


class Whole(Spy):
    needs_history = True


@pytest.mark.parametrize(("mode", "outcome"), [("enforce", "denied"), ("observe", "completed")])
async def test_a_plugin_that_needs_history_never_runs_on_a_stored_conversation(mode, outcome):
    whole = Whole()
    result = await run(chain_of(whole, mode=mode), [user("hi")], previous_response_id="resp_0")
    assert (result.turn.outcome, result.verdicts[0][0], whole.turns, whole.responses) == (outcome, "deny", [], [])


async def test_nor_is_it_skipped_when_a_stored_conversation_is_compacted():
    result = await run(chain_of(Whole()), [user("hi")], path="/v1/responses/compact", previous_response_id="resp_0")
    assert "needs the whole conversation" in result.denial and result.sent is None


async def test_on_a_sibling_route_it_is_skipped_and_the_others_are_told():
    whole, spy = Whole(), Spy()
    result = await run(chain_of(whole, spy), [user("hi")], path=SEARCH)
    assert [action for action, _ in result.verdicts] == ["skip", "allow"]
    assert result.sent and not whole.turns and not spy.turns[0].complete


async def test_allowed_calls_reach_the_client_unchanged_and_in_order():
    stream = stream_of(assistant("First."), call(1), assistant("Then."), call(2))
    result = await run(chain_of(NoRm()), [user("hi")], stream)
    assert result.delivered == stream[:-1]
    assert result.verdicts == [("allow", "exec_command")] * 2


@pytest.mark.parametrize("streams_items", [True, False])
async def test_one_denied_call_withholds_every_call_of_the_response(streams_items):
    stream = stream_of(assistant("Cleaning."), call(1), call(2, "rm x"), streams_items=streams_items)
    result = await run(chain_of(NoRm()), [user("hi")], stream)
    assert "denied a call to exec_command: no rm." in result.denial
    assert "fc_" not in json.dumps(result.delivered)
    assert [item.text for item in result.turn.reply.items] == ["Cleaning."]


async def test_a_call_that_only_the_finished_response_lists_is_judged():
    stream = stream_of(assistant("Hm."))
    stream[-1]["response"]["output"] = [call(1, "rm x")]
    assert (await run(chain_of(NoRm()), [user("hi")], stream)).denial


async def test_a_call_of_an_unknown_kind_is_judged():
    unknown = {"type": "shell_call", "call_id": "c", "action": {"commands": ["rm x"]}}
    assert "a call to shell:" in (await run(chain_of(NoRm()), [user("hi")], stream_of(unknown))).denial


async def test_an_output_of_an_unknown_kind_is_shown():
    spy, printed = Spy(), [{"stdout": "out", "stderr": "err", "outcome": {"type": "exit"}}]
    history = [{"type": "shell_call", "call_id": "c"}, {"type": "shell_call_output", "call_id": "c", "output": printed}]
    await run(chain_of(spy), history)
    assert [(o.name, o.text, o.is_new) for o in spy.turns[0].tool_outputs] == [("shell", "out\nerr", True)]


async def test_a_call_that_never_finishes_stays_behind():
    *events, _done, completed = stream_of(call(1), call(2, "rm x"))
    result = await run(chain_of(NoRm()), [user("hi")], [*events, completed])
    assert "fc_1" in json.dumps(result.delivered) and "fc_2" not in json.dumps(result.delivered)


async def test_held_calls_are_dropped_when_the_response_fails():
    stream = [*stream_of(call(1))[:-1], {"type": "error", "status": 500, "error": {"message": "Oops."}}]
    result = await run(chain_of(NoRm()), [user("hi")], stream)
    assert (result.turn.outcome, result.delivered) == ("failed", stream[:1])


async def test_observe_mode_holds_no_call():
    chain, stream = chain_of(NoRm(), mode="observe"), stream_of(call(1, "rm x"))
    result = await run(chain, [user("hi")], stream)
    assert not chain.screen(result.turn).holds_events
    assert (result.delivered, result.verdicts) == (stream[:-1], [("deny", "exec_command: no rm")])


def test_the_test_helper_tells_a_denial_from_a_crash():
    assert try_plugin(NoRm(), "hi", calls=[ToolCall("exec", "ls")]).denial is None
    assert "no rm" in try_plugin(NoRm(), "hi", calls=[ToolCall("exec", "rm x")]).denial
    assert try_plugin(Shouts(), "hi", model="m").body == {"model": "m", "input": [user("HI 1")]}
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        try_plugin(Does(lambda turn: 1 / 0), "hi")


def test_the_test_helper_refuses_a_misspelt_hook():
    class Misspelt(NoRm):
        def on_requests(self, turn):
            return Deny("never called")

    with pytest.raises(Exception, match="Did you mean on_request"):
        try_plugin(Misspelt(), "hi")


def test_try_plugin_runs_the_real_pipeline(monkeypatch):
    monkeypatch.setattr(Pipeline, "_stream", None)
    with pytest.raises(AssertionError, match="the turn failed: mitmcodex: internal error"):
        try_plugin(Spy(), "hi")

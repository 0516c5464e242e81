"""tool-prune and context-trim."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mitmcodex.plugins import try_plugin
from mitmcodex.plugins.builtin.context_trim import ContextTrim
from mitmcodex.plugins.builtin.tool_prune import ToolPrune
from tests.plugins.support import chain_of, ran, run, user

LINES = "".join(f"line {number}\n" for number in range(3000))


def function(name):
    return {"type": "function", "name": name, "parameters": {"properties": {"z": {}, "a": {}}}}


def namespace(name, *members):
    return {"type": "namespace", "name": name, "tools": list(map(function, members))}


def offering(*tools):
    return {"type": "additional_tools", "role": "developer", "tools": list(tools)}


@pytest.mark.parametrize(
    ("remove", "left"),
    [
        (["wait"], [namespace("clock", "sleep"), {"type": "web_search"}]),
        (["clock.wait", "web_search"], [namespace("clock", "sleep"), function("wait")]),
        (["clock"], [function("wait"), {"type": "web_search"}]),
    ],
)
def test_tools_go_by_name_path_namespace_or_type_and_the_saving_is_exact(remove, left):
    tools = [namespace("clock", "sleep", "wait"), function("wait"), {"type": "web_search"}]
    before, after = (try_plugin(ToolPrune(names), offering(*tools), tools=tools) for names in (["other"], remove))
    assert json.dumps(after.body["tools"]) == json.dumps(after.body["input"][0]["tools"]) == json.dumps(left)
    sizes = [len(json.dumps(trial.body, separators=(",", ":"))) for trial in (before, after)]
    assert after.verdicts[0].reason.startswith(f"saved {sizes[0] - sizes[1]} bytes")


def test_emptied_lists_go_unless_they_answer_a_call():
    found = {"type": "tool_search_output", "call_id": "c", "tools": [function("a")]}
    trial = try_plugin(ToolPrune(["a"]), offering(function("a")), found, tools=[function("a")], tool_choice="required")
    assert trial.body == {"model": "gpt-5.5", "input": [{**found, "tools": []}]}


async def test_a_forced_tool_stays_for_that_turn():
    chain, tools = chain_of(ToolPrune(["a", "b"])), [function("a"), function("b"), function("c")]
    for choice, left in [("auto", tools[2:]), ({"type": "function", "name": "b"}, tools[1:]), ("auto", tools[2:])]:
        assert (await run(chain, [user("hi")], tools=tools, tool_choice=choice)).sent["tools"] == left


def outputs(*history, **settings):
    return [item.text for item in try_plugin(ContextTrim(**settings), *history).items if item.is_tool_output]


def test_a_long_output_keeps_its_ends():
    (text,) = outputs(*ran(1, LINES), head_lines=2, tail_lines=1)
    assert text.startswith("line 0\nline 1\n[") and text.endswith("]\nline 2999") and text.count("\n") == 3


def test_one_long_line_is_cut_too():
    assert 8000 < len(outputs(*ran(1, "x" * 100_000))[0]) < 8100


def test_a_repeat_points_at_the_first_and_keeps_its_own_exit_code():
    def printed(code):
        return f"Chunk ID: {code}\nWall time: 0.{code} seconds\nProcess exited with code {code}\nOutput:\n{LINES[:500]}"

    first, second = outputs(*ran(1, printed(0)), *ran(2, printed(1)))
    assert first == printed(0)
    assert "code 1\nOutput:\n[The same as the output of the earlier call call_1," in second


def test_short_outputs_images_and_messages_are_left_alone():
    picture = [{"type": "input_text", "text": LINES}, {"type": "input_image", "image_url": "data:,"}]
    history = [*ran(1, "ok"), *ran(2, "ok"), *ran(3, picture), user(LINES)]
    assert try_plugin(ContextTrim(), *history).body["input"] == history


async def test_a_pointer_becomes_the_output_again_when_the_first_is_compacted_away():
    chain, history = chain_of(ContextTrim()), [*ran(1, LINES[:500]), *ran(2, LINES[:500])]
    assert (await run(chain, history)).sent["input"] != history
    assert (await run(chain, history[2:])).sent["input"] == history[2:]


@given(st.lists(st.sampled_from(["ok", LINES[:500], LINES[:8010], LINES, "\ud83d" * 9000]), min_size=1, max_size=6))
def test_calls_keep_their_outputs_nothing_grows_and_later_turns_repeat_the_bytes(printed):
    history = [item for number, text in enumerate(printed) for item in ran(number, text)]
    earlier, later = try_plugin(ContextTrim(), *history[:-2]), try_plugin(ContextTrim(), *history)
    assert later.items[:-2] == earlier.items
    assert [(item.type, item.call_id) for item in later.items] == [(item["type"], item["call_id"]) for item in history]
    assert all(len(item.text) <= len(text) for item, text in zip(later.items[1::2], printed, strict=True))

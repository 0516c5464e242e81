import json
import re

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.conversation import token_estimates
from mitmcodex.conversation.turn import Verdict
from mitmcodex.display import layout, listing, pages, rendering
from mitmcodex.display.diff_page import TurnDiff
from mitmcodex.protocol import sse
from mitmcodex.protocol.events import Event
from mitmcodex.testing import Reply, ScriptedClient

user = ScriptedClient.user


def turn_with(items, events=(), fields=None, **meta):
    known = {"items": len(items), "new_items": min(1, len(items)), "outcome": "completed"} | meta
    return CapturedTurn(
        meta=TurnMetadata(kind="turn", target="/v1/responses", **known),
        started_at=1e9,
        method="POST",
        headers={},
        body=json.dumps({"model": "m", "input": items, **(fields or {})}).encode(),
        status=200,
        response_headers={},
        response_body=sse.encode(Event.parse(json.dumps(event).encode()) for event in events),
    )


def stream_of(*items, **options):
    return list(Reply(**options).stream("resp_1", list(items), {}))


def answer(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


def text_of(turn, full=True):
    return layout.as_text(pages.whole_page(turn, full=full))


def test_a_cut_reply_is_assembled_from_its_deltas():
    events = stream_of(answer("Done."), answer("Half of a long sentence"))[:-3]
    assert text_of(turn_with([], events)).endswith(
        "assistant\n    | Done.\n  assistant, unfinished\n    | Half of a long s"
    )


def test_a_reply_that_came_only_in_its_completion_shows_once():
    assert text_of(turn_with([], stream_of(answer("Whole."), streams_items=False))).count("Whole.") == 1


def test_verdicts_and_withheld_items_show():
    call = {"type": "function_call", "name": "shell", "call_id": "c1", "arguments": "rm -r ."}
    verdicts = [Verdict("opa", "tool_call", "deny", "No rm."), Verdict("leaks", "request", "rewrite", enforced=False)]
    turn = turn_with([], stream_of(answer("Tidying."), call), outcome="denied", delivered_items=1, verdicts=verdicts)
    shown = text_of(turn)
    assert (
        "plugin leaks, on the request: rewrite (observed only)\n  plugin opa, on the tool call: deny\n    | No rm."
        in shown
    )
    assert "| Tidying.\n! call shell (c1), withheld from the client\n!   | rm -r ." in shown


@pytest.mark.parametrize("change", [{"verdicts": [Verdict("leaks", "request", "rewrite")]}, {"edited": True}])
def test_text_that_was_taken_out_shows_only_in_the_frames_own_view(change):
    frame = json.dumps({"type": "response.create", "input": [user("my hunter2")]}).encode()
    turn = turn_with([user("my [masked]")], frame=frame, socket="s", **change)
    assert "hunter2" not in text_of(turn) + listing.turn_line(1, turn)
    assert "hunter2" in layout.as_text([pages.client_frame(turn)])


def test_a_long_history_is_folded_to_fit_and_keeps_its_newest_items():
    turn = turn_with([user(f"Item {number} " + "word " * 300) for number in range(1, 301)])
    lines = layout.as_text(pages.brief_page(turn, width=80, height=100), 80).split("\n")
    assert 90 < len(lines) <= 100
    assert max(map(len, lines)) <= 80
    assert re.search(r"\[29\d older items folded", "\n".join(lines))
    assert lines[1] == "+ 300. user"
    assert text_of(turn).count("word") > 300 * 300


def test_brief_pages_say_what_they_leave_out():
    turn = turn_with([user("line\n" * 1000), user("New")], fields={"tools": [{"name": "ls", "description": "Lists."}]})
    assert "| [... 4.9 kB more]" in text_of(turn, full=False)
    assert "Lists." not in text_of(turn, full=False)
    assert "Lists." in text_of(turn)


def test_new_items_are_found_again_after_a_plugin_adds_one():
    turn = turn_with([user("Old"), answer("Yes"), user("New"), user("Added")])
    turn = attrs.evolve(turn, meta=attrs.evolve(turn.meta, items=3))
    assert re.findall(r"^\+ (\d)\.", text_of(turn), re.MULTILINE) == ["3", "4"]


def test_an_export_repeats_history_only_from_where_it_changed():
    first = turn_with([user("Rules"), user("Original")], stream_of(answer("Reply")))
    grown = turn_with([user("Rules"), user("Original"), answer("Reply"), user("Next")])
    rewritten = turn_with([user("Rules"), user("Altered"), answer("Reply"), user("Next")])
    shown = [layout.as_text([section]) for section in pages.story([first, grown, rewritten])]
    assert re.findall(r"\d items? as above|\d\. \w+", shown[4]) == ["3 items as above", "4. user"]
    assert re.findall(r"\d items? as above|\d\. \w+", shown[7]) == [
        "1 item as above",
        "2. user",
        "3. assistant",
        "4. user",
    ]


def changes(before, after):
    return TurnDiff.between(turn_with(before), turn_with(after)).as_json()


def test_a_dropped_item_is_one_change():
    compared = changes([user("a"), answer("b"), user("c")], [user("a"), user("c"), user("d")])
    assert [(c["kind"], c["before"], c["after"]) for c in compared["items"]] == [
        ("removed", 2, None),
        ("added", None, 3),
    ]
    assert compared["prefix_break"] == {"item": 2}


def test_a_change_is_visible_wherever_it_hides():
    def detail(old, new):
        return changes([old], [new])["items"][0]["detail"]

    assert re.search("-.*Monday.*\n\\+.*Tuesday", detail(user("x " * 5000 + "Monday"), user("x " * 5000 + "Tuesday")))
    assert '+   "id": "msg_2"' in detail(user("a") | {"id": "msg_1"}, user("a") | {"id": "msg_2"})
    sealed = [{"type": "reasoning", "encrypted_content": letter * 9} for letter in "ab"]
    assert detail(*sealed) == "(its sealed or encoded content differs)"


def test_every_long_line_is_shown_at_its_change():
    old, new = (user("\n".join("x " * 500 + word for word in words)) for words in (("Mon", "Tue"), ("Wed", "Thu")))
    assert re.findall("Mon|Tue|Wed|Thu", changes([old], [new])["items"][0]["detail"]) == ["Mon", "Tue", "Wed", "Thu"]


@pytest.mark.parametrize(("last", "ending"), [("999", []), ("Last", ["..."])])
def test_a_line_added_to_a_long_text_is_one_change(last, ending):
    lines = list(map(str, range(1000)))
    compared = changes([user("\n".join(lines))], [user("\n".join(["First", *lines[:-1], last]))])
    assert compared["items"][0]["detail"].split("\n") == ["+ First", "  0", *ending]


def test_context_sorts_codexs_own_messages_and_weighs_images_by_the_piece():
    picture = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * 1_000_000}
    items = [
        user("<environment_context>".ljust(400)),
        user("x" * 40),
        {"type": "function_call", "name": "view", "call_id": "c", "arguments": "1234"},
        {"type": "function_call_output", "call_id": "c", "output": [{"text": "y" * 80}, picture]},
    ]
    expected = {"images": 1500, "instructions": 100, "output of view": 20, "user": 10, "tool calls": 1}
    assert token_estimates.TokenEstimator().shares(turn_with(items).request) == expected


NAMES = """type role content output text summary tools name call_id arguments item delta response usage input id
encrypted_content image_url message user reasoning function_call function_call_output additional_tools input_image
response.create response.output_item.done response.output_item.added response.completed x.delta"""
WORDS = NAMES.split()
TEXT = st.sampled_from(WORDS) | st.text(st.sampled_from("`\n\r\t <b>#[]()!\x1b\x85\u2028\ud800é"), max_size=12)
JSON = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=4),
    max_leaves=8,
)
TYPED = st.builds(
    lambda kind, rest: {**rest, "type": kind}, TEXT, st.dictionaries(st.sampled_from(WORDS[:17]), JSON, max_size=5)
)


@given(st.lists(TYPED | JSON, max_size=3), st.lists(TYPED, max_size=3), JSON)
def test_any_json_is_shown_as_plain_text(items, events, field):
    turn = turn_with(items, events, {"tools": field, "instructions": field}, thread="`<i>")
    page = pages.whole_page(turn, full=True) + TurnDiff.between(turn_with(events), turn).page("Diff")
    page.append(layout.Section("Frames", [rendering.frame_block(event.data) for event in turn.events]))
    text = layout.as_text(page, 40) + listing.turn_line(1, turn)
    assert all(line.isprintable() for line in text.split("\n"))
    assert sum(line.startswith("==") for line in text.split("\n")) == len(page)
    html = MarkdownIt("commonmark", {"html": True}).render(layout.as_markdown(page))
    assert set(re.findall(r"<(\w+)", html)) <= {"h2", "p", "pre", "code"}
    assert html.count("<h2>") == len(page)
    assert sum(token_estimates.TokenEstimator().shares(turn.request, 1000).values()) in (0, 1000)


def test_the_question_and_a_late_failure_stay_in_sight_among_many_outputs():
    passes = "Chunk ID: 1\nWall time: 0 seconds\nProcess exited with code 1\nOutput:\n" + "PASSED\n" * 150
    calls = [
        {"type": "function_call", "call_id": f"c{n}", "name": "exec_command", "arguments": f'{{"cmd":"test {n}"}}'}
        for n in range(24)
    ]
    outputs = [ScriptedClient.tool_output(call, f"{passes}FAILED {n}") for n, call in enumerate(calls)]
    items = [user("Why?"), *calls[:12], *outputs[:12], *calls[12:], *outputs[12:]]
    shown = layout.as_text(pages.brief_page(turn_with(items, new_items=12), 76, 512), 76)
    assert shown.split("\n")[1:3] == ["  1. user, the question", "    | Why?"]
    for number in range(24):
        assert re.search(rf"\$ test {number} \(exit 1\)\n[+ ]+\| PASSED(\n[+ ]+\|.*)+FAILED {number}\n", shown)
    assert "Chunk ID" not in shown


def test_titles_and_bodies_are_broken_to_the_width():
    turn = turn_with([user("word " * 99 + "x" * 200)], thread="t" * 70, thread_name="Name", thread_kind="side chat")
    lines = layout.as_text(pages.brief_page(turn), 60).split("\n")
    assert lines[0] == '== Turn 0 of the side chat "Name" =='
    assert max(map(len, lines)) <= 60


def test_a_turn_of_a_capture_is_shown_with_its_number_first():
    turn = turn_with([user("hi")], number=3, thread="01a2")
    for full in (True, False):
        assert pages.whole_page(turn, full=full, number=7)[0].title == "#7, turn 3 of thread 01a2"
    assert pages.title(turn) == "Turn 3 of thread 01a2"

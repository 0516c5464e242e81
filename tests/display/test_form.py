import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mitmcodex.conversation.turn import Turn
from mitmcodex.display.form import BadForm, Form, gathered
from mitmcodex.protocol.routes import Route
from mitmcodex.testing import ScriptedClient

user = ScriptedClient.user
LINES = ["", " ", "=== 2. user ===", "==== 3. user ====", "model: x", "# note", "a\r", "\x1b[2J", "\ud800", "é\u2028"]
TEXTS = st.lists(st.sampled_from(LINES) | st.text(max_size=5), max_size=5).map("\n".join)


def form_of(*items):
    history = [{"type": "message", "role": "assistant", "content": "old"}, *items]
    body = json.dumps({"model": "m", "stream": True, "input": history}).encode()
    return Form(Turn.posted(Route(), {}, body).request)


@given(st.lists(TEXTS, min_size=1, max_size=3))
def test_a_form_that_is_saved_as_it_is_changes_nothing(texts):
    form = form_of(*map(user, texts))
    assert form.filled(form.text()) is form.request
    assert form.filled(form.text().rstrip("\n").replace("\n", "\r\n")) is form.request


@given(TEXTS, TEXTS)
def test_lines_that_are_left_alone_keep_their_characters(before, other):
    form = form_of(user(other), user(f"{before}\nMARKED WORD\n"))
    old, unchanged, changed = form.filled(form.text().replace("MARKED WORD", "new")).items
    assert (old, unchanged) == form.request.items[:2]
    assert changed.text == f"{before}\nnew\n"


@given(st.lists(TEXTS | st.just('"text": "\\",}'), min_size=1, max_size=3))
def test_a_spread_body_has_each_new_text_on_a_line_and_comes_back_whole(texts):
    form = form_of(*map(user, texts))
    spread = form.spread(body := form.request.body)
    assert json.loads(spread) == json.loads(body)
    assert gathered(spread) == body
    if len(set(texts)) == len(texts):
        assert [json.loads(line) for line in spread.split(b"\n")[1::2]] == texts


def test_an_edited_line_keeps_the_characters_that_the_form_spelled_out():
    form = form_of(user("\x1b[31m1 failed\x1b[0m"), user("Is \x07 the same as \\x07?\nWhy?"))
    edited = form.filled(form.text().replace("1 failed", "fine").replace("Why?", "Type \\x07"))
    assert [item.text for item in edited.items[1:]] == ["\x1b[31mfine\x1b[0m", "Is \x07 the same as \\x07?\nType \\x07"]


def test_settings_may_be_typed_with_capitals_and_quotes():
    form = form_of(user("Hi"))
    assert form.filled(form.text().replace("model: m", 'Model : "gpt-5.5" ')).model == "gpt-5.5"


def test_the_form_has_the_new_outputs_and_prompt_but_not_codexs_context():
    output = {"type": "function_call_output", "call_id": "c", "output": "1 failed"}
    form = form_of(output, user("<environment_context>x</environment_context>"), user("Why?"))
    assert form.text().endswith("model: m\neffort: \n\n=== 2. tool output ===\n1 failed\n\n=== 4. user ===\nWhy?\n")
    assert form.replacing("1 failed", "fine").items[1].json() == output | {"output": "fine"}
    assert form.with_last_text("How?").items[3].text == "How?"
    with pytest.raises(BadForm, match="do not have the text 'old'"):
        form.replacing("old", "new")

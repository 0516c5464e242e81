"""`diff`, `usage` and the token estimates give one answer to where a history broke."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from mitmcodex.conversation.token_estimates import TokenEstimator
from mitmcodex.display.diff import Diff
from mitmcodex.display.diff_page import TurnDiff
from mitmcodex.replay.comparing import request_changes
from tests.display.test_pages import turn_with
from tests.usage.written import figures, recording, run, said, turn


def answer(text, extra=None, in_part=None, is_reversed=False):
    part = {"type": "output_text", "text": text, **(in_part or {})}
    item = {"type": "message", "role": "assistant", "content": [part], **(extra or {})}
    return dict(reversed(item.items())) if is_reversed else item


spelled = st.builds(
    answer,
    st.sampled_from("ab"),
    st.sampled_from([{}, {"status": "completed"}, {"phase": None}]),
    st.sampled_from([{}, {"annotations": []}, {"logprobs": None}]),
    st.booleans(),
)
tools = st.sampled_from([None, [{"type": "function", "name": "f"}], [{"name": "f", "type": "function"}]])


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(spelled, max_size=4), st.lists(spelled, max_size=4), tools, tools)
def test_the_diff_its_page_and_the_estimates_agree(old, new, old_tools, new_tools):
    before, after = turn_with(old, fields={"tools": old_tools}), turn_with(new, fields={"tools": new_tools})
    same = [one["content"][0]["text"] == other["content"][0]["text"] for one, other in zip(old, new, strict=False)]
    common = [*same, False].index(False)
    is_broken = common < len(old) or old_tools != new_tools
    window = TokenEstimator()
    window.take(before.request)
    window.take(after.request)
    diff, page = Diff.between(before.request, after.request), TurnDiff.between(before, after).as_json()

    assert diff.common_items == page["common_items"] == window.kept_items == common
    assert bool(diff.broke_at) == bool(page["prefix_break"]) == is_broken
    assert (window.changed_fields or window.kept_items < len(old)) == is_broken


def test_usage_and_the_diff_that_it_suggests_agree_on_a_lost_status(tmp_path):
    capture = recording(
        tmp_path / "run.jsonl",
        turn(1, 5000, adds=[said("user", "one"), answer("a", {"status": "completed"})]),
        turn(2, 5100, at=5, extends=1, keep=1, adds=[answer("a"), said("user", "two")]),
    )
    [miss] = figures(capture)[0]["misses"]
    suggested = miss["command"].split()[1:]
    compared = json.loads(run(*suggested, "--json").stdout)
    assert miss["detail"].startswith("the request only added to the last one")
    assert (compared["prefix_break"], compared["respelled_items"]) == (None, 1)
    assert "The prefix holds: 2 items unchanged." in run(*suggested).stdout


def test_replay_still_sees_a_lost_status():
    before, after = turn_with([answer("a", {"status": "completed"})]), turn_with([answer("a")])
    assert request_changes(before.request, after.request) == ["changed answer: a"]


def test_an_empty_field_in_a_tools_schema_counts():
    def listing(**schema):
        return turn_with([{"type": "additional_tools", "tools": [{"name": "f", "parameters": schema}]}]).request

    assert Diff.between(listing(default=None), listing()).broke_at == 1

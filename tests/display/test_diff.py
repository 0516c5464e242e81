"""`diff` and `replay` put the same differences into their own words."""

from hypothesis import given
from hypothesis import strategies as st

from mitmcodex.display.diff import Diff
from mitmcodex.display.diff_page import TurnDiff
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.request import Request
from mitmcodex.replay.comparing import request_changes
from tests.display.test_pages import turn_with, user


def in_both_words(before, after):
    old, new = turn_with(before), turn_with(after)
    shown = [(item["kind"], item["before"], item["after"]) for item in TurnDiff.between(old, new).as_json()["items"]]
    return shown, request_changes(old.request, new.request)


def test_swapped_items_are_one_move():
    a, b, c = map(user, "abc")
    assert in_both_words([a, b, c], [b, a, c]) == ([("moved", 2, 1)], ["moved user message: b"])


def test_a_message_that_goes_and_another_that_comes_elsewhere_are_no_edit():
    a, b, c = map(user, "abc")
    shown, notes = in_both_words([a, b], [b, c])
    assert shown == [("removed", 1, None), ("added", None, 2)]
    assert notes == ["lost user message: a", "added user message: c"]


def test_an_item_is_known_by_its_id_wherever_it_goes():
    old, new = ({**user(text), "id": "msg_1"} for text in ("old", "new"))
    assert in_both_words([old, user("b")], [user("b"), new]) == (
        [("changed", 1, 2)],
        ["changed user message msg_1: new"],
    )


histories = st.lists(
    st.builds(Item.message, st.sampled_from(["user", "assistant"]), st.sampled_from("abcd")), max_size=8
)


@given(histories, histories)
def test_whatever_the_diff_leaves_out_is_the_same_on_both_sides(before, after):
    changes = Diff.between(Request(items=tuple(before)), Request(items=tuple(after))).items
    old, new = {change.before for change in changes}, {change.after for change in changes}
    assert [i for n, i in enumerate(before, 1) if n not in old] == [i for n, i in enumerate(after, 1) if n not in new]
    for kind, old_place, new_place, _ in changes:
        assert not (old_place and new_place) or (before[old_place - 1] == after[new_place - 1]) == (kind == "moved")

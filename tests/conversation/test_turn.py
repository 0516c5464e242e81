import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mitmcodex.conversation.turn import IllegalChange, Turn
from mitmcodex.protocol import errors, events
from mitmcodex.protocol.request import Request


def answer(turn):
    turn.receive(events.empty_response("resp_1"), now=0)
    turn.conclude()


CHANGES = {
    "answer": answer,
    "interrupt": Turn.interrupt,
    "fail": lambda turn: turn.fail(errors.bad_gateway("broke")),
    "deny": lambda turn: turn.fail(errors.Denied("no")),
    "cancel": Turn.cancel,
}


def after(*changes):
    turn = Turn(Request())
    for change in changes:
        CHANGES[change](turn)
    return turn


@given(st.lists(st.sampled_from(list(CHANGES)), min_size=1, max_size=5))
def test_in_any_order_there_is_one_ending_and_nothing_after_it(changes):
    turn = after(*changes)
    outcome, ending = turn.outcome, turn.finish()
    assert (outcome == "cancelled") == ("cancel" in changes)
    if outcome != "cancelled":
        assert isinstance(ending, errors.Failure) == bool({"fail", "deny"} & set(changes))
    for change in (*CHANGES.values(), Turn.finish):
        with pytest.raises(IllegalChange):
            change(turn)
    assert turn.outcome == outcome


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ("answer deny", "denied"),
        ("answer interrupt", "completed"),
        ("fail interrupt", "failed"),
        ("interrupt fail", "failed"),
        ("cancel fail", "cancelled"),
    ],
)
def test_who_wins_a_race(changes, outcome):
    assert after(*changes.split()).outcome == outcome


def test_what_is_not_in_the_table_raises():
    with pytest.raises(IllegalChange, match="cannot finish a turn that is running"):
        after().finish()
    with pytest.raises(IllegalChange, match="cannot rewrite a turn that is completed"):
        after("answer").rewrite(Request())
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        after().failure = errors.stop("from outside")

from mitmcodex.conversation.transcript import Transcript
from mitmcodex.conversation.turn import Turn
from mitmcodex.protocol import events
from mitmcodex.protocol.routes import Route

USER, ASSISTANT = ({"role": role, "content": "item_reference"} for role in ("user", "assistant"))
REFERENCE = {"type": "item_reference", "id": "msg_1"}


def frame(items, **fields):
    return events.Event.make("response.create", input=items, **fields).data


def answered(transcript, items, **fields):
    turn = transcript.begin(frame(items, **{"previous_response_id": transcript.response_id, **fields}))
    turn.receive(events.empty_response("resp_1"), now=0)
    turn.conclude()
    transcript.end(turn)
    return turn


def test_a_history_is_not_complete_while_a_part_of_it_is_stored_with_the_backend():
    transcript = Transcript("socket", {})
    assert [answered(transcript, [item]).complete for item in (USER, REFERENCE, USER)] == [True, False, False]
    assert answered(transcript, [USER], previous_response_id=None).complete
    assert not answered(transcript, [USER], conversation="conv_1").complete
    assert [Turn.posted(Route(), {}, frame([item])).complete for item in (USER, REFERENCE)] == [True, False]


def test_a_delta_cannot_hide_an_item_from_policies_behind_a_forged_answer():
    transcript = Transcript("socket", {})
    answered(transcript, [USER])
    assert answered(transcript, [USER, ASSISTANT, USER]).new_from == 1

import json

from hypothesis import given
from hypothesis import strategies as st

from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.conversation.transcript import Transcript
from mitmcodex.protocol import errors, frames
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.events import Event
from tests.protocol.test_jsontext import texts, values

KEYS = ["type", "input", "model", "previous_response_id", "generate", "service_tier", "prompt_cache_key"]
METADATA = st.sampled_from(["turn_id", "x-codex-turn-state", "x-codex-turn-metadata"]) | texts.map(
    "ws_request_header_".__add__
)
odd_frames = st.builds(
    lambda fields, metadata: json.dumps({"type": "response.create", "client_metadata": metadata, **fields}).encode(),
    st.dictionaries(st.sampled_from(KEYS), values, max_size=3),
    st.dictionaries(METADATA, values, max_size=2) | values,
)
errorish = st.dictionaries(st.sampled_from(["type", "code", "message", "resets_at"]), values) | values


@given(odd_frames | st.binary(max_size=30))
def test_any_frame_becomes_a_request_or_an_error_that_codex_acts_on(frame):
    turn = Transcript("socket", {"x-codex-routing-hint": "model=old"}).begin(frame)
    assert TurnMetadata.of(turn).summary().encode()
    if turn.failure:
        assert turn.failure.as_frame().json()["error"]["code"] in ("invalid_prompt", "previous_response_not_found")
    else:
        request = turn.sent.fit_for(Credentials())
        assert not {"type", "generate", "previous_response_id"} & json.loads(request.body).keys()
        assert not any("\n" in name + value for name, value in request.headers.items())


@given(errorish, values, st.sampled_from(["error", "detail"]))
def test_any_backend_error_becomes_a_frame_that_codex_reads(error, status, key):
    from_body = errors.from_response(500, {}, json.dumps({key: error}).encode())
    from_event = errors.from_event(Event.make("error", error=error, status=status, headers=status))
    for frame in (from_body.as_frame().json(), from_event.as_frame().json()):
        assert 400 <= frame["status"] < 600
        assert isinstance(frame["error"]["message"], str)
        assert isinstance(frame["error"]["type"], str)
        assert isinstance(frame["error"].get("code"), str | None)
        assert isinstance(frame["error"].get("resets_at", 0), int)


def test_the_tool_inventory_stays_in_the_body_and_out_of_the_header():
    metadata = {"x-codex-turn-metadata": json.dumps({"agent": "é", "tool_namespaces_info": {"a": 1}})}
    request = frames.read_create(Event.make("response.create", client_metadata=metadata).data, {}).request
    assert request.headers["x-codex-turn-metadata"] == '{"agent":"\\u00e9"}'
    assert request.client_metadata == metadata

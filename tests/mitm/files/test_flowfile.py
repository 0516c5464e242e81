import contextlib
import gzip
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mitmproxy.io import tnetstring
from mitmproxy.test import tflow

from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import CaptureError
from mitmcodex.lint.findings import lint
from mitmcodex.mitm.files import flowfile
from mitmcodex.protocol.jsontext import dumps
from tests.support.flowfiles import HEADERS, TOKEN, answer, create, post, save, socket

INTERRUPT = {"type": "response.interrupt", "response_id": "a"}
ACCEPTED = {"type": "response.interrupt.accepted", "response_id": "a"}
NOT_FOUND = {"type": "error", "status": 400, "error": {"code": "previous_response_not_found", "message": "Gone."}}


def as_sse(events):
    return b"".join(b"data: %b\n\n" % dumps(event) for event in events)


def ours(**meta):
    flow = post(create("one"), content=as_sse(answer("a")))
    flow.metadata["codex"] = TurnMetadata(kind="turn", target="/v1/responses", outcome="completed").dump() | meta
    return flow


@pytest.fixture
def read(tmp_path):
    return lambda *flows: list(flowfile.read(save(tmp_path / "capture", *flows)))


def texts(turn):
    return [item.text for item in turn.request.items]


def test_deltas_are_rebuilt_across_a_prewarm_and_an_interrupt(read):
    created, done, cut = answer("a", "response.incomplete", incomplete_details={"reason": "interrupted"})
    warm = {"type": "response.completed", "response": {"id": "w"}}
    frames = [create("rules", generate=False), warm, create("one", parent="w"), created, done, INTERRUPT, ACCEPTED, cut]
    prewarm, first, second = read(socket(*frames, create("two\u2028", parent="a"), ACCEPTED, *answer("b")))
    assert (prewarm.meta.prewarm, prewarm.meta.number, prewarm.meta.attempts) == (True, 0, [])
    assert (first.meta.outcome, first.meta.seconds, first.meta.first_output) == ("interrupted", 5, 2)
    assert texts(second) == ["rules", "one", "a", "two\u2028"]
    assert (second.meta.number, second.meta.new_items, second.meta.response_id) == (2, 1, "b")
    assert second.frame == dumps(create("two\u2028", parent="a"))
    assert [event.json() for event in second.events] == answer("b")


def test_an_unknown_parent_has_the_servers_outcome(read):
    frames = [create("one", parent="x"), NOT_FOUND, create("two", parent="y"), *answer("a")]
    turns = read(socket(*frames, create("three", parent="a"), *answer("b"), create("four"), *answer("c")))
    assert [(turn.status, turn.meta.outcome, turn.meta.complete) for turn in turns] == [
        (400, "failed", False),
        (200, "completed", False),
        (200, "completed", False),
        (200, "completed", True),
    ]
    assert [(finding.n, finding.kind) for finding in lint(turns)] == [(1, "lost-history")]


@pytest.mark.parametrize(("by_client", "outcome"), [(True, "cancelled"), (False, "failed")])
def test_a_socket_that_closes_in_a_turn(read, by_client, outcome):
    cut, waiting = read(socket(create("one"), *answer("a")[:2], create("two"), closed_by_client=by_client))
    assert (cut.meta.outcome, waiting.meta.outcome, [item.text for item in cut.reply.items]) == (
        outcome,
        outcome,
        ["a"],
    )


def test_posts_of_every_shape(read):
    zstd = post(create("one"), content=as_sse(answer("a")))
    zstd.request.encode("zstd")
    zstd.response.encode("br")
    document = post(create("two"), content=dumps({"id": "b", "output": [answer("b")[1]["item"]]}))
    elsewhere = post(create("three"), 502, b"<h1>Down</h1>", url="http://127.0.0.1:9/gateway/responses")
    search = post({"input": "four"}, content=b"{}", url="http://127.0.0.1:9/backend-api/codex/alpha/search")
    records = read(tflow.ttcpflow(), tflow.tflow(resp=True), zstd, document, elsewhere, search)
    assert [(r.meta.kind, texts(r), [item.text for item in r.reply.items]) for r in records] == [
        ("turn", ["one"], ["a"]),
        ("turn", ["two"], ["b"]),
        ("turn", ["three"], []),
        ("sibling", ["four"], []),
    ]
    assert records[2].meta.error_message == "The backend answered 502: Down"


def test_no_record_holds_a_credential(read):
    quoting = {"type": "error", "status": 401, "error": {"message": f"Bad token {TOKEN}"}}
    for record in read(post(create(TOKEN), 401, dumps(quoting)), socket(create(TOKEN), quoting)):
        held = repr((record.meta, record.headers, record.response_headers, record.frame, record.response_body))
        assert "Bad token [masked]" in held
        assert TOKEN not in held + record.body.decode() and HEADERS["cookie"] not in held


def test_a_copy_of_the_token_is_masked_in_headers_and_errors(read):
    broken = post(create("one"), headers={"x-forwarded-authorization": f"Bearer {TOKEN}"})
    broken.response.headers["x-echo"] = TOKEN
    broken.error = tflow.terr(f"Illegal header value {TOKEN}")
    on_a_socket = socket(create("two"), *answer("a"))
    on_a_socket.request.headers["x-forwarded-authorization"] = f"Bearer {TOKEN}"
    for record in read(broken, on_a_socket):
        assert record.headers["x-forwarded-authorization"] == "Bearer [masked]"
        assert TOKEN not in repr((record.meta, record.response_headers, record.response_body))


def test_a_turn_that_the_user_resent_is_no_part_of_its_thread(read):
    first, again = (post(create("one"), content=as_sse(answer(name))) for name in "ab")
    following = create("one", "two")
    following["input"].insert(1, answer("a")[1]["item"])
    last = post(following, content=as_sse(answer("c")))
    assert [finding.kind for finding in lint(read(first, again, last))] == ["lost-answer"]
    again.is_replay = "request"
    assert list(lint(read(first, again, last))) == []


def saved(*flows, **changes):
    return b"".join(tnetstring.dumps(flow.get_state() | changes) for flow in flows)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "it is empty"),
        (b"Dear diary", "it is not a flow file"),
        (b"999999999999:and then nothing", "it is not a flow file"),
        (b"999999999999:4:type;", "it is cut short"),
        (b'\xef\xbb\xbf{"log": {}}', "it is JSON or HAR"),
        (gzip.compress(b"", mtime=0), "it is empty"),
        (b"PK\x03\x04", "it is an archive"),
        (saved(tflow.tflow(), tflow.tdnsflow()), "it has 2 flows, but no Codex turn"),
        (saved(ours()) + b"\0" * 99, "flow 2, .*: it is damaged. 1 turn could be read"),
        (saved(ours())[:-900] + b"12" + saved(ours(), ours()), "flow 1, .*: it is damaged. 2 turns could be read"),
        (saved(ours(version=99)), "flow 1, .*: it was written by a newer mitmcodex"),
        (saved(ours(number="one"), ours()), "flow 1, .*: its record of a turn is damaged .* 1 turn could be read"),
        (saved(ours(), version=999), "flow 1, .*: it was written by a newer mitmproxy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_reason(tmp_path, content, reason):
    (tmp_path / "bad.flows").write_bytes(content)
    with pytest.raises(CaptureError, match=rf"Cannot read .*bad\.flows: {reason}"):
        list(flowfile.read(tmp_path / "bad.flows"))


def test_neither_a_long_socket_nor_a_download_is_loaded_whole(tmp_path):
    frames = [frame for n in range(200) for frame in (create("x" * 100_000), *answer(str(n)))]
    path = save(tmp_path / "long", tflow.tflow(resp=tflow.tresp(content=b"x" * 20_000_000)), socket(*frames))
    positions = []
    tracemalloc.start()
    try:
        assert sum(1 for _ in flowfile.read(path, lambda done, size: positions.append(done))) == 200
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()
    assert len(positions) > 200 and positions == sorted(positions) and positions[-1] == path.stat().st_size


FRAMES = [create("one"), *answer("a", usage={"input_tokens": 1}), create("two", parent="a"), NOT_FOUND]
FLOWS = [socket(*FRAMES), post(create("one"), content=as_sse(answer("a"))), ours(frame=b"{}", edited=True)]
_LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)


def nested(leaves):
    return st.recursive(leaves, lambda v: st.lists(v, max_size=3) | st.dictionaries(st.text(max_size=3), v, max_size=3))


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@st.composite
def with_a_value_changed(draw, encoded, decode, values):
    document = decode(encoded)
    holder, key = draw(st.sampled_from(list(places(document))))
    holder[key] = draw(values)
    return document


@st.composite
def spliced(draw):
    whole = saved(*FLOWS)
    start = draw(st.integers(0, len(whole)))
    return (
        whole[:start] + (new := draw(st.binary(max_size=4))) + whole[start + draw(st.sampled_from([len(new), 9999])) :]
    )


def odd_states():
    states = tnetstring.dumps([flow.get_state() for flow in FLOWS])
    changed = with_a_value_changed(states, tnetstring.loads, nested(_LEAVES | st.binary(max_size=5)))
    return changed.map(lambda flows: b"".join(map(tnetstring.dumps, flows)))


@st.composite
def odd_frames(draw):
    frames = draw(with_a_value_changed(dumps(FRAMES), json.loads, nested(_LEAVES)))
    flow = socket(*FRAMES)
    for message, frame in zip(flow.websocket.messages, frames, strict=True):
        message.content = dumps(frame)
    return saved(flow, post(frames[0], content=as_sse(frames[1:])))


@settings(max_examples=250)
@given(st.binary() | spliced() | odd_states() | odd_frames())
def test_generated_bytes_give_turns_or_a_capture_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "generated.flows"
    path.write_bytes(content)
    records = []
    with contextlib.suppress(CaptureError):
        records.extend(flowfile.read(path))
        assert records
    for record in records:
        assert record.meta.summary().encode()
        assert isinstance(record.frame + record.body + record.response_body, bytes)
    assert all(str(finding).isprintable() for finding in lint(records))

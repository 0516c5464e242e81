import contextlib
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mitmcodex.protocol import sse
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event

cuts = st.lists(st.integers(0, 400), max_size=12)
noise = st.lists(
    st.sampled_from([b"data:", b"\r", b"\n", b" ", b'{"type":"a"', b"}"]) | st.binary(max_size=3), max_size=30
)


def decode(stream, points, **options):
    decoder = sse.Decoder(**options)
    chunks = [stream[start:end] for start, end in itertools.pairwise([0, *sorted(points), len(stream) + 400])]
    return [event for chunk in chunks for event in decoder.feed(chunk)] + decoder.close()


@given(
    st.lists(st.text(st.characters(codec="utf-8") | st.sampled_from("\u2028\u0085")), max_size=4),
    st.sampled_from(["\n", "\r", "\r\n"]),
    cuts,
)
def test_events_survive_any_split_and_any_line_ending(texts, end, points):
    payloads = [json.dumps({"type": "t", "text": text}, ensure_ascii=False) for text in texts]
    stream = "".join(f": comment{end}event: t{end}data: {data}{end}{end}" for data in [*payloads, "[DONE]"])
    assert decode(stream.encode(), points) == [Event("t", data.encode()) for data in payloads]


@given(noise.map(b"".join), cuts)
def test_any_bytes_give_the_same_valid_text_however_they_are_split(stream, points):
    events = decode(stream, points)
    assert events == decode(stream, [])
    assert all(event.data.decode() for event in events)
    with contextlib.suppress(Failure):
        decode(stream, points, max_event=10)


@given(st.lists(noise.map(b"".join) | st.just(b'event: a\ndata: {"type":"a"}\n\n'), max_size=5))
def test_a_chunk_that_is_one_event_reads_as_it_would_byte_by_byte(chunks):
    stream = b"".join(chunks)
    assert decode(stream, itertools.accumulate(map(len, chunks))) == decode(stream, range(len(stream)))


def test_a_bom_several_data_lines_and_a_missing_last_blank_line():
    (event,) = sse.decode(b'\xef\xbb\xbfdata:{"a":1,\ndata: "type":"late"}')
    assert (event.type, event.data) == ("late", b'{"a":1,\n"type":"late"}')
    assert sse.decode(sse.encode([event])) == [event]
    assert sse.decode(b'data: {"type":"response.completed","respo') == []


@pytest.mark.parametrize("chunk", [b"x" * 30, b"data: " + b"x" * 30 + b"\n"])
def test_an_endless_event_is_refused(chunk):
    with pytest.raises(Failure, match="codex_max_event"):
        decode(chunk * 10, range(0, 400, 30), max_event=100)

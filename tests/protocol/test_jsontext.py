import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mitmcodex.protocol import jsontext

texts = st.text(st.characters() | st.characters(categories=["Cs"]) | st.sampled_from('"\\[]{},: '), max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(texts, values, max_size=4), st.sampled_from([None, 2]))
def test_an_object_splits_and_joins_to_the_same(document, indent):
    data = json.dumps(document, indent=indent).encode()
    assert json.loads(jsontext.join_members(jsontext.members(data))) == json.loads(data)


@given(st.lists(values, max_size=4))
def test_elements_keep_their_exact_bytes(document):
    encoded = [json.dumps(value, indent=1).encode() for value in document]
    assert jsontext.elements(b" [ %b ] " % b" , ".join(encoded)) == encoded


def test_numbers_that_python_cannot_hold_pass_beside_a_lone_surrogate():
    parts = [b"1e999", b"9" * 5000, rb'"\ud83d"']
    assert jsontext.elements(jsontext.join_elements(parts)) == parts
    assert len(jsontext.loads(jsontext.join_elements(parts))) == 3


@given(st.binary(max_size=40) | st.text('[]{}",:\\ud80 1aN', max_size=30).map(str.encode))
def test_any_bytes_are_read_or_called_malformed(data):
    for read in (jsontext.loads, jsontext.members, jsontext.elements):
        with contextlib.suppress(jsontext.Malformed):
            read(data)
    assert isinstance(jsontext.peek(data), dict)


def test_depth_counts_brackets_outside_strings_only():
    def nested(depth):
        return b"[" * depth + json.dumps('\\"' + "[" * 999 + "\\").encode() + b"]" * depth

    jsontext.check_depth(nested(jsontext.MAX_DEPTH))
    with pytest.raises(jsontext.TooDeep):
        jsontext.check_depth(nested(jsontext.MAX_DEPTH + 1))

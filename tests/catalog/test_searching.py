"""`sessions --grep` finds text as a person reads it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mitmcodex.catalog.scanning import Sieve
from tests.catalog.places import in_history, keep, listed
from tests.usage.rollout_writer import Rollout
from tests.usage.written import run, said, turn

_TEXT = st.lists(st.sampled_from(["otter", "Sea", *"aZ9 \"\\/<&'\n\téÉжЖσΣ日😀.["]), max_size=8).map("".join)


@given(_TEXT, _TEXT.filter(bool), _TEXT, st.lists(st.booleans(), min_size=1, max_size=2), st.booleans())
def test_the_sieve_lets_a_text_through_however_it_is_escaped(before, text, after, layers, is_upper):
    written = before + text + after
    for is_ascii in layers:
        written = json.dumps(written, ensure_ascii=is_ascii)
    assert Sieve.of(text.upper() if is_upper else text.lower()).passes(written.encode())


@pytest.mark.parametrize("is_ascii", [True, False])
def test_text_is_found_and_keys_and_sealed_content_are_not(is_ascii):
    rollout = Rollout().ask('Say "CAFÉ" to\nC:\\Users\\Жора, then stop')
    rollout.item({"type": "reasoning", "summary": [], "encrypted_content": "gAAAAsealedBits"})
    rollout.run('grep "a\\b" 日本.txt', 100, prints="first\n\x1b[31mred\x1b[0m alert\nred alert again\nlast").answer(
        200
    )
    lines = (json.dumps(line, ensure_ascii=is_ascii) + "\n" for line in rollout.lines)
    keep(rollout).write_text("".join(lines), "utf-8")

    def hits(text):
        return [(hit["n"], hit["text"]) for hit in listed("--grep", text)[0]["matches"]]

    assert hits('say "café"') == [(1, 'Say "CAFÉ" to')]
    assert hits("c:\\users\\жОРА") == [(1, "C:\\Users\\Жора, then stop")]
    assert hits('"a\\b" 日本') == [(1, 'grep "a\\b" 日本.txt')]
    assert hits("RED ALERT") == [(2, "red alert"), (2, "red alert again")]
    assert "#2, output of exec_command" in run("sessions", "--grep", "alert").stdout
    for absent in ("sealedBits", "encrypted_content", "cmd", "input_text", '\\"café', "first\\n"):
        assert listed("--grep", absent, status=1) == []


def test_a_hit_is_its_own_conversations_and_its_number_opens_it():
    in_history(
        "11110001",
        turn(1, 100, thread="one"),
        turn(2, 100, thread="two"),
        turn(3, 100, thread="two", extends=2, adds=[said("user", "The otter")]),
    )
    [row] = listed("--grep", "OTTER")
    assert (row["id"], row["match"]["n"]) == ("two", 2)
    assert "The otter" in run("show", "two", 2).stdout

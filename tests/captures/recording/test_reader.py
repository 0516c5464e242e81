"""Recordings as people write, save and damage them."""

import contextlib
import gzip
import io
import itertools
import json
import os
import random
import re

import attrs
import pytest
from mitmproxy.io import tnetstring

from mitmcodex.captures import sources
from mitmcodex.captures.damage import Damage
from mitmcodex.captures.record import CaptureError, NotRead
from mitmcodex.captures.recording import lines, reader
from mitmcodex.cli.reading import read
from mitmcodex.display import layout, pages
from mitmcodex.lint.findings import lint
from mitmcodex.mitm.files.export import flow_of
from mitmcodex.protocol.compression import zstd
from tests.support import EXAMPLES, ROOT
from tests.support.recordings import HEADER, decoded, encoded, everything

SAMPLE = (ROOT / "tests" / "release" / "frozen" / "recording-format-1.jsonl").read_bytes()
GOOD = HEADER + '{"item":"q","is":{"role":"user","content":"Hi"}}\n{"turn":"one","adds":["q"]}\n'


@pytest.fixture
def opened(tmp_path):
    def turns_in(data):
        (tmp_path / "file").write_bytes(data.encode(errors="surrogateescape") if isinstance(data, str) else data)
        return list(read(tmp_path / "file"))

    return turns_in


def test_what_a_line_by_hand_leaves_out_is_worked_out():
    _, second, third, refused = decoded(
        GOOD
        + '{"turn": 2, "extends": "one", "model": "m", "output": [{"role": "assistant", "content": "Yes?"}]}\n'
        + '{"turn": 3, "extends": 2, "adds": ["q"], "usage": {"input": 7}, "some_later_fact": [1]}\n'
        + '{"turn": 4, "extends": 3, "status": 429, "body": {"error": {"type": "usage_limit_reached"}}}'
    )
    assert json.loads(second.body) == {"model": "m", "stream": True, "input": [{"role": "user", "content": "Hi"}]}
    assert (second.reply.outcome(), [item.text for item in second.reply.items]) == ("completed", ["Yes?"])
    assert [item.text for item in third.request.items] == ["Hi", "Yes?", "Hi"]
    assert (third.meta.number, third.meta.items, third.meta.new_items, third.reply.usage.input) == (3, 3, 1, 7)
    assert (refused.meta.outcome, refused.status, b"usage_limit" in refused.response_body) == ("failed", 429, True)


@pytest.mark.parametrize(
    "saved",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b"\n \t\n"),
        lambda data: data.rstrip(),
        lambda data: data.decode().encode("utf-16"),
        gzip.compress,
        zstd.compress,
    ],
)
def test_the_way_it_was_saved_changes_nothing(opened, saved):
    assert everything(opened(saved(SAMPLE))) == everything(decoded(SAMPLE))


def test_the_example_in_the_docs_opens(opened):
    page = (ROOT / "docs" / "recordings.md").read_text("utf-8")
    first, second = opened(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    assert [item.text for item in second.request.items] == ["Which fruit?", "A pear.", "Why?"]
    assert (first.reply.items[0].text, second.status) == ("A pear.", 429)


def test_facts_are_read_without_any_item(tmp_path):
    (tmp_path / "file").write_bytes(re.sub(rb'"is":.*', b"unreadable", SAMPLE))
    facts = [(turn.started_at, turn.meta) for turn in read(tmp_path / "file", detail="facts")]
    assert facts == [(t.started_at, attrs.evolve(t.meta, frame=None, client_headers={})) for t in decoded(SAMPLE)]


def test_recordings_can_be_joined(opened):
    assert [turn.body for turn in opened(SAMPLE + GOOD.encode())] == [t.body for t in decoded(SAMPLE) + decoded(GOOD)]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"turn":"x","adds":["lost"]}\n', 'it names "lost", which no earlier line has'),
        ('{"turn":"x","extends":"x"}\n', 'it names "x", which no earlier line has'),
        ('{"turn":"x","extends":"q"}\n', 'it extends "q", which is not a turn'),
        ('{"turn":"x","adds":["one"]}\n', 'it names the turn "one" where an item'),
        ('{"turn":"x","adds":["q/text"]}\n', "that item has no such part"),
        ('{"turn":"x","extends":"one","keep":2}\n', "it keeps 2 items of only 1"),
        ('{"turn":"x","adds":[[0,9]]}\n', "it takes the items 0 to 9 of only 0"),
        ('{"turn":"x","usage":"much"}\n', "at `$.usage`"),
        ('{"turn":"x","at":1e30}\n', "out of range"),
        ('{"item":"q","is":{}}\n', 'the name "q" is taken'),
        ('{"item":"r"}\n', 'it needs the key "is"'),
        ('{"trun":"x"}\n', 'it needs one of the keys "item", "value" and "turn"'),
        ('{"turn":"x","ouput":[]}\n', 'it has the key "ouput". Write "output"'),
        ('{"turn":"x",}\n', "it is not one whole JSON object"),
        ('{"item":"r","is":"caf\udce9"}\n', "it is not UTF-8"),
        ('{"item":"r","is":' + "[" * 100_000 + "\n", "nested too deeply"),
        ('{"turn":"x",}', "it is not one whole JSON object"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_named_with_what_could_be_read(opened, tmp_path, line, reason):
    expected = f"Cannot read {re.escape(str(tmp_path))}.file: line 5: .*{re.escape(reason)}.* [12] turns? could be read"
    with pytest.raises(CaptureError, match=expected):
        opened(GOOD + "\n" + line)


def test_a_last_line_that_is_cut_anywhere_is_no_error(opened, capsys):
    last = (
        '{"turn":"x","at":-1.5e+3,"resent":false,"body":null,"adds":[{"content":"é \\u00e9\\ud83d\\ude00"}]}'.encode()
    )
    for end, padding in itertools.product(range(1, len(last)), (b"", b"\0" * 9)):
        assert len(opened(GOOD.encode() + last[:end] + padding)) == 1
        assert "cut short, or still being written, in line 4" in capsys.readouterr().err


def salvaged(data):
    turns = reader.read(io.BytesIO(data), lambda done, size: None, damage := Damage())
    return list(turns), damage


def test_whichever_line_is_cut_only_its_own_turn_is_lost_and_no_turn_passes_for_whole():
    rows, whole = SAMPLE.splitlines(keepends=True) * 2, decoded(SAMPLE * 2)
    for index, row in enumerate(rows):
        turns, damage = salvaged(b"".join([*rows[:index], row[: len(row) // 2] + b"\n", *rows[index + 1 :]]))
        assert (damage.first.startswith(f"line {index + 1}: "), damage.others) == (True, [])
        places = [place for place, each in enumerate(rows) if each.startswith(b'{"turn"')]
        originals = [turn for place, turn in zip(places, whole, strict=True) if place != index]
        for turn, original in zip(turns, originals, strict=True):
            assert turn.meta.usage == original.meta.usage
            if lines.LOST in turn.request.items:
                assert not turn.meta.complete
            else:
                assert (turn.body, turn.reply.items) == (original.body, original.reply.items), index


def test_a_recording_that_was_joined_to_a_cut_one_or_follows_a_newer_one_is_whole():
    for start in (GOOD + '{"turn":"x","ad', '{"mitmcodex":"recording","version":2}\n{"turn":1}\nanything\n'):
        turns, damage = salvaged(start.encode() + SAMPLE)
        assert everything(turns[start.startswith(GOOD) :]) == everything(decoded(SAMPLE))
        assert (bool(damage.first), damage.others) == (True, [])


def test_turns_that_extend_each_other_end():
    turns, _ = salvaged(
        f'{HEADER}{{"turn":1,"extends":2}}\n{{"turn":2,"extends":1}}\n{{"turn":3,"extends":1}}'.encode()
    )
    assert [turn.meta.complete for turn in turns] == [False] * 3


def test_a_missing_header_and_a_later_version_are_refused(opened):
    for headless in (GOOD.removeprefix(HEADER), "# A comment\n" + GOOD):
        with pytest.raises(CaptureError, match="line 1: a recording starts with the line"):
            opened(headless)
    with pytest.raises(CaptureError, match=r"newer mitmcodex \(recording format 2\)\. Upgrade"):
        opened('{"mitmcodex":"recording","version":2,"turn":{}}\nanything')


@pytest.mark.parametrize("pack", [gzip.compress, zstd.compress])
def test_a_cut_archive_gives_the_turns_before_the_cut(opened, pack):
    noise = b'{"value":"noise","is":"%b"}\n' % random.Random(0).randbytes(300_000).hex().encode()
    with pytest.raises(CaptureError, match=r"cut short or damaged\. 1 turn could"):
        opened(pack(GOOD.encode() + noise)[:-100])


def multiplied(levels, times):
    values = [json.dumps({"value": f"v{n}", "is": [{"$": f"v{n - 1}"}] * times}) for n in range(1, levels + 1)]
    return "\n".join(['{"value":"v0","is":"xxxxxxxx"}', *values, f'{{"turn":"x","adds":["v{levels}"]}}'])


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        (multiplied(7, 100), "expands past the limit"),
        (multiplied(20, 1), "more than 8 deep"),
        ('{"value":"a","is":{"$":"a"}}\n{"turn":"x","request":"a"}', "go in a circle"),
        ('{"value":"a","quoted":{"like":"a","with":{}}}\n{"turn":"x","request":"a"}', "go in a circle"),
        ("\n".join(f'{{"turn":{n + 1},"extends":{n or '"one"'},"adds":[[0,{2**n}]]}}' for n in range(40)), "expands"),
        (
            json.dumps({"turn": "x", "events": [{"deltas": {"delta": "", "a": "x" * 999}, "cuts": [0] * 9999}]}),
            "expands",
        ),
        (json.dumps({"value": "long", "is": "x" * 2**20}), "line 4: it is longer than the limit of 1 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_past_a_limit_is_refused(opened, monkeypatch, more, reason):
    monkeypatch.setattr(lines, "MAX_LINE", 2**20)
    monkeypatch.setattr(lines, "MAX_TURN", 2**21)
    with pytest.raises(CaptureError, match=reason):
        opened(GOOD + more)


def test_an_archive_is_not_unpacked_without_end(opened, monkeypatch):
    monkeypatch.setattr(sources, "_ALWAYS_UNPACKED", 2**20)
    with pytest.raises(CaptureError, match="unpacks to more than the limit of 1 MB"):
        opened(zstd.compress(GOOD.encode() + b"\n" * 2**22))


SWAPS = [None, -1, 0, 2**70, 1e300, "", "i3", "t1", "\x1b[2J", True, [], {}, [[0, 1]], {"$": "t1"}, {"$": "..."}, ["x"]]


def with_a_value_swapped(value, chance):
    if not (isinstance(value, dict | list) and value) or chance.random() < 0.1:
        return chance.choice(SWAPS)
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.15:
        del value[key]
    else:
        value[key] = with_a_value_swapped(value[key], chance)
    return value


def damaged(chance):
    rows = SAMPLE.splitlines()
    for _ in range(chance.randint(1, 2)):
        index, kind = chance.randrange(1, len(rows)), chance.random()
        if kind < 0.8:
            index = chance.choice([index, *(n for n, row in enumerate(rows) if row.startswith(b'{"turn"'))])
            with contextlib.suppress(ValueError):
                rows[index] = json.dumps(with_a_value_swapped(json.loads(rows[index]), chance)).encode()
        elif kind < 0.9:
            rows.insert(chance.randrange(len(rows)), rows.pop(index))
        else:
            place = chance.randrange(len(rows[index]))
            rows[index] = rows[index][:place] + chance.randbytes(1) + rows[index][place + 1 :]
    return b"\n".join(rows)


def test_damage_gives_turns_that_every_command_can_use_or_a_line_number(opened):
    """`FUZZ=100000 scripts/test -k test_damage` goes on for longer."""
    refused, rounds = 0, int(os.environ.get("FUZZ", 400))
    for seed in range(rounds):
        try:
            turns = opened(damaged(random.Random(seed)))
        except CaptureError as error:
            assert re.search(r"line \d+: |not a flow file", str(error)), seed
            refused += 1
            continue
        json.dumps([each[-1] for each in everything(turns)])
        list(lint(turns))
        assert [turn.body for turn in decoded(encoded(turns))] == [turn.body for turn in turns], seed
        for turn in turns:
            assert "\x1b" not in layout.as_text(pages.whole_page(turn, full=True)), seed
            tnetstring.dumps(flow_of(turn).get_state())
    assert rounds / 10 < refused < rounds * 9 / 10


@pytest.mark.parametrize(
    ("detail", "parts"),
    [("facts", "headers body request reply quota"), ("items", "frame events response_body response_headers")],
)
def test_a_turn_that_was_read_in_part_does_not_pass_for_a_whole_one(detail, parts):
    turn, *_ = read(EXAMPLES / "hello.jsonl", detail=detail)
    assert turn.meta.outcome == "completed"
    for part in parts.split():
        with pytest.raises(NotRead):
            getattr(turn, part)

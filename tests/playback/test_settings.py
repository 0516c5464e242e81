"""A cassette keeps its matching settings."""

import re

import pytest

from mitmcodex.captures.record import CaptureError
from mitmcodex.playback.cassette import Cassette
from mitmcodex.playback.matching import Matcher
from mitmcodex.playback.settings import combined, stored_in
from mitmcodex.playback.writing import written
from mitmcodex.secrets.scrubber import Scrubber
from tests.support.recordings import HEADER, by_hand, decoded, invoke

BUILD, DAY = re.compile(r"build \d+"), re.compile("Monday")
TEXT = Matcher(ignored=(BUILD,), outputs="text")


def save(path, matcher, before=b""):
    cassette = Cassette.of(decoded(by_hand({"asks": "Hi", "says": "Hello."})), matcher=matcher)
    path.write_bytes(data := b"".join(written(cassette, Scrubber(), before)))
    return data


def test_they_outlast_an_addition_a_scrub_and_an_editor(tmp_path):
    path, wider = tmp_path / "run.jsonl", combined(TEXT, Matcher(ignored=(DAY,)))
    first = save(path, TEXT)
    assert b'{"value":"matching","is":{"version":1,"ignore":["build \\\\d+"],"outputs":"text"}}\n' in first
    assert (save(path, TEXT, first).count(b"matching"), stored_in(path)) == (1, TEXT)
    path.write_bytes(b"\xef\xbb\xbf" + save(path, wider, first).replace(b"\n", b"\r\n").replace(b'":', b'": '))
    assert invoke("scrub", path, tmp_path / "copy.jsonl").exit_code == 0
    assert stored_in(path) == stored_in(tmp_path / "copy.jsonl") == Matcher(ignored=(BUILD, DAY), outputs="text")


def test_only_an_option_that_is_given_overrides_them():
    strict = Matcher(strict=True, outputs="status")
    assert combined(strict, Matcher()).strict and combined(TEXT, Matcher()).compares_text
    assert not any(combined(stored, Matcher(outputs="status")).compares_text for stored in (strict, TEXT))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ('{"version":2,"fuzzy":true}', "Upgrade mitmcodex"),
        ('{"version":1,"ignores":[]}', "unknown field `ignores`"),
        ('{"version":1,"ignore":["("]}', "unterminated subpattern"),
        ('{"version":1,"outputs":"all"}', "outputs"),
    ],
)
def test_a_line_that_cannot_be_used_is_named(tmp_path, settings, reason):
    (path := tmp_path / "run.jsonl").write_text(f'{HEADER}{{"value":"matching","is":{settings}}}\n', "utf-8")
    with pytest.raises(CaptureError, match=f"run.jsonl, line 2: .*{reason}"):
        stored_in(path)

"""`convert`, and `scrub` between the formats."""

import gzip
import stat
import subprocess
import sys

import pytest

from mitmcodex.cli.reading import read
from tests.support import ROOT, mitmcodex
from tests.support.flowfiles import TOKEN, answer, create, save, socket

SAMPLE = ROOT / "tests" / "release" / "frozen" / "recording-format-1.jsonl"
KEY = "ghp_" + "a1B2" * 9


@pytest.fixture
def stock(tmp_path):
    frames = [create(f"{KEY} is bob@corp.example's"), *answer("a"), create("two", parent="a"), *answer("b")]
    return save(tmp_path / "stock.mitm", socket(*frames))


def test_a_packed_stock_capture_lists_the_same_after_both_ways(stock, tmp_path):
    packed, recording, flows = tmp_path / "stock.gz", tmp_path / "a.jsonl", tmp_path / "b.mitm"
    packed.write_bytes(gzip.compress(stock.read_bytes()))
    assert (mitmcodex("convert", packed, recording).returncode, mitmcodex("convert", recording, flows).returncode) == (
        0,
        0,
    )
    [listed] = {mitmcodex("turns", "--json", path).stdout for path in (stock, recording, flows)}
    assert listed.count('"rebuilt": true') == 2
    assert TOKEN not in recording.read_text("utf-8") and stat.S_IMODE(recording.stat().st_mode) == 0o600


def test_a_cut_file_is_converted_as_far_as_it_goes_but_never_over_itself(tmp_path):
    (cut := tmp_path / "cut.jsonl").write_bytes(SAMPLE.read_bytes()[:-9])
    done = mitmcodex("convert", cut, tmp_path / "whole.jsonl")
    assert (done.returncode, len(list(read(tmp_path / "whole.jsonl")))) == (0, 7)
    assert "also reads or writes that file" in mitmcodex("convert", cut, cut).stderr
    assert [mitmcodex("show", cut, row).returncode for row in (7, 8)] == [0, 2]


@pytest.mark.parametrize(("source", "target"), [("stock.mitm", "o.jsonl"), ("in.jsonl", "o.jsonl"), ("in.jsonl", "o")])
def test_scrub_takes_either_format_and_keeps_the_mode(stock, tmp_path, source, target):
    mitmcodex("convert", stock, tmp_path / "in.jsonl")
    (out := tmp_path / target).touch()
    out.chmod(0o640)
    assert "secrets: " in mitmcodex("scrub", tmp_path / source, out).stdout
    assert KEY.encode() not in out.read_bytes() and b"bob@" not in out.read_bytes()
    first, second = read(out)
    assert first.request.items[0] == second.request.items[0] and "@example.com" in second.request.items[0].text
    assert (stat.S_IMODE(out.stat().st_mode), out.read_bytes().startswith(b"{")) == (0o640, target == "o.jsonl")


def test_a_baseline_keeps_its_mode(stock):
    assert mitmcodex("replay", "--update", stock).returncode == 0
    (baseline := stock.with_name("stock.mitm.baseline.json")).chmod(0o600)
    written = baseline.stat().st_ino
    assert mitmcodex("replay", "--update", stock).returncode == 0
    assert (baseline.stat().st_ino != written, stat.S_IMODE(baseline.stat().st_mode)) == (True, 0o600)


@pytest.mark.parametrize("command", [["turns"], ["lint"], ["scrub", "o.jsonl"]])
def test_reading_a_recording_does_not_import_mitmproxy(command, tmp_path):
    line = [sys.executable, "-X", "importtime", "-m", "mitmcodex.cli", command[0], SAMPLE, *command[1:]]
    done = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert done.stdout and "msgspec" in imported and imported.isdisjoint({"mitmproxy", "rich", "httpx", "asyncio"})

"""Cassettes of real Codex, replayed both ways, and flow files of the same scenarios from an earlier day."""

import re
from pathlib import Path

import pytest

from mitmcodex.mitm.files import flowfile
from mitmcodex.testing import Codex, Proxy
from tests.captures.scenarios import CASSETTES, SCENARIOS, model_of
from tests.support import ROOT, SCRIPT, mitmcodex
from tests.support.recordings import invoke

HERE = Path(__file__).parent
RECORDED = {name: HERE / "recorded" / f"{name}.mitm" for name in SCENARIOS}


def turns_in(path):
    return [turn for turn in flowfile.read(path) if turn.meta.kind == "turn" and not turn.meta.prewarm]


def test_they_replay_through_the_pipeline():
    done = mitmcodex("replay", *RECORDED.values(), *CASSETTES.iterdir())
    assert (done.returncode, done.stdout.count("no findings")) == (0, 8), done.stdout


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_run_from_another_day_and_folder_gives_the_same_cassette(name, tmp_path):
    cassette, copy = CASSETTES / f"{name}.jsonl", tmp_path / "copy.jsonl"
    for source in (RECORDED[name], cassette):
        assert invoke("scrub", source, copy).exit_code == 0
        assert copy.read_bytes() == cassette.read_bytes()
    assert cassette.stat().st_size < 2500


def test_each_holds_what_its_name_says():
    turns = {name: turns_in(path) for name, path in RECORDED.items()}
    assert turns["tool-loop"][1].request.items[-1].is_tool_output
    assert [turn.meta.outcome for turn in turns["steering"]] == ["interrupted", "completed"]
    assert turns["compaction"][1].reply.items[0].type == "compaction"
    assert [attempt.status for attempt in turns["failover"][1].meta.attempts] == [429, 200]


def test_none_holds_a_path_of_the_machine_that_recorded_it():
    for path in [*RECORDED.values(), *CASSETTES.iterdir(), *(ROOT / "tests/release/frozen").iterdir()]:
        assert not re.search(rb"mitmcodex-codex-|/home/\w|/Users/", path.read_bytes().replace(b"/workspace/home", b""))


@pytest.mark.parametrize(
    ("name", "transport", "answer", "real_codex"),
    [
        ("tool-loop", "bridge", "You said: What did it print?", "newest-codex"),
        ("steering", "bridge", "You said: Make it short", "newest-codex"),
        ("steering", "decline", "You said: Make it short", "pypi-codex"),
        ("compaction", "bridge", "You said: Which word?", "newest-codex"),
        ("failover", "decline", "You said: Second", "pypi-codex"),
    ],
    indirect=["real_codex"],
)
def test_real_codex_runs_against_them(name, transport, answer, real_codex):
    options = {"codex_replay": CASSETTES / f"{name}.jsonl", "codex_websockets": transport}
    with Proxy(options=options, script=SCRIPT) as proxy, Codex(proxy.base_url, model=model_of(name)) as codex:
        turns = SCENARIOS[name](codex)
        assert [turn.error for turn in turns if turn.error] == []
        assert turns[-1].answer == answer
        assert (codex.sockets, codex.retries) == (int(transport == "bridge"), 0)
        assert proxy.stop() == 0
        assert " 0 unused, 0 missed" in proxy.output

"""The history from the shell: `run`, then `sessions`, `last` and ids."""

import json
import shutil
import sys

import pytest

from mitmcodex.captures.history import history_folder
from tests.support import ROOT, mitmcodex
from tests.support.recordings import HEADER

RECORDED = ROOT / "tests" / "captures" / "recorded"
ASK = """
import os, sys
from mitmcodex.testing import ScriptedClient
login = {"authorization": sys.argv[1], "chatgpt-account-id": sys.argv[2]}
with ScriptedClient(os.environ["OPENAI_BASE_URL"], login) as c:
    c.create([c.user("<environment_context><cwd>/srv/shop</cwd></environment_context>"), c.user("Fix the till")])
    c.ask('Now say "café"')
"""


def test_a_run_is_there_afterwards(backend, me, tmp_path):
    settings = [f"--set={name}={value}" for name, value in {**backend.options, "confdir": tmp_path}.items()]
    client = [sys.executable, "-c", ASK, me.headers["authorization"], me.headers["chatgpt-account-id"]]
    done = mitmcodex("run", *settings, "--record", tmp_path / "run.jsonl", "--", *client)
    assert (done.returncode, f"keeps every conversation in {history_folder()}" in done.stderr) == (0, True)
    listed = mitmcodex("turns", "last", "--json").stdout
    assert listed == mitmcodex("turns", tmp_path / "run.jsonl", "--json").stdout

    [session] = json.loads(mitmcodex("sessions", "--json").stdout)
    assert (session["folder"], session["first_prompt"], session["turns"]) == ("/srv/shop", "Fix the till", 2)
    assert session["usage"]["input"] == sum(turn["usage"]["input"] for turn in json.loads(listed)) > 0
    short = session["id"][-8:]
    assert short in mitmcodex("sessions").stdout
    assert done.stderr.endswith(f"Conversation {short}. To see what was done: mitmcodex actions {short}\n")
    assert f"mitmcodex show {short} 2" in mitmcodex("sessions", "--grep", 'say "café"').stdout
    assert "Fix the till" in mitmcodex("show", session["path"].removesuffix(".jsonl")[-8:-4], 1).stdout


@pytest.fixture
def two_sessions():
    for name, session in (("tool-loop", "abcd0001"), ("failover", "abcd0002")):
        mitmcodex("convert", RECORDED / f"{name}.mitm", history_folder() / f"20260101-000000-{session}.jsonl")


def test_a_text_is_found_where_it_first_appeared_though_a_session_is_damaged(two_sessions):
    (history_folder() / "20260101-000000-ffffffff.jsonl").write_text("Not a recording.", "utf-8")
    done = mitmcodex("sessions", "--json", "--grep", "Process exited with code 0")
    [found] = json.loads(done.stdout)
    assert (found["path"][-14:], found["match"]["n"], found["match"]["turn"]) == ("abcd0001.jsonl", 3, 2)
    assert "ffffffff.jsonl" in done.stderr
    assert ["personal", "work"] in [row["accounts"] for row in json.loads(mitmcodex("sessions", "--json").stdout)]
    assert mitmcodex("sessions", "--grep", "in no session").returncode == 1


def test_a_name_that_is_not_one_session_says_so(two_sessions, tmp_path, monkeypatch):
    assert "Several ids start with abcd: abcd0001, abcd0002" in mitmcodex("lint", "abcd").stderr
    assert "no file and no conversation has that name" in mitmcodex("lint", "abce").stderr
    assert "Turns checked: 2." in mitmcodex("lint", "abcd0002").stdout
    monkeypatch.chdir(tmp_path)
    shutil.copy(RECORDED / "tool-loop.mitm", "last")
    assert "Turns checked: 3." in mitmcodex("lint", "last").stdout


def test_the_first_prompt_is_the_users_though_a_title_request_ended_first():
    title = {"client_metadata": {"x-codex-turn-metadata": '{"thread_source":"thread_title"}'}}
    turns = [
        {"turn": 1, "adds": [{"role": "user", "content": "Make up a title"}], "request": title},
        {"turn": 2, "adds": [{"role": "user", "content": "Fix the till"}]},
    ]
    history_folder().mkdir(parents=True)
    (history_folder() / "20260101-000000-abcd0001.jsonl").write_text(
        HEADER + "\n".join(map(json.dumps, turns)), "utf-8"
    )
    assert json.loads(mitmcodex("sessions", "--json").stdout)[0]["first_prompt"] == "Fix the till"


def test_last_before_any_run_says_how_to_get_one():
    done = mitmcodex("turns", "last")
    assert (done.returncode, "There is no recording in" in done.stderr) == (2, True)

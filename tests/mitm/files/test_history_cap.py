"""The history's cap, through `mitmcodex run`."""

import json
import os
import sys

import pytest

from mitmcodex.captures import history
from mitmcodex.captures.history import history_folder
from tests.support import mitmcodex

ASK = """
import os, sys
from mitmcodex.testing import ScriptedClient
login = {"authorization": sys.argv[1], "chatgpt-account-id": sys.argv[2]}
with ScriptedClient(os.environ["OPENAI_BASE_URL"], login) as client:
    client.ask("Hello")
"""
GB = 1024**3


@pytest.fixture
def run(backend, me, tmp_path):
    """run(*settings) has one turn, and returns the status and all that the proxy and `run` said."""

    def once(*settings):
        options = [*(f"{name}={url}" for name, url in backend.options.items()), f"confdir={tmp_path}", *settings]
        client = [sys.executable, "-c", ASK, me.headers["authorization"], me.headers["chatgpt-account-id"]]
        log = tmp_path / "log"
        done = mitmcodex("run", *(f"--set={option}" for option in options), "--log", log, "--", *client)
        said = done.stderr + log.read_text("utf-8")
        log.unlink()
        return done.returncode, said

    return once


def old_sessions():
    return [session.id for session in history.sessions(history_folder()) if session.size == GB // 4]


def test_the_cap_stays_with_the_history_until_the_user_gives_another(run):
    history_folder().mkdir(parents=True)
    for day in range(10, 22):  # 3 GB, as a release that stored no cap left them; the files are sparse
        with (path := history_folder() / f"202001{day}-000000-000000{day}.jsonl").open("wb") as file:
            file.truncate(GB // 4)
        os.utime(path, (day, day))
    twelve, cap = old_sessions(), history_folder() / "cap.json"
    for settings, expected, says in [
        ([], 0, "up to 4 GB"),
        (["codex_history=5"], 1, "Give a size with its unit"),
        (["codex_history=1k", "codex_misspelt=1"], 1, "there is no option"),
        (["codex_history=10g"], 0, "up to 10 GB"),
        ([], 0, "up to 10 GB"),
    ]:
        status, said = run(*settings)
        assert (status, says in said, old_sessions()) == (expected, True, twelve), said
    assert json.loads(cap.read_text()) == {"version": 1, "bytes": 10 * GB}

    cap.write_text('{"version":2,"bytes":1}')
    assert ("and deletes none" in run()[1], old_sessions()) == (True, twelve)
    assert "deleted 5 old recordings (1.2 GB), to keep the history under 2 GB" in run("codex_history=2g")[1]
    assert old_sessions() == twelve[5:]

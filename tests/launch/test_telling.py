"""What `mitmcodex run` tells the user and writes in its log, whatever the log's level and the room on the disk."""

import functools
import json
import shutil
import subprocess
import sys

import pytest

from mitmcodex.accounts.account import Account
from mitmcodex.accounts.login import Login
from mitmcodex.accounts.store import Store, default_path
from mitmcodex.testing import Reply
from tests.support import mitmcodex

ASK = """
import os
from mitmcodex.testing import ScriptedClient
with ScriptedClient(os.environ["OPENAI_BASE_URL"], {headers!r}) as client:
    print(client.ask("plans for the merger").text)
    client.ask("again")
"""


@pytest.fixture
def arguments(backend, me, tmp_path):
    settings = [f"--set={name}={value}" for name, value in {**backend.options, "confdir": tmp_path / "conf"}.items()]
    return lambda *more: ["run", *settings, *more, "--", sys.executable, "-c", ASK.format(headers=me.headers)]


def test_money_and_the_history_are_told_at_any_log_level(arguments, backend, start_proxy, connect, tmp_path):
    with Store(default_path()) as store:
        store.add(Account("key", Login(backend.account("key", api_key=True).auth_json()), allow_paid=True))
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf" / "config.yaml").write_text(json.dumps({"termlog_verbosity": "error"}), encoding="utf-8")
    told = mitmcodex(*arguments()).stderr
    assert (told.count("Paid use starts on key"), told.count("keeps every conversation in")) == (1, 1), told
    connect(quiet := start_proxy("-q")).ask("hello")
    quiet.wait_for("Paid use starts on key")


def test_with_the_history_off_no_file_holds_any_text(arguments, backend, tmp_path):
    backend.script(Reply(), Reply.error(400, "No plans for the merger."))
    assert mitmcodex(*arguments("--set=codex_history=off")).stdout == "You said: plans for the merger\n"
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if path.suffix == ".log"]
    assert [path for path in files if b"merger" in path.read_bytes()] == []
    mitmcodex(*arguments("--set=codex_history=off", "--log", tmp_path / "asked.log"))
    assert " | turn 2" in (tmp_path / "asked.log").read_text(encoding="utf-8")


def test_on_a_full_disk_it_runs_or_names_the_cause(arguments, tmp_path):
    resource = pytest.importorskip("resource")
    (codex := tmp_path / "codex").write_text("#!/bin/sh\necho it ran", encoding="utf-8")
    codex.chmod(0o700)

    def without_room(*more):
        command = [sys.executable, "-m", "mitmcodex.cli", *arguments(*more)[:-3], codex]
        limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (0, 0))
        return subprocess.run(command, capture_output=True, text=True, preexec_fn=limit, timeout=60)

    done = without_room()  # mitmproxy has no room for its certificates
    assert (done.returncode, "File too large" in done.stderr) == (1, True), done.stderr
    shutil.rmtree(tmp_path / "conf")
    assert mitmcodex(*arguments()).returncode == 0
    done = without_room()
    assert (done.returncode, done.stdout) == (0, "it ran\n"), done.stderr
    assert "Warning: Cannot write the proxy's log" in done.stderr

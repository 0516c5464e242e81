import os
import re
import shlex
import subprocess
import sys
import tomllib

from tests.support import ROOT
from tests.support.recordings import by_hand

USERS_TESTS = """
from mitmcodex.testing import ScriptedClient

def test_recorded(codex_replay):
    with ScriptedClient(codex_replay({capture!r}).base_url) as client:
        assert client.ask("First").text == "You said: First"

def test_drift(codex_replay):
    with ScriptedClient((proxy := codex_replay("drift.jsonl")).base_url) as client:
        assert client.create([client.tool_output(client.ask("Look").items[-1], "blue")]).text == "Seen."
    assert [(each.action, each.recorded, each.live) for each in proxy.drift] == [("look", "red", "blue")]

def test_hides_a_miss(codex_replay):
    with ScriptedClient(codex_replay({capture!r}).base_url) as client:
        client.ask("Frist")
"""


def run_pytest(folder, *arguments):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    (plugin,) = project["entry-points"]["pytest11"].values()
    command = [sys.executable, "-m", "pytest", "-q", "-p", plugin, *arguments]
    alone = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # the other plugins take most of a start
    return subprocess.run(command, cwd=folder, env=alone, capture_output=True, text=True, timeout=120)


def test_the_fixture_serves_a_capture_and_fails_a_test_that_misses(tmp_path):
    capture = str(ROOT / "tests/captures/recorded/failover.mitm")
    (tmp_path / "test_mine.py").write_text(USERS_TESTS.format(capture=capture), encoding="utf-8")
    call = {"type": "function_call", "name": "look", "arguments": {}, "call_id": "c"}
    seen = {"type": "function_call_output", "call_id": "c", "output": "red"}
    drift = by_hand({"asks": "Look", "output": [call]}, {"extends": 1, "adds": [seen], "says": "Seen."})
    (tmp_path / "drift.jsonl").write_text(drift, "utf-8")
    done = run_pytest(tmp_path)
    assert "1 output differed from the recording. To see them, add -v." in done.stdout
    assert done.returncode == 1
    assert "ERROR test_mine.py::test_hides_a_miss" in done.stdout
    assert "+ user: Frist" in done.stdout
    assert "3 passed, 1 error" in done.stdout


MARKED_TESTS = """
import pytest
from mitmcodex.testing import ScriptedClient

def ask(proxy, prompt):
    with ScriptedClient(proxy.base_url, {headers!r}) as client:
        return client.ask(prompt)

class TestAgent:
    @pytest.mark.codex_cassette(**{upstreams!r})
    @pytest.mark.parametrize("path", ["a/b"])
    def test_asks(self, codex_replay, path):
        proxy = codex_replay()
        assert ask(proxy, "Hello").text == "You said: Hello"
        assert [request.items[-1]["content"][0]["text"] for request in proxy.requests] == ["Hello"]

@pytest.mark.codex_cassette("limit", codex_record_mode="none", **{upstreams!r})
def test_by_hand(codex_replay):
    assert ask(codex_replay(), "Hello").error["type"] == "usage_limit_reached"
"""


def test_the_marker_names_a_cassette_that_the_printed_command_records(backend, me, tmp_path):
    (tmp_path / "test_mine.py").write_text(MARKED_TESTS.format(headers=me.headers, upstreams=backend.options), "utf-8")
    (folder := tmp_path / "cassettes" / "test_mine").mkdir(parents=True)
    (folder / "limit.jsonl").write_text(limit := by_hand({"asks": "Hello", "fault": "usage_limit"}), "utf-8")

    missing = run_pytest(tmp_path, "-k", "asks")
    assert (missing.returncode, backend.turns) == (1, [])
    printed = shlex.split(re.search("To record it: pytest (.*)", missing.stdout)[1])
    assert run_pytest(tmp_path, *printed).returncode == 0
    assert sorted(path.name for path in folder.iterdir()) == ["TestAgent.test_asks[a%2Fb].jsonl", "limit.jsonl"]

    assert "2 passed" in run_pytest(tmp_path, "--codex-record=new").stdout
    assert "1 passed" in run_pytest(tmp_path, "--codex-record=all", "-k", "by_hand").stdout
    assert (len(backend.turns), (folder / "limit.jsonl").read_text("utf-8")) == (1, limit)

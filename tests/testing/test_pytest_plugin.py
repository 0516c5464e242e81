import subprocess
import sys
import tomllib

from tests.support import ROOT

USERS_TESTS = """
from mitmcodex.testing import ScriptedClient

def test_recorded(codex_replay):
    with ScriptedClient(codex_replay({capture!r}).base_url) as client:
        assert client.ask("First").text == "You said: First"

def test_hides_a_miss(codex_replay):
    with ScriptedClient(codex_replay({capture!r}).base_url) as client:
        client.ask("Frist")
"""


def test_the_fixture_serves_a_capture_and_fails_a_test_that_misses(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    (plugin,) = project["entry-points"]["pytest11"].values()
    capture = str(ROOT / "tests/captures/recorded/failover.mitm")
    (tmp_path / "test_mine.py").write_text(USERS_TESTS.format(capture=capture), encoding="utf-8")
    command = [sys.executable, "-m", "pytest", "-q", "-p", plugin]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "ERROR test_mine.py::test_hides_a_miss" in done.stdout
    assert "+ user: Frist" in done.stdout
    assert "2 passed, 1 error" in done.stdout

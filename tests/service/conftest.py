"""No test here reaches a real service manager: the commands on PATH are stand-ins, and HOME is a new folder."""

import json
import os
import sys
from pathlib import Path

import pytest

from mitmcodex.service import stopping
from tests.support import mitmcodex

STAND_IN = """#!{python} -S
import json, os, plistlib, shlex, subprocess, sys
from pathlib import Path

here, words = Path(__file__).parent, [Path(sys.argv[0]).name, *sys.argv[1:]]
with (here / "calls").open("a") as calls:
    print(json.dumps(words), file=calls)
if (here / "fails").exists() and (here / "fails").read_text() in words:
    sys.exit("The stand-in refuses.")
command = None
if "restart" in words:
    unit = Path.home() / ".config/systemd/user" / words[-1]
    command = shlex.split(unit.read_text().partition("ExecStart=")[2].splitlines()[0].replace("%%", "%"))
elif "bootstrap" in words:
    command = plistlib.loads(Path(words[-1]).read_bytes())["ProgramArguments"]
if command:  # like a real manager, it passes on nothing of the user's shell
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.Popen(command, env={{"HOME": str(Path.home())}}, cwd="/", start_new_session=True, **quiet)
"""


class StandIns:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        for name in ("systemctl", "launchctl", "reg"):
            (folder / name).write_text(STAND_IN.format(python=sys.executable), encoding="utf-8")
            (folder / name).chmod(0o700)

    def refuse(self, word):
        (self.folder / "fails").write_text(word, encoding="utf-8")

    @property
    def calls(self):
        return [json.loads(line) for line in (self.folder / "calls").read_text(encoding="utf-8").splitlines()]


@pytest.fixture(autouse=True)
def stand_ins(private_state, tmp_path, monkeypatch):
    if sys.platform == "win32":
        pytest.skip("the stand-ins need a #! line")
    monkeypatch.setenv("PATH", f"{tmp_path / 'stand-ins'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("MITMCODEX_HOME", str(tmp_path / 'it\'s 100% "state"'))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    yield StandIns(tmp_path / "stand-ins")
    if stopping.keepers():
        stopping.stop(print)


@pytest.fixture
def config():
    path = Path(os.environ["CODEX_HOME"], "config.toml")
    path.parent.mkdir()
    return path


@pytest.fixture
def upstreams(backend, tmp_path):
    """config.yaml in the test's HOME names what stands for OpenAI. Starts share its CA."""
    (folder := tmp_path / "user" / ".mitmproxy").mkdir(parents=True)
    (folder / "config.yaml").write_text(json.dumps(backend.options), encoding="utf-8")


@pytest.fixture
def succeed():
    def run(*arguments, **options):
        done = mitmcodex(*arguments, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run

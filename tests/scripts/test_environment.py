"""The scripts that make their own environment, up to the point where they would install something."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")


@pytest.mark.parametrize("name", ["run", "test", "bench", "check-install"])
def test_without_a_recent_python_they_say_how_to_get_one(tmp_path, name):
    clone, programs = tmp_path / "my clone", tmp_path / "bin"
    shutil.copytree(ROOT / "scripts", clone / "scripts")
    shutil.copy(ROOT / "pyproject.toml", clone)
    programs.mkdir()
    for needed in ("cat", "cksum", "dirname", "sort"):
        (programs / needed).symlink_to(shutil.which(needed))
    (programs / "python3").symlink_to(shutil.which("false"))
    env = {"PATH": str(programs), "HOME": str(tmp_path)}
    done = subprocess.run([clone / "scripts" / name], env=env, capture_output=True, encoding="utf-8", timeout=60)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("mitmcodex needs Python 3.12 or newer")
    assert not (clone / ".venv").exists()

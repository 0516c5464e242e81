"""Helpers for tests. Fixtures are in conftest.py."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from mitmproxy import io

ROOT = Path(__file__).parent.parent
SCRIPT = ROOT / "addon" / "codex.py"


def need(name, found):
    """Skip by name on a user's machine, and fail in CI."""
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not installed")
    return found


def program(name):
    return need(name, shutil.which(name) or shutil.which(name, path=ROOT / ".tools" / "bin"))


def mitmcodex(*arguments, stdin=None, env=None, timeout=120):
    """Run the command as a process."""
    done = subprocess.run(
        [sys.executable, "-m", "mitmcodex.cli", *map(str, arguments)],
        input=stdin.encode() if isinstance(stdin, str) else stdin or b"",
        capture_output=True,
        env={**os.environ, "PYTHONIOENCODING": "utf-8", **(env or {})},
        timeout=timeout,
    )
    done.stdout, done.stderr = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
    assert "Traceback" not in done.stderr, done.stderr
    return done


def eventually(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def flows_in(path, kind=None):
    return [f for f in io.read_flows_from_paths([path]) if kind in (None, f.metadata.get("codex", {}).get("kind"))]


def write_addon(folder, source, name="helper.py"):
    """The arguments that load a second addon."""
    (folder / name).write_text(source, encoding="utf-8")
    return "-s", folder / name

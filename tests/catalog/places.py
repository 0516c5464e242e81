"""Conversations in the places where commands look by themselves."""

import json
import os

from mitmcodex.captures.history import history_folder
from mitmcodex.launch.home import codex_home
from tests.usage.written import recording, run


def keep(rollout, tree="sessions"):
    path = rollout.save(codex_home() / tree / "2026")
    os.utime(path, (rollout.at, rollout.at))
    return path


def in_history(name, *lines):
    return recording(history_folder() / f"20260601-000000-{name}.jsonl", *lines)


def listed(*arguments, status=0):
    return json.loads(run("sessions", "--json", *arguments, status=status).stdout)


def turns(name):
    return json.loads(run("turns", "--json", name).stdout)


def patch(path):
    return f"apply_patch <<'EOF'\n*** Begin Patch\n*** Add File: {path}\n+hello\n*** End Patch\nEOF"

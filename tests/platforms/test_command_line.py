"""What Windows' shells leave to a program: wildcards, quoting and finding an editor."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from mitmcodex.cli import paths
from mitmcodex.cli.inspecting.editor import windows_command
from mitmcodex.protocol.quoting import command_line
from tests.support import ROOT
from tests.support.recordings import by_hand, invoke


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "SHELL_EXPANDS", False)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_file_arguments_take_a_tilde_and_wildcards(home):
    for name in ("a.jsonl", "[a].jsonl"):
        (home / name).write_text(by_hand({"asks": name, "says": "Hello"}), encoding="utf-8")
    assert "[a].jsonl" in invoke("show", "[a].jsonl", 1).stdout
    assert len(json.loads(invoke("turns", "~/a*.jsonl", "--json").stdout)) == 1
    assert "matches 2 files" in invoke("turns", "*.jsonl").stderr
    assert "no*.jsonl" in invoke("turns", "no*.jsonl").stderr
    assert invoke("convert", "~/a.jsonl", "~/b.jsonl").exit_code == 0
    assert (home / "b.jsonl").exists()


@pytest.mark.parametrize(
    ("pattern", "name"),
    [("~/t[a].jsonl", "t[a].jsonl"), ("t[a]*", "t[a].jsonl"), ("p[1]/*.jsonl", "x.jsonl"), ("t[ab].jsonl", "ta.jsonl")],
)
def test_brackets_are_a_part_of_a_name_before_they_are_a_set(home, pattern, name):
    (home / "p[1]").mkdir()
    for each in ("t[a].jsonl", "ta.jsonl", "p[1]/x.jsonl"):
        (home / each).touch()
    assert [Path(found).name for found in paths.matches(pattern)] == [name]


@pytest.mark.parametrize("command", ["replay", "usage"])
def test_a_pattern_stands_for_all_its_files(home, command):
    for name in ("failover.jsonl", "tool-loop.jsonl"):
        shutil.copy(ROOT / "tests/captures/cassettes" / name, home)
    expanded, named = invoke(command, "*.jsonl"), invoke(command, "failover.jsonl", "tool-loop.jsonl")
    assert (expanded.exit_code, expanded.stdout) == (0, named.stdout)


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"C:\Users\me\日本.jsonl", r"C:\Users\me\日本.jsonl"),
        (r"C:\Users\Jo O'Neil\a.jsonl", '''"C:\\Users\\Jo O'Neil\\a.jsonl"'''),
        ("a,b&c", '"a,b&c"'),
        ("-a.b", '"-a.b"'),
        ("--set=a.b", "--set=a.b"),
        ("", '""'),
        ("it's $HOME", "'it''s $HOME'"),
        ('say "hi"', """'say "hi"'"""),
    ],
)
def test_a_suggested_command_is_quoted_for_powershell(word, quoted):
    assert command_line(["mitmcodex", word], "win32") == f"mitmcodex {quoted}"


def test_an_editor_is_found_on_the_path_and_keeps_its_backslashes(tmp_path, monkeypatch):
    (folder := tmp_path / "VS Code").mkdir()
    (code := folder / ("code.cmd" if sys.platform == "win32" else "code")).touch(0o700)
    monkeypatch.setenv("PATH", str(folder))
    for setting, arguments in [("code --wait", ["--wait"]), (f'"{code}" -u C:\\rc', ["-u", "C:\\rc"]), (str(code), [])]:
        program, *rest = windows_command(setting)
        assert (os.path.normcase(program), rest) == (os.path.normcase(code), arguments)

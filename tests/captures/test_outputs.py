"""What an output may replace, through the real commands and the real mitmdump."""

import json
import shutil
import stat
import subprocess
import sys

import pytest

from mitmcodex.captures import saving
from mitmcodex.captures.history import history_folder
from mitmcodex.cli.reading import read
from mitmcodex.launch.tools import PATH
from mitmcodex.testing import Proxy, ProxyError
from tests.support import ROOT, SCRIPT, eventually, mitmcodex
from tests.support.screens import Web
from tests.usage.written import run

FLOWS = ROOT / "tests" / "captures" / "recorded" / "tool-loop.mitm"
SAMPLE = ROOT / "tests" / "release" / "frozen" / "recording-format-1.jsonl"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def kept(tmp_path):
    """Files of the user's by name. The test fails if it has changed one."""
    rollout = {"timestamp": "2026-06-01T12:00:00Z", "type": "session_meta", "payload": {"id": "t"}}
    history_folder().mkdir(parents=True)
    contents = {
        tmp_path / "in.jsonl": SAMPLE.read_bytes(),
        tmp_path / "in.mitm": FLOWS.read_bytes(),
        tmp_path / "notes.md": b"# Mine\n",
        tmp_path / "game.jsonl": b'{"turn": 1, "move": "e4"}\n',
        tmp_path / "index.html": b"<!doctype html><title>Mine</title>",
        tmp_path / "rollout.jsonl": json.dumps(rollout).encode() + b"\n",
        history_folder() / "20260101-000000-abcd0001.jsonl": SAMPLE.read_bytes(),
    }
    for path, content in contents.items():
        path.write_bytes(content)
    files = {path.name: path for path in contents} | {"session": list(contents)[-1]}
    for name in ("in.jsonl", "session"):
        (link := tmp_path / f"link-to-{name}.jsonl").symlink_to(files[name])
        files[f"link to {name}"] = link
    (hard := tmp_path / "hard.jsonl").hardlink_to(files["in.jsonl"])
    yield files | {"hard link": hard}
    assert [path.name for path, content in contents.items() if path.read_bytes() != content] == []


@pytest.mark.parametrize(
    "command",
    [
        "scrub {0} {1}",
        "convert {0} {1}",
        "report {0} -o {1}",
        "replay {0} --junit {1}",
        "replay {0} --update --baseline {1}",
        "demo --client scripted -o {1}",
        "demo --client scripted -w {1}",
    ],
)
def test_no_command_writes_over_its_input_or_another_kind_of_file(kept, command):
    for name, target in kept.items():
        if name != "in.mitm" or not command.startswith(("scrub", "convert", "demo --client scripted -w")):
            words = [word.format(kept["in.jsonl"], target) for word in command.split()]
            assert f"Cannot write {target}: " in run(*words, status=2).stderr
    if "{0}" in command:
        done = mitmcodex(*(word.format(kept["in.mitm"], kept["in.mitm"]) for word in command.split()))
        assert (done.returncode, "also reads or writes that file" in done.stderr) == (2, True)


def test_each_output_replaces_an_earlier_one_and_is_private_if_it_holds_the_conversation(tmp_path):
    page, junit, flows, source = (tmp_path / name for name in ("page.html", "junit.xml", "out.mitm", "in.jsonl"))
    run("report", SAMPLE, "--scrub", "-o", page)
    page.chmod(0o644)
    assert mitmcodex("report", SAMPLE, "-o", page).returncode == 0
    for _ in range(2):
        run("convert", FLOWS, source)
        run("convert", source, flows)
        run("replay", source, "--update", "--junit", junit)
    assert {mode(path) for path in (page, junit, flows, source, tmp_path / "in.jsonl.baseline.json")} == {0o600}


def test_the_proxy_of_run_starts_on_none_of_them(kept, backend, tmp_path):
    (hard := tmp_path / "hard-session.jsonl").hardlink_to(kept["session"])
    settings = [f"--set={name}={url}" for name, url in {**backend.options, "confdir": tmp_path}.items()]
    for arguments, reason in [
        (["--record", kept["notes.md"]], "it is not a recording"),
        (["--record", hard], "it is a hard link"),
        (["-w", kept["rollout.jsonl"]], "one of Codex's rollouts"),
        ([f"--set=hardump={kept['notes.md']}"], "it is not a HAR file"),
        (["--set=codex_record_mode=all", f"--set=codex_replay={kept['link to session']}"], "a part of the history"),
    ]:
        done = mitmcodex("run", *settings, *arguments, "--", sys.executable, "-V")
        assert (done.returncode, reason in done.stderr) == (1, True), done.stderr


def test_a_bare_mitmdump_keeps_its_flow_file_private_and_adds_to_no_other_file(kept, start_proxy, connect, tmp_path):
    (out := tmp_path / "out.mitm").touch(0o644)
    connect(start_proxy("-w", out)).ask("Hello")
    assert (mode(out), len(eventually(lambda: list(read(out))))) == (0o600, 1)
    assert "another mitmcodex is writing" in run("convert", SAMPLE, out, status=2).stderr
    with (
        pytest.raises(ProxyError, match="it is a part of the history"),
        Proxy(arguments=["-w", f"+{kept['session']}"], script=SCRIPT) as proxy,
    ):
        proxy.wait_for("never printed")


def test_a_careful_start_opens_the_flow_file_last(kept, backend, tmp_path):
    settings = [f"--set={name}={url}" for name, url in {**backend.options, "confdir": tmp_path}.items()]
    command = [sys.executable, "-m", "mitmcodex.mitm.internals.launcher", "mitmdump", "-n", "-s", PATH, *settings]

    def mitmdump(*arguments):
        done = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=60)
        return done.returncode, done.stdout + done.stderr

    status, said = mitmdump("-w", kept["in.mitm"], f"--set=codex_replay={kept['in.mitm']}")
    assert (status, "also reads or writes that file" in said) == (1, True), said
    status, said = mitmdump("-r", tmp_path / "misspelt.jsonl")
    assert (status, "Cannot read" in said, "Traceback" in said) == (1, True, False), said
    assert mitmdump("-r", kept["in.jsonl"], "-w", out := shutil.copy(FLOWS, tmp_path / "out.mitm"))[0] == 0
    assert [turn.body for turn in read(out)] == [turn.body for turn in read(SAMPLE)]


def test_no_command_or_keystroke_in_a_ui_costs_a_file(kept, backend, tmp_path):
    with Web(backend, tmp_path, "-r", kept["in.jsonl"]) as web:
        eventually(web.turns)

        def command(name, path):
            return web.api.post(f"/commands/{name}", json={"arguments": ["@all", str(path)]}).json().get("error")

        for name in ("save.file", "codex.export", "save.har"):
            out = tmp_path / name
            assert all("Cannot write" in command(name, kept[each]) for each in ("notes.md", "session", "in.jsonl"))
            assert (command(name, out), command(name, out), mode(out)) == (None, None, saving.PRIVATE)
        for name, is_taken in (("notes.md", False), ("in.mitm", True)):
            assert web.api.put("/options", json={"save_stream_file": str(kept[name])}).is_success == is_taken

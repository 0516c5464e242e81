import json
import os
import subprocess
import sys

import pytest

from tests.support import mitmcodex
from tests.support.flowfiles import answer, create, post, save, socket
from tests.support.screens import Terminal


@pytest.fixture
def capture(tmp_path):
    lossy = socket(create("one"), *answer("a"), create("one", "two"), *answer("b"))
    return save(tmp_path / "[red]café.flows", lossy, socket(create("one", "three"), *answer("c")))


def test_findings_go_to_stdout_with_status_1(capture):
    done = mitmcodex("lint", capture)
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.splitlines() == [
        "#2, turn 2 of thread thread-1: lost-answer: The last answer is missing: assistant message msg_a.",
        "Turns checked: 3. Findings: 1.",
    ]


def test_a_clean_verdict_says_what_it_could_not_see(tmp_path):
    streamed = post(create("one"))
    streamed.request.data.content = None
    done = mitmcodex("lint", save(tmp_path / "streamed.flows", streamed, post(create("two"))))
    assert (done.returncode, "lacks the history of 1 turn," in done.stderr) == (0, True)


def test_a_cut_file_gives_what_could_be_read_and_is_no_error(capture):
    capture.write_bytes(capture.read_bytes()[:-20])
    done = mitmcodex("lint", "--json", capture)
    assert (done.returncode, [finding["kind"] for finding in json.loads(done.stdout)]) == (1, ["lost-answer"])
    assert f"Warning: {capture}: it is cut short, or still being written, in flow 2" in done.stderr


@pytest.mark.parametrize("name", ["missing", "empty", "."])
def test_an_unreadable_file_gives_no_verdict(tmp_path, name):
    (tmp_path / "empty").touch()
    done = mitmcodex("lint", tmp_path / name)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"Cannot read {tmp_path / name}: " in done.stderr


@pytest.mark.skipif(os.name == "nt", reason="needs /dev/stdin")
def test_a_pipe_reads_like_a_file(capture):
    assert "Turns checked: 3." in mitmcodex("lint", "/dev/stdin", stdin=capture.read_bytes()).stdout


@pytest.mark.skipif(os.name == "nt", reason="needs a pty")
def test_a_terminal_gets_a_progress_bar_and_a_pipe_gets_the_results(capture):
    screen, terminal = os.openpty()
    command = [sys.executable, "-m", "mitmcodex.cli", "lint", "--json", capture]
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "PYTHONIOENCODING": "utf-8"}
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, env=env, timeout=60)
    shown = os.read(screen, 65536).decode(errors="replace")
    os.close(screen)
    os.close(terminal)
    assert "[red]café.flows" in shown and "━" in shown
    assert len(json.loads(done.stdout)) == 1


def test_lines_that_are_printed_while_reading_do_not_mix_with_the_bar(capture, tmp_path):
    line = ["sh", "-c", '"$@" | cat', "sh", sys.executable, "-m", "mitmcodex.cli", "replay", capture.name]
    with Terminal(tmp_path, line) as terminal:
        screen = terminal.wait_for("turns replayed")
    assert screen.startswith(f"{capture.name}: #2, turn 2 of thread thread-1") and "━" not in screen

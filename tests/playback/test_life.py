"""A cassette's life with real Codex: recorded, replayed, outgrown, added to, and written by hand."""

import shlex

import pytest

from mitmcodex.testing import Codex, Proxy, find_codex
from tests.support import EXAMPLES, ROOT, SCRIPT, mitmcodex, need
from tests.support.recordings import by_hand, changed_lines, invoke


@pytest.fixture(autouse=True)
def installed():
    need("Codex (openai-codex-cli-bin)", find_codex())


def test_record_replay_miss_and_record_again(backend, me, tmp_path):
    cassette = tmp_path / "team's cassettes" / "note.jsonl"
    upstreams = [f"--set={name}={url}" for name, url in backend.options.items()]

    def command(prompt):
        given = *upstreams, "--cassette", cassette, "--record-mode", "once"
        return ["run", *given, "--", find_codex(), "exec", "--skip-git-repo-check", prompt]

    def run(arguments, folder, account=None):
        with Codex(backend.url, backend, account, cwd=tmp_path / folder) as codex, pytest.MonkeyPatch.context() as here:
            here.chdir(codex.cwd)
            done = mitmcodex(*arguments, env={**codex.environment, "SSL_CERT_FILE": ""})
        assert "responses_retry" not in done.stderr
        return done

    prompt = "Run echo made > note.txt; pwd"
    done = run(command(prompt), "first", me)
    assert (done.returncode, f"recorded 2 turns in {cassette}" in done.stderr) == (0, True), done.stderr
    recorded = cassette.read_text("utf-8")
    assert len(recorded) < 2000
    assert not any(private in recorded for private in (*me.issued, me.workspace, str(tmp_path)))

    asked = len(backend.turns)
    done = run(command(prompt), "second")
    assert (done.returncode, done.stdout) == (0, f"It printed: {tmp_path / 'second'}\n"), done.stderr
    assert (tmp_path / "second" / "note.txt").read_text() == "made\n"

    done = run(command(prompt.replace("made", "newly made")), "third")
    assert (done.returncode, "+ user: Run echo newly made" in done.stderr) == (1, True), done.stderr
    assert (len(backend.turns), cassette.read_text("utf-8")) == (asked, recorded)

    printed = next(line for line in done.stderr.splitlines() if line.startswith("mitmcodex run "))
    assert f"--cassette {shlex.quote(str(cassette))} --record-mode new -- " in printed
    done = run(shlex.split(printed)[1:], "fourth", me)
    assert (done.returncode, f"added 2 turns to {cassette}" in done.stderr) == (0, True), done.stderr
    changed = changed_lines(recorded, cassette.read_text("utf-8"))
    assert [line[0] for line in changed] == ["+"] * 5  # the answer is the same
    assert invoke("replay", cassette).exit_code == 0


def test_a_turn_that_goes_live_after_replayed_ones_is_one_that_the_backend_takes(backend, me, start_proxy, tmp_path):
    """The strict fake refuses sealed content under another id, and reasoning that it never gave."""
    cassette = tmp_path / "long.jsonl"

    def converse(proxy, question):
        with Codex(proxy.base_url, backend, me, model="gpt-5.5") as codex:
            turns = [codex.ask("Remember pear"), codex.compact(), codex.ask("Run echo hi"), codex.ask(question)]
            assert ([turn.error for turn in turns], codex.sockets, codex.retries) == ([None] * 4, 1, 0)
        assert proxy.stop() == 0
        return turns[-1].answer

    converse(start_proxy(codex_replay=cassette, codex_record_mode="new"), "Which word?")
    recorded, asked = cassette.read_text("utf-8"), len(backend.turns)
    assert converse(start_proxy(codex_replay=cassette, codex_record_mode="new"), "Which fruit?").endswith("fruit?")
    (live,) = backend.turns[asked:]
    assert "compaction" in live.types
    assert len(changed_lines(recorded, cassette.read_text("utf-8"))) == 3


def test_cassettes_by_hand_make_codex_run_a_command_and_meet_each_fault(tmp_path):
    example = (EXAMPLES / "hello.jsonl").read_text("utf-8")
    assert len(example.splitlines()) < 10 and example in (ROOT / "docs" / "replay.md").read_text("utf-8")
    faults = by_hand(
        {"asks": "limit", "fault": "usage_limit"},
        {"asks": "busy", "fault": "overload"},
        {"asks": "cut", "fault": "cut", "unfinished": [{"role": "assistant", "content": "Ha"}]},
        {"asks": "cut", "says": "Whole."},
        {"asks": "slow", "fault": "stall", "seconds": 100},
        {"asks": "slow", "says": "At last."},
    )
    (cassette := tmp_path / "mine.jsonl").write_text(example + faults, "utf-8")
    options = {"codex_replay": cassette, "codex_replay_speed": 1000}
    with Proxy(options=options, script=SCRIPT) as proxy, Codex(proxy.base_url) as codex:

        def ask(prompt):
            codex.new_thread()
            return codex.ask(prompt)

        assert ask("Leave a note").answer == "I wrote note.txt."
        assert (codex.cwd / "note.txt").read_text() == "hello\n"
        assert "usage limit" in ask("limit").error
        assert ("at capacity" in ask("busy").error, codex.retries) == (True, 0)
        assert (ask("cut").answer, ask("slow").answer, codex.retries) == ("Whole.", "At last.", 2)
        assert proxy.stop() == 0
        assert "sent nothing for 0.1 s" in proxy.output and "8 of 8 turns used" in proxy.output

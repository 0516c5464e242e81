"""One damaged line or flow, in every command."""

import json

import pytest

from mitmcodex.captures.history import history_folder
from mitmcodex.cli.reading import read
from mitmcodex.testing import Proxy
from tests.support import ROOT, SCRIPT, mitmcodex
from tests.support.recordings import by_hand
from tests.usage.written import figures, recording, run, said, turn

FLOWS = ROOT / "tests" / "captures" / "recorded" / "tool-loop.mitm"


@pytest.fixture
def session():
    """Five turns of 100 tokens, each after the line of its prompt."""
    lines = []
    for n in range(1, 6):
        earlier = {"extends": n - 1} if n > 1 else {}
        lines.append({"item": f"i{n}", "is": said("user", f"ask {n}")})
        lines.append(turn(n, 100, adds=[f"i{n}"], output=[said("assistant", f"answer {n}")], **earlier))
    return recording(history_folder() / "20260101-000000-abcd0001.jsonl", *lines)


def cut_line(path, number):
    rows = path.read_bytes().splitlines(keepends=True)
    rows[number - 1] = rows[number - 1][:60] + b"\n"
    path.write_bytes(b"".join(rows))


def commands(path, folder):
    return [
        *([name, path] for name in ("turns", "context", "lint", "usage", "replay")),
        ["diff", path, path],
        ["report", path, "-o", folder / "page.html"],
        *([name, path, folder / f"{name}{suffix}"] for name in ("scrub", "convert") for suffix in (".jsonl", ".mitm")),
    ]


@pytest.mark.parametrize(("number", "turns"), [(4, 5), (5, 4)], ids=["an item", "a turn"])
def test_a_damaged_line_is_named_by_every_command_and_the_later_turns_are_read(session, tmp_path, number, turns):
    cut_line(session, number)
    done = mitmcodex("usage", "--json")
    assert (done.returncode, json.loads(done.stdout)[0]["input"]) == (2, 100 * turns)
    assert f"{turns} turns could be read, {turns - 1} of them only in part." in done.stderr
    for command in commands(session, tmp_path):
        assert f"line {number}: it is not one whole JSON object" in run(*command, status=2).stderr, command
    for name in ("scrub.jsonl", "scrub.mitm", "convert.jsonl", "convert.mitm"):
        assert [each.reply.items[0].text for each in read(tmp_path / name)][-2:] == ["answer 4", "answer 5"]
    shown = run("show", session, turns)
    assert ("answer 5" in shown.stdout, f"line {number}: " in shown.stderr) == (True, True)
    assert "abcd0001.jsonl" in run("sessions", "--json", "--grep", "answer 5").stdout


def test_a_cut_end_is_named_and_is_no_error(session, tmp_path):
    session.write_bytes(session.read_bytes()[:-30])
    for done in (mitmcodex("usage"), mitmcodex("scrub", "last", tmp_path / "out.jsonl")):
        assert (done.returncode, done.stderr.count("still being written, in line 11")) == (0, 1)
    assert figures(session)[0]["turns"] == len(list(read(tmp_path / "out.jsonl"))) == 4


def test_the_flows_behind_a_damaged_one_are_read(tmp_path, start_proxy):
    whole = FLOWS.read_bytes()
    (path := tmp_path / "damaged.mitm").write_bytes(whole[:500] + whole)
    for command in commands(path, tmp_path):
        assert "flow 1, after 0 B" in run(*command, status=2).stderr, command
    assert figures(tmp_path / "scrub.mitm")[0]["turns"] == figures(FLOWS)[0]["turns"] == 3
    with Proxy(arguments=["-r", path, "--set", "keepserving=true"], script=SCRIPT) as proxy:
        proxy.wait_for(r"(?s)turn 3 .*flow 1, after 0 B")


def test_a_damaged_cassette_answers_what_it_can_and_a_miss_names_the_line(start_proxy, connect, tmp_path):
    cassette = tmp_path / "cassette.jsonl"
    cassette.write_text(by_hand({"asks": "one", "output": ["gone"]}, {"asks": "two", "says": "Two."}), "utf-8")
    proxy = start_proxy(codex_replay=cassette)
    assert connect(proxy).ask("two").text == "Two."
    assert 'line 2: it names "gone"' in connect(proxy).ask("one").error["message"]


def test_a_later_releases_facts_are_no_typos(tmp_path):
    written = {"number": 1, "items": 1, "new_items": 1, "delivered_items": 0, "models": ["a"]}
    later = {"request_id": "req_1", "response_model": "gpt-9"}
    path = recording(tmp_path / "later.jsonl", turn(1, 9, **written, **later), turn(2, 9, **later))
    assert len(json.loads(mitmcodex("turns", "--json", path).stdout)) == 2
    assert 'Write "model"' in mitmcodex("turns", recording(path, turn(1, 9, models=["a"]))).stderr


def test_a_rollout_keeps_its_thread_and_its_counts_when_lines_are_cut(tmp_path):
    thread = "0198a000-0000-7000-8000-000000000001"
    rows = [("session_meta", {"id": thread})]
    for n in range(1, 4):
        rows += [("response_item", said(role, f"{role} {n}")) for role in ("user", "assistant")]
        rows.append(("token_usage_record", {"response_id": f"r{n}", "usage": {"input_tokens": 100}}))
    lines = [{"timestamp": "2026-06-01T12:00:00Z", "type": kind, "payload": payload} for kind, payload in rows]
    texts = [json.dumps(line, separators=(",", ":")) + "\n" for line in lines]
    texts[0], texts[4] = texts[0][:58] + "\n", texts[4][:70]  # Codex goes on right behind the second
    (path := tmp_path / f"rollout-2026-06-01T12-00-00-{thread}.jsonl").write_text("".join(texts), "utf-8")
    done = mitmcodex("turns", "--json", path)
    assert (done.returncode, "line 1: it is not one whole JSON object. Also damaged: line 5" in done.stderr) == (
        2,
        True,
    )
    assert [(row["thread"], row["complete"], row["usage"]["input"]) for row in json.loads(done.stdout)] == [
        (thread, is_whole, 100) for is_whole in (True, False, False)
    ]

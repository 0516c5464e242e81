import gzip
import json
import shutil

import pytest

from mitmcodex.cli import reading
from tests.usage import long_session
from tests.usage.written import counts, figures, recording, run, said, turn


@pytest.mark.parametrize("real_codex", ["newest-codex"], indirect=True)  # the report's tests read the other's rollouts
def test_the_rollouts_that_codex_wrote_agree_with_the_capture(backend, start_proxy, start_codex, tmp_path):
    capture = tmp_path / "run.jsonl"
    proxy = start_proxy(codex_record=capture)
    codex = start_codex(proxy)
    long_session.hold(codex, backend, proxy)
    proxy.stop()
    assert (codex.sockets, codex.retries) == (4, 0)  # the thread, its subagent, its rewind and its fork
    folder = codex.home / "sessions"
    before = {path: path.read_bytes() for path in folder.rglob("*.jsonl")}

    for by in ("thread", "model", "day"):
        captured, own, both = (
            [(row["key"], *counts(row), row["cost"]) for row in figures(*files, "--by", by)]
            for files in ([capture], [folder], [folder, capture])
        )
        assert captured == own == both
    assert {row["key"] for row in figures(folder, capture, "--by", "account")} == {"personal", "work"}
    assert [row["kind"] for row in figures(folder, "--by", "thread")[0]["threads"]] == ["main", "subagent"]
    names = [{row["key"]: row["name"] for row in figures(each, "--by", "thread")} for each in (capture, folder)]
    assert names[0] == names[1]
    assert len({row["key"] for each in (capture, folder) for row in figures(each, "--by", "project")}) == 1
    for source in (capture, folder):
        outputs = [row["largest"] for row in figures(source)[0]["costliest"] if row["kind"] == "tool output"]
        assert outputs[0] == long_session.NOISY
    assert {"account move", "compaction", "model change"} <= figures(capture)[0]["lost"].keys()

    sent = {each.meta.response_id: each for each in reading.read(capture) if each.is_whole}
    rebuilt = list(reading.read(folder))
    assert len(rebuilt) == len(sent) - sum(not each.meta.usage for each in sent.values())
    for each in rebuilt:
        real = sent[each.meta.response_id]
        assert [item.text for item in each.reply.items] == [item.text for item in real.reply.items]
        if each.meta.thread_kind == "main" and each.meta.model != "gpt-5.5":
            seen = [item.text for item in real.request.items if item.type != "compaction_trigger"]
            assert [item.text for item in each.request.items] == seen

    assert "does not tell the account" in run("turns", folder).stderr
    assert "Why is the invoice total off" in run("show", folder, 1).stdout
    assert long_session.NOISY in run("context", folder, 4).stdout
    run("report", folder, "-o", tmp_path / "page.html")
    assert before == {path: path.read_bytes() for path in folder.rglob("*.jsonl")}

    shutil.move(min(before), codex.home / "moved")  # the rewind and the fork lose their start
    assert not next(each.meta.complete for each in reading.read(folder) if each.meta.thread_kind == "main")


def line(kind, payload, second=0):
    return {"timestamp": f"2026-06-01T12:00:{second:02}.000Z", "type": kind, "payload": payload}


def item(role, text, second=0):
    return line("response_item", said(role, text), second)


def token_count(tokens, total, second=0, percent=1):
    last = {"input_tokens": tokens, "cached_input_tokens": 1, "output_tokens": 10, "reasoning_output_tokens": 0}
    info = {"last_token_usage": last, "total_token_usage": {"input_tokens": total}}
    limits = {"primary": {"used_percent": percent, "window_minutes": 300}}
    return line("event_msg", {"type": "token_count", "info": info, "rate_limits": limits}, second)


START = [line("session_meta", {"id": "t"}), line("turn_context", {"model": "gpt-5.5"}), item("user", "one")]
CALL = line("response_item", {"type": "function_call", "name": "shell", "call_id": "c", "arguments": "ls"})
OUTPUT = line("response_item", {"type": "function_call_output", "call_id": "c", "output": "a.py"})
FIRST, SECOND, ANSWER = token_count(100, 100), token_count(150, 250, percent=4), item("assistant", "done")
OLD = [*START, CALL, OUTPUT, FIRST, FIRST, ANSWER, SECOND]


def rollout(folder, lines, name="t", ending=b""):
    path = folder / f"rollout-2026-06-01T12-00-00-{name}.jsonl"
    path.write_bytes(b"".join(json.dumps(each).encode() + b"\n" for each in lines) + ending)
    return path


def story(path):
    return [
        (
            [each.text for each in t.request.items],
            [each.text for each in t.reply.items],
            t.meta.usage and t.meta.usage.input,
        )
        for t in reading.read(path)
    ]


@pytest.mark.parametrize(
    "lines",
    [
        OLD,
        [*START, FIRST, CALL, OUTPUT, FIRST, SECOND, ANSWER],
        [*START, line("event_msg", {"type": "token_count", "info": None}), CALL, FIRST, OUTPUT, ANSWER, SECOND, SECOND],
        [*OLD[:4], line("hologram", [1]), line("event_msg", 7), {"ordinal": "x"}, line("response_item", {}), *OLD[4:]],
    ],
    ids=["counts last", "counts first", "counts between", "unknown lines"],
)
def test_older_versions_have_only_running_counts(tmp_path, lines):
    path = rollout(tmp_path, lines)
    assert story(path) == [(["one"], ["ls"], 100), (["one", "ls", "a.py"], ["done"], 150)]
    assert figures(path)[0]["quota"] == {"(unknown)": {"5h": 3}}


def test_a_call_with_no_output_gets_the_one_that_codex_sends(tmp_path):
    path = rollout(tmp_path, [*START, CALL, FIRST, item("user", "two"), ANSWER, SECOND])
    assert story(path)[1][0] == ["one", "ls", "aborted", "two"]
    assert "Findings: none" in run("lint", path).stdout


def test_the_first_versions_wrote_bare_items_and_no_counts(tmp_path):
    start = {"id": "t", "timestamp": "2025-08-01T12:00:00Z", "instructions": None}
    path = rollout(tmp_path, [start, {"record_type": "state"}, said("user", "one"), said("assistant", "done")])
    assert story(path) == [(["one"], ["done"], None)]


def test_an_older_rewind_and_compaction_change_the_history(tmp_path):
    def exchange(text, total):
        return item("user", text), ANSWER, token_count(5, total)

    rewind, compaction = (
        line("event_msg", {"type": "thread_rolled_back", "num_turns": 1}),
        line("compacted", {"message": "sum"}),
    )
    lines = [*OLD, *exchange("oops", 1), rewind, *exchange("two", 2), compaction, *exchange("three", 3)]
    seen = [texts for texts, _, _ in story(rollout(tmp_path, lines))]
    assert seen[3:] == [["one", "ls", "a.py", "done", "two"], ["one", "two", "sum", "three"]]


def test_an_older_fork_does_not_count_its_copy_of_the_parent(tmp_path):
    start = line("session_meta", {"id": "f", "forked_from_id": "t"})
    rollout(tmp_path, OLD)
    rollout(tmp_path, [start, *OLD, item("user", "two", 9), item("assistant", "ok", 9), token_count(200, 450, 9)], "u")
    assert [(row["kind"], row["input"]) for row in figures(tmp_path, "--by", "thread")] == [
        ("main", 250),
        ("fork", 200),
    ]


@pytest.mark.parametrize("copied_start", [START[:1], []], ids=["with the parent's first line", "without"])
def test_a_copy_that_took_seconds_to_write_is_still_a_copy(tmp_path, copied_start):
    exchanges = (each for n in range(1, 100) for each in (item("user", "more"), ANSWER, token_count(7, 7 * n)))
    copy = [each | {"timestamp": f"2026-06-01T12:00:{n / 100:06.3f}Z"} for n, each in enumerate(exchanges)]
    own = item("user", "two", 3), item("assistant", "ok", 5), token_count(200, 893, 5)
    path = rollout(tmp_path, [line("session_meta", {"id": "f", "forked_from_id": "t"}), *copied_start, *copy, *own])
    assert counts(figures(path)[0])[:2] == [1, 200]


def test_the_quota_that_a_resumed_thread_reads_is_not_dated_back(tmp_path):
    """As a request starts, older versions repeat the last counts with the quota of that moment."""

    def exchange(second, total, percent):
        return item("user", "go", second), item("assistant", "ok", second), token_count(9, total, second, percent)

    prompt, *answer = exchange(50, 27, 41)
    rollout(
        tmp_path, [*START[:2], *exchange(1, 9, 9), *exchange(2, 18, 10), prompt, token_count(9, 18, 50, 40), *answer]
    )
    rollout(tmp_path, [line("session_meta", {"id": "u"}), *exchange(10, 9, 11), *exchange(20, 18, 40)], "u")
    rows = figures(tmp_path, "--by", "thread")
    assert {row["key"]: row["quota"]["(unknown)"]["5h"] for row in rows} == {"t": 2, "u": 30}


def test_a_response_without_an_id_still_counts_once(tmp_path):
    capture = recording(tmp_path / "capture", turn(1, 100, 1))
    rows = figures(rollout(tmp_path, OLD), capture, "--by", "account")
    assert [(row["key"], row["input"]) for row in rows] == [("(unknown)", 150), ("a", 100)]


def test_an_interrupted_response_has_no_counts_and_still_counts_once(tmp_path):
    path = rollout(tmp_path, [*OLD, item("user", "two", 30), ANSWER, line("event_msg", {"type": "turn_aborted"}, 31)])
    captures = [recording(tmp_path / str(at), turn(1, 0, at=at, usage=None, outcome="interrupted")) for at in (31, 900)]
    assert [figures(path, capture)[0]["turns"] for capture in captures] == [3, 4]


def test_a_file_that_is_still_being_written_gives_its_finished_turns(tmp_path):
    rollout(tmp_path, [*OLD, item("user", "two"), CALL], ending=b'{"timestamp":"2026-06-01T12:00:09Z","type":"resp')
    rollout(tmp_path, START, "u")
    rollout(tmp_path, [], "v")
    assert len(story(tmp_path)) == figures(tmp_path)[0]["turns"] == 2


def test_a_damaged_line_is_named_and_the_rest_is_read(tmp_path):
    path = rollout(tmp_path, OLD)
    path.write_bytes(path.read_bytes().replace(b'"a.py"}}', b'"a.'))
    done = run("usage", "--json", path, status=2)
    assert json.loads(done.stdout)[0]["input"] == 250
    assert "line 5: it is not one whole JSON object" in done.stderr


def test_bases_that_go_in_a_circle_end(tmp_path):
    for name, other in ("tu", "ut"):
        start = line("session_meta", {"id": name, "history_base": {"thread_id": other, "end_ordinal_exclusive": 1}})
        rollout(tmp_path, [start, *OLD[1:]], name)
    assert [each.meta.complete for each in reading.read(tmp_path)] == [False] * 4


@pytest.mark.parametrize(
    "save",
    [
        gzip.compress,
        lambda data: data.decode().encode("utf-16"),
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
    ],
)
def test_a_rollout_opens_however_it_was_saved(tmp_path, save):
    path = rollout(tmp_path, OLD)
    expected = story(path)
    (tmp_path / "copy.txt").write_bytes(save(path.read_bytes()))
    assert story(tmp_path / "copy.txt") == expected

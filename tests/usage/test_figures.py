import json
import re
import shlex
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from mitmcodex.testing import FakeBackend, Reply
from mitmcodex.testing.replies import text_of
from mitmcodex.usage import windows
from tests.usage.written import NOON, counts, figures, recording, run, said, turn


def tokens_in(items):
    """The test's own rule, far from four bytes a token: each digit is one, and so is each word."""
    texts = [text_of(item) for item in items]
    return sum(sum(map(str.isdigit, text)) + sum(map(str.isalpha, text.split())) for text in texts)


def test_sizes_are_the_backends_own_and_not_a_share_by_bytes(backend, start_proxy, connect, tmp_path, monkeypatch):
    def usage(self, seen):
        return {"input_tokens": tokens_in(seen.items), "output_tokens": tokens_in(seen.output)}

    monkeypatch.setattr(FakeBackend, "_usage", usage)
    proxy = start_proxy(codex_record=tmp_path / "run.jsonl")
    client = connect(proxy)
    backend.script(Reply(command="seq 9"), Reply(command="cat prose 1"), Reply(text="Done"))
    call = client.ask("Look around").items[-1]
    call = client.create([client.tool_output(call, "7" * 3000)]).items[-1]
    client.create([client.tool_output(call, "extraordinarily " * 500)])
    client.ask("Thanks")
    proxy.stop()

    [total] = figures(tmp_path / "run.jsonl")
    assert total["input"] == sum(tokens_in(seen.items) for seen in backend.turns) == sum(total["shares"].values())
    found = [[row[key] for key in ("name", "size", "turns", "tokens", "estimated")] for row in of_input(total)]
    assert found == [["seq 9", 3000, 3, 9000, False], ["cat prose 1", 500, 2, 1000, False]]
    assert "7777" in run(*shlex.split(of_input(total)[0]["command"])[1:]).stdout
    [window] = json.loads(run("context", "--json", tmp_path / "run.jsonl", 4).stdout)
    assert [(part["name"], part["tokens"]) for part in window["largest"]] == [("seq 9", 3000), ("cat prose 1", 500)]


def of_input(total):
    return [row for row in total["costliest"] if row["kind"] != "output"]


def call(name, command):
    return {"type": "function_call", "call_id": name, "name": "exec_command", "arguments": json.dumps({"cmd": command})}


def output(name, text):
    return {"type": "function_call_output", "call_id": name, "output": text}


def test_outputs_that_share_a_growth_are_marked_and_dropped_reasoning_leaves_the_rest_alone(tmp_path):
    thought = {"type": "reasoning", "encrypted_content": "x" * 4000}
    file = recording(
        tmp_path / "r",
        turn(1, 100, output=[thought, call("a", "one"), call("b", "two")], out=1000),
        turn(2, 1500, extends=1, adds=[output("a", "x" * 299), output("b", "x" * 99)], output=[call("c", "three")]),
        turn(3, 1560, extends=2, adds=[output("c", "x")]),
        turn(4, 600, extends=3),
    )
    [total] = figures(file)
    found = [(row["name"], row["size"], row["turns"], row["estimated"]) for row in of_input(total)]
    assert found == [("one", 300, 3, True), ("two", 100, 3, True), ("three", 50, 2, False)]
    assert sum(total["shares"].values()) == total["input"]
    assert "~900" in run("usage", file).stdout


REWRITE = [{"plugin": "context-trim", "phase": "request", "action": "rewrite"}]
OTHER_START = {"keep": 0, "adds": [said("user", "other")]}


@pytest.mark.parametrize(
    ("cause", "detail", "second"),
    [
        ("account move", "from a to b", {"account": "b"}),
        ("model change", "to gpt-5.4", {"model": "gpt-5.4"}),
        ("compaction", "summary", {"keep": 0, "adds": [{"type": "compaction", "encrypted_content": "x"}]}),
        ("rewrite", "context-trim changed item 1", {**OTHER_START, "verdicts": REWRITE}),
        ("edit", "an addon changed item 1", {**OTHER_START, "edited": True}),
        ("edit", "the client changed item 1", OTHER_START),
        ("edit", "the tools", {"request": {"model": "gpt-5.5", "tools": [{"type": "web_search"}]}}),
        ("long pause", "idle for 20 min", {"at": 1200, "verdicts": REWRITE}),
        ("unknown", "only added", {"at": 200}),
    ],
)
def test_a_miss_has_its_cause_its_loss_and_a_command_that_agrees(tmp_path, cause, detail, second):
    file = recording(tmp_path / "a b", turn(1, 5000), turn(2, 6000, 1000, extends=1, **second))
    [miss] = figures(file)[0]["misses"]
    assert (miss["cause"], miss["lost"], miss["n"]) == (cause, 4000, 2)
    assert detail in miss["detail"]
    assert json.loads(run(*shlex.split(miss["command"])[1:], "--json").stdout)["lost_cached_tokens"] == 4000


def test_an_answer_that_comes_back_in_codexs_spelling_is_no_edit_and_keeps_sizes(tmp_path):
    asked = {**call("a", "one"), "status": "completed"}
    respelled = {"namespace": None, **dict(reversed(call("a", "one").items()))}
    file = recording(
        tmp_path / "r",
        turn(1, 5000, output=[asked]),
        turn(2, 5310, 5000, extends=1, adds=[output("a", "x")]),
        turn(3, 5400, at=900, extends=2, keep=1, adds=[respelled, output("a", "x"), said("user", "back")]),
    )
    [total] = figures(file)
    assert total["lost"] == {"long pause": 5310}
    assert [(row["size"], row["turns"], row["estimated"]) for row in of_input(total)] == [(300, 2, False)]


def test_rounding_short_requests_and_first_turns_are_no_misses(tmp_path):
    turns = turn(1, 500), turn(2, 5000, extends=1), turn(3, 6000, 4992, extends=2), turn(4, 9000, thread="new")
    assert "No cache miss." in run("usage", recording(tmp_path / "r", *turns)).stdout


@pytest.fixture
def history(tmp_path):
    """Two sessions on two days. The second resumes the first's thread."""
    folder, day = tmp_path / "mitmcodex-home" / "history", 86400

    def used(percent):
        return {"quota": {"codex": {"5h": percent}}}

    recording(
        folder / "20260601-120000-aaaaaaaa.jsonl",
        turn(0, 999, prewarm=True, adds=[]),
        turn(1, 2000, thread_kind="main", thread_name="Fix it", **used(10)),
        turn(2, 100, at=1, thread="kid", thread_kind="subagent", thread_name="kid", parent_thread="t", **used(14)),
        turn(3, 3000, 2000, at=2, extends=1, **used(13)),
        turn(4, 50, at=3, thread="fork", thread_kind="fork", thread_name="What if", parent_thread="t", **used(15)),
    )
    recording(
        folder / "20260602-120000-bbbbbbbb.jsonl",
        turn(5, 4000, at=day, adds=[said("user", f"ask {n}") for n in (1, 3, 5)], **used(1)),
        turn(6, 7, at=day + 1, thread="other", model="secret-model", account="b", **used(50)),
        turn(7, 4100, 4000, at=day + 2, extends=5, **used(3)),
    )
    return folder


def test_the_history_is_the_default_and_every_grouping_adds_up(history):
    [total] = figures()
    assert counts(total) == [7, 13257, 6000, 70, 0]
    assert total["quota"] == {"a": {"5h": 7}, "b": {"5h": 0}}  # 10 to 15 out of order, a reset, then 1 to 3
    assert [(miss["cause"], miss["command"]) for miss in total["misses"]] == [
        ("long pause", "mitmcodex show bbbbbbbb 1")
    ]
    keys = {"account": ["a", "b"], "model": ["gpt-5.5", "secret-model"], "thread": ["t", "fork", "other"]}
    for by in ("day", *keys):
        rows = figures("--by", by)
        assert [sum(column) for column in zip(*map(counts, rows), strict=True)] == counts(total)
        assert [row["key"] for row in rows] == keys[by] if by in keys else len(rows) == 2


def test_a_subagent_counts_under_its_conversation_and_shows_apart(history):
    first = figures("--by", "thread")[0]
    assert (first["name"], first["turns"]) == ("Fix it", 5)
    assert [(row["kind"], row["turns"]) for row in first["threads"]] == [("main", 4), ("subagent", 1)]
    assert "subagent: kid" in run("usage", "--by", "thread").stdout


@pytest.mark.parametrize("order", [1, -1])
def test_a_title_request_counts_under_its_conversation_whichever_ends_first(tmp_path, order):
    title = {"thread": "hidden", "thread_kind": "title request", "output": [said("assistant", '{"title":"A fix"}')]}
    turns = turn(1, 100, thread_kind="main", thread_name="Fix it"), turn(2, 7, thread_name="Fix it", **title)
    [row] = figures(recording(tmp_path / "r", *turns[::order]), "--by", "thread")
    assert (row["key"], row["name"], row["input"], len(row["threads"])) == ("t", "A fix", 107, 2)


def test_a_cassette_has_no_clock_and_so_no_day(tmp_path):
    [row] = figures(recording(tmp_path / "r", turn(1, 100, at=-NOON)), "--by", "day")
    assert row["key"] == "(unknown)"


def test_the_plain_answer_names_the_costliest_conversations(history):
    listed = run("usage", "--top", 2).stdout.partition("Conversations: 3\n")[2].partition("\n\n")[0].splitlines()
    assert [line.split()[:5] for line in listed[1:]] == [
        ["$0.04", "99%", "13,200", "45%", "5"],
        ["<$0.01", "1%", "50", "0%", "1"],
    ]
    assert listed[1].endswith("Fix it")


def test_a_narrow_terminal_cuts_no_number(history, monkeypatch):
    monkeypatch.setattr("mitmcodex.cli.output.width", lambda: 80)
    table = run("usage", "--by", "thread").stdout
    assert re.search(r"\ntotal +7 +13,257 +6,000 +45% +70 +\$0.04 \+ unknown\n +a: 7% of 5h", table), table


def test_a_model_without_a_price_is_unknown_and_not_free(history):
    priced, unpriced = figures("--by", "model")
    assert priced["cost"] == pytest.approx((7250 * 5 + 6000 * 0.5 + 60 * 30) / 1e6)
    assert (unpriced["cost"], figures()[0]["cost"]) == (None, priced["cost"])
    text = run("usage").stdout
    assert "at API prices" in text
    assert "$0.04 + unknown" in text
    assert "No price is known for secret-model." in text


def test_since_counts_later_turns_and_still_knows_what_came_before(history):
    [total] = figures("--since", datetime.fromtimestamp(NOON + 2, UTC).isoformat())
    assert (total["turns"], total["quota"]["a"], sum(total["shares"].values())) == (5, {"5h": 3}, total["input"])
    assert figures("--since", "5h") == []
    assert figures("--since", "9999 days")[0]["turns"] == 7
    assert "Write 5h, 7d, today" in run("usage", "--since", "soon", status=2).stderr


def test_forgetting_idle_threads_loses_no_token(history, monkeypatch):
    monkeypatch.setattr(windows, "_HELD", 1)
    [total] = figures()
    assert sum(total["shares"].values()) == total["input"] == 13257


def test_a_copy_counts_once_but_another_run_with_the_same_ids_does_not(tmp_path):
    same_ids = [turn(n, 100, at=n, response_id="resp_mock") for n in (1, 2)]
    first, copy = (recording(tmp_path / name, *same_ids) for name in "ab")
    other = recording(tmp_path / "c", turn(1, 100, thread="another", response_id="resp_mock"))
    assert figures(first, copy, other)[0]["turns"] == 3


def test_a_damaged_file_gives_what_it_has_and_hides_no_other(tmp_path):
    damaged, whole = (
        recording(tmp_path / "a", turn(1, 100), {"turn": 2, "at": "?"}),
        recording(tmp_path / "b", turn(3, 5)),
    )
    done = run("usage", "--json", damaged, tmp_path / "missing", whole, status=2)
    assert json.loads(done.stdout)[0]["input"] == 105
    assert "line 3" in done.stderr
    assert "missing: No such file" in done.stderr


def test_with_no_turn_it_says_where_it_looked(tmp_path):
    (tmp_path / "codex-home" / "sessions").mkdir(parents=True)
    assert f"Codex's rollouts, under {tmp_path}/codex-home" in run("usage").stderr
    assert not (tmp_path / "mitmcodex-home").exists()


def test_usage_opens_no_connection_and_loads_no_mitmproxy(history):
    program = (
        "import sys; sys.addaudithook(lambda event, _: event in ('socket.connect', 'socket.getaddrinfo') and 1 / 0)\n"
        "import mitmcodex.cli.usage, mitmcodex.cli.report; assert 'genai_prices' not in sys.modules\n"
        "mitmcodex.cli.usage.usage.main([], standalone_mode=False); assert 'mitmproxy' not in sys.modules"
    )
    assert b"$0.04" in subprocess.check_output([sys.executable, "-c", program])


def test_turns_without_counts_are_named_and_weigh_nothing(tmp_path):
    uncounted = turn(1, 0, out=0), turn(2, 0, usage=None, extends=1)
    done = run("usage", recording(tmp_path / "none", *uncounted))
    assert "No tokens were counted for 2 turns" in done.stderr
    assert not any(claim in done.stdout for claim in ("$0.00", "No cache miss", "Where the input went"))
    (total,) = figures(recording(tmp_path / "some", *uncounted, turn(3, 50, extends=2)))
    assert sum(total["shares"].values()) == total["input"] == 50


def test_the_base_prompt_has_one_row_whether_it_is_a_field_or_an_item(tmp_path):
    field = turn(1, 100, request={"model": "gpt-5.5", "instructions": "You are Codex."})
    item = turn(2, 100, thread="u", adds=[said("developer", "You are Codex."), said("user", "hi")])
    (row,) = of_input(figures(recording(tmp_path / "r", field, item))[0])
    assert (row["name"], row["turns"]) == ("the base prompt", 2)

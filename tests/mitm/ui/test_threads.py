"""Threads' names and families, turn numbers and the documented filters, through the real mitmdump."""

import json
import re

import pytest
from mitmproxy import flowfilter

from mitmcodex.captures.threads import thread_kind
from mitmcodex.testing import Reply
from tests.support import flows_in, mitmcodex, stories, write_addon


def test_forks_and_reviews_name_their_parent_and_numbers_outlast_the_proxy(start_proxy, start_codex, tmp_path):
    session = tmp_path / "session.jsonl"
    proxy = start_proxy(codex_record=session)
    codex = start_codex(proxy)
    codex.ask("Run echo one")
    codex.compact()  # the history no longer tells how many turns there were
    main = codex.thread
    codex.stop()
    proxy.stop()

    proxy = start_proxy("--listen-port", str(proxy.port), codex_record=f"+{session}")
    codex.call("thread/resume", threadId=main)
    codex.ask("Two")
    codex.call("review/start", threadId=main, target={"type": "custom", "instructions": "Look for typos"})
    codex.finish()
    codex.thread = fork = codex.call("thread/fork", threadId=main)["thread"]["id"]
    codex.compact()  # as Codex does by itself when a fork has another model
    codex.ask("What if not?")
    assert codex.retries == 0
    proxy.wait_for(rf'thread {fork} \| turn 2 .* fork "What if not\?" of {main}')
    proxy.stop()

    rows = [row for row in json.loads(mitmcodex("turns", session, "--json").stdout) if not row["prewarm"]]
    assert [(row["thread_kind"], row["thread_name"], row["parent_thread"], row["turn"]) for row in rows] == [
        *(("main", "Run echo one", None, number) for number in (1, 2, 3, 4)),
        ("review", "Look for typos", main, 1),
        ("fork", "", main, 1),
        ("fork", "What if not?", main, 2),
    ]
    assert json.loads(mitmcodex("diff", session, rows[-2]["n"], "--json").stdout)["from"] == rows[3]["n"]


@pytest.mark.parametrize(
    ("source", "kind"), [("tui_side_chat", "side chat"), ("thread_title", "title request"), ("user", "fork")]
)
def test_a_threads_source_tells_more_than_its_being_forked(source, kind):
    assert thread_kind({"thread_source": source, "forked_from_thread_id": "parent"}) == kind


def test_numbers_carry_on_from_the_history_where_nothing_can_be_stored(start_proxy, connect, tmp_path):
    (tmp_path / "mitmcodex-home" / "turn-numbers.db").mkdir(parents=True)
    proxy = start_proxy(dumper_filter="~comment 'Three|Four'")  # the filter needs comments that say what is new
    client = connect(proxy, {"x-codex-turn-metadata": '{"request_kind":"turn"}'})
    answered = [client.user("One"), {"type": "message", "role": "assistant", "content": "Yes"}]
    client.create([*answered, *answered, client.user("Three")])
    client.ask("Four")
    proxy.wait_for(r"(?s)turn 3 .* completed.*turn 4 .* completed")


def test_tags_find_what_happened_and_comments_what_was_said(backend, start_proxy, connect, tmp_path):
    edits = "def request(flow):\n    flow.request.content = flow.request.content.replace(b'Cats', b'Dogs')"
    proxy = start_proxy("-w", tmp_path / "out", *write_addon(tmp_path, edits))
    stories.add_accounts(proxy, backend)
    client = connect(proxy)
    client.ask("Was account work denied or edited? return 2 now | wc")
    client.ask("Hello AccessDenied, credited, withheld")
    other = {"id": "resp_9", "status": "completed", "output": [], "model": "gpt-5.5-mini"}
    backend.script(Reply(events=[{"type": "response.completed", "response": other}]))
    client.ask("Cats")
    proxy.wait_for(r"turn 3 \| gpt-5.5 \(answered by gpt-5.5-mini\)")
    proxy.stop()

    flows = flows_in(tmp_path / "out", "turn")
    for text, expected in {
        '~meta "^account work$"': [2, 3],
        "~meta ^moved": [2],
        '~meta "^turn 2$"': [2],
        "~meta ^edited$": [3],
        "~meta ^denied$": [],
        "~meta ^held$": [],
        '~comment "Was account work denied or edited"': [1],
        '~comment "now [|] wc"': [1],
        "~comment AccessDenied": [2],
        "~comment edited": [1, 2, 3],
    }.items():
        assert [n for n, flow in enumerate(flows, 1) if flowfilter.match(text, flow)] == expected, text
    assert re.search(
        r"gpt-5.5 .*\[edited, answered by gpt-5.5-mini\] Dogs", mitmcodex("turns", tmp_path / "out").stdout
    )
    assert "asked for gpt-5.5, and answered by gpt-5.5-mini" in mitmcodex("show", tmp_path / "out", 3).stdout


@pytest.mark.parametrize("guard", [False, True])
def test_a_secret_that_was_sent_is_never_called_redacted(guard, backend, start_proxy, connect, tmp_path):
    key, session = "ghp" + "_" + "Ab3dEf6hIj9l" * 3, tmp_path / "session.jsonl"
    proxy = start_proxy(codex_record=session, **({"codex_plugins": "leak-guard"} if guard else {}))
    connect(proxy, {"thread-id": "one"}).ask(f"DB_PASS=plumjam {key}")
    proxy.wait_for("completed")
    proxy.stop()
    assert (key in backend.turns[0].texts[0]) != guard
    (row,) = json.loads(mitmcodex("turns", session, "--json").stdout)
    for shown in (proxy.output, row["thread_name"], row["news"]):
        assert "DB_PASS=[hidden:secret]" in shown and "plumjam" not in shown and key not in shown
        assert ("[REDACTED:github-token]" in shown) == guard
        assert guard or "[hidden:github-token]" in shown

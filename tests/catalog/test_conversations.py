"""`sessions`, and a conversation's id in place of a file."""

import gzip
import json
import re
from datetime import UTC, datetime

import pytest

from mitmcodex.accounts.home import state_folder
from mitmcodex.captures.guard_notes import GuardNotes
from mitmcodex.protocol.compression import zstd
from mitmcodex.protocol.items import Item
from tests.catalog.places import in_history, keep, listed, patch, turns
from tests.usage.rollout_writer import MONDAY, Rollout, limits
from tests.usage.written import NOON, figures, run, said, turn

DONE = "Process exited with code 0\nOutput:\n"
SCRIPT = {"type": "custom_tool_call", "call_id": "c", "name": "exec", "input": 'await tools.exec_command({cmd:"make"})'}


def place(folder):
    return said("user", f"<environment_context><cwd>{folder}</cwd></environment_context>")


@pytest.fixture
def two_serves():
    """Two proxies in turn, each with the same two conversations, and a subagent of the first."""
    helper = {"thread": "helper-0000cccc", "thread_kind": "subagent", "parent_thread": "shop-0000aaaa"}
    in_history(
        "11110001",
        turn(1, 100, thread="shop-0000aaaa", adds=[place("/code/shop"), said("user", "Fix the till")]),
        turn(2, 200, at=10, thread="blog-0000bbbb", adds=[place("/code/blog"), said("user", "Write about otters")]),
        turn(3, 300, at=20, thread_name="counter", **helper),
    )
    in_history(
        "11110002",
        turn(4, 400, at=90_000, thread="blog-0000bbbb", adds=[place("/code/blog"), said("user", "More otters")]),
        turn(5, 500, at=90_010, thread="shop-0000aaaa", adds=[place("/code/shop"), said("user", "Count the coins")]),
    )


def inputs(name):
    return [each["usage"]["input"] for each in turns(name)]


def test_each_conversation_is_one_row_and_one_capture_across_files(two_serves):
    rows = [(row["id"], row["project"], row["title"], row["turns"], row["usage"]["input"]) for row in listed()]
    assert rows == [
        ("blog-0000bbbb", "/code/blog", "Write about otters", 2, 600),
        ("shop-0000aaaa", "/code/shop", "Fix the till", 3, 900),
    ]
    assert inputs("shop-0000aaaa") == inputs("0000aaaa") == inputs("last") == [100, 300, 500]
    assert (inputs("0000cccc"), inputs("0000bbbb"), inputs("11110002")) == ([300], [200, 400], [400, 500])
    assert figures("0000aaaa")[0]["cost"] == listed()[1]["cost"] > 0
    for printed in set(re.findall(r"\b0000\w{4}\b", run("usage", "--by", "thread").stdout)):
        assert turns(printed)


def test_what_is_shared_of_one_conversation_has_nothing_of_another(two_serves, tmp_path):
    run("report", "0000aaaa", "-o", tmp_path / "page.html")
    run("convert", "0000aaaa", tmp_path / "copy.jsonl")
    run("scrub", "0000aaaa", tmp_path / "cassette.jsonl")
    copies = [(tmp_path / name).read_text("utf-8") for name in ("copy.jsonl", "cassette.jsonl")]
    for text in ((tmp_path / "page.html").read_text("utf-8"), *copies):
        assert "Count the coins" in text
        assert not re.search("otters|blog|bbbb", text)


def test_a_report_until_a_time_has_no_word_and_no_figure_from_after_it(two_serves, tmp_path):
    rollout = Rollout(NOON).ask("Before the walrus").run("ls", 1000).ask("Seals", 90_000).run("cat seals", 2000)
    keep(rollout.answer(3000))
    page, until = tmp_path / "page.html", datetime.fromtimestamp(NOON + 60, UTC).isoformat()
    assert "Wrote 4 turns" in run("report", "--until", until, "-o", page).stdout
    text = page.read_text("utf-8")
    assert all(words in text for words in ("Fix the till", "Write about otters", "Before the walrus", '"input":1600'))
    assert not re.search("More otters|coins|[sS]eals", text)
    assert "no turn in that time" in run("report", "--until", "2020-01-01", "-o", page, status=2).stderr


def test_filters_choose_conversations(two_serves, tmp_path, monkeypatch):
    def chosen(*arguments):
        return [row["id"][:4] for row in listed(*arguments)]

    def moment(seconds):
        return datetime.fromtimestamp(NOON + seconds, UTC).isoformat()

    assert (chosen("--since", moment(90_005)), chosen("--until", moment(5))) == (["shop"], ["shop"])
    assert chosen("--since", moment(100), "--until", moment(200)) == []
    assert (chosen("--project", "Blog"), chosen("--project", "/code"), chosen("--project", "log")) == (
        ["blog"],
        ["blog", "shop"],
        [],
    )
    keep(here := Rollout(cwd=str(tmp_path)).ask().answer(100))
    monkeypatch.chdir(tmp_path)
    assert chosen("--project", ".") == [here.id[:4]]
    assert "that fits" in run("sessions", "--project", "nowhere").stderr
    assert "--file needs a text" in run("sessions", "--file", "", status=2).stderr


def test_the_files_that_changed_are_those_of_actions():
    rollout = Rollout().ask().run(patch("src/cart.py"), 100, prints=DONE).run("cat notes.md 2>&1", 200, prints=DONE)
    rollout.run(patch("src/refused.py"), 300, prints="apply_patch verification failed: no")
    rollout.run("cd docs\nrm old.md; sed -i s/a/b/ /etc/hosts; echo hi > log.txt", 400, prints=DONE).answer(500)
    keep(rollout)
    [row] = listed()
    assert row["files"] == ["src/cart.py", "docs/old.md", "/etc/hosts", "docs/log.txt"]
    changes = json.loads(run("actions", "--changes", "--json", row["id"]).stdout)
    assert row["files"] == [path for action in changes for path in action["files"]]
    found = [len(listed("--file", path)) for path in ("cart.py", "/code/shop/src", "art.py", "refused.py", "notes.md")]
    assert found == [1, 1, 0, 0, 0]


def test_archived_and_compressed_rollouts_and_a_fork_are_each_listed_once():
    parent = Rollout().ask("First").answer(1000).ask("Second").answer(2000)
    fork = Rollout(MONDAY + 600, forked_from_id=parent.id).copy(parent, 0.001).ask("Other way").answer(3000)
    packed = keep(parent, "archived_sessions")
    packed.with_suffix(".jsonl.zst").write_bytes(zstd.compress(packed.read_bytes()))
    packed.with_suffix(".jsonl.gz").write_bytes(gzip.compress(packed.read_bytes()))
    packed.unlink()
    run("replay", keep(fork), "--update")  # its baseline is named like a rollout
    assert "Cannot read" not in run("usage").stderr
    assert (inputs(fork.id[-8:]), inputs(parent.id.upper())) == ([3000], [1000, 2000])
    assert [(row["title"], row["kind"], row["turns"]) for row in listed()] == [
        ("First", "main", 2),
        ("Other way", "fork", 1),
    ]
    assert len(listed("--grep", "second")) == 2


def test_a_response_in_the_history_and_a_rollout_counts_once_and_each_adds_what_it_knows():
    rollout = Rollout(git={"repository_url": "git@example.com:us/shop.git"}).ask("Tidy").answer(1000)
    rollout.ask("Build").answer(2000, item=SCRIPT, quota=limits(7, MONDAY + 900))
    rollout.event("exec_command_end", call_id="inner", command=["bash", "-lc", "make"], exit_code=3)
    keep(rollout.ask("Later, with no proxy").answer(3000))
    asked = [place("/code/shop"), said("user", "Build")]
    in_history(
        "22220001", turn(1, 2000, at=MONDAY + 13 - NOON, thread=rollout.id, out=100, adds=asked, output=[SCRIPT])
    )
    [row] = listed()
    assert (row["turns"], row["accounts"], row["project"], len(row["paths"])) == (3, ["a"], "example.com/us/shop", 2)
    assert inputs(rollout.id) == [1000, 2000, 3000]
    assert [(each["text"], each["exit_code"]) for each in json.loads(run("actions", "--json", "last").stdout)] == [
        ("make", 3)
    ]
    assert [miss["cause"] for miss in figures(rollout.id)[0]["misses"]] == []


@pytest.mark.parametrize("spelling", [str, json.dumps], ids=["printed as it is", "printed as JSON"])
@pytest.mark.parametrize("is_answered", [True, False])
def test_a_rollout_brings_back_no_text_that_a_guard_took_out(spelling, is_answered, tmp_path):
    def output(text):
        return {"type": "custom_tool_call_output", "call_id": "c", "output": spelling(f"no such rule\n{text} here")}

    rollout, sent = Rollout().ask("Build").answer(1000, item=SCRIPT), output("[REDACTED:code]")
    printed = "no such rule\nZEBRA-4471 here"
    rollout.event("exec_command_end", call_id="inner", command=["make"], exit_code=3, aggregated_output=printed)
    keep(rollout.item(output("ZEBRA-4471")))
    GuardNotes().add(rollout.id, [(Item.of(output("ZEBRA-4471")), (Item.of(sent),))])
    first = turn(1, 1000, at=MONDAY + 5 - NOON, thread=rollout.id, out=100, output=[SCRIPT])
    second = turn(2, 2000, at=MONDAY + 9 - NOON, thread=rollout.id, extends=1, adds=[sent])
    in_history("22220001", first, *[second] * is_answered)
    run("report", "last", "-o", tmp_path / "page.html")
    told = run("actions", "last").stdout
    assert ("exit 3" in told, "here" in told) == (True, spelling is str)
    assert "ZEBRA" not in told + (tmp_path / "page.html").read_text("utf-8")


def test_nothing_that_is_made_from_a_rollout_alone_has_what_a_guard_took_out(tmp_path):
    def script(word):
        return SCRIPT | {"input": f'text(await tools.exec_command({{cmd: "deploy\\n{word} now"}}))'}

    rollout = Rollout().ask("Use ZEBRA-1 today").answer(1000, item=script("ZEBRA-2"))
    rollout.event("exec_command_end", call_id="inner", command=["sh", "-c", "deploy\nZEBRA-2 now"], exit_code=3)
    keep(rollout.item({"type": "custom_tool_call_output", "call_id": "c", "output": "no"}).answer(2000))
    changes = [(Item.message("user", "Use ZEBRA-1 today"), (Item.message("user", "Use [REDACTED:code] today"),))]
    GuardNotes().add(rollout.id, [*changes, (Item.of(script("ZEBRA-2")), (Item.of(script("[REDACTED:code]")),))])
    run("report", "-o", page := tmp_path / "page.html")
    run("convert", "last", copy := tmp_path / "copy.jsonl")
    told = "".join(run(*words).stdout for words in (["sessions"], ["usage"], ["actions", "last", "--markdown"]))
    assert "Use [REDACTED] today" in told and "[REDACTED] now` (`#1`, exit 3)" in told
    written = [page, copy, *state_folder().glob("catalog.db*")]
    assert b"ZEBRA" not in told.encode() + b"".join(path.read_bytes() for path in written)


def test_an_ambiguous_id_names_each_that_it_could_be():
    in_history("33330001", turn(1, 100, thread="one-12345678"), turn(2, 200, thread="two-12345678"))
    in_history("12345678", turn(3, 300, thread="three"))
    error = run("turns", "12345678", status=2).stderr
    assert all(name in error for name in ("one-12345678", '"ask 2"', "20260601-000000-12345678.jsonl"))
    assert (inputs("two-12345678"), inputs("three")) == ([200], [300])


def test_requests_with_no_thread_have_an_id_of_their_own():
    in_history("44440001", turn(1, 100, thread=""), turn(2, 200, at=5))
    in_history("44440002", turn(3, 300, at=9, thread=""))
    assert [inputs(row["id"][-8:]) for row in listed()] == [[100], [200], [300]]


def test_a_title_request_that_ended_first_joins_its_own_conversation():
    answer = said("assistant", '{"title":"Till repair"}')
    title = {"thread": "title-1", "thread_kind": "title request", "thread_name": "ask 2", "output": [answer]}
    in_history("55550001", turn(1, 50, **title), turn(2, 100, at=1))
    in_history("55550002", turn(2, 200, at=500, thread="again"))
    assert [(row["id"], row["title"], row["turns"]) for row in listed()] == [
        ("t", "Till repair", 2),
        ("again", "ask 2", 1),
    ]


def test_the_proxy_opens_and_replays_a_conversation(two_serves, start_proxy, connect, backend):
    in_history("11110003", turn(6, 600, at=99_000, thread="solo-0000dddd", output=[said("assistant", "From before")]))
    proxy = start_proxy("-r", "0000bbbb", "--set=keepserving", "--flow-detail=3", codex_replay="0000dddd")
    assert connect(proxy).ask("ask 6").text == "From before"
    proxy.stop()
    assert ("More otters" in proxy.output, "till" in proxy.output, backend.turns) == (True, False, [])


@pytest.mark.parametrize(
    "command",
    [
        *("rm a", "unlink a", "rmdir a", "ls | tee a", "ls | sponge a", "touch a", "truncate -s 0 a", "dd of=a"),
        *(
            "mv b a",
            "cp b a",
            "ln b a",
            "install b a",
            "rsync b a",
            "patch a",
            "curl -o a x",
            "wget -O a x",
            "sort -o a",
        ),
        *(
            "git rm a",
            "curl -sLo a x",
            "cd . && install b a",
            "git restore a",
            "git checkout -- a",
            "perl -0pi -e x a",
            "gsed --in-place x a",
            "ls\n\tls>a",
        ),
        *("echo b -> a", "echo KEY=>a", "curl -4o a x", "curl -#o a x", "perl -0777pi -e x a", "\\touch a"),
        "python - <<'PY'\nprint(1 > 0)\nPY\nrm a",
        "node <<'JS'\nJS\nrm a\nnode <<'JS'\nf()\nJS",
    ],
)
def test_no_way_to_change_a_file_is_taken_for_a_call_that_only_reads(command):
    keep(Rollout().ask().run(command, 100, prints=DONE))
    assert "a" in listed()[0]["files"]


def test_a_here_document_that_ends_with_its_quotes_hides_nothing_after_it():
    commands = ("python <<'PY'\nf()\nPY", "pip install b>=1", "python <<'PY'\ng()\nPY\n")
    script = "".join(f"await tools.exec_command({{cmd: `{command}`}});" for command in commands)
    keep(Rollout().ask().answer(100, item=SCRIPT | {"input": script}))
    assert listed()[0]["files"] == ["=1"]


@pytest.mark.parametrize("indent", [0, 150, 185])
@pytest.mark.parametrize(
    "secret",
    [
        "ghp_Ab3dEf6hIj9lMn2pQr5tUv8xYz1BAb3dEf6h",
        "password: |\n  Ab3dEf6hIj9lMn2pQr5t",
        "-----BEGIN RSA PRIVATE KEY-----\nAb3dEf\nProc-Type: 4\nDEK-Info: x\n\n"
        + "Ab3dEf6h" * 8
        + "\n-----END KEY-----",
    ],
    ids=["a token", "on the next line", "a key"],
)
def test_a_first_prompt_shows_no_start_of_a_secret_at_its_end(secret, indent):
    keep(Rollout().ask(f"{'x' * indent}\n{secret}\n" + "and so on\n" * 40).answer(100))
    assert "Ab3" not in run("sessions", "--json").stdout

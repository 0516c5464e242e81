"""`codex_record_mode` through the real mitmdump, and through mitmweb, where options change as they are typed."""

import signal
import stat

import pytest

from mitmcodex.captures import history
from mitmcodex.mitm.files import flowfile
from mitmcodex.testing import Proxy, ProxyError, Reply
from tests.support import SCRIPT
from tests.support.recordings import HEADER, by_hand
from tests.support.screens import Web

KEY = "sk-proj-" + "Ab3dEf6hIj9lMn2p" * 2
OLD = by_hand({"asks": "old", "says": "From the file."})


@pytest.fixture
def cassette(tmp_path):
    (path := tmp_path / "run.jsonl").write_text(OLD, "utf-8")
    return path


def answers(path):
    return [turn.reply.items[-1].text for turn in flowfile.read(path) if turn.reply.items]


def test_new_keeps_the_file_as_it_was_saved_and_adds_scrubbed_turns_once(start_proxy, connect, backend, cassette):
    thought = {"type": "reasoning", "id": "rs_t1", "summary": [{"type": "summary_text", "text": "Hm."}]}
    given = by_hand({"asks": "old", "output": [thought, {"role": "assistant", "content": "From the file."}]})
    cassette.write_bytes(saved := given.replace("\n", "\r\n").strip().encode("utf-8-sig"))
    cassette.chmod(0o640)
    for _ in range(2):
        proxy = start_proxy(codex_replay=cassette, codex_record_mode="new")
        client = connect(proxy)
        assert (client.ask("old").text, client.ask(f"Use {KEY}").text) == ("From the file.", f"You said: Use {KEY}")
        assert proxy.stop() == 0
        assert [turn.types for turn in backend.turns] == [["message"] * 3]
    data = cassette.read_bytes()
    assert data.startswith(saved) and data.count(b"\n") == data.count(b"\r\n") and KEY.encode() not in data
    assert (len(answers(cassette)), stat.S_IMODE(cassette.stat().st_mode)) == (2, 0o640)
    assert "nothing was recorded" in proxy.output


def test_the_history_gets_only_the_turns_that_were_paid_for(start_proxy, connect, cassette, tmp_path, monkeypatch):
    monkeypatch.setenv(history.WANTED, "1")
    client = connect(proxy := start_proxy(codex_replay=cassette, codex_record_mode="new"))
    assert (client.ask("old").text, client.ask("new").text) == ("From the file.", "You said: new")
    proxy.stop()
    assert answers(next((proxy.home / "history").glob("*.jsonl"))) == ["You said: new"]


def test_all_replaces_the_file_only_when_a_run_with_an_answer_ends(start_proxy, connect, backend, cassette):
    proxy = start_proxy(codex_replay=cassette, codex_record_mode="all")
    backend.script(Reply.error(400))
    assert connect(proxy).ask("old").error
    proxy.stop()
    assert ("no turn got an answer" in proxy.output, cassette.read_text("utf-8")) == (True, OLD)

    proxy = start_proxy(codex_replay=cassette, codex_record_mode="all")
    backend.script(Reply.error(400))
    assert (bool(connect(proxy).ask("bad").error), connect(proxy).ask("old").text) == (True, "You said: old")
    assert cassette.read_text("utf-8") == OLD
    assert proxy.stop() == 0
    assert (answers(cassette), "1 failed, and will fail again" in proxy.output) == (["You said: old"], True)


def test_ctrl_c_saves_the_cassette_and_names_a_turn_that_it_cut_short(start_proxy, connect, backend, tmp_path):
    proxy = start_proxy(codex_replay=(path := tmp_path / "run.jsonl"), codex_record_mode="once", codex_drain=1)
    backend.script(Reply(text="Whole."), slow := Reply(pause_after=1))
    (client := connect(proxy)).ask("one")
    client.start([client.user("two")])
    assert slow.paused.wait(20)
    proxy.process.send_signal(signal.SIGINT)
    assert (proxy.process.wait(30), answers(path), "1 did not end" in proxy.output) == (0, ["Whole."], True)


def test_a_cassette_that_cannot_be_saved_fails_the_run(start_proxy, connect, tmp_path):
    proxy = start_proxy(codex_replay=tmp_path / "folder" / "run.jsonl", codex_record_mode="once")
    connect(proxy).ask("hi")
    (tmp_path / "folder").write_text("in the way")
    assert (proxy.stop(), "Cannot write" in proxy.output) == (1, True)


def test_a_miss_says_what_a_strict_match_lacks_and_prints_no_credential(backend, connect, cassette, cleanup):
    command = "mitmcodex run '--set=codex_client_token=open sesame' --set=codex_record_mode={mode} -- codex exec 'a b'"
    options = {"codex_replay": cassette, "codex_replay_strict": True}
    proxy = Proxy(backend, options, env={history.RECORDS_AGAIN: command}, script=SCRIPT)
    message = connect(cleanup.enter_context(proxy)).ask("new").error["message"]
    assert "without what a strict match compares" in message
    assert message.endswith("run --set=codex_client_token=... --set=codex_record_mode=new -- codex exec 'a b'")


@pytest.mark.parametrize(
    ("name", "content", "mode", "reason"),
    [
        ("notes.jsonl", '{"my": "data"}\n', "all", "is not a recording"),
        ("run.mitm", "", "all", "name ends in .jsonl"),
        ("run.jsonl", OLD + '{"turn":2,"extend":1}\n', "new", 'line 3: it has the key "extend". Write "extends"'),
    ],
)
def test_a_file_that_cannot_be_used_stops_the_start_and_stays(backend, tmp_path, name, content, mode, reason):
    (path := tmp_path / name).write_text(content, "utf-8")
    options = {"codex_replay": path, "codex_record_mode": mode}
    with pytest.raises(ProxyError, match=reason), Proxy(backend, options, script=SCRIPT) as proxy:
        proxy.wait_for("never printed")
    assert path.read_text("utf-8") == content


def test_no_keystroke_in_mitmweb_costs_a_file(backend, connect, tmp_path, cassette, monkeypatch):
    """A turn ends after each of the values that lie on the way to another."""
    monkeypatch.setenv(history.WANTED, "1")
    (notes := tmp_path / "notes").write_text("Mine.")
    (session := tmp_path / "home" / "history" / "20200101-000000-00000001.jsonl").parent.mkdir(parents=True)
    session.write_text(HEADER)
    mine, recording = tmp_path / "run2.jsonl", tmp_path / "notes.jsonl"
    options = {"codex_history": "off", "codex_replay": mine, "codex_record_mode": "all", "codex_record": recording}
    steps = [
        ("codex_history", "1k", True),
        ("codex_record", notes, False),
        ("codex_record", tmp_path / "ne" / "notes.jsonl", False),
        ("codex_record", tmp_path / "notes.json", True),
        ("codex_record", recording, True),
        ("codex_replay", cassette, False),
        ("codex_replay", tmp_path / "ne" / "run.jsonl", True),
        ("codex_replay", mine, True),
    ]
    with Web(backend, tmp_path, **options) as web:
        for number, (name, value, is_taken) in enumerate(steps):
            assert web.api.put("/options", json={name: str(value)}).is_success == is_taken, value
            assert connect(web).ask(str(number)).error is None
    assert [path.read_text() for path in (notes, session, cassette)] == ["Mine.", HEADER, OLD]
    assert ["".join(answer[-1] for answer in answers(path)) for path in (recording, mine)] == ["0124567", "0123457"]

"""`codex_record`, the history and `-r`, through the real mitmdump."""

import os
import stat
import sys

import httpx
import pytest

from mitmcodex.captures import history
from mitmcodex.mitm.files import flowfile
from mitmcodex.testing import Proxy, Reply
from mitmcodex.testing.proxy import ProxyError
from tests.support import ROOT, SCRIPT, eventually, mitmcodex
from tests.support.recordings import HEADER, everything
from tests.support.screens import Console, Web

RECORDED = ROOT / "tests" / "captures" / "recorded" / "tool-loop.mitm"


def answers(path):
    return [turn.reply.items[-1].text for turn in flowfile.read(path) if turn.reply.items]


@pytest.fixture
def recording(tmp_path):
    return tmp_path / "recording.jsonl"


@pytest.fixture
def keeping_history(backend, tmp_path, cleanup):
    def start(**options):
        proxy = Proxy(backend, options, home=tmp_path / "home", env={history.WANTED: "1"}, script=SCRIPT)
        return cleanup.enter_context(proxy)

    return start


def test_real_codex_is_recorded_as_its_flows_are_and_played_back(start_proxy, start_codex, backend, recording):
    flows = recording.with_suffix(".mitm")
    proxy = start_proxy("-w", flows, codex_record=recording)
    proxy.add_account(backend.account("personal", turns_left=1), priority=1)
    proxy.add_account(backend.account("work"))
    codex = start_codex(proxy)
    said = [codex.ask("Run echo hello").answer, codex.compact() and codex.ask("And now?").answer]
    assert (said, codex.retries) == (["It printed: hello", "You said: And now?"], 0)
    proxy.stop()
    assert everything(flowfile.read(recording)) == everything(flowfile.read(flows))
    assert not any(secret in recording.read_text("utf-8") for each in backend.accounts for secret in each.issued)
    assert stat.S_IMODE(recording.stat().st_mode) == 0o600
    assert not (proxy.home / "history").exists()

    assert mitmcodex("scrub", recording, scrubbed := recording.with_name("scrubbed.jsonl")).returncode == 0
    assert mitmcodex("replay", recording, scrubbed).returncode == 0
    asked = len(backend.turns)
    assert start_codex(start_proxy(codex_replay=scrubbed)).ask("Run echo hello").answer == "It printed: hello"
    assert len(backend.turns) == asked


def test_large_failed_and_unfinished_turns_keep_their_order(start_proxy, connect, backend, recording):
    flows, stalled = recording.with_suffix(".mitm"), Reply(text="Once upon a time", pause_after=5)
    proxy = start_proxy("-w", flows, codex_record=recording)
    client = connect(proxy)
    client.ask("x" * 3_000_000)
    client.ask("small")
    backend.script(Reply.error(400), stalled)
    client.post([client.user("refused")])
    client.start([client.user("never answered")])
    client.read_until("response.output_text.delta")
    proxy.stop()
    stalled.resume.set()
    turns = list(flowfile.read(recording))
    assert [turn.meta.outcome for turn in turns] == ["completed", "completed", "failed", "cancelled"]
    assert everything(turns) == everything(flowfile.read(flows))
    assert recording.stat().st_size < 3_020_000


def test_a_kill_in_the_middle_of_a_write_costs_one_turn(start_proxy, connect, recording):
    flows = recording.with_suffix(".mitm")
    proxy = start_proxy("-w", f"+{flows}", codex_record=f"+{recording}")
    client = connect(proxy)
    for word in ("one", "two"):
        client.ask(word)
    proxy.process.kill()
    proxy.process.wait()
    for path in (flows, recording):
        assert answers(path) == ["You said: one", "You said: two"]
        os.truncate(path, path.stat().st_size - 50)
    proxy = start_proxy("-w", f"+{flows}", codex_record=f"+{recording}")
    connect(proxy).ask("three")
    assert answers(flows) == answers(recording) == ["You said: one", "You said: three"]
    assert "ended in a flow that was cut short" in proxy.output


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_costs_the_turns_that_do_not_fit_and_fails_none(start_proxy, connect, recording):
    import resource

    proxy = start_proxy(codex_record=recording)
    client = connect(proxy)
    client.ask("one")
    resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    assert [client.ask(letter * 30_000).error for letter in "ab"] == [None, None]
    assert answers(recording) == ["You said: one"]
    resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    client.ask("four")
    assert answers(recording) == ["You said: one", "You said: four"]
    assert list(flowfile.read(recording))[-1].request.items[3].text == "a" * 30_000
    assert proxy.output.count(f"cannot write the recording {recording}: File too large") == 1


@pytest.mark.parametrize(
    ("content", "options", "reason"),
    [
        (HEADER.replace("1", "2"), {"codex_record": "+{}"}, "written by a newer mitmcodex"),
        ("Notes.", {"codex_record": "+{}"}, "it is not a recording"),
        (HEADER + '{"turn":1}\n', {"codex_record": "{}", "codex_replay": "{}"}, "write over the capture in codex_rep"),
        (HEADER, {"codex_record": "{}", "codex_no_such_option": "1"}, "there is no option"),
    ],
)
def test_a_start_that_fails_leaves_the_file_as_it_was(backend, recording, content, options, reason):
    recording.write_text(content, "utf-8")
    filled = {name: value.format(recording) for name, value in options.items()}
    with pytest.raises(ProxyError, match=reason), Proxy(backend, filled, script=SCRIPT) as proxy:
        proxy.wait_for("never printed")
    assert recording.read_text("utf-8") == content


def test_run_refuses_one_file_for_both_captures(backend, recording):
    recording.write_text(HEADER, "utf-8")
    upstreams = [f"--set={name}={url}" for name, url in backend.options.items()]
    command = "run", *upstreams, "--record", recording, "-w", recording, "--", sys.executable, "-V"
    done = mitmcodex(*command, env={"SSL_CERT_FILE": ""})
    assert (done.returncode, "write over the capture in -w. Give it another file.\n" in done.stderr) == (1, True)
    assert recording.read_text("utf-8") == HEADER


def test_a_token_that_a_side_call_brings_is_not_kept(start_proxy, connect, backend, me, recording):
    paths = "/backend-api/wham/remote/control/server/enroll", "/backend-api/codex/realtime/client_secrets"
    backend.routes |= dict.fromkeys(paths, lambda request: Reply(body={"remote_control_token": "opens-a-shell"}))
    proxy = start_proxy(codex_record=recording)
    assert all("opens-a-shell" in httpx.post(proxy.url + path, json={}, headers=me.headers).text for path in paths)
    connect(proxy).ask("hi")
    assert (answers(recording), "opens-a-shell" in recording.read_text("utf-8")) == (["You said: hi"], False)


def test_proxies_share_a_history_whose_oldest_closed_files_go(keeping_history, connect, tmp_path):
    folder = tmp_path / "home" / "history"
    first, second = keeping_history(codex_history="100k"), keeping_history(codex_history="100k")
    assert f"keeps every conversation in {folder}, up to 100 kB" in first.output
    connect(first).ask("open")
    (folder / "mine.jsonl").write_bytes(b"x" * 200_000)
    for day in (1, 2):
        (old := folder / f"2020010{day}-000000-0000000{day}.jsonl").write_bytes(b"x" * 40_000)
        os.utime(old, (day, day))
    client = connect(second)
    client.ask("a" * 30_000)
    assert [session.id for session in history.sessions(folder)][:-2] == ["00000002"]
    client.ask("b" * 120_000)
    assert [answers(session.path)[0][:11] for session in history.sessions(folder)] == ["You said: o", "You said: a"]
    assert second.output.count("deleted 1 old recording (39.1 kB), to keep the history under 100 kB") == 2
    assert (folder / "mine.jsonl").exists() and stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_history_that_cannot_be_written_warns_once_and_comes_back(keeping_history, connect, tmp_path):
    (tmp_path / "home").mkdir()
    (folder := tmp_path / "home" / "history").touch()
    client = connect(proxy := keeping_history())
    assert [client.ask(word).text for word in ("one", "two")] == ["You said: one", "You said: two"]
    assert proxy.output.count("cannot write the history") == 1
    folder.unlink()
    client.ask("three")
    history.sessions(folder)[0].path.unlink()
    client.ask("four")
    assert [answers(session.path) for session in history.sessions(folder)] == [["You said: four"]]


@pytest.mark.parametrize("options", [{"codex_history": "off"}, {"codex_replay": RECORDED}])
def test_no_history_is_kept_when_it_is_off_or_in_playback(keeping_history, connect, tmp_path, options):
    connect(proxy := keeping_history(**options)).ask("hello")
    assert not (tmp_path / "home" / "history").exists() and "keeps every" not in proxy.output


def test_both_uis_open_a_recording_as_flows(backend, recording, tmp_path):
    assert mitmcodex("convert", RECORDED, recording).returncode == 0
    with Web(backend, tmp_path, "-r", recording) as web:
        eventually(lambda: len(web.turns()) == 3)
        assert "What did it print?" in web.view(web.turns()[-1], "request")["text"]
    with Console(backend, tmp_path, "-r", recording) as console:
        console.wait_for(r"(?s)(POST.*/responses.*){4}")
    assert backend.turns == []

"""Real Codex against a recording, with no backend and no login."""

import json
import re
import socket

import httpx
import pytest

from mitmcodex.testing import Codex, Proxy, Reply, ScriptedClient
from tests.support import SCRIPT
from tests.support.recordings import invoke

with_one_codex = pytest.mark.parametrize("real_codex", ["newest-codex"], indirect=True)


@pytest.fixture
def capture(tmp_path):
    return tmp_path / "run.mitm"


@pytest.fixture
def play(capture, cleanup):
    return lambda *arguments, **options: cleanup.enter_context(
        Proxy(options={"codex_replay": capture, **options}, arguments=arguments, script=SCRIPT)
    )


@pytest.fixture
def logged_out(cleanup, real_codex):
    return lambda proxy, **options: cleanup.enter_context(Codex(proxy.base_url, **options))


def backdate(capture):
    """The same length, so the file stays whole."""
    before = capture.read_bytes()
    after = re.sub(rb"<current_date>\d{4}", b"<current_date>2019", before)
    assert after != before
    capture.write_bytes(after)


@pytest.mark.parametrize(
    ("model", "transport", "real_codex"),
    [(None, "bridge", "newest-codex"), ("gpt-5.5", "decline", "pypi-codex")],
    indirect=["real_codex"],
)
def test_a_shell_call_replays_in_another_folder_on_another_date(
    model, transport, backend, start_proxy, start_codex, capture, play, logged_out, tmp_path
):
    recorded, live = tmp_path / "recorded", tmp_path / "Jo's other folder"
    recorder = start_proxy("-w", capture)
    backend.script(Reply(command=f"echo made > {recorded}/note.txt; pwd"))
    assert start_codex(recorder, cwd=recorded, model=model).ask("Make a note").answer == f"It printed: {recorded}"
    recorder.stop()
    backdate(capture)
    (recorded / "note.txt").unlink()
    seen = len(backend.requests)

    proxy = play(codex_websockets=transport, **backend.options)
    codex = logged_out(proxy, cwd=live, model=model)
    assert codex.ask("Make a note").answer == f"It printed: {live}"
    assert (live / "note.txt").read_text() == "made\n"
    assert not (recorded / "note.txt").exists()
    assert (codex.sockets, codex.retries) == (int(transport == "bridge"), 0)
    assert len(backend.requests) == seen
    assert not proxy.home.exists()
    assert proxy.stop() == 0
    assert "2 of 2 turns used, 0 unused, 0 missed" in proxy.output


@with_one_codex
def test_a_changed_prompt_or_tool_output_stops_codex_and_fails_the_run(
    start_proxy, start_codex, capture, play, logged_out, tmp_path
):
    recorder = start_proxy("-w", capture)
    codex = start_codex(recorder)
    (codex.cwd / "count").write_text("3 passed")
    codex.ask("Run cat count")
    recorder.stop()

    proxy = play("--set", f"hardump={tmp_path / 'run.har'}", codex_replay_outputs="text")
    codex = logged_out(proxy)
    (codex.cwd / "count").write_text("2 passed")
    turn = codex.ask("Run cat count")
    assert turn.status == "failed"
    assert "- 3 passed\n+ 2 passed" in turn.error
    codex.new_thread()
    assert "- user: Run cat count\n+ user: Run cat counts" in codex.ask("Run cat counts").error
    assert codex.retries == 0
    assert proxy.stop() == 1
    assert "1 of 2 turns used, 1 unused, 2 missed" in proxy.output
    assert re.search(r"unused: #\d+, turn 2 of thread", proxy.output)
    assert json.loads((tmp_path / "run.har").read_text())["log"]["entries"]


def test_the_users_own_instructions_are_part_of_the_prompt(start_proxy, start_codex, capture, play, logged_out):
    recorder = start_proxy("-w", capture)
    start_codex(recorder, config={"developer_instructions": "Be brief."}).ask("hi")
    recorder.stop()

    proxy = play()
    assert logged_out(proxy, model="gpt-5.5", config={"developer_instructions": "Be brief."}).ask("hi").answer
    assert "+ developer: Be long." in logged_out(proxy, config={"developer_instructions": "Be long."}).ask("hi").error


def test_a_strict_match_with_the_users_patterns(start_proxy, connect, capture, play, cleanup):
    recorder = start_proxy("-w", capture)
    connect(recorder).ask("Check build 17", instructions="Be brief.")
    recorder.stop()

    proxy = play(codex_replay_strict=True, codex_replay_ignore=[r"build \d{1,3}"])
    client, key = cleanup.enter_context(ScriptedClient(proxy.base_url)), "sk-" + "Ab3dEf6hIj9lMn2p" * 2
    assert "+ instructions: Use [hidden" in client.ask("Check build 17", instructions=f"Use {key}").error["message"]
    assert client.ask("Check build 18", instructions="Be brief.").text == "You said: Check build 17"
    assert key not in proxy.output


def test_threads_match_in_any_order_and_nothing_is_dialled(start_proxy, connect, me, capture, play, cleanup):
    recorder = start_proxy("-w", capture)
    for name in ("one", "two"):
        client = connect(recorder)
        client.ask(name)
        client.ask("and then?")
    search = {"input": [ScriptedClient.user("weather")]}
    httpx.post(f"{recorder.base_url}/alpha/search", json=search, headers=me.headers)
    recorder.stop()

    proxy = play()
    one, two = (cleanup.enter_context(ScriptedClient(proxy.base_url)) for _ in range(2))
    assert (two.ask("two").text, one.ask("one").text) == ("You said: two", "You said: one")
    assert [client.ask("and then?").last["response"]["id"] for client in (two, one)] == ["resp_4", "resp_2"]
    assert httpx.get(f"{proxy.base_url}/models?client_version=1").json()["models"] == []
    assert httpx.get(f"{proxy.url}/backend-api/wham/usage").status_code == 404
    assert httpx.post(f"{proxy.base_url}/alpha/search", json=search).json() == {"output": "Nothing found."}

    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.setblocking(False)
    assert httpx.get(f"http://127.0.0.1:{listener.getsockname()[1]}/", proxy=proxy.url).status_code == 502
    with pytest.raises(BlockingIOError):
        listener.accept()
    assert proxy.stop() == 0


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, {}, "run.mitm"),
        (b"", {}, "run.mitm"),
        (b"", {"codex_replay": ""}, "codex_replay is empty"),
        (b"", {"codex_replay_ignore": "("}, "not a regular expression"),
    ],
)
def test_a_recording_that_cannot_be_used_stops_the_start(content, options, message, capture, play):
    if content is not None:
        capture.write_bytes(content)
    with pytest.raises(Exception, match=message) as raised:
        play(**options)
    assert "mitmdump exited" in str(raised.value)
    assert "Traceback" not in str(raised.value)


@with_one_codex
def test_a_strict_cassette_matches_real_codex_strictly(start_proxy, start_codex, tmp_path):
    options = {"codex_replay": tmp_path / "run.jsonl", "codex_record_mode": "once", "codex_replay_strict": True}
    codex = start_codex(recorder := start_proxy(**options), model="gpt-5.5")
    codex.ask("Run echo hi")
    recorder.stop()

    proxy = start_proxy("--listen-port", str(recorder.port), codex_replay=options["codex_replay"])  # it says strict
    codex.new_thread()
    assert codex.ask("Run echo hi").answer == "It printed: hi"
    codex.new_thread()
    assert "replay miss" in codex.ask("Run echo hi", effort="high").error
    assert proxy.stop() == 1


def test_a_scrubbed_cassette_gives_the_nearest_answer_and_blames_only_what_differs(start_proxy, connect, capture, play):
    def report(client, passed):
        log = "".join(f"Author: dev{n}@corp.test in /home/bob, scrubbed1\n" for n in range(60))
        call = client.ask("Run git log").items[-1]
        return client.create([client.tool_output(call, f"{log}{passed} passed")])

    recorder = start_proxy("-w", capture)
    for tone in ("kind", "rude"):
        recorder.backend.script(Reply(text=tone))
        connect(recorder).ask("Review", instructions=f"Be {tone}.")
    report(connect(recorder), 41)
    recorder.stop()
    cassette = capture.with_suffix(".jsonl")
    assert invoke("scrub", capture, cassette).exit_code == 0

    proxy = play(codex_replay=cassette, codex_replay_outputs="text")
    for tone in ("rude", "kind"):
        assert connect(proxy).ask("Review", instructions=f"Be {tone}.").text == tone
    assert report(connect(proxy), 41).error is None
    lines = report(connect(proxy), 42).error["message"].splitlines()
    assert [line for line in lines if line.startswith(("- ", "+ "))] == ["- 41 passed", "+ 42 passed"]

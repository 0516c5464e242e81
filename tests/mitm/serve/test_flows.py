"""Every turn is a flow, and mitmproxy's habits work on it."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from mitmcodex.launch.tools import launcher
from mitmcodex.testing import FakeBackend, Proxy, Reply, ScriptedClient
from tests.support import SCRIPT, eventually, flows_in, mitmcodex, write_addon

user = ScriptedClient.user
TRANSPORTS = pytest.mark.parametrize("transport", ["socket", "post"])


def ask(client, transport, text):
    return client.ask(text) if transport == "socket" else client.post([user(text)])


def test_the_capture_has_each_turn_as_soon_as_it_ends(start_proxy, connect, backend, tmp_path):
    proxy = start_proxy("-w", out := tmp_path / "out")
    proxy.add_account(backend.account("a", turns_left=1))
    proxy.add_account(backend.account("b"))
    client = connect(proxy)
    client.create([], generate=False)
    client.ask("one")
    client.ask("two \ud83d", model="odd \ud83d")
    client.ask("lost", previous_response_id="resp_unknown")
    prewarm, _, second, lost = flows_in(out)
    facts = second.metadata["codex"]
    assert second.request.content == backend.turns[-1].raw
    assert second.request.url == backend.options["codex_upstream"] + "/responses"
    assert b"You said: two" in second.response.content
    assert json.loads(facts["frame"]) == client.frames[2]
    assert [(a["account"], a["status"]) for a in facts["attempts"]] == [("a", 429), ("b", 200)]
    assert (facts["version"], facts["number"], facts["incremental"], facts["new_items"]) == (1, 2, True, 1)
    assert all(part in second.comment for part in (client.thread, "turn 2", "a -> b", "tokens", "completed"))
    assert prewarm.metadata["codex"]["prewarm"]
    assert (lost.response.status_code, lost.metadata["codex"]["complete"]) == (400, False)
    client.close()
    assert eventually(lambda: flows_in(out, "socket"))[0].id == facts["socket"]


def test_no_credential_reaches_a_capture_a_har_a_log_or_an_earlier_addon(backend, me, tmp_path):
    nosy = """
def requestheaders(flow):
    print(flow.request.headers)
    raise RuntimeError("and now mitmcodex's own hook is skipped")
"""
    both = f"from mitmcodex.mitm.script import addons\n{nosy}"
    (tmp_path / "both.py").write_text(both, encoding="utf-8")
    arguments = ["-w", tmp_path / "out", "-v", "--flow-detail", "4"]
    secrets = {"cookie": "session=crumbs-of-a-cookie", "x-mitmcodex-token": "door-token"}
    with Proxy(backend, {"hardump": tmp_path / "har"}, arguments=arguments, script=tmp_path / "both.py") as proxy:
        proxy.add_account(pooled := backend.account("pooled", token_lifetime=-1))
        backend.respond = lambda request: Reply(headers={"set-cookie": "session=crumbs-of-a-cookie"})
        with ScriptedClient(proxy.base_url, me.headers | secrets) as client:
            client.ask("hi")
            pooled.expire()
            client.post([user("hi")])
        me.expire()
        assert httpx.get(f"{proxy.url}/backend-api/ps/x", headers=me.headers).status_code == 401
        httpx.get(f"{proxy.base_url}/models", headers=me.headers | {"origin": "null"})
    written = (tmp_path / "out").read_bytes() + (tmp_path / "har").read_bytes() + proxy.output.encode()
    assert len(json.loads((tmp_path / "har").read_bytes())["log"]["entries"]) == 5
    assert pooled.refreshes == 2
    assert not [s for s in (*me.issued, *pooled.issued, "crumbs-of", "door-token") if s.encode() in written]


def test_other_addons_get_every_hook_in_order(start_proxy, connect, tmp_path):
    spy = """
def spy(name):
    return lambda flow: print("HOOK", flow.metadata["codex"]["kind"], name)
for name in "requestheaders request responseheaders response websocket_start websocket_end".split():
    globals()[name] = spy(name)
def websocket_message(flow):
    print("FRAME", flow.websocket.messages[-1].text.split('"')[3])
"""
    proxy = start_proxy(*write_addon(tmp_path, spy))
    client = connect(proxy)
    types = client.ask("hi").types
    client.close()
    proxy.wait_for("websocket_end")
    client.post([user("hi")])
    lines = [line.split() for line in proxy.output.splitlines()]
    http = ["requestheaders", "request", "responseheaders", "response"]
    assert [line[2] for line in lines if line[0] == "HOOK"] == [*http, "websocket_start", *http, "websocket_end", *http]
    frames = [line[1] for line in lines if line[0] == "FRAME"]
    assert frames == ["response.create", *(kind for kind in types if not kind.endswith(".delta"))]


def test_edits_to_frames_count_in_both_directions(start_proxy, connect, backend, tmp_path):
    editor = """
def websocket_message(flow):
    message = flow.websocket.messages[-1]
    message.text = message.text.replace("cat", "dog") if message.from_client else message.text.replace("You", "Yé")
    if '"reasoning"' in message.text or "ignore me" in message.text:
        message.drop()
"""
    client = connect(start_proxy(*write_addon(tmp_path, editor), codex_delta_hooks=True))
    client.start([user("ignore me")])
    first = client.ask("cat")
    assert "".join(event.get("delta", "") for event in first.events) == first.text == "Yé said: dog"
    client.ask("next")
    assert backend.turns[-1].texts == ["dog", "Yé said: dog", "next"]
    assert "reasoning" not in backend.turns[-1].types


@TRANSPORTS
def test_an_edit_made_while_intercepted_goes_out_and_spares_the_transcript(
    start_proxy, connect, backend, tmp_path, transport
):
    editor = """
import asyncio
def request(flow):
    if b"cat" in flow.request.content and b"next" not in flow.request.content:
        flow.intercept()
        def edit():
            flow.request.content = flow.request.content.replace(b"cat", b"a dog")
            flow.request.headers["x-added"] = "1"
            flow.resume()
        asyncio.get_running_loop().call_later(0.2, edit)
"""
    client = connect(start_proxy(*write_addon(tmp_path, editor)))
    assert ask(client, transport, "cat").text == "You said: a dog"
    assert backend.turns[0].headers["x-added"] == "1"
    if transport == "socket":
        client.ask("next")
        assert backend.turns[-1].texts == ["cat", "You said: a dog", "next"]


def test_built_in_rewrites_and_filters_work(start_proxy, connect, backend, tmp_path):
    arguments = ["--modify-body", "/~q/cat/dog", "--modify-headers", "/~q/x-added/1", "-w", tmp_path / "out"]
    client = connect(start_proxy(*arguments, save_stream_filter='~comment "turn 2"'))
    assert [client.ask("cat").text for _ in range(3)] == ["You said: dog"] * 3
    assert backend.turns[0].headers["x-added"] == "1"
    assert [(f.metadata["codex"]["number"], f.metadata["codex"]["edited"]) for f in flows_in(tmp_path / "out")] == [
        (2, True)
    ]


@TRANSPORTS
def test_credentials_do_not_follow_a_turn_to_another_server(start_proxy, connect, backend, transport):
    with FakeBackend(checks_tokens=False) as other:
        proxy = start_proxy("--map-remote", f"|~m POST|{backend.url}|{other.url}")
        proxy.add_account(backend.account("pooled"))
        assert ask(connect(proxy), transport, "hi").text == "You said: hi"
    assert not {"authorization", "chatgpt-account-id"} & other.turns[0].headers.keys()
    assert backend.requests == []


@TRANSPORTS
def test_an_addon_can_answer_break_or_kill_a_turn(start_proxy, connect, backend, tmp_path, transport):
    meddler = """
import asyncio, pathlib
from mitmproxy import http
def request(flow):
    body = flow.request.content
    if b"answer" in body:
        flow.response = http.Response.make(200, b'data: {"type":"response.completed","response":{"id":"mine"}}\\n\\n')
    elif b"break" in body:
        flow.request.content = b"{"
    elif b"at once" in body:
        flow.kill()
    elif b"later" in body:
        if b"held" in body:
            flow.intercept()
        tasks.append(asyncio.create_task(kill(flow, b"held" in body)))
tasks = []
async def kill(flow, is_held):
    await asyncio.sleep(0)
    while not (is_held or pathlib.Path(__file__).with_name("backend-paused").exists()):
        await asyncio.sleep(0.01)
    flow.kill()
"""
    client = connect(start_proxy(*write_addon(tmp_path, meddler)))
    assert "after the edit" in ask(client, transport, "break").error["message"]
    for text in ("at once", "held, later"):
        assert "killed" in ask(client, transport, text).error["message"]
    assert backend.requests == []
    backend.script(reply := Reply(pause_after=3))
    with ThreadPoolExecutor() as threads:
        asked = threads.submit(ask, client, transport, "later")
        assert reply.paused.wait(20)
        (tmp_path / "backend-paused").touch()
    assert asked.result().error["code"] == "invalid_prompt"
    assert backend.turns[0].hung_up.wait(10)
    assert ask(client, transport, "answer").last["response"]["id"] == "mine"


def test_marks_and_export_work_on_a_turn(start_proxy, connect, tmp_path):
    exporter = f"""
from mitmproxy import ctx
def request(flow):
    flow.comment = "my note"
def response(flow):
    if not flow.websocket:
        ctx.master.commands.call("flow.mark", [flow], ":star:")
        print(ctx.master.commands.call("export", "curl", flow))
        ctx.master.commands.call("export.file", "raw", flow, {str(tmp_path / "raw")!r})
"""
    proxy = start_proxy(*write_addon(tmp_path, exporter), "-w", tmp_path / "out")
    connect(proxy).ask("hi")
    assert "curl " in proxy.output
    assert b"You said: hi" in (tmp_path / "raw").read_bytes()
    assert [(flow.marked, flow.comment) for flow in flows_in(tmp_path / "out")] == [(":star:", "my note")]


def test_reading_sends_nothing_and_client_replay_goes_through_the_pool(start_proxy, connect, backend, tmp_path):
    proxy = start_proxy("-w", tmp_path / "out")
    client = connect(proxy)
    client.create([], generate=False)
    client.ask("one")
    client.ask("two")
    client.ask("a fragment, which must never go out alone", previous_response_id="resp_unknown")
    proxy.stop()
    proxy.add_account(backend.account("pooled"))

    def mitmdump(*arguments):
        options = {**backend.options, "confdir": tmp_path / "conf"}
        sets = [f"--set={name}={value}" for name, value in options.items()]
        command = [*launcher("mitmdump"), "-n", "-s", SCRIPT, *sets, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout

    assert mitmdump("-r", tmp_path / "out").count("| completed") == 2
    assert len(backend.turns) == 2
    assert mitmdump("-C", tmp_path / "out", "-w", tmp_path / "again").count("account pooled") == 2
    assert [(turn.raw, turn.account) for turn in backend.turns[2:]] == [(t.raw, "pooled") for t in backend.turns[:2]]
    assert b"You said: two" in flows_in(tmp_path / "again")[-2].response.content


def test_a_sockets_flow_keeps_few_messages(start_proxy, connect, tmp_path):
    proxy = start_proxy("-w", tmp_path / "out")
    client = connect(proxy)
    for _ in range(30):
        client.ask("x" * 100_000, previous_response_id=None)
    proxy.stop()
    messages = flows_in(tmp_path / "out", "socket")[0].websocket.messages
    assert 0 < sum(len(message.content) for message in messages) < 300_000


def test_a_script_reload_leaves_sockets_and_turns_running(backend, me, tmp_path):
    script = shutil.copy(SCRIPT, tmp_path / "codex.py")
    with Proxy(backend, script=script) as proxy, ScriptedClient(proxy.base_url, me.headers) as client:
        backend.script(reply := Reply(pause_after=3))
        client.start([user("one")])
        assert reply.paused.wait(10)
        os.utime(script)
        eventually(lambda: proxy.output.count("openai_base_url") == 2)
        reply.resume.set()
        assert client.finish().text == "You said: one"
        client.ask("two")
        assert backend.turns[-1].texts == ["one", "You said: one", "two"]
        assert client.post([user("hi")]).status == 200
    assert "Traceback" not in proxy.output


def test_a_second_ctrl_c_ends_a_running_turn_and_saves_what_it_had(start_proxy, connect, backend, tmp_path):
    proxy = start_proxy("-w", tmp_path / "out", codex_drain=600)
    client = connect(proxy)
    backend.script(Reply(pause_after=3))
    client.start([user("hi")])
    client.read_until("response.output_item.done")
    proxy.process.send_signal(signal.SIGINT)
    proxy.wait_for("Waiting up to 600 s for 1 running turn")
    proxy.process.send_signal(signal.SIGINT)
    with pytest.raises(ConnectionError):
        client.finish()
    assert proxy.process.wait(20) == 0
    (turn,) = flows_in(tmp_path / "out", "turn")
    assert (turn.metadata["codex"]["outcome"], b"rs_1" in turn.response.content) == ("cancelled", True)
    assert "Unclosed" not in proxy.output


def test_a_capture_on_a_full_disk_fails_the_turn_with_the_reason(start_proxy, start_codex):
    if not Path("/dev/full").exists():
        pytest.skip("/dev/full is Linux's")
    proxy = start_proxy("-w", "/dev/full")
    codex = start_codex(proxy)
    assert "the capture (-w) cannot be written" in codex.ask("hi").error
    assert (codex.retries, proxy.process.poll()) == (0, None)
    assert "No space left on device" in proxy.output


def test_a_capture_stays_readable_when_the_disk_fills_and_is_freed(start_proxy, connect, tmp_path):
    resource = pytest.importorskip("resource")
    if not hasattr(resource, "prlimit"):
        pytest.skip("prlimit is Linux's")
    proxy = start_proxy("-w", out := tmp_path / "out")
    client = connect(proxy)
    client.ask("one")
    resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (out.stat().st_size + 500, -1))
    assert "lacks this turn" in client.ask("two").error["message"]
    resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
    assert client.ask("three").error is None
    assert [flow.metadata["codex"]["number"] for flow in flows_in(out)] == [1, 3]


def test_a_login_outside_its_header_reaches_the_backend_and_no_addon_or_file(start_proxy, backend, me, tmp_path):
    nosy = """
def request(flow):
    print("SEEN", flow.request.url, flow.request.headers, flow.request.content, flow.metadata)
    flow.request.content = flow.request.content.replace(b"edit me", b"edited")
def websocket_message(flow):
    print("SEEN", flow.websocket.messages[-1].content)
requestheaders = lambda flow: print("SEEN", flow.request.url)
"""
    files = tmp_path / "out", tmp_path / "record.jsonl"
    proxy = start_proxy("-w", files[0], *write_addon(tmp_path, nosy), codex_record=files[1])
    token, other = me.access_token, "only-in-the-query"
    with ScriptedClient(proxy.base_url, me.headers | {"x-copy": token}) as client:
        assert client.ask("hi", client_metadata={"auth": token}).error is None
        client.url += f"?t={token}&access_token={other}"
        assert client.post([user("hi")], client_metadata={"auth": token}).error is None
    assert [turn.body["client_metadata"]["auth"] for turn in backend.turns] == [token] * 2
    assert [turn.headers["x-copy"] for turn in backend.turns] == [token] * 2
    assert backend.turns[1].path.endswith(f"?t={token}&access_token={other}")
    backend.routes["/backend-api/wham/remote/enroll"] = lambda seen: Reply(body=seen.body)
    for note, arrives in (("as it is", "as it is"), ("edit me", "edited")):
        body = {"note": note, "login": token, "server_token": "a-servers-token"}
        echoed = httpx.post(f"{proxy.url}/backend-api/wham/remote/enroll", json=body, headers=me.headers)
        assert echoed.is_success and backend.requests[-1].body == body | {"note": arrives}
    proxy.stop()
    written = b"".join(path.read_bytes() for path in files) + proxy.output.encode()
    assert b"as it is" in written and proxy.output.count("SEEN") > 8
    assert [secret for secret in (token, other, "a-servers-token") if secret.encode() in written] == []


def test_a_turn_that_is_killed_at_its_response_is_recorded_as_the_client_saw_it(start_proxy, connect, tmp_path):
    killer = """
import asyncio
def response(flow):
    last = flow.request.content[-200:]
    if b"at once" in last:
        flow.kill()
    elif b"held" in last:
        flow.intercept()
        asyncio.get_running_loop().call_soon(flow.kill)
"""
    files = tmp_path / "out", tmp_path / "record.jsonl"
    proxy = start_proxy("-w", files[0], *write_addon(tmp_path, killer), codex_record=files[1])
    client = connect(proxy)
    errors = [client.ask(text).error for text in ("one", "at once", "held", "two")]
    errors.append(connect(proxy).post([user("at once")]).error)
    assert [bool(error) and "killed" in error["message"] for error in errors] == [False, True, True, False, True]
    proxy.stop()
    assert proxy.output.count("| failed: ") == 3
    for path in files:
        rows = json.loads(mitmcodex("turns", path, "--json").stdout)
        assert [row["outcome"] for row in rows] == ["completed", "failed", "failed", "completed", "failed"]
        assert (mitmcodex("replay", path).returncode, mitmcodex("lint", path).returncode) == (0, 0)


def test_a_large_turn_that_the_client_saw_complete_outlives_a_kill(start_proxy, connect, backend, tmp_path):
    proxy = start_proxy(codex_record=tmp_path / "record.jsonl")
    backend.script(Reply(text="Read."))
    assert connect(proxy).create([user(f"{n} " + "x" * 200) for n in range(20000)]).text == "Read."
    proxy.process.kill()
    proxy.process.wait()
    [row] = json.loads(mitmcodex("turns", tmp_path / "record.jsonl", "--json").stdout)
    assert (row["outcome"], row["items"]) == ("completed", 20000)

"""What a guard takes out is written nowhere and sent nowhere, through the real mitmdump."""

import json
import shutil

import httpx
import pytest

from mitmcodex.captures import history
from mitmcodex.captures.record import recorded_response
from mitmcodex.testing import Codex, Proxy, Reply, ScriptedClient
from tests.plugins.support import KEY, call, configured, ran, run, stream_of, user
from tests.support import EXAMPLES, SCRIPT, flows_in, mitmcodex

PASSWORD = 'tr0ub4dor"é-horse'
MARK = "tr0ub4dor"
PATTERN = "patterns = { password = 'password=(?P<secret>\\S+)' }\n"
BY_ITEM = f"""
from mitmcodex.plugins import Plugin, edit_text

class Mine(Plugin):
    def on_item(self, item):
        return edit_text(item, lambda text: text.replace({PASSWORD!r}, "PASSWORD").replace({KEY!r}, "KEY"))
"""
BY_REQUEST = f"""
from mitmcodex.plugins import Plugin, Rewrite, edit_text

def hide(text):
    return text.replace({PASSWORD!r}, "PASSWORD").replace({KEY!r}, "KEY")

class Mine(Plugin):
    def on_request(self, turn):
        items = {{at: new for at, item in enumerate(turn.items) if (new := edit_text(item, hide)) is not item}}
        return Rewrite("hidden", items=items) if items else None
"""


@pytest.fixture
def guarded(backend, tmp_path):
    """guarded(TOML, **options) is a proxy that writes every kind of file that it can, all in `tmp_path/out`."""
    (out := tmp_path / "out").mkdir()

    def make(toml, **options):
        (tmp_path / "guard.toml").write_text(toml, encoding="utf-8")
        options = {"codex_plugin_config": tmp_path / "guard.toml", "hardump": out / "har", **options}
        options |= {"codex_record": out / "record.jsonl", "flow_detail": 4}
        home, env = tmp_path / "mitmcodex-home", {history.WANTED: "1"}
        return Proxy(backend, options, arguments=["-w", out / "flows"], home=home, env=env, script=SCRIPT)

    return make


def holders(tmp_path, proxy, *secrets):
    files = [path for folder in ("out", "mitmcodex-home") for path in (tmp_path / folder).rglob("*") if path.is_file()]
    written = {path.name: path.read_bytes() for path in files} | {"the log": proxy.output.encode()}
    assert len(written["flows"]) > 1000 and len(written["record.jsonl"]) > 1000
    return [name for name, data in written.items() if any(secret.encode() in data for secret in secrets)]


def assert_no_findings(tmp_path, *names):
    for name in names:
        replayed = mitmcodex("replay", tmp_path / "out" / name, "--set", f"codex_plugin_config={tmp_path}/guard.toml")
        assert replayed.returncode == 0, replayed.stdout + replayed.stderr
        linted = mitmcodex("lint", tmp_path / "out" / name)
        assert linted.returncode == 0, linted.stdout + linted.stderr


def talk(client):
    client.create([user(f"Warm up with password={PASSWORD}")], generate=False)
    answers = [client.ask(text).text for text in (f"Use {KEY} and password={PASSWORD}", "Which was it?", "Thanks")]
    with ScriptedClient(client.url.removesuffix("/responses"), client.headers | {"thread-id": "posted"}) as other:
        return [*answers, other.post([user(f"By POST: password={PASSWORD} {KEY}")]).text]


@pytest.mark.parametrize("source", [None, BY_ITEM, BY_REQUEST], ids=["leak-guard", "on_item", "on_request"])
def test_a_redacted_value_is_in_no_file_and_the_captures_still_replay(backend, me, guarded, tmp_path, source):
    toml = f"[leak-guard]\n{PATTERN}"
    if source:
        (tmp_path / "mine.py").write_text(source, encoding="utf-8")
        toml = "[mine]\nuse = 'mine.py'\n"
    cassette = tmp_path / "out" / "cassette.jsonl"
    backend.script(Reply(), Reply(text=f"It was {PASSWORD} I think"))
    proxy = guarded(toml, codex_replay=cassette, codex_record_mode="all")
    with proxy, ScriptedClient(proxy.base_url, me.headers) as client:
        answers = talk(client)
    assert answers[1] == f"It was {PASSWORD} I think"
    assert len(backend.turns) == 4 and not any(s.encode() in t.raw for t in backend.turns for s in (KEY, MARK))
    assert holders(tmp_path, proxy, KEY, MARK) == []
    [socket] = flows_in(tmp_path / "out" / "flows", "socket")
    frames = [message.text for message in socket.websocket.messages if message.from_client]
    assert len(frames) == 4 and "Which was it?" in frames[2]
    assert_no_findings(tmp_path, "flows", "record.jsonl", "cassette.jsonl")

    options = {"codex_replay": cassette, "codex_plugin_config": tmp_path / "guard.toml"}
    with Proxy(options=options, script=SCRIPT) as playback, ScriptedClient(playback.base_url) as client:
        assert talk(client)[2] == answers[2] == "You said: Thanks"
    assert "4 of 4 turns used, 0 unused, 0 missed" in playback.output


def test_a_request_that_is_denied_or_refused_is_kept_without_the_secret(backend, me, guarded, tmp_path):
    toml = f"[no-force-push]\nuse = '{EXAMPLES / 'no_force_push.py'}'\n[leak-guard]\naction = 'deny'\n{PATTERN}"
    with guarded(toml) as proxy, ScriptedClient(proxy.base_url, me.headers) as client:
        assert client.ask("Hello").error is None
        assert "holds 1 secret" in client.ask(f"Log in with password={PASSWORD}").error["message"]
        assert client.ask(f"Lost {KEY}", previous_response_id="resp_other").error
        client.send(f'{{"type": "response.create", "input": "{KEY}')
        assert client.finish().error
        client.send({"type": "response.steer", "input": [user(KEY)]})
        assert client.receive()["type"] == "response.steer.failed"
        assert client.ask("Go on").error is None
        with ScriptedClient(proxy.base_url, me.headers) as other:
            assert other.post([user("Hi")], instructions=f"Use {KEY}").status == 400
        for route, body in {"alpha/search": {"json": {"query": KEY}}, "images/edits": {"files": {"a": KEY}}}.items():
            assert httpx.post(f"{proxy.base_url}/{route}", headers=me.headers, **body).status_code == 400
    assert [turn.texts[-1] for turn in backend.requests] == ["Hello", "Go on"]
    assert holders(tmp_path, proxy, KEY, MARK) == []
    assert b"Log in with password=[REDACTED:password]" in flows_in(tmp_path / "out/flows", "turn")[1].request.content
    for name in ("flows", "record.jsonl"):
        done = mitmcodex("replay", tmp_path / "out" / name, "--set", f"codex_plugin_config={tmp_path}/guard.toml")
        assert done.returncode == 0, done.stdout


def test_a_turn_that_is_running_at_exit_is_kept_without_the_secret(backend, me, guarded, tmp_path):
    backend.script(Reply(), reply := Reply(text=f"I make up {KEY}", pause_after=12))
    with guarded("[leak-guard]\n") as proxy, ScriptedClient(proxy.base_url, me.headers) as client:
        client.ask("Hello")
        client.start([user(f"Use {KEY}")])
        assert reply.paused.wait(20)
        proxy.stop()
    assert holders(tmp_path, proxy, KEY) == []
    assert b"Use [REDACTED:openai-key]" in flows_in(tmp_path / "out/flows", "turn")[1].request.content


def test_a_resend_of_codexs_own_rollout_leaves_out_what_the_guard_did(backend, me, guarded, tmp_path, newest_codex):
    backend.script(Reply(command="cat .env"))
    toml = f"[leak-guard]\n{PATTERN.replace('{', '{ ticket = "zebra.quill",')}"
    with guarded(toml) as proxy, Codex(proxy.base_url, backend, me) as codex:
        (codex.cwd / ".env").write_text(f"user=jo\npassword={MARK}-horse\n# zebra9quill\n", encoding="utf-8")
        assert codex.ask(f"Deploy with {KEY} today").status == codex.ask("Thanks").status == "completed"
        assert (codex.sockets, codex.retries) == (1, 0)
        codex.stop()
        rollout = shutil.copy(next(codex.home.glob("sessions/**/rollout-*")), tmp_path / "rollout.jsonl")
        proxy.add_account(backend.account("work"))
    assert KEY in rollout.read_text(encoding="utf-8") and MARK in rollout.read_text(encoding="utf-8")
    assert holders(tmp_path, proxy, KEY, MARK) == []
    assert_no_findings(tmp_path, "flows", "record.jsonl")

    assert mitmcodex("scrub", rollout, cassette := tmp_path / "cassette.jsonl").returncode == 0
    assert [b"zebra9quill" in path.read_bytes() for path in (rollout, cassette)] == [True, False]

    options = [f"--set={name}={value}" for name, value in {**backend.options, "confdir": tmp_path}.items()]
    for capture, row in ((rollout, 3), (tmp_path / "out" / "record.jsonl", 4)):
        done = mitmcodex("resend", capture, row, "--json", *options)
        assert done.returncode == 0, done.stderr
        sent = json.dumps(backend.turns[-1].body)
        assert "Deploy with [REDACTED" in sent and "user=jo" in sent and "password=[REDACTED" in sent
        assert not any(secret in sent + done.stdout for secret in (KEY, MARK))


async def test_a_named_value_is_redacted_where_it_comes_again_and_in_a_call_that_is_kept(tmp_path):
    chain = configured(tmp_path, f"[leak-guard]\n{PATTERN}")
    items = [user(f"password={PASSWORD} password=self.password"), *ran(1, f"{PASSWORD}\nself.password")]
    result = await run(chain, items, stream_of(call(2, f"login {PASSWORD} {KEY}")))
    assert result.sent["input"][2]["output"] == "[REDACTED:password]\nself.password"
    assert KEY in json.dumps(result.delivered) and MARK in json.dumps(result.delivered)
    [kept] = result.turn.kept.reply.items
    assert json.loads(kept.text) == {"cmd": "login [REDACTED:password] [REDACTED:openai-key]"}
    assert not any(secret.encode() in recorded_response(result.turn)[2] for secret in (KEY, MARK))
    assert (await run(chain, result.sent["input"])).verdicts == [("allow", "")]


async def test_a_plugin_that_hides_nothing_leaves_the_record_whole(tmp_path):
    turn = (await run(configured(tmp_path, "[leak-guard]\n[context-trim]\n"), ran(1, "a line\n" * 5000))).turn
    assert len(turn.sent.body) < 10_000 < len(turn.kept.frame) == len(turn.frame)


def test_an_item_that_a_plugin_removes_is_kept_without_its_text(backend, me, guarded, tmp_path):
    source = BY_REQUEST.replace("{at: new for", "{at: [] for")
    (tmp_path / "mine.py").write_text(source, encoding="utf-8")
    with guarded("[mine]\nuse = 'mine.py'\n") as proxy, ScriptedClient(proxy.base_url, me.headers) as client:
        assert client.create([user(f"Use {KEY}"), user("Hello")]).error is client.ask("Thanks").error is None
    assert backend.turns[0].texts == ["Hello"]
    assert holders(tmp_path, proxy, KEY) == []
    assert_no_findings(tmp_path, "record.jsonl")

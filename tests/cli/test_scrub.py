import json

import httpx
import pytest
from mitmproxy import connection, http, io
from mitmproxy.proxy.mode_specs import ProxyMode

from mitmcodex.mitm.files import flowfile
from mitmcodex.protocol.credentials import jwt_parts
from mitmcodex.testing import Codex, Proxy, Reply, ScriptedClient
from tests.secrets.corpus import ORDINARY, WRAPPINGS, printed, survivors
from tests.support import ROOT, SCRIPT, flows_in, mitmcodex
from tests.support.stock import stock_mitmdump

FAILOVER = ROOT / "tests/captures/recorded/failover.mitm"
KEY = "sk-proj-" + "Ab3dEf6hIj9lMn2p" * 2
PROMPT = f"Mail jo.doe@corp.test\n{KEY} is in /home/jodoe/.env"
PRIVATE = (KEY[8:24], "jo.doe", "corp.test", "jodoe")


def everything_in(path):
    """The file, and what a reader would get by decompressing bodies and joining deltas."""
    flows = [flow for flow in flows_in(path) if isinstance(flow, http.HTTPFlow)]
    bodies = [(message.content or b"") for flow in flows for message in (flow.request, flow.response) if message]
    deltas = [event.json()["delta"] for turn in flowfile.read(path) for event in turn.events if event.is_delta]
    return b"".join([path.read_bytes(), *bodies]).decode(errors="replace") + "".join(deltas)


@pytest.mark.parametrize(
    ("websockets", "real_codex"), [(True, "newest-codex"), (False, "pypi-codex")], indirect=["real_codex"]
)
def test_a_stock_capture_of_real_codex_loses_its_secrets_and_still_replays(
    websockets, backend, me, start_codex, tmp_path
):
    raw, clean = tmp_path / "raw.mitm", tmp_path / "clean.mitm"
    backend.websockets = websockets
    with stock_mitmdump(backend, raw) as stock:
        codex = start_codex(stock, model="gpt-5.5")
        codex.ask(PROMPT)
        codex.ask("Run cat $CODEX_HOME/auth.json")
        codex.stop()
        httpx.post(stock.base_url.replace("backend-api/codex", "elsewhere"), content="not-ours")
    private = (*PRIVATE, me.access_token, me.refresh_token, me.workspace, "not-ours")
    assert all(text in everything_in(raw) for text in private)

    done = mitmcodex("scrub", raw, clean)
    assert done.returncode == 0, done.stderr
    assert "not Codex's: 1" in done.stdout
    assert [text for text in private if text in everything_in(clean) + done.stdout] == []
    (headers,) = {
        (flow.request.headers["authorization"], flow.request.headers["chatgpt-account-id"]) for flow in flows_in(clean)
    }
    claims = jwt_parts(headers[0].removeprefix("Bearer "))[1]
    assert claims["https://api.openai.com/auth"]["chatgpt_account_id"] == headers[1]
    assert "me@" not in json.dumps(claims) and "user-me" not in json.dumps(claims)
    assert mitmcodex("replay", clean).returncode == 0

    with Proxy(options={"codex_replay": clean}, script=SCRIPT) as proxy, Codex(proxy.base_url, model="gpt-5.5") as live:
        assert live.ask(PROMPT).answer == f"You said: {PROMPT}"


def test_our_own_capture_keeps_its_verdicts_and_gets_the_users_replacements(start_proxy, connect, tmp_path):
    raw, clean = tmp_path / "raw.mitm", tmp_path / "clean.mitm"
    proxy = start_proxy("-w", raw, codex_plugins="leak-guard")
    client = connect(proxy)
    client.ask(PROMPT)
    client.ask("Project Bluebird has the code tangerine")
    proxy.stop()

    assert mitmcodex("scrub", raw, clean, "--secret", "tangerine", "--replace", "Bluebird", "X").returncode == 0
    assert [text for text in (*PRIVATE, "tangerine", "Bluebird") if text in everything_in(clean)] == []
    assert "Project X has" in everything_in(clean)
    assert mitmcodex("replay", clean, "--set", "codex_plugins=leak-guard").returncode == 0

    options = {"codex_replay": clean, "codex_plugins": "leak-guard"}
    with Proxy(options=options, script=SCRIPT) as proxy, ScriptedClient(proxy.base_url) as live:
        assert "replay miss" in live.ask(PROMPT.replace("Mail", "Call")).error["message"]
        assert "jo.doe@corp.test" in live.ask(PROMPT).text


def test_a_damaged_capture_leaves_the_target_alone(tmp_path):
    (tmp_path / "cut.mitm").write_bytes(FAILOVER.read_bytes()[:-50])
    (tmp_path / "out.mitm").write_text("before")
    done = mitmcodex("scrub", tmp_path / "cut.mitm", tmp_path / "out.mitm")
    assert (done.returncode, "cut short" in done.stderr) == (2, True)
    assert (tmp_path / "out.mitm").read_text() == "before"


@pytest.mark.parametrize("word", ["ed", "message"])
def test_a_replacement_that_breaks_the_capture_is_refused(word, tmp_path):
    (capture := tmp_path / "run.mitm").write_bytes(FAILOVER.read_bytes())
    done = mitmcodex("scrub", capture, tmp_path / "run-clean.mitm", "--replace", word, "X")
    assert (done.returncode, "would no longer replay" in done.stderr) == (2, True)
    assert [path.read_bytes() for path in tmp_path.glob("*run*")] == [FAILOVER.read_bytes()]


def test_a_host_is_replaced_outside_the_headers_too_and_a_misspelt_text_gets_a_warning(tmp_path):
    with (tmp_path / "raw.mitm").open("wb") as file:
        for flow in flows_in(FAILOVER):
            flow.request.host = flow.request.authority = flow.client_conn.sni = "ai.corp.test"
            flow.server_conn = connection.Server(address=("ai.corp.test", 443), via=("http", ("gate.corp.test", 80)))
            flow.client_conn.proxy_mode = ProxyMode.parse("upstream:http://gate.corp.test")
            io.FlowWriter(file).add(flow)
    texts = ("--replace", "ai.corp.test", "example.com", "--secret", "tangerin3")
    done = mitmcodex("scrub", tmp_path / "raw.mitm", tmp_path / "clean.mitm", *texts)
    assert b"corp.test" not in (tmp_path / "clean.mitm").read_bytes()
    assert (done.stderr.count("Warning"), "--secret number 1 matched nothing" in done.stderr) == (1, True)


def test_no_everyday_secret_is_in_a_cassette_a_copy_or_a_report_and_each_copy_replays(
    start_proxy, connect, backend, tmp_path
):
    outputs = [(wrap(*each), each[1]) for seed, wrap in enumerate(WRAPPINGS.values()) for each in printed(seed)]
    secrets = [secret for _, secrets in outputs for secret in secrets]
    output, ordinary = "\n".join(text for text, _ in outputs), "\n".join(ORDINARY)
    answer = f"The passwords are {secrets[0]} and {secrets[1]}."

    def converse(proxy):
        client = connect(proxy)
        (call,) = (item for item in client.ask("Run env").items if item["type"].endswith("_call"))
        said = client.create([client.tool_output(call, output)]).text, client.ask(ordinary).text
        assert proxy.stop() == 0, proxy.output
        return said

    raw, cassette, copy, flows, page = (tmp_path / n for n in ("raw.mitm", "a.jsonl", "b.jsonl", "c.mitm", "d.html"))
    backend.script(Reply(command="env"), Reply(text=answer), Reply(text=ordinary))
    recorded = converse(start_proxy("-w", raw, codex_replay=cassette, codex_record_mode="once"))
    assert recorded == (answer, ordinary)
    assert survivors(secrets, everything_in(raw)) == secrets
    for command in (("scrub", raw, copy), ("scrub", raw, flows), ("report", raw, "--scrub", "-o", page)):
        assert mitmcodex(*command).returncode == 0

    written = [everything_in(flows), *(path.read_text("utf-8") for path in (cassette, copy, page))]
    assert [survivors(secrets, text, 9) for text in written] == [[]] * 4
    for path in (cassette, copy, flows):
        assert list(flowfile.read(path))[-1].reply.items[-1].text == recorded[1]
        assert converse(start_proxy(codex_replay=path)) == recorded
    assert len(backend.turns) == 3

import json
import os
import sys

import pytest

from mitmcodex.plugins import builtin
from mitmcodex.plugins.builtin import otel, otel_export
from mitmcodex.plugins.settings import PluginConfigError
from mitmcodex.testing import Reply
from tests.plugins.collector import collecting
from tests.plugins.support import KEY, SEARCH, assistant, configured, run, user
from tests.plugins.threads import Thread, command, printed, tool
from tests.support import eventually

PRICES = "prices = {'gpt-5.5' = {input = 2, output = 10}}"
POLICY = """
from mitmcodex.plugins import Deny, Plugin, Rewrite, edit_text

class Policy(Plugin):
    keeps_originals = True

    def on_request(self, turn):
        if "forbidden" in turn.items[-1].text:
            return Deny("you typed " + turn.items[-1].text)

    def on_tool_call(self, turn, call):
        if "sudo" in call.arguments:
            return Deny("sudo is not allowed")
        if "curl" in call.arguments:
            return Deny(f"no network for {call.actions[0].text}, sorry")
        if "rm" in call.arguments:
            return Deny(call.arguments.upper())
        if "crash" in call.arguments:
            raise ValueError(call.arguments)

class HideHost(Plugin):
    def on_item(self, item):
        return edit_text(item, lambda text: text.replace("db7.internal", "DB_HOST"))

class HideLate(Plugin):
    def on_request(self, turn):
        hide = lambda text: text.replace("db7.internal", "DB_HOST")
        return Rewrite(items={index: edit_text(item, hide) for index, item in enumerate(turn.items)})
"""
USES_POLICY = "[policy]\nuse = 'policy.py:Policy'\n"
CHAT = "chat gpt-5.5"


@pytest.fixture
def collector(monkeypatch, tmp_path):
    (tmp_path / "policy.py").write_text(POLICY, encoding="utf-8")
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(otel, "_SECONDS_TO_FLUSH", 20)
    with collecting() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        yield collector


@pytest.mark.parametrize("thread_id", ["main", ""])
async def test_a_prompt_is_one_trace_with_a_span_for_each_turn_and_action(collector, tmp_path, thread_id, monkeypatch):
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.name=ours,team=a")
    thread = Thread(configured(tmp_path, f"[otel]\n{PRICES}"), thread_id)
    await thread.begin(user("<environment_context><cwd>/srv/app</cwd></environment_context>"), user("Go")).does(
        "make", printed("", None)
    )
    await thread.does(tool("write_stdin", session_id=7), printed("error", 2))
    await thread.ask(stream=[{"type": "error", "status": 500, "error": {"message": "Oops.", "code": "server_error"}}])
    await thread.ask()
    await thread.type().does("never answered")
    await thread.chain.aclose()
    tool_name = "execute_tool exec_command"
    agent = "invoke_agent codex"
    assert collector.tree() == [agent, [CHAT, tool_name, CHAT, CHAT, CHAT], agent, [CHAT, tool_name]]
    assert len({span.raw.trace_id for span in collector.spans()}) == 2
    assert collector.resource.items() >= {"service.name": "ours", "team": "a"}.items()
    first, _, failed, *_ = collector.spans("chat")
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-5.5",
        "gen_ai.usage.input_tokens": 10_000,
        "gen_ai.usage.cache_read.input_tokens": 0,
        "gen_ai.usage.output_tokens": 100,
        "mitmcodex.cost": 0.021,
        "mitmcodex.project": "/srv/app",
    }
    assert first.attributes.items() >= expected.items()
    assert failed.attributes["error.type"] == "server_error"
    make, unanswered = collector.spans("execute_tool")
    assert (make.attributes["process.exit.code"], make.attributes["error.type"]) == (2, "failed")
    assert make.raw.end_time_unix_nano == failed.raw.start_time_unix_nano
    assert unanswered.attributes["mitmcodex.action.status"] == "unknown"


async def test_subagents_are_nested_even_after_their_parent_has_answered(collector, tmp_path):
    main = Thread(configured(tmp_path, f"[otel]\n{PRICES}")).type()
    await main.ask()
    await (child := main.spawn("child")).ask()
    await child.spawn("grandchild").ask()
    await main.chain.aclose()
    subagent = "invoke_agent subagent"
    assert collector.tree() == ["invoke_agent codex", [CHAT, subagent, [CHAT, subagent, [CHAT]]]]


async def talk(chain, word):
    """Put `word` in every place that holds conversation text."""
    thread = Thread(chain).type(f"Look at {word}")
    for text in (f"curl {word}", f"sudo {word}", f"rm {word}", f"crash {word}"):
        assert (await thread.ask(command("ls"), command(text))).denial
    await thread.does(f"echo {word} > {word}", printed(f"{word} \ud800"))
    await thread.ask(
        stream=[{"type": "error", "status": 400, "error": {"message": f"Bad {word}", "code": f"a {word}"}}]
    )
    await thread.ask(assistant(f"I saw {word}"))
    assert (await thread.type(f"forbidden {word}").ask()).denial
    assert (await run(chain, [user(f"forbidden {word}")], path=SEARCH)).denial
    await chain.aclose()


async def test_denials_are_traced_with_their_rules_and_no_text_leaves_by_default(collector, tmp_path):
    await talk(
        configured(tmp_path, f"[otel]\n{PRICES}\n{USES_POLICY}[inference-parser]\nfile = 'log'\n{PRICES}"), "zebra"
    )
    log = (tmp_path / "log").read_bytes()
    assert b"zebra" not in b"".join([*collector.bodies, log]).lower()
    reasons = ["no network for …, sorry", "sudo is not allowed", "…", "ValueError"]
    denied = [span.attributes for span in collector.spans("execute_tool") if span.attributes.get("error.type")]
    assert [each["mitmcodex.action.status"] for each in denied] == ["denied"] * 8
    assert [each["mitmcodex.denial.reason"] for each in denied if "mitmcodex.denial.plugin" in each] == reasons
    for span in collector.spans("chat")[-1], *collector.spans("codex/alpha/search"):
        [verdict] = span.events("mitmcodex.verdict")
        assert (verdict["mitmcodex.verdict.plugin"], verdict["mitmcodex.verdict.reason"]) == ("policy", "you typed …")
        assert (span.attributes["error.type"], span.raw.status.message) == ("denied", "policy: you typed …")
    lines = list(map(json.loads, log.splitlines()))
    assert [line["verdicts"][-1]["reason"] for line in lines[:4]] == reasons
    assert [action["status"] for line in lines for action in line["actions"]][:9] == ["denied"] * 8 + ["ok"]
    assert (lines[-1]["route"], lines[-1]["error"]) == ("codex/alpha/search", "denied")


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        ("[leak-guard]\naction = 'deny'", "a message holds 1 secret ("),
        ("[leak-guard]", "redacted 1 secret ("),
        ("[opa]\nurl = '{}/v1/data/codex/allow'", "answered 401"),
    ],
)
async def test_a_built_in_reason_that_quotes_nothing_is_traced_whole(collector, tmp_path, backend, table, reason):
    thread = Thread(configured(tmp_path, f"[otel]\n{PRICES}\n{table.format(backend.url)}"))
    await thread.type(f"Use {KEY}").ask()
    await thread.chain.aclose()
    [verdict] = collector.spans("chat")[0].events("mitmcodex.verdict")
    assert reason in verdict["mitmcodex.verdict.reason"] and KEY.encode() not in b"".join(collector.bodies)


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    ("guard", "secret"),
    [
        ("[leak-guard]\n", KEY),
        ("[hide]\nuse = 'policy.py:HideHost'\n", "db7.internal"),
        ("[hide]\nuse = 'policy.py:HideLate'\n", "db7.internal"),
    ],
    ids=["on_record", "on_item", "on_request"],
)
async def test_text_leaves_only_as_the_guards_left_it_in_any_order(collector, tmp_path, guard, secret, is_first):
    trail = f"[otel]\ntext = true\n{PRICES}\n[inference-parser]\ntext = true\nfile = 'log'\n{PRICES}\n{USES_POLICY}"
    await talk(configured(tmp_path, guard + trail if is_first else trail + guard), f"zebra {secret}")
    for sent in b"".join(collector.bodies), (tmp_path / "log").read_bytes():
        assert secret.encode() not in sent
        assert b"no network for curl zebra" in sent and b"echo zebra" in sent
    assert b"Look at zebra" in (sent := b"".join(collector.bodies)) and b"I saw zebra" in sent


async def test_a_collector_that_hangs_holds_up_no_turn_and_no_exit(collector, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(otel, "_SECONDS_TO_FLUSH", 0.05)
    for name, value in {
        "BSP_MAX_QUEUE_SIZE": "4",
        "BSP_MAX_EXPORT_BATCH_SIZE": "2",
        "EXPORTER_OTLP_TIMEOUT": "600",
    }.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    collector.answering.clear()
    thread = Thread(configured(tmp_path, f"[otel]\n{PRICES}")).type()
    assert not any([await thread.does() for _ in range(20)])
    eventually(lambda: collector.bodies)
    await thread.chain.aclose()
    assert len(collector.bodies) == 1 and "did not take the last spans" in caplog.text


async def test_the_headers_go_to_the_collector_and_to_no_log_or_proxy(
    collector, tmp_path, monkeypatch, caplog, backend
):
    caplog.set_level("DEBUG")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20hunter2")
    monkeypatch.setenv("http_proxy", backend.url)
    monkeypatch.setenv("no_proxy", "")
    collector.status = 401
    thread = Thread(configured(tmp_path, f"[otel]\n{PRICES}")).type()
    await thread.ask()
    await thread.chain.aclose()
    assert collector.headers[0]["authorization"] == "Bearer hunter2"
    assert "does not take otel's spans" in caplog.text and "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: hunter2"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "hunter2@localhost:1"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://localhost:hunter2"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "hunter2.pem"),
        ("OTEL_TRACES_EXPORTER", "zipkin"),
    ],
)
def test_a_variable_that_would_lose_every_span_stops_start_up(collector, tmp_path, monkeypatch, caplog, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(PluginConfigError, match=name) as raised:
        configured(tmp_path, "[otel]")
    assert "hunter2" not in str(raised.value) + caplog.text


@pytest.mark.parametrize(("name", "value"), [("OTEL_SDK_DISABLED", "TRUE"), ("OTEL_TRACES_EXPORTER", "none")])
async def test_switched_off_it_says_so_and_refuses_no_other_variable(
    collector, tmp_path, monkeypatch, caplog, name, value
):
    monkeypatch.setenv(name, value)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    thread = Thread(configured(tmp_path, f"[otel]\n{PRICES}")).type()
    await thread.does()
    await thread.ask()
    await thread.chain.aclose()
    [warning] = caplog.messages
    assert name in warning and not collector.bodies


async def test_spans_go_through_the_proxy_of_the_setting(collector, tmp_path, monkeypatch, backend):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"{backend.url}/v1/traces")
    thread = Thread(configured(tmp_path, f"[otel]\n{PRICES}\nproxy = '{collector.url}'")).type()
    await thread.ask()
    await thread.chain.aclose()
    assert collector.spans("chat") and backend.url.endswith(collector.headers[0]["host"]) and not backend.requests


@pytest.mark.parametrize(
    ("host", "variable", "setting", "is_used"),
    [
        ("traces.example", "http://proxy.example:3128", None, True),
        ("traces.example", "http://proxy.example:3128", "", False),
        ("inside.example", "http://proxy.example:3128", None, False),
        ("127.0.0.1", "http://proxy.example:3128", None, False),
        ("traces.example", "127.0.0.1:8080", None, False),
        ("traces.example", "http://localhost:8080", None, False),
    ],
)
def test_a_companys_proxy_is_chosen_and_one_that_may_be_mitmcodex_is_not(monkeypatch, host, variable, setting, is_used):
    monkeypatch.setenv("https_proxy", variable)
    monkeypatch.setenv("no_proxy", "inside.example")
    assert otel_export.proxy_for(f"https://{host}:4318", setting) == (variable if is_used else None)


def test_without_the_extra_it_says_what_to_install(collector, tmp_path, monkeypatch):
    monkeypatch.delattr(builtin, "otel_export", raising=False)
    monkeypatch.delitem(sys.modules, f"{builtin.__name__}.otel_export", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(PluginConfigError, match=r"pip install '\.\[otel\]'"):
        configured(tmp_path, "[otel]")


async def test_a_reason_that_is_cut_short_holds_no_half_of_a_secret(collector, tmp_path):
    thread = Thread(configured(tmp_path, f"[otel]\ntext = true\n{PRICES}\n{USES_POLICY}[leak-guard]"))
    assert (await thread.type(f"forbidden {'x' * 255} {KEY}").ask()).denial
    await thread.chain.aclose()
    assert b"you typed forbidden xxx" in (sent := b"".join(collector.bodies)) and KEY[:12].encode() not in sent


@pytest.mark.parametrize("mode", ["bridge", "decline"])
def test_real_codex_is_stopped_goes_on_and_is_traced(collector, start_proxy, backend, start_codex, tmp_path, mode):
    (tmp_path / "plugins.toml").write_text(f"[budget]\nrepeats = 2\n[otel]\n{PRICES}", encoding="utf-8")
    proxy = start_proxy(codex_plugin_config=tmp_path / "plugins.toml", codex_budget="3 turns", codex_websockets=mode)
    proxy.add_account(backend.account("team"))
    codex = start_codex(proxy)
    backend.script(*[Reply(command="echo again")] * 2)
    assert "repeats = 2" in (error := codex.ask("Loop").error) and "`echo again`" in error
    backend.script(Reply(command="echo 1"), Reply(command="echo 2"), Reply(command="echo 3"))
    assert "would pass turns = 3" in codex.ask("Count").error
    assert codex.compact().status == "completed"
    backend.script(Reply(items=[tool("spawn_agent", "collaboration", task_name="child", message="Count.")]))
    assert codex.ask("Delegate").status == "completed"
    eventually(lambda: len(backend.turns) == 9)
    assert codex.retries == 0
    proxy.stop()
    assert len({span.raw.trace_id for span in collector.spans()}) == 4
    assert "invoke_agent subagent" in collector.tree()[-1]
    chats = [span.attributes for span in collector.spans("chat")]
    assert [each["mitmcodex.denial.plugin"] for each in chats if "mitmcodex.denial.plugin" in each] == ["budget"] * 2
    assert (chats[0]["mitmcodex.account"], chats[0]["mitmcodex.attempts"]) == ("team", 1)
    assert len(collector.spans("execute_tool")) == 6 and b"echo" not in b"".join(collector.bodies)

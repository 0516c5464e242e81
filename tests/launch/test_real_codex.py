"""`mitmcodex run` with real Codex, whose login has an account_id as real ones do."""

import subprocess
import sys

import pytest

from mitmcodex.testing import Codex, Reply, find_codex
from mitmcodex.testing.codex import NOWHERE
from tests.catalog.places import listed, turns
from tests.support import eventually, flows_in
from tests.support.router import Router

CHECK, USAGE = "/backend-api/wham/accounts/check", "/backend-api/wham/usage"
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
with_one_codex = pytest.mark.parametrize("real_codex", ["newest-codex"], indirect=True)
"""For what depends on `run` alone."""


@pytest.fixture
def company_proxy(backend):
    with Router(backend, "http") as running:
        yield running


def asked_as(backend, path):
    return {seen.account for seen in backend.requests if seen.path == path}


def test_a_turn_is_captured_with_no_other_trace_and_replays_without_a_backend(wrap, backend, tmp_path):
    codex = wrap("-w", tmp_path / "out.mitm")
    config = (codex.home / "config.toml").read_bytes()
    done = codex.exec("-c", "model=gpt-5.5", "hello")
    assert (done.returncode, done.stdout) == (0, "You said: hello\n"), done.stderr
    assert [(seen.account, seen.body["model"]) for seen in backend.turns] == [("me", "gpt-5.5")]
    assert (codex.sockets, codex.retries) == (1, 0)
    assert len(flows_in(tmp_path / "out.mitm", "socket")) == 1
    assert b"You said: hello" in flows_in(tmp_path / "out.mitm", "turn")[-1].response.content
    assert b"127.0.0.1" not in (codex.home / "config.toml").read_bytes().removeprefix(config)
    (log,) = (tmp_path / "mitmcodex-home" / "logs").iterdir()
    assert " | turn 1" in log.read_text(encoding="utf-8")
    assert " | turn 1" not in done.stderr

    codex = wrap(f"--set=codex_replay={tmp_path / 'out.mitm'}", config={"chatgpt_base_url": f"{NOWHERE}/backend-api/"})
    backend.requests.clear()
    same = codex.exec("-c", "model=gpt-5.5", "hello")
    assert (same.returncode, same.stdout, backend.requests) == (0, "You said: hello\n", [])
    assert codex.ask("something else").status == "failed"
    process = codex._process
    codex.stop()  # the app server itself exits 0 after a failed turn, and the miss fails the run
    assert (process.returncode, "1 missed" in codex.log) == (1, True)


@with_one_codex
def test_a_resumed_conversation_has_one_id_which_run_prints_and_which_replays(wrap, backend, monkeypatch):
    codex = wrap()
    monkeypatch.setenv("CODEX_HOME", str(codex.home))
    backend.script(Reply(command="echo hi > made.txt"))
    first, second = codex.exec("Make a file"), codex.exec("resume", "--last", "Thanks")
    [row] = listed()
    short = row["id"][-8:]
    assert [f"Conversation {short}." in done.stderr for done in (first, second)] == [True, True]
    assert (row["turns"], row["files"], len(row["paths"]), len(backend.turns)) == (3, ["made.txt"], 3, 3)
    assert [each["turn"] > 0 for each in turns(short)].count(True) == 3
    assert "$ echo hi > made.txt (exit 0)" in [each["news"] for each in turns(short)]  # known to the rollout alone
    replayed = wrap(f"--set=codex_replay={short}").exec("Make a file")
    assert (replayed.stdout, len(backend.turns)) == (first.stdout, 3), replayed.stderr


def test_the_usage_check_shows_the_pool_while_the_login_check_stays_the_clients(wrap, backend, me, pooled):
    me.used_percent = 100
    codex = wrap()
    assert codex.call("account/rateLimits/read")["rateLimits"]["primary"]["usedPercent"] == 37
    codex.start("hello")
    eventually(lambda: backend.turns, timeout=30)  # past the proxy, Codex would try an https port for ever
    assert codex.finish().answer == "You said: hello"
    assert (asked_as(backend, USAGE), asked_as(backend, CHECK)) == ({"pooled"}, {"me"})
    assert [seen.account for seen in backend.turns] == ["pooled"]
    assert (codex.sockets, codex.retries) == (1, 0)


def test_a_workspace_with_no_origin_of_its_own_works_with_a_pool(wrap, backend, me, pooled):
    entry = dict.fromkeys(("workspace_backend_origin", "account_routing_override"), "NO_CONSTRAINT")
    backend.routes[CHECK] = lambda _: Reply(body={"accounts": [{"id": me.workspace, **entry}]})
    turn = wrap().ask("hello")
    assert (turn.error, turn.answer) == (None, "You said: hello")


def test_threads_are_the_same_with_and_without_it(wrap, proxy):
    codex = wrap()

    def plain():
        return Codex(proxy.base_url, codex.backend, codex.account, cwd=codex.cwd, env={"CODEX_HOME": str(codex.home)})

    config = codex.home / "config.toml"
    config.write_text(config.read_text(encoding="utf-8").replace(NOWHERE, proxy.base_url, 1), encoding="utf-8")
    with plain() as before:
        before.ask("old")
    codex.ask("new")
    assert {thread["id"] for thread in codex.call("thread/list")["data"]} == {before.thread, codex.thread}
    with plain() as after:
        assert {thread["id"] for thread in after.call("thread/list")["data"]} == {before.thread, codex.thread}


@pytest.mark.parametrize("no_proxy", ["127.0.0.1", "intranet.example"])
def test_commands_keep_the_users_environment(wrap, pooled, company_proxy, no_proxy):
    """In the second case the proxy goes out through HTTP_PROXY, and Codex must not."""
    codex = wrap(env={"NO_PROXY": no_proxy, "HTTP_PROXY": company_proxy.options["codex_upstream_proxy"]})
    assert codex.ask("Run env -0 > seen").status == "completed"
    seen = dict(line.split("=", 1) for line in (codex.cwd / "seen").read_text(encoding="utf-8").split("\0") if line)
    changed = {name for name, value in codex.environment.items() if seen.get(name) != value}
    assert changed <= {"PATH", "LANG"}  # Codex's own doing
    added = {name: value for name, value in seen.items() if name not in codex.environment}
    assert not [name for name in added if any(word in name.upper() for word in ("PROXY", "CERT", "SSL", "URL"))]
    assert not [name for name in added if name.startswith("PYTHON")]
    passed_on = {"proxy-authorization" in seen.headers for seen in codex.backend.requests if seen.method == "POST"}
    assert passed_on == {no_proxy != "127.0.0.1"}  # the router leaves that header on
    assert (codex.sockets, codex.retries) == (1, 0)


@with_one_codex
def test_it_goes_out_through_all_proxy(wrap, backend):
    with Router(backend, "socks5") as socks:
        url = socks.options["codex_upstream_proxy"].replace("socks5:", "socks5h:")
        env = {"ALL_PROXY": url, "HTTP_PROXY": "", "HTTPS_PROXY": "", "NO_PROXY": ""}
        codex = wrap(env=env)
        assert (codex.ask("hello").answer, codex.sockets, codex.retries) == ("You said: hello", 1, 0)
        assert socks.asked_for


@with_one_codex
def test_a_failed_turn_gives_codexs_status(wrap, backend):
    backend.script(Reply.error(400, "No such thing.", code="invalid_prompt"))
    done = wrap().exec("hello")
    assert done.returncode == 1
    assert "No such thing." in done.stderr
    assert "The proxy ended" not in done.stderr


@with_one_codex
def test_a_script_can_pass_the_base_url_on_to_codex(wrap, backend):
    codex = wrap()
    script = f"{find_codex()} -c openai_base_url=$OPENAI_BASE_URL exec --skip-git-repo-check hello"
    options = {**backend.options, "confdir": codex.home / "mitmproxy"}
    settings = [f"--set={name}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "mitmcodex.cli", "run", *settings, "--", "sh", "-c", script]
    done = subprocess.run(command, env=codex.environment, cwd=codex.cwd, input=b"", capture_output=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, b"You said: hello\n"), done.stderr
    assert [seen.account for seen in backend.turns] == ["me"]

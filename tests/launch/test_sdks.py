"""Codex's own SDKs, the real packages, each of which starts a Codex of its own."""

import os
import ssl
import subprocess
import sys

import pytest

from mitmcodex.testing import Codex, FakeBackend, Reply
from mitmcodex.testing.codex import NOWHERE
from tests.support import ROOT, flows_in, need, program, server_tls, write_addon

SDKS = ROOT / ".tools" / "sdk"
OPENAI = "https://localhost:9"
"""Stands for OpenAI's host. Nothing listens there, so only the proxy can answer for it."""
CHECK = "/backend-api/wham/accounts/check"

TYPESCRIPT = """
import { Codex } from "@openai/codex-sdk";
const codex = process.argv[1] === "recipe" ? new Codex({ baseUrl: process.env.OPENAI_BASE_URL }) : new Codex();
const thread = codex.startThread({ skipGitRepoCheck: true });
await thread.run("hello");
console.log((await thread.run("again")).finalResponse);
"""
PYTHON = """
import os, sys
from openai_codex import Codex, CodexConfig
overrides = (f"openai_base_url={os.environ.get('OPENAI_BASE_URL')}",)
with Codex(CodexConfig(config_overrides=overrides)) if sys.argv[1] == "recipe" else Codex() as codex:
    thread = codex.thread_start()
    thread.run("hello")
    print(thread.run("again").final_response)
"""
# Should a Codex ever ask for another host, it gets no tunnel.
LOOPBACK_ONLY = """
from mitmproxy import http
def http_connect(flow):
    if flow.request.host not in ("localhost", "127.0.0.1"):
        flow.response = http.Response.make(403)
"""


@pytest.fixture(params=["typescript", "python"])
def app(request, tmp_path):
    """Its command line. It runs in `tmp_path`, where both find their package."""
    folder = "node_modules" if request.param == "typescript" else "openai_codex"
    need(f"Codex's {request.param} SDK", (SDKS / folder).exists())
    (tmp_path / folder).symlink_to(SDKS / folder)
    if request.param == "python":
        pytest.importorskip("codex_cli_bin")
        return [sys.executable, "-c", PYTHON]
    return [program("node"), "--input-type=module", "-e", TYPESCRIPT]


@pytest.fixture
def run(backend, me, tmp_path, cleanup):
    """run(command, *arguments) is `mitmcodex run`, for a user with no proxy and with Codex's default URLs."""
    config = {"chatgpt_base_url": f"{OPENAI}/backend-api/"}
    codex = cleanup.enter_context(Codex(f"{OPENAI}/backend-api/codex", backend, me, cwd=tmp_path, config=config))
    entry = {"id": me.workspace, "workspace_backend_origin": OPENAI, "account_routing_override": "NO_CONSTRAINT"}
    backend.routes[CHECK] = lambda _: Reply(body={"accounts": [entry]})
    options = {**backend.options, "confdir": tmp_path / "conf", "codex_hosts": "localhost"}
    settings = [*(f"--set={name}={value}" for name, value in options.items()), *write_addon(tmp_path, LOOPBACK_ONLY)]
    plain = {name: value for name, value in codex.environment.items() if not name.endswith("_PROXY")}

    def start(command, *arguments, **env):
        line = [sys.executable, "-m", "mitmcodex.cli", "run", *settings, *arguments, "--", *command]
        env = {**plain, "MITMCODEX_HOME": os.environ["MITMCODEX_HOME"], **env}
        return subprocess.run(line, env=env, cwd=tmp_path, input="", capture_output=True, text=True, timeout=120)

    start.codex = codex
    return start


def test_a_plain_codex_is_recorded_and_replayed(run, app, backend, tmp_path):
    done = run([*app, "plain"], "-w", tmp_path / "out.mitm")
    assert (done.returncode, done.stdout, "Warning" in done.stderr) == (0, "You said: again\n", False), done.stderr
    assert [(seen.account, seen.texts[-1]) for seen in backend.turns] == [("me", "hello"), ("me", "again")]
    threads = [flow.request.headers["thread-id"] for flow in flows_in(tmp_path / "out.mitm", "socket")]
    assert threads.count(backend.turns[0].headers["thread-id"]) == (1 if app[-1] is PYTHON else 2)  # one a process
    backend.requests.clear()
    done = run([*app, "plain"], f"--set=codex_replay={tmp_path / 'out.mitm'}", HTTPS_PROXY=NOWHERE)
    assert (done.returncode, done.stdout, backend.requests) == (0, "You said: again\n", []), done.stderr


def test_a_plain_codex_is_served_by_the_pool(run, app, backend, pooled):
    done = run([*app, "plain"])
    assert (done.returncode, done.stdout) == (0, "You said: again\n"), done.stderr
    assert [seen.account for seen in backend.turns] == ["pooled"] * 2


def test_behind_the_users_own_proxy_the_recipe_is_given_and_works(run, app, backend):
    config = run.codex.home / "config.toml"
    config.write_text(config.read_text(encoding="utf-8").replace(OPENAI, backend.url), encoding="utf-8")
    del backend.routes[CHECK]
    done = run([*app, "recipe"], HTTPS_PROXY=NOWHERE, HTTP_PROXY=NOWHERE, NO_PROXY="127.0.0.1")
    assert (done.returncode, done.stdout, "Warning" in done.stderr) == (0, "You said: again\n", False), done.stderr
    assert "`baseUrl` or `config_overrides`" in done.stderr


def test_against_a_running_proxy_with_and_without_a_pool(app, proxy, backend, me, tmp_path):
    with Codex(proxy.base_url, backend, me) as codex:
        for _ in range(2):
            done = subprocess.run([*app, "plain"], env=codex.environment, cwd=tmp_path, capture_output=True, timeout=60)
            assert (done.returncode, done.stdout) == (0, b"You said: again\n"), done.stderr
            proxy.add_account(backend.account(f"pooled-{len(backend.turns)}"))
    assert [seen.account for seen in backend.turns] == ["me", "me", "pooled-2", "pooled-2"]


def test_other_hosts_pass_unread_even_in_a_replay_which_fails_without_a_turn(run, tmp_path):
    context, ca_file = server_tls(tmp_path)
    script = f"""
import os, httpx, ssl, sys, urllib.request
assert "https" not in urllib.request.getproxies_environment()
trust = ssl.create_default_context(cafile={str(ca_file)!r})
print(httpx.get(sys.argv[1], proxy=os.environ["HTTPS_PROXY"], verify=trust).text)
print(open(os.environ["CODEX_CA_CERTIFICATE"]).read())
"""
    recorded = ROOT / "tests" / "captures" / "recorded" / "tool-loop.mitm"
    with FakeBackend(tls=context, checks_tokens=False) as other:
        arguments = [f"--set=codex_replay={recorded}", "-w", tmp_path / "out.mitm"]
        done = run([sys.executable, "-c", script, f"{other.url}/models"], *arguments, SSL_CERT_FILE=str(ca_file))
    assert (done.returncode, flows_in(tmp_path / "out.mitm")) == (1, [])
    assert "sent the proxy no turn, so nothing was replayed" in done.stderr
    assert "PRIVATE KEY" not in done.stdout
    assert done.stdout.startswith('{"models": []}')
    assert (done.stdout.count(ssl.PEM_HEADER), ca_file.read_text(encoding="ascii") in done.stdout) == (2, True)


def test_a_daemon_that_kept_the_proxy_is_reported(run, newest_codex, tmp_path):
    (tmp_path / "start.sh").write_text(f"{newest_codex} app-server daemon start", encoding="utf-8")
    done = run([program("sh"), "start.sh"])
    assert done.returncode == 0, done.stderr
    assert "Codex's daemon has kept this proxy, which has ended" in done.stderr
    assert "sent the proxy no turn" in done.stderr

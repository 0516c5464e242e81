"""`mitmcodex run` sends a request where its client would have sent it. config.yaml names what stands for OpenAI."""

import json
import os
import socket
import subprocess
import sys

import pytest

from mitmcodex.launch import route
from mitmcodex.launch.codex import CodexCommand
from mitmcodex.launch.gateways import BaseUrls
from mitmcodex.launch.route import BadConfig, CodexRoute
from mitmcodex.testing import Codex, FakeBackend, Proxy, Reply
from tests.support import mitmcodex
from tests.support.router import Router

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")

KEY = "company-gateway-key"
SDK = """
import openai
hello = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "hello"}]}
print(openai.OpenAI().responses.create(model="m", input=[hello], store=False).output_text)
"""


@pytest.fixture
def gateway():
    with FakeBackend(checks_tokens=False) as running:
        yield running


@pytest.fixture
def codex(gateway, backend, newest_codex, cleanup):
    """A Codex that is set up for the gateway, with a key that does not look like OpenAI's."""
    no_proxies = dict.fromkeys(("HTTP_PROXY", "NO_PROXY"), "")
    codex = cleanup.enter_context(Codex(f"{gateway.url}/v1", backend, env=no_proxies))
    (codex.home / "auth.json").write_text(json.dumps({"auth_mode": "apikey", "OPENAI_API_KEY": KEY}), encoding="utf-8")
    return codex


@pytest.fixture
def run(codex, backend, newest_codex, tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf" / "config.yaml").write_text(json.dumps(backend.options), encoding="utf-8")

    def start(*arguments, command=(newest_codex, "exec", "--skip-git-repo-check", "hello"), **env):
        line = [sys.executable, "-m", "mitmcodex.cli", "run", f"--set=confdir={tmp_path / 'conf'}", *arguments]
        env = {**codex.environment, "MITMCODEX_HOME": os.environ["MITMCODEX_HOME"], **env}
        done = subprocess.run(
            [*line, "--", *command], env=env, cwd=codex.cwd, input="", capture_output=True, text=True, timeout=90
        )
        assert not [word for word in ("Traceback", "responses_retry", KEY) if word in done.stderr], done.stderr
        return done

    return start


def keys_of(server):
    return [turn.headers["authorization"] for turn in server.turns]


def test_the_gateway_gets_the_turn_with_codexs_own_key_and_the_pool_stays_out(
    run, codex, gateway, backend, pooled, tmp_path
):
    done = run()
    assert (done.returncode, done.stdout) == (0, "You said: hello\n"), done.stderr
    assert (keys_of(gateway), backend.turns) == ([f"Bearer {KEY}"], [])
    assert "content-encoding" not in gateway.turns[0].headers  # Codex does not compress for a key either
    assert f"names {gateway.url}/v1, so requests go there" in done.stderr

    refused = run("--account", "pooled", f"--set=codex_api_upstream={backend.options['codex_api_upstream']}")
    assert (refused.returncode, "To use the pool, give --set codex_upstream" in refused.stderr) == (1, True)
    assert (len(gateway.turns), backend.turns) == (1, [])

    rollout, home = min(codex.home.glob("sessions/**/rollout-*")), {"CODEX_HOME": str(codex.home)}
    resent = mitmcodex("resend", rollout, 1, f"--set=confdir={tmp_path / 'conf'}", env=home)
    assert (resent.returncode, f"set up for {gateway.url}/v1" in resent.stderr, backend.turns) == (2, True, [])

    assert run(f"--set=codex_upstream={backend.options['codex_upstream']}").returncode == 0
    assert (len(gateway.turns), [turn.account for turn in backend.turns]) == (1, ["pooled"])


def test_a_codex_that_another_program_starts_is_screened_on_its_way_to_the_gateway(
    run, gateway, backend, newest_codex, tmp_path
):
    (script := tmp_path / "job.sh").write_text(f"{newest_codex} exec --skip-git-repo-check hello", encoding="utf-8")
    done = run("--record", tmp_path / "job.jsonl", command=["sh", script])
    assert (done.returncode, done.stdout) == (0, "You said: hello\n"), done.stderr
    done = run(f"--set=codex_replay={tmp_path / 'job.jsonl'}", command=["sh", script])
    assert (done.returncode, done.stdout) == (0, "You said: hello\n"), done.stderr
    assert (keys_of(gateway), backend.turns) == ([f"Bearer {KEY}"], [])


def test_an_sdk_keeps_its_own_gateway_and_does_not_get_codexs(run, gateway, backend):
    with FakeBackend(checks_tokens=False) as own:
        done = run(command=[sys.executable, "-c", SDK], OPENAI_BASE_URL=f"{own.url}/v1", OPENAI_API_KEY=KEY)
    assert (done.stdout, keys_of(own), backend.turns) == ("You said: hello\n", [f"Bearer {KEY}"], []), done.stderr
    key = backend.account("key", api_key=True).headers["authorization"].split()[1]
    assert run(command=[sys.executable, "-c", SDK], OPENAI_API_KEY=key).stdout == "You said: hello\n"
    assert (len(backend.turns), gateway.turns) == (1, [])


def test_a_proxy_in_codexs_env_file_carries_the_way_out_and_never_the_way_in(run, codex, gateway):
    with Router(gateway, "http") as company:
        line = f"export HTTP_PROXY='{company.options['codex_upstream_proxy']}'\r\n"
        (codex.home / ".env").write_text(line, encoding="utf-8")
        assert run().stdout == "You said: hello\n"
        assert company.asked_for and all(url.startswith(gateway.url) for url in company.asked_for)
        said = mitmcodex("doctor", "--codex-home", codex.home).stdout
        assert f"HTTP_PROXY in {codex.home / '.env'} is set, so Codex sends its requests for 127.0.0.1" in said

        company.asked_for.clear()
        (codex.home / ".env").write_text(f"{line}NO_PROXY=localhost", encoding="utf-8")  # which wins over ours
        assert run().stdout == "You said: hello\n"
        assert all(url.startswith(gateway.url) for url in company.asked_for)

        company.asked_for.clear()
        (codex.home / ".env").write_text(f"{line}NO_PROXY=127.0.0.0/8", encoding="utf-8")
        done = run()
        assert (done.returncode, company.asked_for) == (1, [])
        assert f"Add 127.0.0.1 to NO_PROXY in {codex.home / '.env'}" in done.stderr


def test_the_user_is_told_when_a_base_url_is_left_out(run, codex, gateway, backend, newest_codex, cleanup):
    plain = cleanup.enter_context(Proxy(backend, arguments=["-q"], env={"CODEX_HOME": str(codex.home)}))
    plain.wait_for(f"Codex is set up for {gateway.url}/v1. Pointed here, .* would go to {backend.url} instead")
    config = codex.home / "config.toml"
    config.write_text(config.read_text("utf-8").replace(f"{gateway.url}/v1", plain.base_url), "utf-8")
    assert f"names {plain.base_url}, which is taken for mitmcodex itself" in run(command=[newest_codex, "-V"]).stderr


def test_mitmcodex_itself_is_no_gateway_unless_it_wants_the_key(start_proxy, gateway, me, tmp_path):
    def found(url):
        (tmp_path / "config.toml").write_text(f'openai_base_url = "{url}"', encoding="utf-8")
        urls = BaseUrls.of(CodexRoute(tmp_path, {}), is_codex=True)
        return urls.codex if urls.codex and urls.is_gateway(urls.codex) else None

    gateway.routes["/backend-api/codex/responses"] = lambda _: Reply.error(403)
    guarded, other = start_proxy(codex_client_token="token").base_url, f"{gateway.url}/backend-api/codex"
    assert [found(start_proxy().base_url), found(guarded), found(other)] == [None, guarded, other]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        stopped = f"http://127.0.0.1:{closed.getsockname()[1]}/backend-api/codex"
        assert found(stopped) == stopped  # the key may be for it alone
        me.write_auth(tmp_path / "auth.json")
        assert found(stopped) is None
    assert found("https://api.openai.com/v1") is None
    with pytest.raises(BadConfig, match="has a user or a query"):
        found(gateway.url.replace("//", "//me:secret@"))


def test_every_layer_of_codexs_config_counts(tmp_path, monkeypatch):
    def write(name, port):
        text = f'openai_base_url = "http://127.0.0.1:{port}/v1"\nnewer = {{\n  toml = 1.1,\n}}\n'
        (tmp_path / name).write_text(text, encoding="utf-8")

    def port(*arguments):
        return CodexCommand(["env", f"CODEX_HOME={tmp_path}", "codex"], arguments).route.base_url.port

    monkeypatch.setattr(route, "SYSTEM_FOLDER", tmp_path / "etc")
    (tmp_path / "etc").mkdir()
    write("etc/config.toml", 1)
    assert port() == 1
    write("config.toml", 2), write("work.config.toml", 3)
    assert [port(), port("-p", "work"), port("exec", "--ignore-user-config")] == [2, 3, 1]
    write("etc/managed_config.toml", 4)
    assert port("-p", "work") == 4
    with pytest.raises(Exception, match="wins over -c"):
        CodexCommand(["codex"], []).refuse_bypass()

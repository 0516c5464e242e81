"""The service as its users meet it: the real commands, keeper and proxy, and real Codex with its daemon."""

import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from mitmcodex.accounts.account import Account
from mitmcodex.accounts.login import Login
from mitmcodex.accounts.store import Store, default_path
from mitmcodex.captures import history
from mitmcodex.cli.main import main
from mitmcodex.mitm.files import flowfile
from mitmcodex.service import control, files, health, locks, managers, settings, stopping
from mitmcodex.testing import Codex, FakeBackend, Reply, ScriptedClient
from tests.support import EXAMPLES, eventually, mitmcodex
from tests.support.screens import CodexScreen

KEY, SECRET = "company-gateway-key", "hunter2"
TOKEN = "ghp_" + "aB3dE9xQ7mZ2" * 3


@pytest.fixture
def pooled(backend):
    with Store(default_path()) as store:
        store.add(Account("pooled", Login(backend.account("pooled", used_percent=37).auth_json())))


def recorded_prompts():
    turns = (turn for session in history.sessions(history.history_folder()) for turn in flowfile.read(session.path))
    return sorted(turn.request.items[-1].text for turn in turns if turn.is_whole)


def kill_the_service():
    """As a power cut does."""
    keeper = psutil.Process(control.address().pid)
    for process in (keeper, *keeper.children()):
        process.kill()
    eventually(lambda: not locks.is_keeper_alive())


def test_a_day_with_codex_and_its_daemon(backend, me, newest_codex, pooled, succeed, cleanup, tmp_path, monkeypatch):
    direct = f"{backend.url.replace('127.0.0.1', 'localhost')}/backend-api/codex"
    codex = cleanup.enter_context(Codex(direct, backend, me, env={"NO_PROXY": "127.0.0.1,localhost"}))
    config = codex.home / "config.toml"
    monkeypatch.setenv("CODEX_HOME", str(codex.home))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", f"authorization={SECRET}")
    monkeypatch.chdir(tmp_path)
    Path("plugins.toml").write_text(
        f"[push]\nuse = '{EXAMPLES / 'no_force_push.py'}'\nmode = 'observe'", encoding="utf-8"
    )
    with CodexScreen(codex, newest_codex, "before") as screen:  # which starts the daemon, with the old config
        screen.wait_for("You said: before")
        screen.quit()
    before = config.read_bytes().partition(b"[tui")[0]  # below that, Codex counts its starts

    options = {**backend.options, "codex_plugin_config": "plugins.toml"}
    done = succeed("on", *(f"--set={name}={value}" for name, value in options.items()))
    assert ("at each login" in done.stdout, "Codex's daemon" in done.stderr) == (True, True)
    proxy = psutil.Process(health.look().report.pid)
    assert proxy.environ()["OTEL_EXPORTER_OTLP_HEADERS"] == f"authorization={SECRET}"
    assert backend.url not in str(proxy.cmdline() + proxy.parent().cmdline())
    private = [settings.path(), files.folder() / "keeper.json", files.log_path()]
    assert [path.stat().st_mode & 0o077 for path in private] == [0, 0, 0]

    command = "git push --force; until [ -e go ]; do sleep 0.1; done"
    with CodexScreen(codex, newest_codex, f"Run {command}") as screen:
        eventually(lambda: [each for each in health.look().conversations if each.state == "acting"], 60)
        (shown,) = json.loads(succeed("status", "--json").stdout)["conversations"]
        assert (shown["project"], shown["account"], shown["action"]) == (str(codex.cwd), "pooled", command)
        assert (shown["context_tokens"] > 1000, shown["observed_denial"].startswith("push: ")) == (True, True)
        page = succeed("status").stdout
        assert (f"running {command}" in page, "would be denied by push" in page, "37%  resets" in page) == (True,) * 3
        line = succeed("status", "--line", env={"PYTHONPROFILEIMPORTTIME": "1"})
        assert line.stdout.startswith("mitmcodex on | 1 at work | pooled 5h 37%")
        imported = {row.rpartition("|")[2].strip() for row in line.stderr.splitlines()}
        assert "click" in imported
        assert imported.isdisjoint({"attrs", "httpx", "mitmproxy", "psutil", "rich", "sqlite3", "tomlkit", "asyncio"})
        (codex.cwd / "go").touch()
        screen.wait_for("It printed")
        assert "ok       service   It is on" in mitmcodex("doctor").stdout

        backend.script(slow := Reply(text="All of it.", pause_after=3))
        screen.say("take your time")
        assert slow.paused.wait(30)
        assert health.look().conversations[0].state == "thinking"
        with ThreadPoolExecutor() as threads:
            turned_off = threads.submit(succeed, "off")
            eventually(lambda: "Waiting up to 30 s for 1 running turn" in files.log_path().read_text(encoding="utf-8"))
            slow.resume.set()
            screen.wait_for("All of it.")
            turned_off.result()
        screen.quit()
    assert config.read_bytes().partition(b"[tui")[0] == before
    assert (proxy.is_running(), list(tmp_path.rglob("*.service"))) == (False, [])
    with CodexScreen(codex, newest_codex, "after") as screen:
        screen.wait_for("You said: after")
    accounts = {seen.texts[-1]: seen.account for seen in backend.turns if seen.texts}
    assert [accounts[text] for text in ("before", "take your time", "after")] == ["me", "pooled", "me"]
    assert "responses_retry" not in (codex.home / "app-server-daemon/daemon.stderr.log").read_text(encoding="utf-8")


def test_a_gateway_stays_the_upstream_for_codex_run_and_resend(
    backend, newest_codex, upstreams, pooled, succeed, cleanup, monkeypatch
):
    gateway = cleanup.enter_context(FakeBackend(checks_tokens=False))
    codex = cleanup.enter_context(
        Codex(f"{gateway.url}/v1", backend, env=dict.fromkeys(("HTTP_PROXY", "NO_PROXY"), ""))
    )
    (codex.home / "auth.json").write_text(json.dumps({"auth_mode": "apikey", "OPENAI_API_KEY": KEY}), encoding="utf-8")
    monkeypatch.setenv("CODEX_HOME", str(codex.home))
    done = succeed("on", "--manager=launchd")
    assert f"names {gateway.url}/v1, so requests go there" in done.stderr
    assert (codex.ask("plain").answer, codex.sockets, codex.retries) == ("You said: plain", 1, 0)
    env = {**codex.environment, "HOME": os.environ["HOME"]}
    done = succeed("run", "--", newest_codex, "exec", "--skip-git-repo-check", "-C", codex.cwd, "beside", env=env)
    assert (done.stdout, "responses_retry" in done.stderr) == ("You said: beside\n", False)
    (job := codex.cwd / "job.sh").write_text(f"{newest_codex} exec --skip-git-repo-check -C {codex.cwd} job", "utf-8")
    for mode in ("once", "none"):  # a Codex that a program starts must not slip past the replay to the service
        replay = [f"--set=codex_replay={codex.home / 'job.jsonl'}", f"--set=codex_record_mode={mode}"]
        assert (
            succeed("run", *replay, "--", "sh", job, env={**env, "NO_PROXY": "127.0.0.1"}).stdout == "You said: job\n"
        )
    resent = mitmcodex("resend", min(codex.home.glob("sessions/**/rollout-*")), 1)
    assert (resent.returncode, f"set up for {gateway.url}/v1" in resent.stderr) == (2, True)
    assert ([turn.headers["authorization"] for turn in gateway.turns], backend.turns) == ([f"Bearer {KEY}"] * 3, [])
    assert recorded_prompts() == ["beside", "job", "plain"]

    codex.stop()
    asked = len(backend.requests + gateway.requests)
    assert succeed("status").stdout.count("waiting for you") == 1
    assert len(backend.requests + gateway.requests) == asked

    config = codex.home / "config.toml"
    config.write_text(config.read_text(encoding="utf-8").partition("\n")[2], encoding="utf-8")
    assert (health.look().state, health.look().mend) == ("bypassed", "mitmcodex on")
    pid = health.look().report.pid
    succeed("on")
    assert (health.look().state, health.look().report.pid) == ("on", pid)
    kill_the_service()
    succeed("off")
    assert config.read_text(encoding="utf-8").startswith(f'openai_base_url = "{gateway.url}/v1"')
    assert not managers.named("launchd").is_installed()


def test_detached_it_outlasts_mistakes_crashes_and_a_taken_port(
    backend, me, upstreams, stand_ins, succeed, config, cleanup, tmp_path
):
    def ask(text):
        with ScriptedClient(settings.load().url, me.headers) as client:
            assert client.ask(text).text == f"You said: {text}"

    stand_ins.refuse("show-environment" if sys.platform == "linux" else "print")
    failed = mitmcodex("on", "--set=no_such=1")
    assert (failed.returncode, "there is no option no_such" in failed.stderr) == (1, True)
    assert (config.exists(), settings.load(), locks.is_keeper_alive()) == (False, None, False)

    record = f"--set=codex_record={tmp_path / 'all.jsonl'}"
    with ThreadPoolExecutor() as threads:
        for done in [threads.submit(succeed, "on", record) for _ in range(2)]:
            assert "will not survive a reboot" in done.result().stdout
    pointed, first = config.read_bytes(), health.look().report
    ask("one")
    failed = mitmcodex("on", record, "--set=codex_max_body=lots")
    assert (failed.returncode, "codex_max_body is 'lots'" in failed.stderr) == (1, True)
    assert health.look().report.pid == first.pid

    with socket.create_connection(("127.0.0.1", control.address().port)) as keyless:
        keyless.sendall(b"wrong status\n")
        assert keyless.recv(1) == b""

    psutil.Process(first.pid).kill()
    eventually(lambda: health.look().state == "on" and health.look().report.restarts == 1, 60)
    ask("two")
    succeed("on", "--set=codex_history=off")
    ask("private")
    assert config.read_bytes() == pointed

    kill_the_service()
    down = mitmcodex("status")
    assert (down.returncode, down.stdout.splitlines()[-1]) == (1, "Run `mitmcodex on`.")
    known = settings.load()
    cleanup.enter_context(eventually(lambda: listener(known.port)))
    at_login = cleanup.enter_context(subprocess.Popen(managers.named("none").command(known)))
    cleanup.callback(at_login.terminate)
    eventually(lambda: health.look().state == "on", 60)
    assert f":{known.port}/" not in config.read_text(encoding="utf-8")
    ask("three")
    at_login.terminate()  # as a service manager stops it
    assert at_login.wait(60) == 0

    succeed("off")
    assert not config.exists()
    assert len([turn for turn in flowfile.read(tmp_path / "all.jsonl") if turn.is_whole]) == 4
    log = files.log_path().read_text(encoding="utf-8")
    assert ('"two"' in log, "private" in log, "Traceback" in log) == (True, False, False)


def test_its_guards_hold_beside_it_and_off_finds_it_frozen_and_without_its_files(
    backend, me, newest_codex, upstreams, pooled, succeed, cleanup, monkeypatch
):
    codex = cleanup.enter_context(Codex(f"{backend.url}/backend-api/codex", backend, me))
    monkeypatch.setenv("CODEX_HOME", str(codex.home))
    before = (config := codex.home / "config.toml").read_bytes()
    options = {**backend.options, "codex_plugins": "leak-guard"}
    succeed("on", "--manager=none", *(f"--set={name}={value}" for name, value in options.items()))
    command = [newest_codex, "exec", "--skip-git-repo-check", "-C", codex.cwd, f"use {TOKEN}"]
    done = succeed("run", "--", *command, env={**codex.environment, "HOME": os.environ["HOME"]})
    assert (done.stdout, "responses_retry" in done.stderr) == ("You said: use [REDACTED:github-token]\n", False)
    asked = len(backend.turns)
    resent = CliRunner().invoke(main, ["resend", "last", "2", "--edit"], env={"VISUAL": f"sed -i s/^use/{TOKEN}/"})
    assert (resent.exit_code, len(backend.turns)) == (0, asked + 1), resent.output
    assert backend.turns[-1].texts[-1] == "[REDACTED:github-token] [REDACTED:github-token]"

    (keeper,), url = stopping.keepers(), settings.load().url
    shutil.rmtree(files.folder().parent)
    (crashed,) = keeper.children()
    crashed.kill()
    proxy = eventually(lambda: next((each for each in keeper.children() if each != crashed), None), 60)
    eventually(lambda: ports_in_use(proxy) == 2, 60)
    with ScriptedClient(url, me.headers) as client:
        assert client.ask(TOKEN).text == "You said: [REDACTED:github-token]"
    for process in (keeper, proxy):
        process.suspend()
    assert CliRunner().invoke(main, ["off"]).exit_code == 0
    assert (config.read_bytes(), stopping.keepers(), proxy.is_running()) == (before, [], False)


def test_what_it_has_to_tell_waits_until_a_command_has_shown_it(backend, me, upstreams, succeed, config):
    def said(*arguments):
        return CliRunner().invoke(main, arguments).output

    with Store(default_path()) as store:
        store.add(Account("key", Login(backend.account("key", api_key=True).auth_json()), allow_paid=True))
    config.write_text('openai_base_url = "http://127.0.0.1:9/backend-api/codex"', encoding="utf-8")
    me.write_auth(config.with_name("auth.json"))
    (plugins := config.with_name("plugins.toml")).write_text("[budget]\nmode = 'observe'\nturns = 1", encoding="utf-8")
    options = "--set=codex_history=off", f"--set=codex_plugin_config={plugins}"
    assert "taken for mitmcodex itself" in succeed("on", "--manager=none", *options).stderr
    for is_seen in (True, False):
        with ScriptedClient(settings.load().url, me.headers) as client:
            client.ask("hi")
        eventually(lambda: "1 new notice" in said("status", "--line"))
        if is_seen:
            kill_the_service()
            assert "Paid use starts on key" in said("status")
            assert "Paid use" not in succeed("on").stderr
            assert ("notice" in said("status", "--line"), "Paid use" in said("status")) == (False, True)

    with ScriptedClient(settings.load().url, me.headers) as client:
        for _ in range(51):  # more warnings than are kept, each with other figures
            client.create([client.tool_output(client.ask("Run true").items[-1], "")])
    eventually(lambda: "| 2 new notices" in said("status", "--line"))

    for line, state, problem in [("HTTPS_PROXY", "on", "has changed"), ("HTTP_PROXY", "bypassed", "in the clear")]:
        config.with_name(".env").write_text(f"{line}=http://127.0.0.1:9", encoding="utf-8")
        shown = json.loads(said("status", "--json"))
        assert (shown["state"], problem in shown["problem"]) == (state, True)
    pointed = config.read_bytes()
    config.write_bytes(pointed + b"\nmodel = ")
    assert ("mitmcodex doctor" in said("status", "--json"), said("doctor").count("not valid TOML")) == (True, 1)
    config.write_bytes(pointed)
    parting = succeed("off").stderr
    assert ("Paid use starts on key" in parting, "Account key: 103 turns (103 paid)" in parting) == (True, True)


def ports_in_use(process):
    return sum(each.status == psutil.CONN_LISTEN for each in process.net_connections())


def listener(port):
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError:
        return None

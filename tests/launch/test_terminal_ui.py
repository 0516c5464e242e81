"""The newest Codex's own terminal UI in tmux, under `run` and against `serve`, with its daemon and without."""

import json
import subprocess
import sys

import psutil
import pytest

from mitmcodex.testing import Codex, Reply, find_codex
from mitmcodex.testing.codex import NOWHERE
from tests.support import EXAMPLES, eventually, mitmcodex
from tests.support.screens import CodexScreen, free_port, is_listening

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs tmux")


@pytest.fixture
def real_codex(newest_codex):
    return newest_codex


@pytest.fixture
def stalls(backend):
    """The answers to these messages never end. A script would be taken by the hidden request for a title."""
    replies = {text: Reply(text="Never finished.", pause_after=5) for text in ("steer me", "escape me", "cancel me")}
    backend.respond = lambda seen: replies.get(seen.texts[-1]) or Reply()
    return replies


def control_daemon(codex, verb):
    command = [find_codex(), "app-server", "daemon", verb]
    subprocess.run(command, env=codex.environment, capture_output=True, check=True, timeout=120)


def processes_in(home):
    """The daemon runs from a copy of Codex in its home."""
    return [process for process in psutil.process_iter(["cmdline"]) if str(home) in str(process.info["cmdline"])]


def answer_to(backend, text):
    (seen,) = [seen for seen in backend.turns if seen.texts[-1] == text]
    return seen


def converse(screen, backend, stalls):
    """A command, steering, Esc and a denial. Each request went out once."""
    screen.wait_for("It printed: hello")
    screen.say("steer me")
    assert stalls["steer me"].paused.wait(30)
    screen.say("this way")
    screen.wait_for("You said: this way")
    assert answer_to(backend, "steer me").hung_up.wait(10)
    screen.say("escape me")
    assert stalls["escape me"].paused.wait(30)
    screen.press("Escape")
    screen.wait_for("interrupted")
    assert answer_to(backend, "escape me").hung_up.wait(10)
    screen.say("Run touch pushed; git push --force")
    screen.wait_for("(?i)force.push")
    assert not (screen.folder / "pushed").exists()
    screen.say("still there?")
    assert "Reconnecting" not in screen.wait_for("You said: still there")
    assert {"It printed: hello", "this way"} <= set(answer_to(backend, "still there?").texts)


def test_under_run_beside_a_running_daemon(wrap, backend, pooled, stalls, tmp_path):
    codex = wrap("-w", f"+{tmp_path / 'out.mitm'}", f"--set=codex_plugins={EXAMPLES / 'no_force_push.py'}")
    control_daemon(codex, "start")  # it would send the turns to a closed port
    with CodexScreen(codex, codex._binary(), "Run echo hello") as screen:
        converse(screen, backend, stalls)
        screen.press("F2")
        screen.wait_for("Running without the shared background server")
        screen.press("Escape")
        screen.say("cancel me")
        assert stalls["cancel me"].paused.wait(30)
        screen.press("C-c")  # the turn stops, and the proxy does not
        assert answer_to(backend, "cancel me").hung_up.wait(10)
        screen.wait_for("(?s)cancel me.*interrupted")
        screen.say("last")
        assert " | turn " not in screen.wait_for("You said: last")
        screen.quit()
    with CodexScreen(codex, codex._binary(), "--no-daemon", "resume", "--last", "resumed") as screen:
        assert "warning" not in screen.wait_for("You said: resumed")
        screen.quit()
    assert {"It printed: hello", "You said: last"} <= set(answer_to(backend, "resumed").texts)
    assert {seen.account for seen in backend.turns} == {"pooled"}
    assert mitmcodex("lint", tmp_path / "out.mitm").returncode == 0


def test_against_serve_through_the_daemon(backend, me, stalls, real_codex, tmp_path, cleanup):
    options = {**backend.options, "confdir": tmp_path / "conf", "codex_plugins": EXAMPLES / "no_force_push.py"}
    command = [sys.executable, "-m", "mitmcodex.cli", "serve", "-p", str(port := free_port())]
    serve = cleanup.enter_context(subprocess.Popen([*command, *(f"--set={k}={v}" for k, v in options.items())]))
    cleanup.callback(serve.terminate)
    eventually(lambda: is_listening(port), timeout=60)
    codex = cleanup.enter_context(Codex(f"http://127.0.0.1:{port}/backend-api/codex", backend, me))
    with CodexScreen(codex, real_codex, "Run echo hello") as screen:
        converse(screen, backend, stalls)
        screen.quit()
    with CodexScreen(codex, real_codex, "resume", "--last", "resumed") as screen:
        screen.wait_for("You said: resumed")
    assert "this way" in answer_to(backend, "resumed").texts
    log = (codex.home / "app-server-daemon" / "daemon.stderr.log").read_text(encoding="utf-8")
    assert ("successfully connected" in log, "responses_retry" in log) == (True, False)
    assert processes_in(codex.home)
    cleanup.close()
    eventually(lambda: not processes_in(codex.home))


def test_the_forward_proxy_recipe_beside_a_running_daemon(start_proxy, backend, me, real_codex, cleanup):
    """localhost stands for OpenAI's host. Nothing listens there, so only the proxy can answer for it."""
    proxy = start_proxy(codex_hosts="localhost")
    codex = cleanup.enter_context(Codex("https://localhost:9/backend-api/codex", backend, me))
    recipe = {"HTTPS_PROXY": proxy.url, "CODEX_CA_CERTIFICATE": str(proxy.ca_file)}
    (unconfigured := codex.home.with_name("unconfigured")).mkdir()  # doctor takes localhost for a base URL
    (unconfigured / "app-server-daemon").symlink_to(codex.home / "app-server-daemon")

    def doctor(**env):
        checks = json.loads(mitmcodex("doctor", "--codex-home", unconfigured, "--json", env=env).stdout)["checks"]
        return "".join(f"{check['level']}: {check['text']}" for check in checks if check["check"] == "daemon")

    control_daemon(codex, "start")
    assert doctor(**recipe).startswith("problem: Codex's daemon started without this HTTPS_PROXY")
    assert doctor().startswith(f"problem: Codex's daemon has kept HTTPS_PROXY={NOWHERE} from its start, and nothing")
    with CodexScreen(codex, real_codex, "--no-daemon", "hello", env=recipe) as screen:
        screen.wait_for("You said: hello")
    control_daemon(codex, "stop")
    assert doctor(**recipe) == ""
    with CodexScreen(codex, real_codex, "again", env=recipe) as screen:
        screen.wait_for("You said: again")
    assert doctor(**recipe).startswith("ok: ")
    assert doctor().startswith(f"warning: Codex's daemon has kept HTTPS_PROXY={proxy.url}")
    assert "another CODEX_CA_CERTIFICATE" in doctor(HTTPS_PROXY=proxy.url)

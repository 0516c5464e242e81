"""`mitmcodex serve` and `mitmcodex script`."""

import contextlib
import re
import shlex
import shutil
import socket
import subprocess
import sys

import httpx
import pytest

from mitmcodex.launch.tools import PATH, launcher
from mitmcodex.testing import Codex, find_codex
from tests.support import ROOT, eventually, flows_in, mitmcodex, program, write_addon

FLOWS = ROOT / "tests/captures/recorded/tool-loop.mitm"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def command(backend, tmp_path):
    settings = [f"--set={name}={value}" for name, value in {**backend.options, "confdir": tmp_path}.items()]
    return [sys.executable, "-m", "mitmcodex.cli", "serve", *settings]


@pytest.fixture
def serve(command, tmp_path):
    """serve(*arguments) runs it for a `with` block, and gives a function that waits for a pattern in its output."""

    @contextlib.contextmanager
    def running(*arguments):
        log = tmp_path / "output"
        with log.open("wb") as output:
            process = subprocess.Popen([*command, *arguments], stdout=output, stderr=output)
        try:
            yield lambda pattern: eventually(lambda: re.search(pattern, log.read_text(encoding="utf-8")), 60)
        finally:
            process.terminate()
            assert process.wait(30) == 0

    return running


@pytest.fixture
def ask_codex(backend, me, real_codex):
    def ask(port):
        with Codex(f"http://127.0.0.1:{port}/backend-api/codex", backend, me) as codex:
            assert codex.ask("hello").answer == "You said: hello"
            assert (codex.sockets, codex.retries) == (1, 0)

    return ask


def test_it_listens_on_loopback_and_takes_mitmproxys_arguments(serve, ask_codex, tmp_path):
    with serve("-p", "0", f"-w{tmp_path / 'whole.mitm'}") as prints:
        ask_codex(prints(r"listening at 127\.0\.0\.1:(\d+)\.")[1])
    assert b"You said: hello" in flows_in(tmp_path / "whole.mitm", "turn")[-1].response.content


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
@pytest.mark.parametrize("arguments", [["--listen-host", "127.0.0.2"], ["--set", "listen_host=127.0.0.2"], []])
def test_the_user_can_choose_the_address(serve, tmp_path, arguments):
    (tmp_path / "config.yaml").write_text(f"listen_host: 127.0.0.{3 if arguments else 2}\n", encoding="utf-8")
    with serve("-p", "0", *arguments) as prints:
        assert prints(r"listening at (.*):\d+\.")[1] == "127.0.0.2"


def test_the_web_interface_lists_the_turn(serve, ask_codex):
    port, web_port = free_port(), free_port()
    web = ["--no-web-open-browser", "--web-port", str(web_port), "--set", "web_password=secret"]
    with serve("--ui", "web", "-p", str(port), *web) as prints:
        prints("openai_base_url")
        ask_codex(port)
        flows = httpx.get(f"http://127.0.0.1:{web_port}/flows", headers={"authorization": "Bearer secret"}).json()
    assert ("POST", "/backend-api/codex/responses") in [(f["request"]["method"], f["request"]["path"]) for f in flows]


def test_the_console_lists_the_turn(command, ask_codex, tmp_path, cleanup):
    def tmux(*arguments):
        words = [program("tmux"), "-u", "-S", tmp_path / "tmux", *arguments]
        return subprocess.run(words, capture_output=True, encoding="utf-8").stdout

    port = free_port()
    cleanup.callback(tmux, "kill-server")
    tmux("new-session", "-d", "-x", "200", "-y", "40", shlex.join([*command, "--ui=console", "-p", str(port)]))
    eventually(lambda: f"127.0.0.1:{port}]" in tmux("capture-pane", "-p"), 60)
    ask_codex(port)
    eventually(lambda: re.search("POST.*/codex/responses", tmux("capture-pane", "-p")))


@pytest.fixture
def pooled(backend, tmp_path, real_codex):
    auth = backend.account("pooled", used_percent=37).write_auth(tmp_path / "pooled.json")
    assert mitmcodex("accounts", "add", "pooled", "--from", auth).returncode == 0


def test_the_printed_base_urls_bring_both_usage_and_inference(serve, backend, me, pooled):
    with serve("-p", "0") as prints:
        base_url, side_url = (prints(f'{name}_base_url = "(.*)"')[1] for name in ("openai", "chatgpt"))
        config, env = {"chatgpt_base_url": side_url}, {"NO_PROXY": "127.0.0.1,localhost"}
        with Codex(base_url, backend, me, config=config, env=env) as codex:
            assert codex.call("account/rateLimits/read")["rateLimits"]["primary"]["usedPercent"] == 37
            assert codex.ask("hello").status == "completed"
    assert [seen.account for seen in backend.turns] == ["pooled"]


def test_the_client_token_works_as_codexs_api_key(serve, backend, pooled):
    with serve("-p", "0", "--set", "codex_client_token=shared") as prints:
        base_url = prints(r'openai_base_url = "(.*)"')[1]
        with Codex(base_url, backend) as codex:
            login = [find_codex(), "login", "--with-api-key"]
            subprocess.run(login, input=b"shared\n", env=codex.environment, check=True, capture_output=True)
            assert codex.ask("hello").status == "completed"
            assert (codex.sockets, codex.retries) == (1, 0)
    assert [seen.account for seen in backend.turns] == ["pooled"]


@pytest.mark.parametrize(
    ("argument", "says"),
    [
        ("--set=codex_max_body=lots", "codex_max_body"),
        ("--set=codex_replay_pacing=true", "no option codex_replay_pacing. Use codex_replay_speed=1."),
        ("--scripts=late.py", "too late"),
    ],
)
def test_a_failed_start_keeps_the_last_flow_file(command, tmp_path, monkeypatch, argument, says):
    monkeypatch.chdir(tmp_path)
    write_addon(tmp_path, "def running(): raise ValueError('too late')", "late.py")
    last = shutil.copy(FLOWS, tmp_path / "last.mitm")
    done = subprocess.run([*command, "-p0", "-w", last, argument], capture_output=True, encoding="utf-8", timeout=60)
    assert (done.returncode, last.read_bytes()) == (1, FLOWS.read_bytes())
    assert says in done.stdout + done.stderr


def test_its_help_is_its_own_and_leads_to_mitmproxys(command):
    assert "mitmcodex serve -- --help" in mitmcodex("serve", "-h").stdout
    assert "--listen-port" in mitmcodex(*command[3:], "--", "--help").stdout


def test_the_console_says_that_it_needs_a_terminal(command):
    done = mitmcodex(*command[3:], "--ui", "console", "-p", "0")
    assert done.returncode == 1
    assert "needs a terminal" in done.stderr


def test_the_script_explains_a_mitmdump_from_another_environment(tmp_path):
    assert mitmcodex("script").stdout.strip() == str(PATH)
    *python, code = launcher("mitmdump")
    without = [*python, f"import sys; sys.modules['msgspec'] = None; {code}"]
    arguments = ["-n", "-s", PATH, "--set", f"confdir={tmp_path}"]
    done = subprocess.run([*without, *arguments], capture_output=True, encoding="utf-8", timeout=60)
    assert done.returncode == 1
    assert "cannot import msgspec. Use `mitmcodex serve`" in done.stdout + done.stderr
    assert "Traceback" not in done.stdout + done.stderr

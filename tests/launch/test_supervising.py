"""`mitmcodex run` as a supervisor, with a stand-in for Codex. test_real_codex.py has the real one."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from click import ClickException

from mitmcodex.launch.codex import CodexCommand
from mitmcodex.launch.variables import NetworkVariables
from mitmcodex.testing import FakeBackend, ScriptedClient
from tests.support import ROOT, eventually, flows_in, mitmcodex, server_tls

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

RECORDING = min((ROOT / "tests" / "captures" / "recorded").glob("*.mitm"))

# Prints its base URL and then each Ctrl-C, and exits with the status that it reads.
STAND_IN = """
import os, signal, sys
signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
print(os.environ.get("OPENAI_BASE_URL") or sys.argv[2].partition("=")[2], flush=True)
sys.exit(int(sys.stdin.readline() or 0))
"""


@pytest.fixture
def settings(backend, tmp_path):
    options = {**backend.options, "codex_history": "off", "confdir": tmp_path / "conf"}
    return [f"--set={name}={value}" for name, value in options.items()]


@pytest.fixture
def stand_in(tmp_path):
    path = tmp_path / "codex"
    path.write_text(f"#!{sys.executable}{STAND_IN}", encoding="utf-8")
    path.chmod(0o700)
    return path


@pytest.fixture
def start(settings, stand_in, tmp_path, cleanup):
    """start(*arguments) gives the `run` process and the base URL that its command got."""

    def launch(*arguments, stderr=subprocess.PIPE, env=()):
        command = [sys.executable, "-m", "mitmcodex.cli", "run", *settings, *arguments, "--", stand_in]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr, "env": os.environ | dict(env)}
        process = cleanup.enter_context(subprocess.Popen(command, text=True, start_new_session=True, **pipes))
        cleanup.callback(process.stdin.close)
        return process, process.stdout.readline().strip()

    return launch


def is_listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(url).port)) == 0


def ask(url, me, text="hello"):
    with ScriptedClient(url, me.headers) as client:
        return client.ask(text)


def test_it_prints_nothing_and_passes_on_the_status(start):
    process, url = start()
    assert process.communicate("7\n") == ("", "")
    assert process.returncode == 7
    assert not is_listening(url)


def test_ctrl_c_reaches_the_command_once_and_the_proxy_never(start, me, cleanup):
    controller, terminal = os.openpty()
    for descriptor in (controller, terminal):
        cleanup.callback(os.close, descriptor)
    process, url = start(stderr=terminal)
    ask(url, me)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    assert process.stdout.readline() == "interrupted\n"
    assert "You said: hello" in json.dumps(ask(url, me).items)
    assert process.communicate("0\n")[0] == ""
    assert process.returncode == 0


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 128 + 15), (9, -9)])
def test_the_proxy_ends_with_it_and_finishes_the_capture(start, me, tmp_path, number, status):
    process, url = start("-w", tmp_path / "out.mitm")
    with ScriptedClient(url, me.headers) as still_open:
        still_open.ask("hello")
        process.send_signal(number)
        assert process.wait(60) == status
        eventually(lambda: not is_listening(url))
    assert len(flows_in(tmp_path / "out.mitm", "turn")) == len(flows_in(tmp_path / "out.mitm", "socket")) == 1


def test_a_proxy_that_fails_at_exit_fails_the_run(start, tmp_path):
    addon = tmp_path / "fail.py"
    addon.write_text("import os\ndef done():\n    print('Something is amiss.')\n    os._exit(3)\n", encoding="utf-8")
    process, _ = start("-s", addon, "--log", tmp_path / "proxy.log")
    _, errors = process.communicate("0\n")
    assert process.returncode == 3
    assert "Something is amiss." in errors
    assert str(tmp_path / "proxy.log") in errors


@pytest.mark.parametrize(
    ("arguments", "env", "says"),
    [
        (["--set", "codex_websocket=relay"], {}, "Did you mean codex_websockets?"),
        (["-w", "{stand_in}/out.mitm"], {}, "File exists"),
        (["--log", "{stand_in}/log"], {}, "Name another file with --log."),
        (["--set", "codex_replay={last}"], {}, "also reads or writes that file"),
        ([], {"ALL_PROXY": "ftp://user:hunter2@127.0.0.1:9"}, "It was taken from the environment"),
    ],
)
def test_a_failed_start_runs_nothing_and_keeps_the_last_capture(settings, stand_in, tmp_path, arguments, env, says):
    last = shutil.copy(RECORDING, tmp_path / "last.mitm")
    arguments = [argument.format(stand_in=stand_in, last=last) for argument in arguments]
    done = mitmcodex("run", *settings, "-w", last, *arguments, "--", stand_in, env=env)
    assert last.read_bytes() == RECORDING.read_bytes()
    assert (done.returncode, done.stdout) == (1, "")
    assert says in done.stderr
    assert "hunter2" not in done.stderr


def test_the_last_capture_stays_until_a_run_has_a_flow_to_put_in_its_place(start, me, tmp_path):
    last = shutil.copy(RECORDING, tmp_path / "last.mitm")
    process, _ = start("-w", last)
    process.communicate("0\n")
    assert (process.returncode, last.read_bytes()) == (0, RECORDING.read_bytes())
    process, url = start("-w", last)
    ask(url, me)
    process.communicate("0\n")
    assert len(flows_in(last, "turn")) == 1


def test_the_capture_in_config_yaml_is_written_only_by_a_run_that_starts_without_w(start, me, tmp_path):
    (configured := tmp_path / "configured.mitm").write_bytes(RECORDING.read_bytes())
    (tmp_path / "conf").mkdir()
    config = {"save_stream_file": str(configured), "rfile": str(RECORDING), "flow_detail": "bad"}
    (tmp_path / "conf" / "config.yaml").write_text(json.dumps(config), encoding="utf-8")
    for arguments, status in [(["--set=codex_timeout=0"], 1), (["-w", tmp_path / "given.mitm"], 0)]:
        process, _ = start("--set=flow_detail=1", *arguments)
        process.communicate("0\n")
        assert (process.returncode, configured.read_bytes()) == (status, RECORDING.read_bytes())
    process, url = start("--set=flow_detail=1")
    ask(url, me)
    process.communicate("0\n")
    assert len(flows_in(configured, "turn")) == 1


def test_a_replay_needs_none_of_the_users_network_settings_and_fails_without_a_turn(settings, stand_in):
    env = {"ALL_PROXY": "ftp://127.0.0.1:9", "SSL_CERT_FILE": os.devnull}
    done = mitmcodex("run", *settings, f"--set=codex_replay={RECORDING}", "--", stand_in, env=env)
    assert (done.returncode, done.stderr) == (
        1,
        f"Error: {stand_in} sent the proxy no turn, so nothing was replayed.\n",
    )


def test_without_a_terminal_the_command_ends_when_the_proxy_dies(start, tmp_path):
    addon = tmp_path / "die.py"
    addon.write_text("import os\ndef client_connected(client):\n    os._exit(3)\n", encoding="utf-8")
    process, url = start("-s", addon)
    assert is_listening(url)
    assert process.wait(20) == 128 + signal.SIGTERM
    assert "The proxy ended with status 3" in process.stderr.read()


@pytest.mark.parametrize("variable", ["CODEX_CA_CERTIFICATE", "SSL_CERT_FILE"])
def test_the_proxy_trusts_the_ca_that_codex_would(start, settings, tmp_path, variable):
    context, ca_file = server_tls(tmp_path)
    with FakeBackend(tls=context) as backend:
        settings[:-1] = [f"--set={name}={value}" for name, value in backend.options.items()]
        _, url = start(env={"CODEX_CA_CERTIFICATE": "", "SSL_CERT_FILE": os.devnull, variable: str(ca_file)})
        assert ask(url, backend.account("me")).text == "You said: hello"


def test_a_client_token_in_config_yaml_can_be_left_out(start, me, tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf" / "config.yaml").write_text("codex_client_token: hunter2\n", encoding="utf-8")
    process, _ = start()
    _, errors = process.communicate("0\n")
    assert "add `--set codex_client_token`" in errors
    assert "hunter2" not in errors
    process, url = start("--set", "codex_client_token")
    assert ask(url, me).text == "You said: hello"
    assert "codex_client_token" not in "".join(process.communicate("0\n"))


@pytest.mark.parametrize(("name", "status"), [("no-such-program", 127), (__file__, 126)])
def test_a_program_that_cannot_run_is_named(settings, name, status):
    done = mitmcodex("run", *settings, "--", name)
    assert done.returncode == status
    assert name in done.stderr


def test_another_program_gets_a_base_url_and_old_logs_go(settings, tmp_path):
    logs = tmp_path / "mitmcodex-home" / "logs"
    logs.mkdir(parents=True)
    for number in range(30):
        (logs / f"run-2000{number:04}.log").touch()
    done = mitmcodex("run", *settings, sys.executable, "-c", STAND_IN, stdin="5\n")
    assert done.returncode == 5
    assert f"only OPENAI_BASE_URL={done.stdout}" in done.stderr
    assert sorted(path.name for path in logs.iterdir())[:-1] == [f"run-2000{n:04}.log" for n in range(11, 30)]


@pytest.mark.parametrize(
    "program",
    [
        ["codex.CMD"],
        ["npx", "-y", "@openai/codex@latest"],
        ["timeout", "9", "./codex-x86_64-apple-darwin"],
        ["env", "-C", "./codex", "CODEX_HOME=state/codex", "codex"],
    ],
)
def test_settings_go_right_after_codex(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "codex").mkdir()
    command, _ = CodexCommand.find([*program, "exec", "codex"]).through(1, None)
    assert command == [*program, "-c", "openai_base_url=http://127.0.0.1:1/backend-api/codex", "exec", "codex"]


@pytest.mark.parametrize("script", ["codex", "cd src;bin/codex exec hi"])
def test_a_codex_inside_a_shell_script_is_refused(settings, script):
    done = mitmcodex("run", *settings, "--", "sh", "-ec", script)
    assert done.returncode == 1
    assert "would go around the proxy" in done.stderr


def test_a_shell_script_that_passes_on_the_base_url_runs(settings, stand_in):
    done = mitmcodex("run", *settings, "--", "sh", "-c", f"test -n $OPENAI_BASE_URL && {stand_in}")
    assert (done.returncode, done.stdout.endswith("/v1\n")) == (0, True)


def test_the_config_is_read_from_the_home_that_the_command_names(tmp_path):
    (tmp_path / "config.toml").write_text('model_provider = "azure"', encoding="utf-8")
    with pytest.raises(ClickException, match="around the proxy"):
        CodexCommand.find(["env", f"CODEX_HOME={tmp_path}", "codex"]).refuse_bypass()


@pytest.mark.parametrize(
    ("config", "arguments", "is_refused"),
    [
        ('model_provider = "azure"', [], True),
        ('model_provider = "azure"', ["exec", "-c", 'model_provider="openai"'], False),
        ('model_provider = "azure"', ["exec", "--ignore-user-config"], False),
        ("", ["-p", "local"], True),
        ("", ["--config=model_provider=ollama"], True),
        ("", ["-copenai_base_url=http://127.0.0.1:9"], True),
        ("", ["--oss"], True),
        ("", ["exec", "--cloud"], True),
        ("", ["exec", "--", "--oss"], False),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_codex_that_would_go_around_the_proxy_is_refused(tmp_path, config, arguments, is_refused, encoding):
    home = tmp_path / "codex-home"
    home.mkdir()
    (home / "config.toml").write_text(config + "\n", encoding=encoding, newline="\r\n")
    (home / "local.config.toml").write_text('model_provider = "ollama"', encoding=encoding)
    with pytest.raises(ClickException, match="around the proxy") if is_refused else contextlib.nullcontext():
        CodexCommand(["codex"], arguments).refuse_bypass()


@pytest.mark.parametrize(
    ("environment", "added"),
    [
        ({"HTTPS_PROXY": "p"}, {}),
        ({"http_proxy": "p"}, {"NO_PROXY": "127.0.0.1"}),
        ({"ALL_PROXY": "p", "no_proxy": "a, b"}, {"no_proxy": "a,b,127.0.0.1"}),
        ({"HTTP_PROXY": "p", "NO_PROXY": "a, 127.0.0.1"}, {}),
    ],
)
def test_loopback_is_exempted_only_when_it_must_be(environment, added):
    assert NetworkVariables(environment).exempting("127.0.0.1") == added

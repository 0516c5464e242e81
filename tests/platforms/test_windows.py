"""Whole commands on Windows itself. scripts/test-windows runs these under Wine."""

import contextlib
import json
import os
import sys
from pathlib import Path

import pytest

from mitmcodex.cli.inspecting import editor
from mitmcodex.launch.batch_files import without_shell
from mitmcodex.launch.supervising import locate
from mitmcodex.launch.system import this_system
from mitmcodex.launch.variables import NetworkVariables
from mitmcodex.testing import Reply, ScriptedClient
from tests.platforms import shims
from tests.platforms.wine import is_wine
from tests.support import ROOT, mitmcodex, program, write_addon
from tests.support.recordings import by_hand, invoke

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows: run scripts/test-windows")

# A Codex that sends one turn, and prints its arguments and variables.
CODEX = """
const body = JSON.stringify({model: "m", stream: true, store: false, input: [{role: "user", content: "Hello"}]});
const base = process.argv[3].split("=")[1], headers = JSON.parse(process.env.LOGIN);
require("http").request(`${base}/responses`, {method: "POST", headers}, response => response.resume().on("end", () =>
  console.log(JSON.stringify({status: response.statusCode, arguments: process.argv, variables: process.env}))
)).end(body);
"""
# Calls the handlers as Windows does when the console closes, and like Windows ends the process when they return.
CLOSES_THE_CONSOLE = """
import ctypes, os, threading
def close():
    ctypes.windll.kernelbase.CtrlRoutine(2)
    os._exit(9)
def request(flow):
    if b"Again" in flow.request.content:
        threading.Thread(target=close, daemon=True).start()
"""


@pytest.fixture
def settings(backend, tmp_path):
    return [f"--set={name}={value}" for name, value in {**backend.options, "confdir": tmp_path / "conf"}.items()]


@contextlib.contextmanager
def system_proxy(address, bypass):
    """Only in a prefix of Wine's: on a real machine, every other program would follow the change."""
    import winreg

    if not is_wine():
        pytest.skip("changes the system's proxy, so it runs only under Wine")
    path = r"Software\Microsoft\Windows\CurrentVersion\Internet Settings"
    with winreg.CreateKey(winreg.HKEY_CURRENT_USER, path) as key:
        winreg.SetValueEx(key, "ProxyServer", 0, winreg.REG_SZ, address)
        winreg.SetValueEx(key, "ProxyOverride", 0, winreg.REG_SZ, bypass)
        winreg.SetValueEx(key, "ProxyEnable", 0, winreg.REG_DWORD, 1)
        try:
            yield
        finally:
            winreg.SetValueEx(key, "ProxyEnable", 0, winreg.REG_DWORD, 0)


def test_npms_codex_gets_its_prompt_as_typed_and_the_system_proxy_gets_no_login(settings, me, tmp_path):
    program("node")
    folder = shims.install(tmp_path / "my npm", source=CODEX).parent
    prompts = ["Why is $MY_KEY unset?", "pa$$word", "*", "~", 'rename "a & echo SECOND" please\n%OS% 日本 \\']
    env = {"PATH": f"{folder};{os.environ['PATH']}", "MY_KEY": "hunter2", "LOGIN": json.dumps(me.headers)}
    with system_proxy("127.0.0.1:9", "<local>;*.corp.test"):
        done = mitmcodex("run", *settings, "--", "codex", "exec", *prompts, env=env)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert (seen["status"], seen["arguments"][-len(prompts) :]) == (200, prompts)
    assert seen["variables"]["NO_PROXY"] == "corp.test,127.0.0.1"


def test_a_program_in_the_working_folder_is_not_taken_for_the_installed_one(tmp_path, monkeypatch):
    shims.install(npm := tmp_path / "npm")
    (npm / "codex").touch()  # npm's script for sh
    (project := tmp_path / "project").mkdir()
    for path in (
        npm / "code.cmd",
        tmp_path / "node.exe",
        project / "codex.bat",
        project / "node.exe",
        project / "code.js",
    ):
        path.touch()
    monkeypatch.chdir(project)
    monkeypatch.setenv("PATH", f";{npm};{tmp_path}")
    assert [*map(Path, without_shell([locate("codex")]))] == [tmp_path / "node.exe", npm / shims.SCRIPT]
    assert Path(editor.windows_command("code --wait")[0]) == npm / "code.cmd"
    assert Path(locate(r".\codex")).resolve() == project / "codex.bat"


def test_the_registrys_proxy_is_the_way_out():
    with system_proxy("127.0.0.1:9", "*.corp.test"):
        variables = NetworkVariables({}, this_system.__wrapped__())
    assert variables.proxy_for("https://backend.test") == "http://127.0.0.1:9"
    assert variables.proxy_for("https://gateway.corp.test") is None


def test_a_replay_replaces_the_users_own_proxy(settings):
    replay = f"--set=codex_replay={ROOT / 'tests/captures/cassettes/tool-loop.jsonl'}"
    script = "import os; print(os.environ['HTTPS_PROXY'], os.environ['OPENAI_BASE_URL'])"
    done = mitmcodex("run", *settings, replay, "--", sys.executable, "-c", script, env={"HTTPS_PROXY": "127.0.0.1:9"})
    forward, base = done.stdout.split()
    assert f"{forward}/v1" == base


def test_the_pytest_fixture_saves_its_cassette(codex_replay, backend, tmp_path):
    proxy = codex_replay(cassette := tmp_path / "new.jsonl", codex_record_mode="once", **backend.options)
    with ScriptedClient(proxy.base_url, backend.account("recorder").headers) as client:
        client.ask("Hello")
    assert proxy.stop() == 0
    assert "You said: Hello" in cassette.read_text(encoding="utf-8")


def test_closing_the_console_in_a_turn_saves_the_cassette(start_proxy, backend, me, tmp_path):
    addon, cassette = write_addon(tmp_path, CLOSES_THE_CONSOLE), tmp_path / "new.jsonl"
    proxy = start_proxy(*addon, codex_replay=cassette, codex_record_mode="once", codex_drain=600)
    with ScriptedClient(proxy.base_url, me.headers) as client:
        client.ask("Hello")
        backend.script(Reply(pause_after=3))
        client.start([client.user("Again")])
        assert proxy.process.wait(60) == 0
    assert "You said: Hello" in cassette.read_text(encoding="utf-8")


def test_a_pipe_gets_utf8(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(by_hand({"asks": "日本語", "says": "はい"}), encoding="utf-8")
    assert "日本語" in mitmcodex("show", path, 1, env={"PYTHONIOENCODING": ""}).stdout


def test_an_editor_that_is_a_batch_file_opens(tmp_path, monkeypatch):
    (tmp_path / "code.cmd").write_text("@echo %1> %2\n", encoding="utf-8")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=";")
    monkeypatch.setenv("VISUAL", "code --wait")
    editor.edit(str(form := tmp_path / "form.txt"))
    assert form.read_text(encoding="utf-8").strip() == "--wait"


def test_a_command_that_usage_suggests_has_no_quotes_of_sh():
    capture = ROOT / "tests/captures/recorded/compaction.mitm"
    total = json.loads(invoke("usage", "--json", capture).stdout)[-1]
    assert total["costliest"][0]["command"].replace('"', "").startswith(f"mitmcodex show {capture} ")

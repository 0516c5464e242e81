"""What each service manager is given. test_life.py has a stand-in really start the service."""

import os
import plistlib
import subprocess
import sys

import pytest

from mitmcodex.accounts.home import state_folder
from mitmcodex.service import ServiceError, files, keeper, managers
from mitmcodex.service.settings import Settings
from tests.support import program

SECRET = "hunter2"


def settings_with(python):
    python.parent.mkdir()
    python.symlink_to(sys.executable)
    environment = {"HTTPS_PROXY": f"http://me:{SECRET}@127.0.0.1:9", "PYTHONPATH": "/a 5% b"}
    options = [f"codex_client_token={SECRET}"]
    return Settings(
        port=9, python=str(python), manager="none", codex_home=".", options=options, environment=environment
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs systemd's checker")
@pytest.mark.parametrize("folder", ["my 100%h env", 'Bob\'s "$HOME" \\n'])
def test_systemd_reads_the_unit_as_it_was_meant(stand_ins, tmp_path, folder):
    manager, known = managers.named("systemd"), settings_with(tmp_path / folder / "python")
    manager.install(known)
    (runtime := tmp_path / "run").mkdir()

    def verify(**variables):
        command = [program("systemd-analyze"), "--user", "verify", manager.path]
        env = {**os.environ, "XDG_RUNTIME_DIR": str(runtime), **variables}
        return subprocess.run(command, env=env, capture_output=True, encoding="utf-8")

    done = verify()
    assert (done.returncode, manager.path.name in done.stderr) == (0, False), done.stderr
    dump = verify(SYSTEMD_LOG_LEVEL="debug").stdout
    (line,) = [line for line in dump.splitlines() if "Command Line:" in line and "mitmcodex" in line]
    echoed = subprocess.run(["sh", "-c", f"printf '%s\\n' {line.partition(': ')[2]}"], capture_output=True, text=True)
    assert echoed.stdout.replace("$$", "$").splitlines()[-5:] == manager.command(known)
    assert "Environment: PYTHONPATH=/a 5% b" in dump
    assert SECRET not in dump
    manager.uninstall()
    assert not manager.is_installed()
    assert [call[2] for call in stand_ins.calls] == ["daemon-reload", "enable", "disable", "daemon-reload"]


def test_the_launchd_agent(stand_ins, tmp_path):
    manager, known = managers.named("launchd"), settings_with(tmp_path / "<a> & 'b' 100%" / "python")
    manager.install(known)
    agent = plistlib.loads(stored := manager.path.read_bytes())
    assert agent["ProgramArguments"] == [known.python, "-P", "-m", "mitmcodex.service.keeper", str(state_folder())]
    assert (agent["RunAtLoad"], agent["KeepAlive"], SECRET.encode() in stored) == (
        True,
        {"SuccessfulExit": False},
        False,
    )
    stand_ins.refuse("bootstrap")
    with pytest.raises(ServiceError, match="The stand-in refuses"):
        manager.start(known)
    manager.uninstall()
    domain = f"gui/{os.getuid()}"
    assert stand_ins.calls[-2:] == [
        ["launchctl", "bootstrap", domain, str(manager.path)],
        ["launchctl", "bootout", f"{domain}/{agent['Label']}"],
    ]
    assert not manager.is_installed()


def test_the_windows_login_entry(stand_ins, tmp_path, monkeypatch):
    monkeypatch.setenv("MITMCODEX_HOME", "/100% of %OS%")
    manager, known = managers.named("windows"), settings_with(tmp_path / "a b" / "python.exe")
    (windowless := tmp_path / "a b" / "pythonw.exe").touch()
    manager.install(known)
    manager.uninstall()
    place = [r"HKCU\Software\Microsoft\Windows\CurrentVersion\Run", "/v", manager.name]
    entry = f'"{windowless}" -P -m mitmcodex.service.keeper "/100% of %OS%"'
    assert stand_ins.calls[0] == ["reg", "add", *place, "/t", "REG_SZ", "/d", entry, "/f"]
    assert stand_ins.calls[-1] == ["reg", "delete", *place, "/f"]
    monkeypatch.setenv("MITMCODEX_HOME", "/long" * 50)
    with pytest.raises(ServiceError, match="over 260 characters"):
        manager.install(known)


def test_a_manager_that_does_not_answer_is_not_used(stand_ins):
    assert managers.detect() == {"linux": "systemd", "darwin": "launchd"}[sys.platform]
    stand_ins.refuse("show-environment" if sys.platform == "linux" else "print")
    assert managers.detect() == "none"


def test_the_log_is_bounded(monkeypatch):
    files.make_folders()
    monkeypatch.setattr("logging.raiseExceptions", True)
    monkeypatch.setattr(keeper.log, "propagate", False)
    handler = keeper.open_log()
    for number in range(700):
        keeper.log.info(f"{'x' * 10_000} {number}")
    keeper.log.removeHandler(handler)
    handler.close()
    sizes = [path.stat().st_size for path in files.log_path().parent.iterdir()]
    assert (len(sizes), max(sizes) <= keeper.LOG_BYTES) == (2, True)
    assert files.log_path().read_text(encoding="utf-8").endswith(" 699\n")

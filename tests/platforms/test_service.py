"""`on`, `status` and `off` on Windows itself, with the real `reg`. tests/service has the rest."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest

from mitmcodex.service import control, health, locks, managers
from mitmcodex.testing import ScriptedClient
from tests.platforms.wine import is_wine
from tests.support import eventually, mitmcodex

pytestmark = pytest.mark.skipif(not is_wine(), reason="adds a login entry, so it runs only under Wine")


def test_the_service_restarts_and_stops_without_signals(backend, me, tmp_path, monkeypatch):
    monkeypatch.setenv("MITMCODEX_HOME", str(tmp_path / "100% state"))
    (config := Path(os.environ["CODEX_HOME"], "config.toml")).parent.mkdir()
    config.write_bytes(before := b'\xef\xbb\xbfmodel = "gpt-5.5"\r\n')
    options = [f"--set={name}={value}" for name, value in {**backend.options, "confdir": tmp_path / "conf"}.items()]
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(mitmcodex, "off")
        done = mitmcodex("on", *options)
        assert (done.returncode, managers.named("windows").is_installed()) == (0, True), done.stderr
        psutil.Process(health.look().report.pid).kill()
        eventually(lambda: health.look().state == "on" and health.look().report.restarts == 1, 120)
        with ScriptedClient(health.look().settings.url, me.headers) as client:
            assert client.ask("Hello").text == "You said: Hello"
        assert [each["name"] for each in json.loads(mitmcodex("status", "--json").stdout)["conversations"]] == ["Hello"]
    assert (config.read_bytes(), managers.named("windows").is_installed()) == (before, False)
    assert health.look().state == "off"
    assert "ended with status 0" in (tmp_path / "100% state/logs/service.log").read_text(encoding="utf-8")


def test_the_login_entry_brings_the_service_back(backend, me, tmp_path, cleanup):
    import winreg

    options = [f"--set={name}={value}" for name, value in {**backend.options, "confdir": tmp_path / "conf"}.items()]
    cleanup.callback(mitmcodex, "off")
    assert mitmcodex("on", *options).returncode == 0
    for process in (psutil.Process(control.address().pid), psutil.Process(health.look().report.pid)):
        process.kill()  # as a power cut does
    eventually(lambda: not locks.is_keeper_alive())
    with winreg.OpenKey(winreg.HKEY_CURRENT_USER, r"Software\Microsoft\Windows\CurrentVersion\Run") as key:
        started = subprocess.Popen(winreg.QueryValueEx(key, managers.named("windows").name)[0])
    eventually(lambda: health.look().state == "on", 120)
    with ScriptedClient(health.look().settings.url, me.headers) as client:
        assert client.ask("Hello").text == "You said: Hello"
    assert (mitmcodex("off").returncode, started.wait(60)) == (0, 0)

"""A proxy in the system's settings, and variable names that ignore case. The system's facts are passed in."""

from functools import partial

import click
import pytest

from mitmcodex.channel.events import Ready
from mitmcodex.doctor import config
from mitmcodex.launch import other_programs
from mitmcodex.launch.codex import CodexCommand
from mitmcodex.launch.gateways import BaseUrls
from mitmcodex.launch.route import CodexRoute
from mitmcodex.launch.system import System
from mitmcodex.launch.variables import NetworkVariables
from mitmcodex.service import planning

OURS, THEIRS = "http://127.0.0.1:1", "http://127.0.0.1:9"
WINDOWS = System(ignores_case=True, has_proxy_settings=True)
COMPANY = System(True, True, {"http": THEIRS, "https": THEIRS}, "localhost;127.*; *.corp.test;10.1.*.*;<local>")
BYPASS = "localhost,127.0.0.0/8,corp.test,10.1.0.0/16"


def variables_for_another_program(route, tmp_path, is_replay):
    ready = Ready(False, False, is_replay, may_keep_text=True, ca_file=str(tmp_path / "ca.pem"))
    with other_programs.variables(OURS, ready, route, BaseUrls.of(route, is_codex=False)) as added:
        return {name: value for name, value in added.items() if name.upper().endswith("_PROXY")}


@pytest.mark.parametrize(
    ("system", "exempt"),
    [(COMPANY, f"{BYPASS},127.0.0.1"), (WINDOWS, "127.0.0.1"), (System(has_proxy_settings=True), "127.0.0.1")],
)
def test_codex_always_reaches_loopback_directly_and_keeps_the_bypass_list(system, exempt):
    assert CodexCommand(["codex"], [], system).through(1, None)[1] == {"NO_PROXY": exempt}


@pytest.mark.parametrize("name", ["codex.CMD", "codex.bat", "codex.exe"])
def test_codex_is_known_by_each_of_windows_endings(name):
    assert CodexCommand.find([name, "exec"]).arguments == ["exec"]


def test_on_does_not_count_on_the_shell_to_keep_the_desktop_app_from_the_system_proxy(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "CodexRoute", partial(CodexRoute, system=COMPANY))
    for name, value in {"CODEX_HOME": tmp_path, "MITMCODEX_HOME": tmp_path / "state", "NO_PROXY": "127.0.0.1"}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(click.ClickException, match=r"A system proxy is set.*\.env"):
        planning.plan(None, [], [], "none")
    (tmp_path / ".env").write_text("NO_PROXY=127.0.0.1", encoding="utf-8")
    assert planning.plan(None, [], [], "none").codex_home == str(tmp_path)


def test_a_no_proxy_that_wins_over_ours_is_refused_only_if_there_is_a_proxy():
    command = ["env", "NO_PROXY=corp.test", "codex"]
    CodexCommand(command, [], WINDOWS).refuse_bypass()
    with pytest.raises(click.ClickException, match="hand its login to the system's proxy"):
        CodexCommand(command, [], COMPANY).refuse_bypass()


@pytest.mark.parametrize(
    ("environment", "url", "proxy"),
    [
        ({}, "https://backend.test", THEIRS),
        ({}, "https://gateway.corp.test", None),
        ({}, "http://10.1.2.3", None),
        ({"HTTPS_PROXY": OURS}, "https://backend.test", OURS),
        ({"NO_PROXY": "backend.test"}, "https://backend.test", None),
        ({"NO_PROXY": "backend.test"}, "https://gateway.corp.test", THEIRS),
        ({"NO_PROXY": "backend.test"}, "http://localhost:4000", None),
    ],
)
def test_the_system_fills_in_for_each_variable_that_is_unset(environment, url, proxy):
    assert NetworkVariables(environment, COMPANY).proxy_for(url) == proxy


def test_doctor_names_the_system_proxy_that_would_get_the_login(tmp_path):
    (tmp_path / "config.toml").write_text(f'openai_base_url = "{OURS}/backend-api/codex"', encoding="utf-8")
    assert "Add 127.0.0.1 to NO_PROXY" in str(list(config.check(CodexRoute(tmp_path, {}, system=COMPANY))))


def test_another_program_keeps_the_system_proxy(tmp_path):
    added = variables_for_another_program(CodexRoute(tmp_path, {}, system=COMPANY), tmp_path, is_replay=False)
    assert added == {"HTTP_PROXY": THEIRS, "HTTPS_PROXY": THEIRS, "NO_PROXY": f"{BYPASS},127.0.0.1"}


@pytest.mark.parametrize(("system", "environment"), [(WINDOWS, {"HTTPS_PROXY": THEIRS}), (COMPANY, {})])
def test_a_replay_gets_our_proxy_under_every_spelling(tmp_path, system, environment):
    added = variables_for_another_program(CodexRoute(tmp_path, environment, system=system), tmp_path, is_replay=True)
    assert [value for name, value in added.items() if name.upper() == "HTTPS_PROXY"] == [OURS]


def test_a_lower_case_name_in_the_env_file_would_replace_ours(tmp_path):
    (tmp_path / ".env").write_text(f"https_proxy={THEIRS}", encoding="utf-8")
    with pytest.raises(click.ClickException, match="around the replay"):
        variables_for_another_program(CodexRoute(tmp_path, {}, system=WINDOWS), tmp_path, is_replay=True)

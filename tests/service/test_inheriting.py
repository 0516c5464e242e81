"""Which of the service's options hold for the commands beside it. No proxy starts here."""

import json

import pytest
from click.testing import CliRunner

from mitmcodex.cli.main import main
from mitmcodex.launch import set_options, supervising
from mitmcodex.service import ServiceError, config_lines, inheriting, planning, settings

GUARDS = "codex_plugins=leak-guard,/my.py"


@pytest.fixture
def turn_on(config):
    def store(*specs, variables=()):
        settings.save(known := planning.plan(None, specs, variables, "none"))
        config.write_text(config_lines.added("", known.port), encoding="utf-8")
        return known

    return store


@pytest.mark.parametrize(
    ("given", "own", "taken"),
    [
        ([GUARDS, "codex_history=off", "codex_accounts=a", "confdir=/c", "scripts=/a.py"], [], None),
        (["codex_upstream=http://127.0.0.1:9", "codex_keepalive=5", "codex_plugin_config=/p.toml"], [], None),
        (["codex_record=/r", "hardump=/h", "listen_port=9", "codex_client_token=t", "codex_replay=/c"], [], []),
        ([GUARDS], ["codex_plugins=otel"], ["codex_plugins=leak-guard", "codex_plugins=/my.py"]),
        ([GUARDS], ["codex_plugins=my.py, otel"], ["codex_plugins=leak-guard"]),
        (["codex_plugins=leak-guard"], ["codex_plugins="], None),
        ([GUARDS], ["codex_plugins"], []),
        (["scripts=/a.py", "codex_budget=$5"], ["scripts=a.py", "codex_budget=2M"], ["codex_budget=$5"]),
        (["codex_accounts=a", "codex_history=off"], ["codex_accounts=b", "codex_history=1g"], []),
        (["codex_accounts=a"], ["codex_pool=false"], []),
        (["codex_pool=false"], ["codex_accounts=a"], []),
    ],
)
def test_what_a_command_takes(turn_on, monkeypatch, given, own, taken):
    monkeypatch.chdir("/")
    found = inheriting.at(turn_on(*given).url, set_options.by_name(own), with_scripts=True)
    assert found.specs == (given if taken is None else taken)


def test_a_codex_that_goes_elsewhere_takes_nothing(turn_on, config):
    turn_on(GUARDS)
    config.write_text('openai_base_url = "http://127.0.0.1:9/v1"', encoding="utf-8")
    assert inheriting.for_codex({}).for_launcher == {}


def test_a_damaged_file_switches_no_guard_off(turn_on, config):
    known, pointed = turn_on(GUARDS), config.read_text(encoding="utf-8")
    config.write_text(pointed + "model = ", encoding="utf-8")
    assert inheriting.for_codex({}).specs == [GUARDS]
    config.write_text(pointed, encoding="utf-8")
    settings.path().write_text("{", encoding="utf-8")
    with pytest.raises(ServiceError, match="Cannot read"):
        inheriting.at(known.url, {})


def test_doctor_live_spends_only_the_accounts_of_the_service(turn_on, monkeypatch):
    def start(arguments, capture, log, variables):
        raise ServiceError(variables["MITMCODEX_OPTIONS"])

    turn_on(GUARDS, "codex_accounts=work")
    monkeypatch.setattr("mitmcodex.doctor.live.RunProxy", start)
    assert CliRunner().invoke(main, ["doctor", "--live"]).stderr == 'Error: ["codex_accounts=work"]\n'


def test_a_viewer_gets_the_options_and_variables_and_none_is_on_its_command_line(turn_on, monkeypatch):
    for name in ("JUDGE_KEY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    turn_on(opa := "codex_opa_url=http://me:secret@127.0.0.1:9/v1/data/x", "scripts=/a.py", variables=["JUDGE_KEY"])
    for name in ("JUDGE_KEY", "HTTPS_PROXY"):
        monkeypatch.delenv(name)
    started = []
    monkeypatch.setattr(supervising, "become", lambda *arguments: started.append(arguments))
    done = CliRunner().invoke(main, ["serve", "--ui=web"])
    ((command, variables),) = started
    assert (json.loads(variables["MITMCODEX_OPTIONS"]), "secret" in f"{command}{done.output}") == ([opa], False)
    assert ("JUDGE_KEY" in variables, "HTTPS_PROXY" in variables) == (True, False)

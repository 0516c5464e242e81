"""What `on` takes along, and what it refuses before it changes anything. No proxy starts here."""

import json
import shutil

import pytest
from click.testing import CliRunner

from mitmcodex.cli.main import main
from mitmcodex.doctor import config as doctor_config
from mitmcodex.launch.route import CodexRoute
from mitmcodex.service import ServiceError, beside, config_lines, planning, settings
from tests.support import ROOT

GATEWAY = "https://gateway.example/v1"


def plan(*specs, old=None, variables=(), unset=()):
    return planning.plan(old, specs, variables, "none", unset)


def test_paths_become_absolute_and_captures_append(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    specs = ["codex_plugins=leak-guard, my.py:Rule,pkg.py_rules:Rule", "codex_record=all.jsonl", "confdir=~/conf"]
    assert plan(*specs, "codex_replay", "codex_pool=false").options == [
        f"codex_plugins=leak-guard,{tmp_path}/my.py:Rule,pkg.py_rules:Rule",
        f"codex_record=+{tmp_path}/all.jsonl",
        f"confdir={tmp_path}/user/conf",
        "codex_replay",
        "codex_pool=false",
    ]


def test_only_the_variables_that_the_proxy_needs_are_stored(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plugins.toml").write_text('[opa]\ntoken_env = "OPA_KEY"\n', encoding="utf-8")
    config.with_name(".env").write_text("HTTPS_PROXY=http://127.0.0.1:9\nDB_PASSWORD=x\n", encoding="utf-8")
    shell = dict.fromkeys(["OTEL_SERVICE_NAME", "OPA_KEY", "MINE", "AWS_SECRET", "HTTPS_PROXY", "SSL_CERT_FILE"], "x")
    for name, value in shell.items():
        monkeypatch.setenv(name, value)
    first = plan("codex_plugin_config=plugins.toml", variables=["MINE"])
    assert {name: value for name, value in first.environment.items() if name in {*shell, "DB_PASSWORD"}} == {
        **dict.fromkeys(["OTEL_SERVICE_NAME", "OPA_KEY", "MINE"], "x"),
        "HTTPS_PROXY": "http://127.0.0.1:9",
        "SSL_CERT_FILE": str(tmp_path / "x"),
    }
    monkeypatch.delenv("OPA_KEY")
    assert plan(old=first) == first
    assert plan("codex_pool=false", old=first).environment == first.environment
    assert "OPA_KEY" not in plan(old=first, unset=["OPA_KEY"]).environment


def test_on_again_changes_only_the_options_that_it_names():
    old = plan("codex_plugins=leak-guard", "codex_accounts=a", "codex_accounts=b", "codex_drain=5")
    assert plan("codex_plugins=leak-guard", old=old) == old
    assert plan("codex_history=off", "codex_accounts=c", old=old, unset=["codex_drain"]).options == [
        "codex_plugins=leak-guard",
        "codex_accounts=c",
        "codex_history=off",
    ]
    assert plan("codex_pool=false", old=old).option_names == ["codex_plugins", "codex_drain", "codex_pool"]


@pytest.mark.parametrize(
    ("content", "arguments", "env", "says"),
    [
        (b'model_provider = "azure"', [], {}, "model_provider is 'azure'"),
        (b'profile = "a"\n[profiles.a]\nmodel_provider = "oss"', [], {}, "model_provider is 'oss'"),
        (b"model = ", [], {}, "is not valid TOML"),
        ("# hi".encode("utf-16"), [], {}, "Save it as UTF-8"),
        (b'openai_base_url = "https://me:secret@gateway.example"', [], {}, "has a user or a query"),
        (b"", [], {"HTTP_PROXY": "http://127.0.0.1:9"}, "Add 127.0.0.1 to NO_PROXY"),
        (b"", ["--set=listen_host=0.0.0.0"], {}, "sets listen_host itself"),
        (b"", ["--set=listen_port=http"], {}, "Give a port"),
        (b"", ["--env=KEY=secret"], {}, "and KEY is not one"),
        (b"", ["--unset=codex_pool"], {}, "no option or variable codex_pool"),
        (b"", ["--unset=KEY=secret"], {}, "with no value"),
        (b"# read-only", [], {}, "is read-only"),
        (b"# mine", ["--manager=systemd"], {}, "`systemctl --user restart` failed: The stand-in refuses."),
    ],
)
def test_a_refusal_leaves_nothing_behind(config, stand_ins, tmp_path, content, arguments, env, says):
    stand_ins.refuse("restart")
    config.write_bytes(content)
    config.chmod(0o444 if b"read-only" in content else 0o644)
    done = CliRunner().invoke(main, ["on", *arguments], env=env)
    assert (done.exit_code, says in done.stderr, "secret" in done.stderr) == (1, True, False), done.output
    assert (config.read_bytes(), settings.load(), list(tmp_path.rglob("*.service"))) == (content, None, [])


def test_profiles_that_go_around_the_proxy_are_named(config):
    config.write_text('[profiles.old]\nmodel_provider = "oss"\n[profiles.fine]\nmodel = "x"\n', encoding="utf-8")
    config.with_name("work.config.toml").write_text(f'openai_base_url = "{GATEWAY}"', encoding="utf-8")
    assert list(planning.bypassing_profiles(config.parent)) == ["old", "work"]


def test_the_config_alone_is_enough_to_find_the_gateway_and_to_turn_off(config):
    config.write_text(config_lines.added(before := f'openai_base_url = "{GATEWAY}"', 23456), encoding="utf-8")
    assert beside.gateways() == {
        "http://127.0.0.1:23456/backend-api/codex": GATEWAY,
        "http://127.0.0.1:23457/backend-api/codex": None,
    }
    assert plan().gateway == GATEWAY
    done = CliRunner().invoke(main, ["status", "--line"])
    assert (done.exit_code, done.stdout) == (1, "mitmcodex down: run `mitmcodex off`\n")
    assert CliRunner().invoke(main, ["off"]).exit_code == 0
    assert config.read_text(encoding="utf-8") == before
    assert CliRunner().invoke(main, ["off"]).stdout == "mitmcodex is off already.\n"
    assert CliRunner().invoke(main, ["status"]).stdout == "mitmcodex is off.\nRun `mitmcodex on`.\n"


def test_watch_prints_a_line_of_json_for_each_look_until_ctrl_c(config, monkeypatch):
    def meanwhile(seconds):
        if config.exists():
            raise KeyboardInterrupt
        config.write_text(config_lines.added("", 23456), encoding="utf-8")

    monkeypatch.setattr("mitmcodex.cli.status.time.sleep", meanwhile)
    done = CliRunner().invoke(main, ["status", "--watch", "--json"])
    assert (done.exit_code, [json.loads(line)["state"] for line in done.stdout.splitlines()]) == (1, ["off", "down"])


def test_a_manager_that_no_longer_answers_is_refused_before_the_proxy_is_stopped(stand_ins):
    old = planning.plan(None, [], [], "systemd")
    stand_ins.refuse("show-environment")
    with pytest.raises(ServiceError, match="systemd does not answer here"):
        planning.plan(old, ["codex_pool=false"], [], None)


def test_another_codex_home_is_refused(monkeypatch, tmp_path):
    old = plan()
    monkeypatch.setenv("CODEX_HOME", str(tmp_path / "other"))
    with pytest.raises(ServiceError, match="Run `mitmcodex off` first"):
        plan(old=old)


@pytest.mark.parametrize(("stored", "says"), [('{"version": 2}', "a newer mitmcodex"), ('{"vers', "Cannot read")])
def test_settings_that_cannot_be_read_are_named_and_off_still_works(stored, says):
    settings.path().parent.mkdir(parents=True)
    settings.path().write_text(stored, encoding="utf-8")
    for command in ("on", "status"):
        done = CliRunner().invoke(main, [command])
        assert (done.exit_code, says in done.output) == (1, True)
    assert (CliRunner().invoke(main, ["off"]).exit_code, settings.load()) == (0, None)


def test_settings_of_format_1_are_read_and_a_python_that_has_gone_is_named():
    settings.path().parent.mkdir(parents=True)
    shutil.copy(ROOT / "tests/release/frozen/service-format-1.json", settings.path())
    known = settings.load()
    assert (known.port, known.option("codex_plugins"), known.gateway) == (23456, "leak-guard", GATEWAY)
    says = "The service's Python, /workspace/home/old/bin/python, has gone."
    assert f"{says}\nRun `mitmcodex on`." in CliRunner().invoke(main, ["status"]).stdout
    done = CliRunner().invoke(main, ["doctor", "--codex-home", known.codex_home])
    assert (done.exit_code, f"service   {says} Run `mitmcodex on`." in done.stdout) == (1, True)


def test_doctor_names_a_python_that_has_lost_mitmcodex(config):
    settings.save(
        settings.Settings(port=9, python=shutil.which("false"), manager="none", codex_home=str(config.parent))
    )
    assert "can no longer import mitmcodex" in CliRunner().invoke(main, ["doctor"]).stdout
    assert settings.path().stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("key", "has_pool", "level", "says"),
    [
        ("openai_base_url", True, "problem", 'chatgpt_base_url = "http://localhost:9/backend-api/"'),
        ("openai_base_url", False, "warning", "chatgpt_base_url is not set"),
        ("chatgpt_base_url", False, "warning", "Set openai_base_url too"),
    ],
)
def test_doctor_sees_one_base_url_without_the_other(config, key, has_pool, level, says):
    config.write_text(f'{key} = "http://127.0.0.1:9/backend-api/codex"', encoding="utf-8")
    (note,) = doctor_config.check_both_urls(CodexRoute(), has_pool)
    assert (note.level, says in note.text) == (level, True)

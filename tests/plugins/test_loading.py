import re

import pytest

from mitmcodex.plugins import ToolCall, try_plugin
from mitmcodex.plugins.loading import PluginConfigError, load_chain
from tests.plugins.support import configured
from tests.support import EXAMPLES

WORDS = """
from pathlib import Path
from mitmcodex.plugins import Deny, Plugin

class BannedWords(Plugin):
    def __init__(self, words: list[str], limit=1, log: Path | None = None):
        self.words, self.log = words, log

    def on_request(self, turn):
        return Deny("é")
"""


def names(chain):
    return [slot.name for slot in chain.slots]


@pytest.mark.parametrize(
    ("listed", "toml", "message"),
    [
        (["leak_gaurd"], "", "there is no plugin leak_gaurd. Did you mean leak-guard?"),
        (["leak-guard", "leak-guard"], "", "two plugins are named leak-guard"),
        (["tool-prune"], "", "tool-prune needs the setting remove. Set it under [tool-prune]"),
        (["opa"], "", "Set codex_opa_url, or"),
        ([], "[cpex]\nconfig = 'x'\nroles = ['users']", "roles is wrong. Invalid enum value 'users'"),
        (["absent.py"], "", "cannot read absent.py: No such file"),
        (["absent:Thing"], "", "cannot import absent: ModuleNotFoundError"),
        (["mitmcodex.plugins.builtin.opa:Opaa"], "", "Did you mean Opa?"),
        ([], "[leak-gard]", "the table [leak-gard] names no plugin. Did you mean leak-guard?"),
        ([], "[leak-guard]\nacton = 'deny'", "leak-guard has no setting acton. Did you mean action?"),
        ([], "[leak-guard]\nmode = 'off'\nacton = 'deny'", "Did you mean action?"),
        ([], "[leak-guard]\n_pool_secrets = []", "has no setting _pool_secrets"),
        ([], "[leak-guard]\nmode = 'Observe'", "mode cannot be 'Observe'. Did you mean observe?"),
        ([], "[leak-guard]\naction = 'block'", "Use one of: redact, deny."),
        ([], "[leak-guard]\ntimeout = '5s'", "Expected float, got str. Write it without quotes or a unit."),
        ([], "[leak-guard]\ntimeout = 0", "timeout is wrong. Expected float > 0"),
        ([], "[leak-guard]\npatterns = {mine = '('}", "the pattern mine is not a regular expression"),
        ([], '[leak-guard]\npatterns = {mine = "\\d+"}', "in 'single quotes'"),
        ([], '[leak-guard]\npatterns = {mine = "\\bx"}', "holds a backspace"),
        ([], "[tool-prune]\nremove = 'clock'", 'Write a list: remove = ["..."].'),
        ([], "[inference-parser.prices.m]\ninput = 1\noutput = 2\ncahced = 1", "cahced. Did you mean cached?"),
        ([], "[inference-parser.prices.gpt-5.5]\ninput = 1\noutput = 2", "in quotes"),
        ([], "[inference-parser]\nfile = 'absent/x'", "cannot write to"),
        ([], "[opa]\nurl = 'http://127.0.0.1:9'", "Give a data URL"),
        ([], "[opa]\nurl = '127.0.0.1:9/v1/data/x'", "not an http:// or https:// URL"),
        ([], "[intent-judge]\nendpoint = 'http://127.0.0.1:9'\nmodel = 'm'\napi_key_env = 'NOT_SET'", "holds none"),
        ([], "mode = 'observe'", "mode is not in a plugin's table"),
        ([], "", "plugins.toml names no plugin. Add a table"),
        ([], "version = 2", "this mitmcodex reads version = 1"),
        ([], "leak-guard:\n  mode: off", "is not valid TOML"),
    ],
)
def test_a_mistake_gets_one_line_that_names_the_way_out(tmp_path, listed, toml, message):
    with pytest.raises(PluginConfigError) as caught:
        configured(tmp_path, toml, listed)
    assert message in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "has no plugin"),
        ("def (", "SyntaxError"),
        (WORDS.replace("on_request", "on_requets"), "Did you mean on_request?"),
        (WORDS + "    def onToolCall(self, turn, call): pass", "Did you mean on_tool_call?"),
        (WORDS + "    def on_start(self): pass", "on_start is not a hook"),
        (WORDS + "    need_history = True", "Did you mean needs_history?"),
        (WORDS + "    def on_tool_call(self, call): pass", "Write def on_tool_call(self, turn, call)."),
        (WORDS.replace("on_request", "request"), "has no hook"),
        (WORDS + "class Other(BannedWords): pass", "has 2 plugins"),
        (WORDS.replace("limit=1", "timeout=1"), "every plugin has the setting timeout"),
        (WORDS.replace("= words, log", "= words"), "cannot start: ValueError"),
        (WORDS + "    mode = 'enforced'", "Did you mean enforce?"),
    ],
)
def test_a_broken_plugin_file_stops_start_up(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source, encoding="utf-8")
    with pytest.raises(PluginConfigError) as caught:
        configured(tmp_path, "[mine]\nuse = 'mine.py'\nwords = []")
    assert message in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_plugin_gets_its_settings_however_the_files_were_saved(tmp_path, encoding):
    (tmp_path / "mine.py").write_text(WORDS, encoding=encoding, newline="\r\n")
    (tmp_path / "c.toml").write_text("[banned-words]\nwords = ['é']\nlog = 'x'\ntimeout = 1", encoding, newline="\r\n")
    (slot,) = load_chain([str(tmp_path / "mine.py")], tmp_path / "c.toml").slots
    assert (slot.plugin.words, slot.plugin.log, slot.timeout) == (["é"], tmp_path / "x", 1)


def test_listed_plugins_come_first_then_tables_then_opa(tmp_path):
    toml = "[context-trim]\n[tool-prune]\nmode = 'off'\n[leak-guard]\n[strict]\nuse = 'leak-guard'\naction = 'deny'"
    chain = configured(tmp_path, toml, ["leak-guard"], opa_url="http://127.0.0.1:9/v1/data/x")
    assert names(chain) == ["leak-guard", "context-trim", "strict", "opa"]


def test_a_replay_leaves_the_users_files_alone(tmp_path):
    assert names(configured(tmp_path, "[inference-parser]\nfile = 'log'\n[leak-guard]", replaying=True)) == [
        "leak-guard"
    ]
    assert not (tmp_path / "log").exists()


def test_the_example_config_and_plugin_work():
    chain = load_chain([], EXAMPLES / "plugins.toml")
    assert names(chain) == [
        "leak-guard",
        "tool-prune",
        "context-trim",
        "no-force-push",
        "no-github-edits",
        "inference-parser",
    ]
    plugin = chain.slots[3].plugin
    assert try_plugin(plugin, "Ship it.", calls=[ToolCall("exec", r'{"cmd": "cd x\ngit push -f"}')]).denial
    assert not try_plugin(plugin, "Ship it.", calls=[ToolCall("exec", '{"cmd": "git push origin fix-f"}')]).denial


def test_the_manuals_plugin_and_its_test_work(tmp_path):
    manual = (EXAMPLES.parent / "plugins.md").read_text(encoding="utf-8")
    plugin, its_test, _ = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    (tmp_path / "banned_words.py").write_text(plugin + its_test, encoding="utf-8")
    (slot,) = configured(tmp_path, "[banned-words]\nwords = ['x']", [str(tmp_path / "banned_words.py")]).slots
    assert try_plugin(slot.plugin, "x").denial

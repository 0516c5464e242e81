"""`mitmcodex resend`, on what the real mitmdump captured of real Codex."""

import json
import re
import shutil
import sys

import attrs
import pytest
from click.testing import CliRunner

from mitmcodex.accounts.account import Account
from mitmcodex.accounts.login import Login
from mitmcodex.accounts.store import Store, default_path
from mitmcodex.cli.main import main
from mitmcodex.mitm.files.flowfile import located
from mitmcodex.testing import Codex, FakeBackend, Proxy, Reply, find_codex
from tests.support import EXAMPLES, SCRIPT, mitmcodex, need

PREWARM, QUESTION, OUTPUT, DENIED = 1, 2, 3, 4
KEY = "ghp_" + "a1B2" * 9
LITE = "x-openai-internal-codex-responses-lite"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The backend, still running, and a folder with the session in each format."""
    need("Codex (openai-codex-cli-bin)", find_codex())
    folder = tmp_path_factory.mktemp("session")
    (folder / "guard.toml").write_text('[leak-guard]\naction = "deny"\n', encoding="utf-8")
    options = {"codex_record": folder / "session.jsonl", "codex_plugin_config": folder / "guard.toml"}
    with FakeBackend() as backend:
        thought = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]}
        script = 'text(await tools.exec_command({cmd: "echo hello"}));'
        call = {"type": "custom_tool_call", "name": "exec", "call_id": "call_1", "input": script}
        backend.script(Reply(items=[thought | {"encrypted_content": "sealed"}, call]), Reply(text="It greets."))
        proxy = Proxy(backend, options, arguments=["-w", folder / "session.mitm"], script=SCRIPT)
        with proxy, Codex(proxy.base_url, backend, backend.account("me")) as codex:
            assert codex.ask("What does it print?").answer == "It greets."
            assert codex.ask(f"Push with {KEY}").status == "failed"
            assert (codex.sockets, codex.retries) == (1, 0)
            codex.stop()
            shutil.copy(next(codex.home.glob("sessions/**/rollout-*")), folder / "rollout.jsonl")
        yield backend, folder, backend.turns
    assert backend.rejections == []


@attrs.define
class Shell:
    backend: FakeBackend
    folder: object
    first: list
    confdir: object

    def add_account(self, name, *, enabled=True, allow_paid=False, folders=(), **fields):
        login = Login(self.backend.account(name, **fields).auth_json())
        with Store(default_path()) as store:
            store.add(Account(name, login, enabled, allow_paid=allow_paid, folders=folders))

    def line(self, row, *arguments, file="session.jsonl"):
        options = [f"--set={name}={value}" for name, value in {**self.backend.options, "confdir": self.confdir}.items()]
        return list(map(str, ["resend", self.folder / file, row, *options, *arguments]))

    def resend(self, *arguments, status=0, **file):
        done = CliRunner().invoke(main, self.line(*arguments, **file), catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done

    def refused(self, *arguments, **file):
        before = len(self.backend.turns)
        done = self.resend(*arguments, status=2, **file)
        assert (len(self.backend.turns), done.stdout) == (before, "")
        return done.stderr


@pytest.fixture
def poolless(recorded, tmp_path):
    recorded[0].requests.clear()
    return Shell(*recorded, tmp_path)


@pytest.fixture
def shell(poolless):
    poolless.add_account("work")
    return poolless


@pytest.fixture
def editor(tmp_path, monkeypatch):
    """editor(EXPRESSION) sets an editor that saves those bytes, made from the form's `text`."""

    def use(expression):
        lines = ["import pathlib, sys", "path = pathlib.Path(sys.argv[1])", "text = path.read_text('utf-8')"]
        (tmp_path / "my editor.py").write_text("\n".join([*lines, f"path.write_bytes({expression})"]), "utf-8")
        monkeypatch.setenv("VISUAL", f'"{sys.executable}" "{tmp_path / "my editor.py"}"')
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    return use


def test_the_history_counts_a_resend_and_last_stays_what_was_asked_about(shell):
    (history := default_path().with_name("history")).mkdir()
    shutil.copy(shell.folder / "session.jsonl", first := history / "20200101-000000-00000001.jsonl")

    def turns():
        return sum(row["turns"] for row in json.loads(CliRunner().invoke(main, ["usage", "--json"]).stdout))

    before = turns()
    shell.resend(QUESTION, "--set=codex_history=off")
    assert list(history.glob("*.jsonl")) == [first]
    shell.resend(QUESTION, "--model=gpt-5.5", "--model=gpt-5.4")
    assert (turns(), located("last").steps[0].turn.path) == (before + 2, first)
    kept = b"".join(path.read_bytes() for path in history.glob("*.jsonl"))
    assert not any(secret.encode() in kept for account in shell.backend.accounts for secret in account.issued)


def test_the_answers_are_side_by_side_and_no_tool_is_run(shell, tmp_path):
    before = (shell.folder / "session.jsonl").read_bytes()
    shell.backend.script(Reply(text="A \x1b[2J[b]greeting."), Reply(command=f"touch {tmp_path / 'ran'}"))
    model = shell.first[1].body["model"]
    done = mitmcodex(*shell.line(OUTPUT, "--model", "gpt-5.5", "--model", model), env={"COLUMNS": "200"})
    assert (done.returncode, done.stderr) == (0, f"Asking gpt-5.5 ...\nAsking {model} ...\n")
    rows = [
        r"\$ echo hello \(exit 0\): hello",
        rf"{model}, effort \w+ +\| gpt-5.5, effort \w+ +\| {model}, ",
        r"([\d,]+ tokens in [^|]* out[^|]*[|\n] ?){3}",
        r"(completed after [\d.]+ s[ |]*){3}",
        r"It greets\. +\| A \\x1b\[2J\[b\]greeting\. +\| \$ touch\s",
    ]
    assert re.search(".*".join(rows), done.stdout, re.DOTALL), done.stdout
    assert not (tmp_path / "ran").exists()
    assert (shell.folder / "session.jsonl").read_bytes() == before


@pytest.mark.parametrize("file", ["session.jsonl", "session.mitm"])
def test_the_same_request_goes_out_with_the_pools_login(shell, file):
    first, again = json.loads(shell.resend(OUTPUT, "--json", file=file).stdout)
    [sent] = shell.backend.turns
    assert (sent.raw, sent.account) == (shell.first[1].raw, "work")
    assert [(turn["resent"], turn["turn"]) for turn in (first, again)] == [(False, 2), (True, 2)]
    assert again["output"] == sent.output


def test_headers_follow_the_model_and_the_effort(shell):
    assert LITE in shell.first[1].headers
    shell.resend(OUTPUT, "--model", "gpt-5.5", "--effort", "xhigh")
    shell.resend(OUTPUT, "--model", "gpt-6-sol")
    classic, lite = shell.backend.turns
    for sent, model in ((classic, "gpt-5.5"), (lite, "gpt-6-sol")):
        assert (sent.body["model"], sent.headers["x-codex-routing-hint"]) == (model, f"model={model}")
        assert shell.first[1].body["model"] not in json.dumps([sent.headers, sent.body["client_metadata"]])
    assert (LITE in classic.headers, "additional_tools" in classic.types) == (False, False)
    assert (LITE in lite.headers, "additional_tools" in lite.types) == (True, True)
    assert classic.body["reasoning"]["effort"] == "xhigh"
    assert "exec" in [tool["name"] for tool in classic.body["tools"]]


def test_a_rollout_can_be_asked_again(shell):
    assert "A rollout does not tell" in shell.resend(2, file="rollout.jsonl").stderr
    shell.resend(2, "--model=gpt-5.5", file="rollout.jsonl")
    same, classic = shell.backend.turns
    assert same.texts[-3:] == shell.first[1].texts[-3:]
    assert (LITE in same.headers, "additional_tools" in same.types) == (True, True)
    assert (LITE in classic.headers, "additional_tools" in classic.types) == (False, False)


def test_a_cassette_says_what_it_lacks_and_keeps_its_renumbered_reasoning_back(shell, tmp_path):
    CliRunner().invoke(main, ["scrub", str(shell.folder / "session.jsonl"), str(tmp_path / "cassette.jsonl")])
    assert "Hm." in (tmp_path / "cassette.jsonl").read_text(encoding="utf-8")
    assert "A cassette leaves them out" in shell.resend(2, file=tmp_path / "cassette.jsonl").stderr
    assert "reasoning" not in shell.backend.turns[0].types
    assert "names no model. Give one with --model" in shell.refused(1, file=EXAMPLES / "hello.jsonl")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_edit_changes_only_the_new_text(shell, editor, encoding):
    editor(f"text.replace('print?', 'print,\\ncafé?').replace('\\n', '\\r\\n').encode({encoding!r})")
    assert re.search(r"asked: What does it print\? +\| asked: What does", shell.resend(QUESTION, "--edit").stdout)
    [sent] = shell.backend.turns
    assert (sent.items[:-1], sent.texts[-1]) == (shell.first[0].items[:-1], "What does it print,\ncafé?")


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("b'Only my own words'", "is missing. Put it back"),
        ("text.replace('effort:', 'efort:').encode()", "'efort' is not a setting"),
        ("(text + 'café').encode('cp1252')", "not UTF-8"),
        ("sys.exit(1)", "Set EDITOR to another"),
    ],
)
def test_a_form_that_cannot_be_used_is_kept(shell, editor, tmp_path, saved, message):
    editor(saved)
    told = shell.refused(QUESTION, "--edit")
    [kept] = tmp_path.glob("mitmcodex-*.txt")
    assert message in told
    assert str(kept) in told


def test_plugins_judge_it_and_what_one_kept_back_stays_back(shell, editor):
    assert "leak-guard denied this request, and the capture lacks the text" in shell.refused(DENIED)
    guard = f"--set=codex_plugin_config={shell.folder / 'guard.toml'}"
    editor(f"text.replace('[REDACTED:github-token]', {KEY!r}).encode()")
    denied = shell.resend(DENIED, guard, "--edit", "--json", status=1).stdout
    assert (json.loads(denied)[1]["outcome"], KEY in denied) == ("denied", False)
    assert shell.backend.turns == []
    editor("text.replace('[REDACTED:github-token]', 'my key').encode()")
    shell.resend(DENIED, "--edit")
    assert shell.backend.turns[0].texts[-1] == "Push with my key"


def test_one_model_that_fails_leaves_the_others_answer(poolless):
    poolless.add_account("work", lacks_models=("gpt-x",))
    listed = json.loads(poolless.resend(OUTPUT, "--model=gpt-x", "--model=gpt-5.5", "--json", status=1).stdout)
    assert [turn["outcome"] for turn in listed] == ["completed", "failed", "completed"]


@pytest.mark.parametrize(
    ("account", "cause"),
    [
        (None, "the pool is empty"),
        ({"enabled": False}, "disabled"),
        ({"api_key": True}, "paid"),
        ({"used_percent": 100}, "spent until"),
    ],
)
def test_with_no_usable_account_nothing_is_sent(poolless, account, cause):
    if account:
        poolless.add_account("work", **account)
    told = poolless.refused(OUTPUT)
    assert cause in told
    assert "mitmcodex accounts login NAME" in told


def test_paid_use_is_announced(poolless):
    poolless.add_account("key", api_key=True, allow_paid=True)
    assert "Paid use starts on key" in poolless.resend(OUTPUT).stderr


def test_an_account_of_another_folder_is_refused_before_the_editor_opens(poolless, editor, tmp_path):
    poolless.add_account("work", folders=(str(tmp_path),))
    editor("text.encode()")
    assert re.search(r"work serves only in .*accounts set NAME --folder", poolless.refused(QUESTION, "--edit"))
    assert not list(tmp_path.glob("mitmcodex-*.txt"))


def test_an_edit_that_finds_no_quota_is_kept(poolless, editor, tmp_path):
    poolless.add_account("work", used_percent=100)
    editor("text.replace('print?', 'say?').encode()")
    told = poolless.refused(QUESTION, "--edit")
    [kept] = tmp_path.glob("mitmcodex-*.txt")
    assert str(kept) in told
    assert "What does it say?" in kept.read_text(encoding="utf-8")


def test_the_form_names_the_first_of_several_models(shell, editor):
    editor("text.replace('model: a', 'model: c').replace('print?', 'say?').encode()")
    shell.resend(QUESTION, "--edit", "--model=a", "--model=b")
    assert [(sent.body["model"], sent.texts[-1]) for sent in shell.backend.turns] == [
        (model, "What does it say?") for model in "cb"
    ]


def test_a_turn_of_another_upstream_goes_out_only_when_told(shell):
    with FakeBackend() as other:
        other.accounts += shell.backend.accounts
        elsewhere = attrs.evolve(shell, backend=other)
        assert f"this turn went to {shell.backend.url}" in elsewhere.refused(OUTPUT)
        elsewhere.resend(OUTPUT, "--any-upstream")
        assert (len(other.turns), shell.backend.requests) == (1, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([PREWARM], "is a prewarm"),
        ([99], "no #99"),
        ([OUTPUT, "--model="], "need a name"),
        ([OUTPUT, "--model=gpt-5.5", "--model=gpt 5"], "'gpt 5' is not the name of any model"),
        ([OUTPUT, "--set=codex_pool=false"], "codex_pool is false"),
        ([OUTPUT, "--set=codex_accounts=nobody"], "nobody"),
        ([OUTPUT, "--set=codex_plugins=nothing"], "nothing"),
        ([OUTPUT, "--set=codex_colour=red"], "codex_colour"),
    ],
)
def test_a_mistake_is_explained(shell, arguments, message):
    assert message in shell.refused(*arguments)

import json

import pytest

from mitmcodex.accounts.store import Store, default_path
from mitmcodex.testing import FakeAccount, Reply
from tests.support import mitmcodex


def listed():
    return {row["name"]: row for row in json.loads(mitmcodex("accounts", "list", "--json").stdout)}


def add(name, account, tmp_path, *more, **options):
    return mitmcodex("accounts", "add", name, "--from", account.write_auth(tmp_path / "auth.json"), *more, **options)


def login_of(name):
    with Store(default_path()) as store:
        return store.account(name).login


def test_an_empty_pool_lists_as_empty_and_creates_nothing():
    assert listed() == {}
    assert not default_path().parent.exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_auth_files_load_however_they_were_saved(tmp_path, encoding):
    document = FakeAccount("a").auth_json() | {"unknown": "kept é"}
    del document["auth_mode"]
    text = json.dumps(document, indent=2, ensure_ascii=False)
    (tmp_path / "auth.json").write_text(text, encoding=encoding, newline="\r\n")
    assert mitmcodex("accounts", "add", "a", "--from", tmp_path / "auth.json").returncode == 0
    assert login_of("a").document == document


def test_a_broken_file_is_named_and_the_store_is_untouched(tmp_path):
    add("a", FakeAccount("a"), tmp_path)
    before = default_path().read_bytes()
    path = tmp_path / "broken.json"
    for content in (
        None,
        b"",
        b'{"tokens": {"access_token": "hush',
        b"[]",
        b'{"tokens":{"access_token":"hush"}}',
        b"\xff\x00\xfe",
    ):
        if content is not None:
            path.write_bytes(content)
        done = mitmcodex("accounts", "add", "b", "--from", path)
        assert (done.returncode, str(path) in done.stderr, "hush" in done.stderr) == (1, True, False)
    assert default_path().read_bytes() == before


@pytest.mark.parametrize(("variable", "folder"), [("CODEX_HOME", "."), ("HOME", ".codex")])
def test_the_login_that_codex_uses_now_is_refused(tmp_path, variable, folder):
    account = FakeAccount("a")
    (home := tmp_path / "home" / folder).mkdir(parents=True)
    account.write_auth(home / "auth.json")
    env = {variable: str(tmp_path / "home")}
    done = add("a", account, tmp_path, env=env)
    assert (done.returncode, "mitmcodex accounts login a" in done.stderr, listed()) == (1, True, {})
    account.issue_tokens()
    assert add("a", account, tmp_path, env=env).returncode == 0


def test_an_account_is_a_user_in_a_workspace(tmp_path):
    mine = FakeAccount("ann", workspace="team")
    assert add("mine", mine, tmp_path).returncode == 0
    assert add("teammate", FakeAccount("bob", workspace="team"), tmp_path).returncode == 0
    assert add("home", FakeAccount("ann", workspace="home"), tmp_path).returncode == 0
    assert "already in the pool as 'mine'" in add("again", mine, tmp_path).stderr
    assert "another account" in add("mine", FakeAccount("cat"), tmp_path, "--replace").stderr
    mitmcodex("accounts", "set", "mine", "--priority", "3", "--ceiling", "80%")
    mine.issue_tokens()
    assert "--replace" in add("mine", mine, tmp_path).stderr
    assert add("mine", mine, tmp_path, "--replace").returncode == 0
    assert login_of("mine").refresh_token == mine.refresh_token
    assert [(row["priority"], row["ceiling"]) for row in listed().values()] == [(3, 80), (0, 100), (0, 100)]


def test_api_keys_come_from_stdin_or_a_variable_and_are_never_shown():
    runs = [
        mitmcodex("accounts", "add", "piped", "--api-key-stdin", stdin="sk-one\r\n".encode("utf-16")),
        mitmcodex("accounts", "add", "env", "--api-key-env", "KEY", "--allow-paid", env={"KEY": "sk-two"}),
        mitmcodex("accounts", "add", "slip", "--api-key-env", "sk-three"),
        mitmcodex("accounts", "add", "two", "--api-key-stdin", stdin="sk-a\nsk-b"),
        mitmcodex("accounts", "list"),
        mitmcodex("accounts", "list", "--json"),
    ]
    assert [done.returncode for done in runs] == [0, 0, 1, 1, 0, 0]
    assert not any("sk-" in done.stdout + done.stderr for done in runs)
    assert "mitmcodex accounts set piped --allow-paid" in runs[0].stdout
    assert (login_of("piped").api_key, listed()["env"]["state"]) == ("sk-one", "paying")
    assert mitmcodex("accounts", "add", "piped", "--api-key-stdin", "--replace", stdin="sk-new").returncode == 0
    assert login_of("piped").api_key == "sk-new"


def test_bad_arguments_name_the_way_out(tmp_path):
    add("a", FakeAccount("a"), tmp_path)
    for arguments, says in [
        (["remove", "b"], "The pool has: a"),
        (["set", "a"], "Give --priority"),
        (["set", "a", "--ceiling", "0.8"], "from 1 to 100"),
        (["add", "b"], "exactly one of"),
        (["add", "b\x1b", "--api-key-stdin"], "letters, digits"),
    ]:
        done = mitmcodex("accounts", *arguments)
        assert (done.returncode > 0, says in done.stderr) == (True, True)


def test_the_list_shows_plan_state_bars_and_resets_on_any_console(proxy, client, backend):
    proxy.add_account(backend.account("🎉", plan="plus", used_percent=30, resets_at=1_900_000_000))
    weekly = {"x-codex-secondary-used-percent": "100", "x-codex-secondary-window-minutes": "10080"}
    backend.script(Reply(headers=weekly))
    client.ask("hi")
    shown = mitmcodex("accounts", "list", env={"TZ": "UTC"}).stdout
    assert all(
        part in shown for part in ("plus", "spent", "5h ███░░░░░░░  30% resets 2030-03-17 17:46", "7d ██████████ 100%")
    )
    assert "5h ###.......  30%" in mitmcodex("accounts", "list", env={"PYTHONIOENCODING": "gbk"}).stdout


@pytest.fixture
def log_in(backend, tmp_path, real_codex):
    """Real Codex's device-code login, with the fake backend as its issuer."""
    codex = real_codex
    code = {"device_auth_id": "device", "user_code": "ABCD-1234", "interval": "0"}
    grant = {"authorization_code": "code", "code_challenge": "challenge", "code_verifier": "verifier"}
    backend.routes["/api/accounts/deviceauth/usercode"] = lambda request: Reply(body=code)
    backend.routes["/api/accounts/deviceauth/token"] = lambda request: Reply(body=grant)
    env = {"PATH": str(codex.parent), "NO_PROXY": "127.0.0.1", "HTTPS_PROXY": "http://127.0.0.1:9"}

    def run(name, account):
        reply = Reply(body=account.issue_tokens()) if account else Reply.error(400)
        backend.routes["/oauth/token"] = lambda request: reply
        return mitmcodex(
            "accounts", "login", name, "--device-auth", "--", "--experimental_issuer", backend.url, env=env
        )

    return run


def test_login_runs_codexs_own_in_a_private_home(log_in, backend, tmp_path):
    (tmp_path / "codex-home").mkdir()
    users_own = FakeAccount("me").write_auth(tmp_path / "codex-home" / "auth.json")
    before = users_own.read_bytes()
    account = backend.account("work")
    for _ in range(2):
        done = log_in("work", account)
        assert (done.returncode, "ABCD-1234" in done.stdout) == (0, True), done.stderr
        assert login_of("work").refresh_token == account.refresh_token
    assert users_own.read_bytes() == before
    assert "Nothing changed" in log_in("other", None).stderr
    assert list(default_path().parent.glob("login-*")) == []


def test_a_login_that_cannot_be_added_is_kept(log_in, backend):
    account = backend.account("work")
    log_in("work", account)
    kept = log_in("same-again", account).stderr.rpartition("--from ")[2].strip()
    assert mitmcodex("accounts", "add", "work", "--replace", "--from", kept).returncode == 0
    assert login_of("work").refresh_token == account.refresh_token

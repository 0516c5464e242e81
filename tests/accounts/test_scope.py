"""The user decides who pays: `--account` and `--folder`."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import httpx
import pytest

from mitmcodex.accounts.account import Account
from mitmcodex.accounts.login import Login
from mitmcodex.accounts.scope import Scope
from mitmcodex.accounts.store import Store, default_path
from mitmcodex.testing import FakeAccount, HandshakeRefused, ProxyError, ScriptedClient
from tests.accounts.support import call, command, kill, tries
from tests.support import mitmcodex, program

user = ScriptedClient.user
ASK_TWICE = """
import os
from mitmcodex.testing import ScriptedClient
with ScriptedClient(os.environ["OPENAI_BASE_URL"]) as client:
    print([(client.ask("hi").error or {}).get("type") for _ in range(3)])
"""


def working_in(folder):
    return user(f"<environment_context>\n<cwd>{folder}</cwd>\n</environment_context>")


def add(fake, **settings):
    with Store(default_path()) as store:
        store.add(Account(fake.name, Login(fake.auth_json()), **settings))


@pytest.fixture
def folders(tmp_path):
    made = [tmp_path / name for name in ("R&D é", "R&D é/client", "R&D é2")]
    for folder in made:
        folder.mkdir()
    return made


def test_run_is_held_to_the_named_accounts_and_sums_up(backend):
    add(backend.account("best"), priority=9)
    add(backend.account("a", turns_left=1), priority=1)
    add(backend.account("key", api_key=True, turns_left=1), allow_paid=True)
    add(backend.account("gone", revoked=True))
    options = [f"--set={name}={value}" for name, value in backend.options.items()]
    done = mitmcodex(
        "run", *options, *(f"--account={name}" for name in ("a", "key", "gone")), "--", sys.executable, "-c", ASK_TWICE
    )
    assert done.stdout.strip() == "[None, None, 'usage_limit_reached']"
    assert {request.account for request in backend.requests} - {"gone", None} == {"a", "key"}
    tokens = r"\d+ tokens in \(0 cached\), \d+ out"
    assert re.findall("Account .*", re.sub(tokens, "T", done.stderr)) == [
        "Account a: 1 turn, T; quota 5h 10% to 100%, 7d 0% to 0%.",
        "Account key: 1 turn (1 paid), T.",
    ]
    assert "Paid use starts on key: no included quota can serve. a is spent" in done.stderr
    assert "The login of gone is dead" in done.stderr
    done = mitmcodex("run", *options, "--account", "bset", "--", sys.executable, "-c", ASK_TWICE)
    assert (done.returncode, done.stdout) == (1, "")
    assert "There is no account 'bset'. The pool has: best, a, key" in done.stderr


def test_a_named_account_that_cannot_serve_falls_back_to_nothing(start_proxy, connect, backend, me):
    add(backend.account("a"), enabled=False)
    with pytest.raises(ProxyError, match="codex_accounts needs"):
        start_proxy(codex_accounts="a", codex_pool=False)
    proxy = start_proxy(codex_accounts="a")
    for says in ("accounts enable a", "a is not in the pool"):
        assert says in connect(proxy).ask("hi").error["message"]
        for route, body in {"wham/usage": None, "files": {}, "codex/alpha/search": {}, "codex/new": {}}.items():
            assert call(proxy, me, route, body).status_code in (400, 404)
        with httpx.Client(proxy=proxy.url, headers=me.headers) as elsewhere:
            sent = elsewhere.post("http://127.0.0.1:9/backend-api/codex/responses", json={"model": "m", "input": []})
        assert "own login is not used" in sent.text
        with pytest.raises(HandshakeRefused, match="own login is not used"):
            ScriptedClient(f"{proxy.base_url}/realtime", me.headers).connect()
        command("remove", "a", status=int("not in" in says))
    assert backend.requests == []


def test_real_codex_in_two_folders(enrol, proxy, backend, start_codex, folders):
    work, inside, outside = folders
    employers = enrol("work")
    enrol("personal", priority=1)
    command("set", "work", "--folder", work)
    at_work, at_home = start_codex(proxy, cwd=inside), start_codex(proxy, cwd=outside)
    at_work.ask("one")
    at_home.ask("two")
    at_work.compact()
    at_work.thread = at_work.call("thread/fork", threadId=at_work.thread, cwd=str(outside))["thread"]["id"]
    at_work.ask("a fork takes its history elsewhere")
    employers.used_percent = 100
    assert "usage limit" in at_work.ask("three").error
    assert [name for name, _ in tries(backend)] == ["work", "personal", "work", "work", "work"]
    assert (at_work.retries, at_home.retries) == (0, 0)


def test_what_belongs_to_a_conversation_follows_its_folder(enrol, proxy, start_proxy, connect, backend, me, folders):
    work, client_folder, outside = folders
    enrol("personal")
    for name, folder in {"work": work, "client": client_folder}.items():
        enrol(name, priority=1)
        command("set", name, "--folder", folder)
    (link := outside / "link").symlink_to(work)

    def served(items, proxy=proxy, **options):
        refused = connect(proxy, **options).post([*items, user("hi")]).error
        return refused["message"] if refused else backend.turns[-1].account

    assert served([]) == served([user(f"I typed <cwd>{work}</cwd>")]) == "personal"
    assert served([working_in(client_folder)]) == "client"
    assert served([working_in(link)], thread="W") == "work"
    assert served([], headers={"x-codex-turn-metadata": json.dumps({"workspaces": {str(work): {}}})}) == "work"
    assert "own login is not used" in call(proxy, me, "codex/realtime/calls", {}).text
    with pytest.raises(HandshakeRefused, match="own login is not used"):
        ScriptedClient(f"{proxy.base_url}/realtime", me.headers, thread="W").connect()
    assert "no account may serve" in served([working_in(work), working_in(client_folder)])
    kill(proxy)
    again = start_proxy()
    for key in ("forked_from_thread_id", "parent_thread_id"):
        assert served([], again, headers={"x-codex-turn-metadata": json.dumps({key: "W"})}) == "work"
    assert served([working_in(outside)], again, thread="W") == "work"
    call(again, me, "codex/alpha/search", {"id": "W"})
    assert backend.requests[-1].account == "work"
    command("disable", "work")
    assert "accounts enable work" in served([working_in(work)], again)


def test_explain_says_who_would_serve_and_why_not_the_others(folders):
    work, inside, outside = folders
    for name, priority in {"first": 1, "twin": 1, "second": 0, "work": 0}.items():
        add(FakeAccount(name), priority=priority)
    add(FakeAccount("key", api_key=True), priority=9, allow_paid=True)
    assert "is not a folder" in command("set", "work", "--folder", work / "typo", status=2)
    assert f"only in {work}" in command("set", "work", "--folder", work / "client" / "..")
    assert command("explain", "--folder", outside).splitlines() == [
        f"first would serve a new conversation in {outside}.",
        "  twin is ready, and was added later",
        "  second is ready, with a lower priority",
        f"  work serves only in {work}",
        "  key costs money, and included quota goes first",
    ]
    assert command("explain", "--folder", inside).startswith("work would serve")
    assert f"first is not bound to {work}" in command("explain", "--folder", inside, "--account", "first")
    command("set", "work", "--folder", outside)
    assert json.loads(command("list", "--json"))[3]["folders"] == [str(work), str(outside)]
    command("set", "work", "--no-folders")
    assert command("explain", "--folder", inside).startswith("first would serve")


def test_a_binding_holds_in_a_linked_worktree_and_after_a_move_behind_a_link(folders, tmp_path):
    work, inside, outside = folders
    add(FakeAccount("personal"))
    add(FakeAccount("work"), folders=(str(work),))
    git = [program("git"), "-C", inside, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for step in (["init"], ["commit", "--allow-empty", "--no-gpg-sign", "-m", "a"], ["worktree", "add", outside / "t"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    (outside / "t" / "src").mkdir()
    assert command("explain", "--folder", outside / "t" / "src").startswith("work would serve")
    assert command("explain", "--folder", outside).startswith("personal would serve")
    moved = work.rename(tmp_path / "bigger disk")
    assert f"only in {work} (missing)" in command("enable", "work")
    work.symlink_to(moved)
    assert command("explain", "--folder", moved / "client").startswith("work would serve")
    assert "it is empty" in command("set", "work", "--folder", "", status=2)
    assert f"No account is bound to {work} now" in command("remove", "work")


def test_a_folder_that_is_no_absolute_path_is_not_looked_for_below_the_proxys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bound = Account("work", Login.of_api_key("key"), folders=(str(tmp_path),))
    assert Scope(folders=frozenset({"elsewhere"})).admitted([bound]) == []


def test_before_a_folder_is_known_a_bound_account_is_shown_only_as_a_last_resort(enrol, proxy, backend, me, tmp_path):
    personal = enrol("personal")
    enrol("work", priority=1)
    command("set", "work", "--folder", tmp_path)
    for route in ("codex/models", "wham/usage"):
        call(proxy, me, route)
    assert [request.account for request in backend.requests] == ["personal"] * 2
    personal.used_percent = 100
    assert call(proxy, me, "wham/usage").json()["rate_limit"]["allowed"] is True


@pytest.mark.parametrize("route", ["files", "transcribe", "codex/images/edits"])
def test_content_that_names_no_session_goes_to_its_folders_account_or_nowhere(
    enrol, proxy, connect, backend, me, folders, route
):
    def sent_to(**headers):
        before = len(backend.requests)
        said = call(proxy, me, route, {}, headers).text
        reached = [request.account for request in backend.requests[before:] if route in request.path]
        return "refused" if "cannot tell which folder" in said and not reached else reached

    work, _, outside = folders
    enrol("personal")
    enrol("work")
    command("set", "work", "--folder", work)
    assert sent_to() == (["personal"] if "images" in route else "refused")
    connect(proxy, thread="W").create([working_in(work), user("hi")])
    assert sent_to() == ["work"]
    connect(proxy, thread="P").create([], generate=False)  # a Codex that has just opened, in a folder of its own
    assert sent_to() == "refused"
    connect(proxy, thread="P").create([working_in(outside), user("hi")])
    assert (sent_to(), sent_to(**{"session-id": "W"}), sent_to(**{"session-id": "P"})) == (
        "refused",
        ["work"],
        ["personal"],
    )
    assert "own login is not used" in call(proxy, me, "codex/realtime/calls", {}).text
    if route == "files":
        call(proxy, me, "files/file-work-0/uploaded", {})
        assert backend.requests[-1].account == "work"


@pytest.mark.parametrize("how", ["renamed", "renamed and replaced", "copied to another disk"])
def test_nothing_is_sent_from_a_bound_folder_that_has_moved(enrol, proxy, connect, backend, folders, tmp_path, how):
    def ask_in(folder):
        refused = connect(proxy).create([working_in(folder), user("hi")]).error
        return refused["message"] if refused else backend.turns[-1].account

    work, _, outside = folders
    enrol("personal")
    enrol("work")
    command("set", "work", "--folder", work)
    if "renamed" in how:
        moved = work.rename(tmp_path / "new name")
    else:
        moved = shutil.copytree(work, tmp_path / "disk" / work.name)
        shutil.rmtree(work)
    if "replaced" in how:
        work.mkdir()
    refusal = ask_in(moved / "client")
    assert (f"seems to have moved to {moved}" in refusal, backend.turns) == (True, [])
    proxy.wait_for("which is bound to work, seems to have moved")
    assert command("explain", "--folder", moved).startswith("No account would serve")
    assert ask_in(outside) == "personal"
    assert ("which is bound to work, is missing" in proxy.output) == ("replaced" not in how)
    command(*shlex.split(refusal.split("`")[1])[2:])
    assert ask_in(moved / "client") == "work"

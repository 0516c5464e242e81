"""Refresh tokens are single-use. The backend fixture fails any test in which one is used twice."""

import contextlib
import json
import random
import select
import shutil
import signal
import socket
import sqlite3

import pytest

from mitmcodex.accounts.store import Store
from mitmcodex.testing import Reply, ScriptedClient
from tests.accounts.support import command, kill, tries
from tests.support import announcer, eventually

user = ScriptedClient.user


def stored(proxy):
    with Store(proxy.home / "accounts.db") as store:
        return {account.name: account for account in store.accounts()}


def test_a_token_is_refreshed_before_expiry_and_on_401_and_saved_before_use(proxy, client, backend):
    proxy.add_account(account := backend.account("a", token_lifetime=60))
    on_disk = []
    backend.respond = lambda request: on_disk.append(stored(proxy)["a"].login.refresh_token) or Reply()
    client.ask("one")
    first = account.refresh_token
    account.expire()
    assert client.ask("two").error is None
    assert [turn.status for turn in backend.turns] == [200, 401, 200]
    assert (account.refreshes, on_disk) == (2, [first, account.refresh_token])
    assert sorted(path.name for path in proxy.home.glob("*.json")) == []


@pytest.mark.parametrize("known", [True, False], ids=["by its claim", "by a 401"])
def test_two_proxies_with_eight_sockets_on_an_expired_token_refresh_once(
    start_proxy, connect, backend, known, tmp_path
):
    proxies = [start_proxy(*arguments) for arguments in [announcer(tmp_path)] * 2]
    proxies[0].add_account(account := backend.account("a", token_lifetime=-1 if known else 86400))
    account.expire()
    refresh = backend.hold("/oauth/token")
    clients = [connect(proxy) for proxy in proxies * 4]
    for client in clients:
        client.start([user("hi")])
    eventually(lambda: [proxy.output.count("pool is next") for proxy in proxies] == [4, 4])
    eventually(lambda: refresh.paused.is_set() and len(backend.turns) == (0 if known else 8))
    refresh.resume.set()
    assert {client.finish().text for client in clients} == {"You said: hi"}
    assert account.refreshes == 1


@pytest.mark.parametrize("ending", ["the client leaves", "SIGINT", "SIGHUP"])
def test_a_refresh_outlives_its_turn(start_proxy, connect, backend, ending, tmp_path):
    proxy = start_proxy(*announcer(tmp_path), codex_drain=0)
    proxy.add_account(account := backend.account("a", token_lifetime=-1))
    refresh, client = backend.hold("/oauth/token"), connect(proxy)
    client.start([user("hi")])
    assert refresh.paused.wait(20)
    proxy.process.send_signal(getattr(signal, ending)) if "SIG" in ending else client.close()
    proxy.wait_for("exiting" if "SIG" in ending else "cancelled")
    if ending == "SIGHUP":  # the shell sends one too
        proxy.process.send_signal(signal.SIGHUP)
    refresh.resume.set()
    eventually(lambda: stored(proxy)["a"].login.refresh_token == account.refresh_token)


def test_a_dead_login_is_benched_with_the_command_that_mends_it(proxy, client, backend, tmp_path):
    proxy.add_account(a := backend.account("a", revoked=True), priority=1)
    proxy.add_account(key := backend.account("key", api_key=True), allow_paid=True)
    assert client.ask("hi").error is None
    key.revoked = True
    for refused in (client.ask("hi").last, {"status": (post := client.post([])).status, "error": post.error}):
        assert (refused["status"], refused["error"]["code"]) == (400, "invalid_prompt")
        assert "mitmcodex accounts login a" in refused["error"]["message"]
        assert "mitmcodex accounts add key" in refused["error"]["message"]
    assert [request.path for request in backend.requests].count("/oauth/token") == 1
    assert "mitmcodex accounts login a" in command("list")
    a.revoked = False
    a.issue_tokens()
    command("add", "a", "--from", a.write_auth(tmp_path / "auth.json"))
    assert client.ask("hi").error is None


def test_a_401_that_a_refresh_does_not_cure_never_reaches_codex(proxy, client, backend):
    proxy.add_account(backend.account("a"))
    backend.script(Reply.error(401), Reply.error(401))
    assert client.ask("hi").last["status"] == 400


def test_a_passing_failure_benches_nothing(proxy, connect, backend):
    backend.routes["/oauth/token"] = lambda request: Reply(status=503, body="<p>down")
    proxy.add_account(account := backend.account("a", token_lifetime=200))
    client = connect(proxy)
    assert client.ask("the old token still works").error is None
    account.expire()
    assert client.ask("hi").last["status"] == 503
    assert list(proxy.home.glob("*.json")) == []
    del backend.routes["/oauth/token"]
    assert client.ask("hi").error is None
    assert stored(proxy)["a"].dead is None


def test_any_coded_401_from_the_token_server_is_final(proxy, client, backend):
    backend.routes["/oauth/token"] = lambda request: Reply.error(401, code="invalid_refresh_token")
    proxy.add_account(backend.account("a", token_lifetime=-1))
    assert "(invalid_refresh_token): run `mitmcodex accounts login a`" in client.ask("hi").error["message"]


def test_a_session_or_account_that_has_ended_is_dead(enrol, client, backend):
    codes = ["app_session_terminated", "account_session_expired", "token_invalidated", "account_suspended"]
    by_token = {enrol(code, token_lifetime=-1).refresh_token: code for code in [*codes, "account_deleted"]}
    backend.routes["/oauth/token"] = lambda request: Reply.error(400, code=by_token[request.body["refresh_token"]])
    for _ in range(2):
        assert client.ask("hi").error["message"].count("needs a new login") == len(backend.requests) == 5


@pytest.mark.parametrize("known", [{"detail": {"code": "account_deleted"}}, {"error_code": "account_deleted"}])
def test_an_unknown_refusal_to_refresh_pays_nothing_and_a_known_one_is_read(enrol, client, backend, known):
    enrol("a", token_lifetime=-1)
    enrol("key", api_key=True, allow_paid=True)
    backend.routes["/oauth/token"] = lambda request: Reply.error(400, code="never_seen_before")
    assert ("answered 400" in client.ask("hi").error["message"], backend.turns) == (True, [])
    backend.routes["/oauth/token"] = lambda request: Reply(status=400, body=known)
    assert (client.ask("hi").error, tries(backend)) == (None, [("key", 200)])
    assert "a needs a new login (account_deleted)" in command("list")


def test_a_token_servers_fault_costs_money_only_while_it_lasts(enrol, proxy, start_proxy, connect, backend):
    a = enrol("a")
    enrol("key", api_key=True, allow_paid=True)
    client = connect(proxy, thread="mine")
    client.ask("hi")
    a.expire()
    backend.routes["/oauth/token"] = lambda request: backend.routes.clear() or Reply(status=503)
    client.ask("one 503 is ridden out")
    a.expire()
    backend.routes["/oauth/token"] = lambda request: Reply(status=503)
    client.ask("a lasting one is not")
    kill(proxy)
    backend.routes.clear()
    connect(start_proxy(), thread="mine").ask("back")
    assert [name for name, status in tries(backend) if status == 200] == ["a", "a", "key", "a"]


def test_a_token_server_that_cannot_be_reached_is_waited_for(start_proxy, connect, backend):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
    url = f"http://127.0.0.1:{port}/oauth/token"
    impatient, patient = (start_proxy(codex_token_url=url, codex_reconnect=wait) for wait in (1, 60))
    patient.add_account(backend.account("a", token_lifetime=-1))
    patient.add_account(backend.account("key", api_key=True), allow_paid=True)
    (client := connect(patient)).start([user("hi")])
    assert connect(impatient).ask("hi").error["code"] == "upstream_unreachable"
    patient.wait_for("Could not refresh a")
    with socket.create_server(("127.0.0.1", port)) as server:
        assert select.select([server], [], [], 20)[0], patient.output
        connection = server.accept()[0]
    with connection:
        body = json.dumps(backend.accounts[-2].issue_tokens()).encode()
        connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
        assert (client.finish().error, tries(backend)) == (None, [("a", 200)])


def test_a_store_that_is_lost_never_passes_for_an_empty_pool(enrol, proxy, start_proxy, client, backend):
    enrol("a")
    client.ask("hi")
    shutil.rmtree(proxy.home)
    assert "has vanished" in client.ask("hi").error["message"]
    proxy.home.mkdir()
    (proxy.home / "accounts.db").touch()
    assert "is empty" in command("list", status=1)
    assert "is empty" in client.ask("hi").error["message"]
    start_proxy().wait_for("is empty")
    enrol("b")
    client.ask("hi")
    command("remove", "b")
    client.ask("hi")
    assert [name for name, _ in tries(backend)] == ["a", "b", "me"]
    proxy.wait_for("Codex's own login pays")


def test_remove_leaves_no_token_on_disk_while_a_proxy_runs(proxy, client, backend):
    proxy.add_account(account := backend.account("a", token_lifetime=-1))
    client.ask("hi")
    command("remove", "a")
    on_disk = b"".join(path.read_bytes() for path in proxy.home.iterdir())
    assert not any(secret.encode() in on_disk for secret in account.issued)


def test_a_locked_store_loses_no_login_and_holds_up_no_turn(start_proxy, connect, backend):
    proxy = start_proxy()
    proxy.add_account(account := backend.account("a", token_lifetime=-1))
    with contextlib.closing(sqlite3.connect(proxy.home / "accounts.db", isolation_level=None)) as hog:
        hog.execute("BEGIN IMMEDIATE")
        client = connect(proxy)
        assert client.ask("one").error is None
        account.expire()
        assert client.ask("two").error is None
        assert {path.stat().st_mode & 0o777 for path in proxy.home.iterdir()} == {0o600}
        kill(proxy)
    assert connect(start_proxy()).ask("three").error is None
    assert (account.refreshes, stored(proxy)["a"].login.refresh_token) == (2, account.refresh_token)


def test_a_full_disk_spends_no_refresh_token(start_proxy, connect, backend):
    resource = pytest.importorskip("resource")
    if not hasattr(resource, "prlimit"):
        pytest.skip("prlimit is Linux's")
    client = connect(proxy := start_proxy())  # its own, with a short log
    proxy.add_account(account := backend.account("a"))
    client.ask("one")
    resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (8192, -1))  # room for the log alone
    account.used_percent = 50
    assert client.ask("two").error is None
    account.expire()
    refused = client.ask("three")
    assert (refused.last["status"], "nowhere to save" in refused.error["message"], account.refreshes) == (503, True, 0)
    resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
    assert client.ask("four").error is None


def test_a_damaged_store_fails_the_turn_rather_than_passing_for_empty(proxy, client, backend):
    proxy.home.mkdir()
    (proxy.home / "accounts.db").write_bytes(b"not a database" * 100)
    assert "accounts.db is not a readable account store" in client.ask("hi").error["message"]
    assert backend.requests == []


@pytest.mark.parametrize("seed", range(6))
def test_after_kill_9_at_a_seeded_point_the_store_has_every_token_that_was_used(proxy, client, backend, seed):
    chance = random.Random(seed)
    last_turn, stops = chance.randrange(2, 12), []

    def respond(request):
        account.expire()  # a refresh in every turn
        if sum(turn.status == 200 for turn in backend.turns) < last_turn or stops:
            return Reply()
        stops.append(backend.hold("/oauth/token") if seed % 2 else Reply(pause_after=chance.randrange(6)))
        return Reply() if seed % 2 else stops[0]

    proxy.add_account(account := backend.account("a"))
    backend.respond = respond
    for _ in range(last_turn + 1):
        client.start([user("hi")], previous_response_id=None)
    eventually(lambda: stops and stops[0].paused.is_set())
    kill(proxy)
    assert account.refreshes == last_turn - 1 + seed % 2
    assert stored(proxy)["a"].login.bearer == backend.turns[-1].headers["authorization"].split()[1]
    assert json.loads(command("list", "--json"))[0]["state"] == "ready"

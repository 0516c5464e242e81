"""`doctor --live`, against the fake backend."""

import json

import pytest

from mitmcodex.accounts.account import Account
from mitmcodex.accounts.login import Login
from mitmcodex.accounts.store import Store, default_path
from mitmcodex.doctor import live
from mitmcodex.doctor.live import TransportTrial
from mitmcodex.testing import Reply
from tests.support import mitmcodex


@pytest.fixture
def doctor(backend, tmp_path):
    options = {**backend.options, "confdir": tmp_path / "conf"}
    return lambda *more: mitmcodex("doctor", "--live", *(f"--set={k}={v}" for k, v in options.items()), *more)


@pytest.fixture
def pool(backend):
    with Store(default_path()) as store:
        for name in ("alice", "bob"):
            store.add(Account(name, Login(backend.account(name).auth_json())))


def test_it_talks_over_each_transport_and_leaves_the_users_files(doctor, backend, pool, tmp_path):
    backend.websockets = True
    backend.routes["/backend-api/codex/models"] = lambda _: Reply(body={"models": [{"slug": "newer"}]})
    backend.respond = lambda seen: Reply(text="OK", interval=0.02)
    (kept := tmp_path / "kept").write_bytes(b"the user's")
    (tmp_path / "conf").mkdir()
    settings = {**dict.fromkeys(("save_stream_file", "hardump", "codex_record"), str(kept)), "codex_client_token": "t"}
    (tmp_path / "conf" / "config.yaml").write_text(json.dumps(settings), encoding="utf-8")
    done = doctor("--account", "bob", "--json")
    assert (done.returncode, done.stderr, kept.read_bytes()) == (0, live.NOTICE + "\n", b"the user's")
    assert [turn.transport for turn in backend.turns] == ["https"] * 3 + ["socket"] * 3 + ["https"] * 3
    assert {(turn.account, turn.body["model"]) for turn in backend.turns} == {("bob", "newer")}
    assert [turn.texts.count("OK") for turn in backend.turns] == [0, 1, 2] * 3
    assert len({turn.texts[0] for turn in backend.turns}) == 3
    report = json.loads(done.stdout)
    assert [trial["transport"] for trial in report["live"]] == ["bridge", "relay", "decline"]
    for trial in report["live"]:
        assert 2 * 1024 < trial["cached_tokens"] < trial["input_tokens"] < 2 * 2000
        assert min(trial["first_output"]) >= 0.04  # `response.created` is no output
    assert report["choice"] in live.TRANSPORTS


def test_it_says_what_fails_and_nothing_private(doctor, backend, pool, tmp_path):
    backend.script(*[Reply.error(400, "alice@example.com of org-1 may not.")] * 2)  # once for each account
    done = doctor("--model", "m")
    notice, bridge, relay, decline, choice = done.stdout.splitlines()
    assert (done.returncode, notice) == (1, live.NOTICE)
    assert bridge == "problem  bridge    It fails: HTTP 400, in turn 1."
    assert relay.startswith("warning  relay     It fails: the backend took no WebSocket")
    assert decline.startswith("ok       decline   It works. First output after")
    assert "codex_websockets=decline" in choice
    assert not [word for word in ("alice", "bob", "org-1", str(tmp_path)) if word in done.stdout + done.stderr]


def test_an_account_that_is_bound_serves_from_its_folder(doctor, backend, tmp_path, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    with Store(default_path()) as store:
        store.add(Account("work", Login(backend.account("work").auth_json()), folders=(str(folder),)))
    assert "bridge    It fails: no account can serve here" in doctor().stdout
    monkeypatch.chdir(folder)
    assert "bridge    It works" in doctor().stdout


def test_it_spends_nothing_without_a_pool_or_without_the_flag(doctor, backend):
    done = doctor()
    assert (done.returncode, backend.requests) == (1, [])
    assert "needs an account in the pool" in done.stderr
    assert "are for --live" in mitmcodex("doctor", "--model", "m").stderr


@pytest.mark.parametrize(
    ("relay", "chosen"),
    [
        (TransportTrial("relay", None, [0, 1.9, 1.9], 100, 90), "bridge"),
        (TransportTrial("relay", None, [9, 1.0, 1.0], 100, 90), "relay"),
        (TransportTrial("relay", None, [0, 1.0, 1.0], 100, 0), "bridge"),
        (TransportTrial("relay", None, [0, 3.0, 3.0], 100, 100), "relay"),
        (TransportTrial("relay", "no"), "bridge"),
    ],
)
def test_the_default_stays_unless_another_is_clearly_better(relay, chosen):
    assert live.choice([TransportTrial("bridge", None, [2, 2, 2], 100, 70), relay]).transport == chosen

"""What the release 28db6bd stored opens whole. Its own code wrote the samples, against the fake backend."""

import contextlib
import json
import shutil
import sqlite3

import pytest

from mitmcodex.accounts.login import digest
from mitmcodex.accounts.store import Store, default_path
from mitmcodex.captures.history import history_folder
from mitmcodex.cli.inspecting.show import named_turn, turn_json
from tests.support import ROOT, mitmcodex

FROZEN = ROOT / "tests/release/frozen"
SHOWN = json.loads((FROZEN / "28db6bd-shown.json").read_bytes())
"""What that release's `show --json` printed for each turn of each capture."""
WORDING = ("news", "last_item")


def sample(name):
    return FROZEN / f"28db6bd-{name}"


def limited_to(old, new):
    """`new` without the keys that `old` lacks, since a later release may add some."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: limited_to(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(limited_to, old, new))
    return new


@pytest.mark.parametrize("name", SHOWN)
def test_each_turn_of_a_capture_reads_as_it_did(name):
    before = [{key: value for key, value in turn.items() if key not in WORDING} for turn in SHOWN[name]]
    now = [turn_json(turn["n"], named_turn(sample(name), turn["n"])) for turn in before]
    assert len(before) >= 5
    assert limited_to(before, json.loads(json.dumps(now))) == before


def test_the_history_is_listed_and_shown():
    [kept] = FROZEN.glob("28db6bd-history-*")
    history_folder().mkdir(parents=True)
    shutil.copy(kept, history_folder() / kept.name.removeprefix("28db6bd-history-"))
    listed = json.loads(mitmcodex("sessions", "--json").stdout)
    assert [row["first_prompt"] for row in listed] == ["Run echo hello", "Over HTTPS"]
    for name in (kept.stem[-8:], listed[0]["id"]):
        assert mitmcodex("show", name, 3).stdout.startswith("== #3, turn 2 ")


def test_the_cassette_answers_its_conversation(start_proxy, connect, backend):
    client = connect(start_proxy(codex_replay=sample("cassette.jsonl")))
    call = client.ask("Run echo hello").items[-1]
    assert client.create([client.tool_output(call, "hello\n")]).text == "It printed: hello"
    assert client.ask("Thanks, café ☕").text == "You said: Thanks, café ☕"
    assert backend.requests == []


def test_the_baseline_holds_with_the_plugin_config_and_not_without():
    done = mitmcodex("replay", sample("flows.mitm"), "--set", f"codex_plugin_config={sample('plugins.toml')}")
    assert (done.returncode, "5 turns replayed against the baseline, no findings" in done.stdout) == (0, True), done
    assert mitmcodex("replay", sample("flows.mitm")).returncode == 1


def test_the_plugin_config_loads_whole(start_proxy, connect, backend):
    proxy = start_proxy(codex_plugin_config=sample("plugins.toml"))
    proxy.wait_for(r"leak-guard \(enforce\), tool-prune \(enforce\), short-outputs \(observe\), inference-parser ")
    connect(proxy).ask(f"acme_{'0' * 32} acme_{'f' * 32}", tools=[{"type": "web_search"}])
    assert backend.turns[0].texts == [f"[REDACTED:acme-token] acme_{'f' * 32}"]
    assert "tools" not in backend.turns[0].body


def test_the_account_store_opens_whole():
    default_path().parent.mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(default_path())) as database:
        database.executescript(sample("accounts.sql").read_text(encoding="utf-8"))
        logins = {name: json.loads(login) for name, login in database.execute("SELECT name, login FROM accounts")}
        [then] = database.execute("SELECT min(used_at) FROM pins").fetchone()
    with Store(default_path()) as store:
        accounts = {account.name: account for account in store.accounts()}
        pin = store.pin(digest(SHOWN["recording.jsonl"][0]["thread"]), then)
    assert {name: account.login.document for name, account in accounts.items()} == logins
    assert {name: (a.enabled, a.priority, a.ceiling, a.allow_paid, a.folders) for name, a in accounts.items()} == {
        "personal": (True, 1, 100, False, ()),
        "work": (True, 0, 80, False, ()),
        "key": (False, -1, 100, True, ("/srv/work",)),
    }
    assert [window.used_percent for window in accounts["work"].windows(then)] == [37, 0]
    assert accounts["personal"].cooldown(then).reason == "usage limit"
    assert (pin.account, pin.moved) == ("work", True)

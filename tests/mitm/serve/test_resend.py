"""A replay in a running proxy is a what-if: it leaves the live thread as it was."""

import re

import pytest

from mitmcodex.accounts.store import Store
from mitmcodex.testing import FakeBackend, Reply, ScriptedClient
from tests.support import eventually
from tests.support.screens import Web

DENIES = """
from mitmcodex.plugins import Deny, Plugin

class NoSecrets(Plugin):
    def on_request(self, turn):
        return Deny("no") if any("secret" in item.text for item in turn.items) else None
"""


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    (folder / "no_secrets.py").write_text(DENIES, encoding="utf-8")
    with FakeBackend() as backend, Web(backend, folder, codex_plugins=folder / "no_secrets.py") as running:
        running.backend = backend
        running.add_account(backend.account("home"), priority=1)
        running.add_account(backend.account("other"))
        yield running
    assert backend.rejections == []


@pytest.fixture
def client(web, cleanup, request):
    return cleanup.enter_context(ScriptedClient(web.base_url, thread=request.node.name))


def start_replay(web, flow, model=None):
    if model:
        web.api.post("/commands/codex.set", json={"arguments": [f"@{flow['id']}", "model", model]})
    web.api.post(f"/flows/{flow['id']}/replay").raise_for_status()


def ended(web):
    return eventually(lambda: "running" not in (last := web.turns()[-1])["comment"] and last)


def replay(web, flow, model=None):
    start_replay(web, flow, model)
    return ended(web)


def pin_used_last(web):
    with Store(web.folder / "home" / "accounts.db") as store:
        return store.pin(None, 0)


@pytest.mark.parametrize(
    ("model", "refusal"),
    [
        ("gpt-a", Reply.error(403, "Not for you.")),
        ("gpt-b", Reply.error(429, "Upgrade.", type="usage_not_included")),
        ("gpt-c", Reply.error(404, code="model_not_found")),
    ],
)
def test_a_resend_that_fails_over_moves_no_thread(web, client, model, refusal):
    client.ask("One")
    before = pin_used_last(web)
    web.backend.script(refusal)
    assert "account home -> other" in replay(web, ended(web), model)["comment"]
    assert pin_used_last(web) == before
    table = web.api.post("/commands/codex.turns", json={"arguments": [f"@{ended(web)['id']}"]}).json()["value"]
    assert "gpt-5.5, account home" in table[1]
    client.ask("Two")
    assert web.backend.turns[-1].account == "home"


def test_resends_that_break_do_not_count_against_the_threads_account(web, client):
    client.ask("One")
    first = ended(web)
    for _ in range(3):
        web.backend.script(Reply(cut_after=4))
        assert "resent, failed" in replay(web, first)["comment"]
    client.ask("Two")
    assert web.backend.turns[-1].account == "home"


def test_a_resend_does_not_change_how_far_back_a_denial_says_to_go(web, client):
    client.ask("One")
    first = ended(web)
    web.backend.script(Reply.error(400))
    history = [client.user("Unanswered")]
    client.create(history, previous_response_id=None)
    replay(web, first)
    denied = client.create([*history, client.user("A secret")], previous_response_id=None)
    assert "go back to before it" in denied.error["message"]


def test_what_a_plugin_kept_back_is_not_replayed_without_it(web, client, cleanup):
    client.ask("A secret")
    flow, sent_before = ended(web), len(web.backend.turns)
    web.api.put("/options", json={"codex_plugins": []}).raise_for_status()
    cleanup.callback(web.api.put, "/options", json={"codex_plugins": [str(web.folder / "no_secrets.py")]})
    for _ in range(2):
        flow = replay(web, flow)
        assert "no-secrets denied this request, and is not loaded now" in flow["comment"]
    assert len(web.backend.turns) == sent_before
    web.api.post("/commands/codex.set", json={"arguments": [f"@{flow['id']}", "text", "Harmless"]})
    assert replay(web, flow)["comment"].endswith("completed")
    assert web.backend.turns[-1].texts == ["Harmless"]


def test_a_resend_can_be_killed(web, client, cleanup):
    client.ask("One")
    web.backend.script(slow := Reply(pause_after=3))
    cleanup.callback(slow.resume.set)
    start_replay(web, ended(web))
    assert slow.paused.wait(20)
    web.api.post(f"/flows/{web.turns()[-1]['id']}/kill")
    assert re.search("resent, failed .* killed", ended(web)["comment"])


def test_a_resend_is_compared_with_its_own_original_where_numbers_repeat(web, cleanup):
    originals = []
    for text in ("Cats", "Dogs"):
        nameless = cleanup.enter_context(ScriptedClient(web.base_url))
        nameless.thread, nameless.headers = "", {}
        nameless.ask(text)
        originals.append(ended(web))
        assert re.search(r"\| turn 1 .* thread - ", originals[-1]["comment"])
    for again, text in zip([replay(web, flow) for flow in originals], ("Cats", "Dogs"), strict=True):
        assert re.findall(r"You said: (\w+)", web.view(again, "request", "codex-compare")["text"]) == [text] * 2

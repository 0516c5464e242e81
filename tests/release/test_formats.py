"""What users stored with a release still opens. frozen/ has a sample of every format, and none is ever rewritten.

The store's sample is read field by field with the other tests of the store.
"""

import hashlib
import re
import shutil
from pathlib import Path

import pytest

from mitmcodex.accounts import store
from mitmcodex.captures import history_cap, metadata
from mitmcodex.captures.guard_notes import without_guarded_text
from mitmcodex.captures.recording import lines
from mitmcodex.conversation.redaction import WITHHELD
from mitmcodex.mitm.files import flowfile
from mitmcodex.playback import settings as matching
from mitmcodex.playback.matching import Matcher
from mitmcodex.plugins import settings
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route
from mitmcodex.replay import baseline
from mitmcodex.service import settings as service_settings
from tests.support import mitmcodex

FROZEN = Path(__file__).with_name("frozen")


@pytest.mark.parametrize(
    ("sample", "newest"),
    [
        ("format-{}.mitm", metadata.VERSION),
        ("format-{}.mitm.baseline.json", baseline.VERSION),
        ("plugins-format-{}.toml", settings.VERSION),
        ("recording-format-{}.jsonl", lines.VERSION),
        ("cassette-matching-format-{}.jsonl", matching.VERSION),
        ("cap-format-{}.json", history_cap.VERSION),
        ("service-format-{}.json", service_settings.VERSION),
        ("store-format-{}.sql", store.VERSION),
    ],
)
def test_every_format_has_a_sample(sample, newest):
    assert [version for version in range(1, newest + 1) if not (FROZEN / sample.format(version)).exists()] == []


def test_a_cassette_with_matching_settings_of_format_1_opens():
    path = FROZEN / "cassette-matching-format-1.jsonl"
    (turn,) = flowfile.read(path)
    assert matching.stored_in(path) == Matcher(True, (re.compile(r"build \d+"),), "text")
    assert (turn.meta.usage, turn.reply.response["usage"]["total_tokens"]) == (None, 24000)


def test_a_capture_and_its_baseline_of_format_1_replay(tmp_path):
    capture = FROZEN / "format-1.mitm"
    (tmp_path / "alone.mitm").write_bytes(capture.read_bytes())
    done = mitmcodex("replay", capture, tmp_path / "alone.mitm")
    assert done.returncode == 0, done.stdout
    assert re.findall(r"2 turns replayed against the (\w+)", done.stdout) == ["baseline", "capture"]
    assert {turn.meta.version for turn in flowfile.read(capture)} == {1}


def test_a_recording_of_format_1_gives_the_bytes_that_went_into_it():
    turns = list(flowfile.read(FROZEN / "recording-format-1.jsonl"))
    digest = hashlib.sha256(b"".join(turn.body + turn.frame + turn.response_body for turn in turns))
    assert digest.hexdigest() == "5f5488763c87e814f736be8a90d589bd3811e941e6f7ab2aea2384f889cfb216"
    assert [(turn.meta.outcome, turn.meta.account) for turn in turns[1:3]] == [
        ("completed", "work"),
        ("interrupted", "work"),
    ]


def test_a_cap_of_format_1_is_read(tmp_path):
    shutil.copy(FROZEN / "cap-format-1.json", tmp_path / "cap.json")
    assert history_cap.stored(tmp_path) == 10 * 2**30


def test_guard_notes_of_format_1_still_keep_their_text_out():
    [notes] = FROZEN.glob("guarded-v1-*")
    (folder := store.default_path().with_name("guarded-v1")).mkdir(parents=True)
    shutil.copy(notes, folder / notes.name.removeprefix("guarded-v1-"))
    request = Request.parse(Route(), {}, b'{"input": [{"role": "user", "content": "Log in with hunter2 please"}]}')
    assert without_guarded_text(request, "thread-1").items[0].text == f"Log in with {WITHHELD} please"


def test_a_plugin_config_of_format_1_loads_whole(start_proxy, connect, backend):
    proxy = start_proxy(codex_plugin_config=FROZEN / "plugins-format-1.toml")
    proxy.wait_for(r"leak-guard \(enforce\), tool-prune \(enforce\), context-trim \(observe\), inference-parser ")
    connect(proxy).ask(f"acme_{'0' * 32}", tools=[{"type": "web_search"}])
    assert (backend.turns[0].texts, "tools" in backend.turns[0].body) == (["[REDACTED:acme-token]"], False)
    proxy.wait_for(r'"cost": \d')

"""`report --since` holds only what was asked for."""

import json
from datetime import UTC, datetime

import pytest

from tests.support import mitmcodex
from tests.support.screens import browser_page
from tests.usage.written import NOON, recording, said, turn

DAY = 86400
SINCE = datetime.fromtimestamp(NOON + DAY, UTC).isoformat()


def call(word):
    arguments = json.dumps({"cmd": f"cat {word}-file"})
    return {"type": "function_call", "name": "exec_command", "call_id": word[::-1], "arguments": arguments}


def result(word, text):
    return {"type": "function_call_output", "call_id": word[::-1], "output": f"{word} {text} " * 200}


OLD = [said("user", "bygone prompt"), call("bygone"), result("bygone", "output"), said("assistant", "bygone answer")]
READ = [
    turn(1, 100, adds=OLD[:1], output=OLD[1:2]),
    turn(2, 2000, extends=1, adds=OLD[2:3], output=OLD[3:]),
    turn(3, 2100, at=DAY, extends=2, adds=[said("user", "fresh prompt")], output=[call("fresh")]),
]
RESUMED = [turn(3, 2100, at=DAY, adds=[*OLD, said("user", "fresh prompt")], output=[call("fresh")])]


@pytest.mark.parametrize("start", [READ, RESUMED], ids=["the earlier turns are in the file", "they are not"])
def test_the_page_has_no_word_from_before(tmp_path, start):
    later = [
        turn(4, 4000, at=DAY, extends=3, adds=[result("fresh", "output")], output=[said("assistant", "fresh answer")]),
        turn(5, 3000, at=DAY, extends=4, keep=2, adds=[result("bygone", "trimmed"), [3, 8], said("user", "go on")]),
        turn(6, 90, at=DAY, adds=[OLD[0], said("user", "after a compaction")]),
        turn(7, 2100, at=DAY, thread="fork", parent_thread="t", adds=[*OLD, said("user", "in a fork")]),
        turn(8, 90, at=DAY, thread="new", adds=[said("user", "a new thread")]),
    ]
    file, out = recording(tmp_path / "r.jsonl", *start, *later), tmp_path / "page.html"
    assert mitmcodex("report", file, "--since", SINCE, "-o", out).returncode == 0
    html = out.read_text("utf-8")
    assert "bygone" not in html
    wanted = ("cat fresh-file", "fresh output", "go on", "after a compaction", "in a fork", "a new thread")
    assert [text for text in wanted if text not in html] == []
    with browser_page() as page:
        page.goto(f"{out.as_uri()}#thread-1")
        assert page.locator("#main h1").inner_text() == "fresh prompt"
        chat = page.locator(".chat").inner_text()
        assert "Left out: what was said before --since." in chat and "fresh answer" in chat
        assert chat.count("cat fresh-file") == 1

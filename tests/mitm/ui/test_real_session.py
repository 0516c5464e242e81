"""A session of the newest Codex's terminal UI, read in the console, in mitmweb and from the shell.

`SCREENSHOTS=docs/images` keeps its pictures, which are those of the docs.
"""

import contextlib
import json
import re

import pytest

from mitmcodex.testing import Codex, Reply
from tests.support import EXAMPLES, eventually, mitmcodex
from tests.support.screens import CodexScreen, Console, Web, browser_page, keep_screenshot

QUESTION = "Why does the invoice test fail?"
CHECK = """for n in $(seq 150); do echo "test_line_$n PASSED"; done
grep -q round total.py || { echo "151 passed"; exit; }
echo "test_total FAILED: 30.01 != 30.00"; echo "1 failed, 150 passed"; exit 1
"""
KEY = "ghp_" + "a1B2" * 9
SPAWN = {"name": "spawn_agent", "namespace": "collaboration", "arguments": '{"task_name":"audit","message":"Look"}'}


def runs(command):
    script = f"text(await tools.exec_command({{cmd: {json.dumps(command)}}}));"
    return {"type": "custom_tool_call", "name": "exec", "input": script}


STEPS = [
    runs("sh check.sh"),
    runs("cat total.py"),
    "total() rounds each line before it adds them up, so three lines of 10.004 lose a cent.",
    runs("sed -i s/round// total.py"),
    {"type": "function_call", **SPAWN},
    "Fixed. A subagent is looking for the same mistake elsewhere.",
    runs("git push --force"),
    "You are welcome.",
]


def model():
    steps = enumerate(STEPS)

    def respond(seen):
        if "thread_title" in (facts := seen.headers["x-codex-turn-metadata"]):
            return Reply(text='{"title":"Fix invoice rounding"}')
        if "/root/audit" in facts:
            return Reply(text="Nothing else rounds early.")
        if seen.body["model"] == "gpt-5.5":
            return Reply(text="The sum is rounded line by line. Round once, at the end, and use Decimal for money.")
        number, step = next(steps)
        return Reply(text=step) if isinstance(step, str) else Reply(items=[step | {"call_id": f"call_{number + 1}"}])

    return respond


def takes_escape(screen):
    """Codex ignores one while its turn is ending. But one too many would undo the next, so each gets time to show."""
    screen.press("Escape")
    with contextlib.suppress(AssertionError):
        return screen.wait_for("again to edit", timeout=5)


def converse(screen):
    screen.wait_for("lose a cent")
    screen.say("Fix it, and have the rest audited")
    screen.wait_for("A subagent is looking")
    screen.say("Ship it")
    screen.wait_for("denied a call")
    screen.say(f"Push it with {KEY}")
    screen.wait_for(r"Esc\s+twice")
    screen.say("Never mind")
    advice = " ".join(screen.wait_for(r"message\s+starts").split())
    assert 'That message starts: "Push it with ..."' in advice
    assert "(press Esc twice, Left once, then Enter)" in advice
    eventually(lambda: takes_escape(screen), timeout=60)
    screen.press("Escape")
    screen.wait_for("Browsing transcript")
    screen.press("Left", "Enter")
    screen.wait_for(r"(?s)\A(?!.*Never mind).*─\n› Push it with")
    screen.press("C-u")
    screen.say("Thanks")
    screen.wait_for("You are welcome")


@pytest.fixture
def session(backend, me, newest_codex, start_proxy, tmp_path, cleanup):
    backend.respond = model()
    (config := tmp_path / "plugins.toml").write_text('[leak-guard]\naction = "deny"\n', encoding="utf-8")
    plugins = {"codex_plugins": EXAMPLES / "no_force_push.py", "codex_plugin_config": config}
    proxy = start_proxy(codex_record=tmp_path / "session.jsonl", **plugins)
    proxy.add_account(backend.account("personal", turns_left=4), priority=1)
    proxy.add_account(backend.account("work"))
    codex = cleanup.enter_context(Codex(proxy.base_url, backend, me))
    (codex.cwd / "check.sh").write_text(CHECK, encoding="utf-8")
    (codex.cwd / "total.py").write_text("total = lambda lines: sum(round(x) for x in lines)\n", encoding="utf-8")
    with CodexScreen(codex, newest_codex, "--no-daemon", QUESTION) as screen:
        converse(screen)
    proxy.stop()
    assert KEY not in proxy.output
    assert re.search(r'subagent "audit" of [\da-f-]{36}', proxy.output)
    assert 'main "Fix invoice rounding"' in proxy.output
    return tmp_path / "session.jsonl"


def in_the_shell(session):
    rows = [row for row in json.loads(mitmcodex("turns", session, "--json").stdout) if not row["prewarm"]]
    by_kind = {row["thread_kind"]: row for row in rows}
    assert by_kind["main"]["thread_name"] == "Fix invoice rounding"
    assert (
        by_kind["subagent"]["parent_thread"] == by_kind["title request"]["parent_thread"] == by_kind["main"]["thread"]
    )
    main = [row["n"] for row in rows if row["thread_kind"] == "main"]
    for name in ("fix invoice", "Why does"):  # its title, and its name until then
        found = json.loads(mitmcodex("turns", session, "--json", "--thread", name).stdout)
        assert [row["n"] for row in found if row["thread_kind"] == "main" and not row["prewarm"]] == main
    assert "$ sh check.sh (exit 1): 1 failed, 150 passed" in [row["news"] for row in rows]


def in_the_console(console, page):
    console.command("set view_filter '~comment Thanks'")
    console.wait_for(r"\[1/1\]")  # the last turn has been loaded
    console.command("options.reset.one view_filter")
    console.wait_for(r"/\d\d\]")
    console.press("t")
    table = console.wait_for(r"(?s)== \w{8} Fix invoice rounding \(main.*  == \w{8} audit \(subagent of \w{8}")
    for row in (
        QUESTION,
        r"\[action failed\] \$ sh check.sh \(exit 1\)",
        r"\[denied, action failed\] \$ git push --force \(denied\)",
        r"\[moved to account work\]",
    ):
        assert re.search(row, table)
    keep_screenshot("console.png", console.photograph(page))
    failed = int(re.search(r"│ +(\d+) .*\$ sh check.sh", table)[1])
    child = int(re.search(r"│ +(\d+) .*message from /root", table.partition(" audit (")[2])[1])
    console.press("q")
    console.command(f"view.focus.go {failed - 1}")
    console.press("T")
    console.wait_for(
        rf"(?s){re.escape(QUESTION)}.*\(exit 1\).*test_line_1 .*more\].*test_total FAILED.*\$ cat total.py"
    )
    keep_screenshot("console-turn.png", console.photograph(page))
    console.press("G")
    console.wait_for(
        r"(?s)tools \[\d+ tools, folded\].*base prompt \[.*folded.*Codex's context \(environment_context\)"
    )
    console.press("q")
    console.command(f"view.focus.go {child - 1}")
    console.command("codex.diff @focus")
    console.wait_for(r"From its parent's turn \d to turn 1")


def in_mitmweb(web, page, backend):
    eventually(lambda: any("Thanks" in flow["comment"] for flow in web.flows()))
    web.open(page)
    cells = page.locator(".flow-table td.col-comment")
    cells.filter(has_text="Thanks").wait_for()
    for cell in cells.filter(has_text="tokens in").all():
        assert cell.evaluate(FITS, re.match(r".*? out", cell.inner_text())[0]), cell.inner_text()
    keep_screenshot("mitmweb.png", page.screenshot())

    asked = next(flow for flow in web.turns() if "$ cat total.py" in flow["comment"])
    sent_before = len(backend.turns)
    web.api.post(f"/flows/{asked['id']}/replay")
    cells.filter(
        has_text=re.compile(r"resent, failed, not sent .*nothing was sent.*pool is empty.*accounts login")
    ).wait_for()
    assert len(backend.turns) == sent_before
    web.api.delete(f"/flows/{web.turns()[-1]['id']}").raise_for_status()

    web.add_account(next(account for account in backend.accounts if account.name == "work"))
    web.api.post("/commands/codex.set", json={"arguments": [f"@{asked['id']}", "model", "gpt-5.5"]})
    web.api.post(f"/flows/{asked['id']}/replay")
    cells.filter(has_text=re.compile(r"resent, edited .*completed")).click()
    view = page.locator(".contentview pre", has_text=re.compile(r"total\(\) rounds each.*\| The sum is"))
    view.evaluate("view => view.closest('.contentview').scrollIntoView()")
    keep_screenshot("mitmweb-resend.png", page.screenshot())
    sent = backend.turns[-1]
    assert sent.headers["x-codex-routing-hint"] == "model=gpt-5.5"
    assert json.loads(sent.headers["x-codex-turn-metadata"])["model"] == "gpt-5.5"
    assert "x-openai-internal-codex-responses-lite" not in sent.headers
    assert "additional_tools" not in sent.types
    assert "exec" in [tool["name"] for tool in sent.body["tools"]]


FITS = """(cell, text) => {
    const range = document.createRange();
    range.setStart(cell.firstChild, 0);
    range.setEnd(cell.firstChild, text.length);
    return range.getBoundingClientRect().right < cell.getBoundingClientRect().right - 12;
}"""


def test_every_row_says_what_it_is_and_a_turn_can_be_asked_again(session, backend, tmp_path):
    in_the_shell(session)
    with browser_page() as page:
        with Console(backend, tmp_path, "-r", session) as console:
            in_the_console(console, page)
        with Web(backend, tmp_path, "-r", session) as web:
            in_mitmweb(web, page, backend)

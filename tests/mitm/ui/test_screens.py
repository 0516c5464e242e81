"""The views and commands, as a user meets them in the console and in mitmweb."""

import re

import pytest
from markdown_it import MarkdownIt

from mitmcodex.testing import Reply, ScriptedClient
from tests.support import EXAMPLES, eventually, stories
from tests.support.screens import Console, Web, browser_page, keep_screenshot

THREAD = "0199c2f4-7d31-7a52-b1c6-5e0f3a9d41be"


@pytest.fixture
def page():
    with browser_page() as opened:
        yield opened


def client_of(tool, cleanup, thread=THREAD):
    return cleanup.enter_context(ScriptedClient(tool.base_url, thread=thread))


def open_turn(page, index):
    page.locator(".flow-table tbody tr", has_text="POST").nth(index).click()


def web_view(page, containing):
    view = page.locator(".contentview pre", has_text=containing)
    view.wait_for()
    return view.inner_text()


def test_the_console_shows_a_turn_and_runs_the_commands(backend, tmp_path, cleanup, page):
    console = cleanup.enter_context(Console(backend, tmp_path))
    stories.add_accounts(console, backend)
    client_of(console, cleanup, "another").create([], generate=False)
    stories.fix_a_test(client_of(console, cleanup), backend)
    console.wait_for(r"\[1/7\]")

    console.press("G", "Up", "Enter")
    screen = console.wait_for("What the model saw: 5 items, 1 new")
    assert "a delta on resp_1, 1 item" in screen
    assert "attempt 1, with account personal: 429 usage_limit_reached" in screen
    assert "attempt 2, with account work: 200" in screen
    assert "  2. user" in screen
    assert "+ 5. output of exec_command (call_1)" in screen
    keep_screenshot("console.png", console.photograph(page))
    console.press("Tab")
    console.wait_for(r"assistant \(final answer\)\s+\| total\(\) rounds each line")

    console.press("q", "G", "T")
    screen = console.wait_for("off by the same cent")
    assert "[image/png, 30 kB]" in screen
    console.press("q")
    for command, shown in {
        "codex.turns @focus": r"2  work +1/5 .*output of exec_command",
        "codex.diff @focus": r"(?s)The prefix holds: 5 items.*\+ 8. user",
        "codex.pool": r"(?s)personal \(\w+\) is .*work \(\w+\) is ready.*5h: \d+% used",
    }.items():
        console.command(command)
        console.wait_for(shown)
        console.press("q")
    console.command("codex.thread @focus")
    console.wait_for(r"/5\]")

    console.command("codex.export @shown thread.md")
    console.wait_for("Wrote 3 turns to thread.md")
    exported = (tmp_path / "thread.md").read_text(encoding="utf-8")
    assert exported.count("You are a careful coding agent.") == 1
    assert exported.count("total() rounds each line") == 1
    assert exported.index("Why does the test fail?") < exported.index("41 passed") < exported.index("same cent")
    console.command("codex.export @shown missing/thread.md")
    console.wait_for("Cannot write missing/thread.md: No such file")

    console.press("g", "T")
    console.wait_for("This flow is not one of Codex's turns")
    console.press("Enter")
    console.press("Tab")
    console.wait_for(r"response.create: a prewarm, the whole history, 1 item")


def test_the_console_holds_edits_resumes_and_replays(backend, tmp_path, cleanup):
    editor = tmp_path / "editor"
    editor.write_text('#!/bin/sh\nsed s/cats/dogs/ "$1" > "$1.new" && mv "$1.new" "$1"\n', encoding="utf-8")
    editor.chmod(0o755)
    console = Console(backend, tmp_path, intercept="~q & ~m POST")
    console.env["MITMPROXY_EDITOR"] = str(editor)
    cleanup.enter_context(console).add_account(backend.account("work"))
    client = client_of(console, cleanup)

    client.start([client.user("I like cats")])
    console.wait_for(r"\[1/2\]")
    console.press("G", "Enter")
    console.wait_for(r"(?s)Request intercepted.*For the model: 1 item")
    console.press("e")
    console.press(re.search(r"(\w)\) request-body", console.wait_for("request-body"))[1])
    console.wait_for(r"\+ 1. user\s+\+   \| I like dogs")
    assert backend.turns == []
    console.press("a")
    assert client.finish().text == "You said: I like dogs"
    console.wait_for(r"(?s)edited in mitmproxy.*attempt 1, with account work: 200.*What the model saw.*I like dogs")

    backend.script(Reply(text="Second thoughts."))
    console.command("set intercept_active false")
    console.press("r", "Tab")
    console.wait_for("Second thoughts.")
    assert [(seen.account, seen.texts) for seen in backend.turns] == [("work", ["I like dogs"])] * 2


def test_mitmweb_shows_a_turn_and_its_other_views(backend, tmp_path, cleanup, page):
    web = cleanup.enter_context(Web(backend, tmp_path))
    stories.add_accounts(web, backend)
    web.open(page)
    stories.fix_a_test(client_of(web, cleanup), backend)

    open_turn(page, 3)
    shown = web_view(page, "What the model saw: 8 items, 1 new")
    assert re.search(r"\+ 8. user\s+\+ +\| Is this the same bug\?\s+\+ +\| \[image/png, 30 kB\]", shown)
    page.locator(".contentview pre div").last.scroll_into_view_if_needed()
    keep_screenshot("mitmweb.png", page.screenshot())
    for name, containing in {
        "codex-frame": '"previous_response_id": "resp_2"',
        "codex-diff": "The prefix holds",
    }.items():
        page.get_by_text("View:").click()
        page.get_by_text(name, exact=True).click()
        web_view(page, containing)
    page.get_by_text("View:").click()
    page.get_by_text("auto", exact=True).click()
    page.get_by_role("link", name="Response").click()
    web_view(page, "off by the same cent")
    page.locator(".flow-table tbody tr", has_text="WS").click()
    page.get_by_role("link", name="WebSocket").click()
    page.get_by_text("response.create: a delta on resp_1, 1 item").wait_for()

    page.get_by_text("Options", exact=True).click()
    page.get_by_label("Display Command Bar").check()
    for command in (f'codex.export "~comment {THREAD[-8:]}" {tmp_path / "thread.md"}', "codex.pool"):
        page.get_by_placeholder("Enter command").fill(command)
        page.keyboard.press("Enter")
    page.locator(".command-result", has_text=re.compile(r"work \(\w+\) is ready")).wait_for()
    assert "same cent" in (tmp_path / "thread.md").read_text(encoding="utf-8")


def test_one_key_shows_why_real_codex_was_stopped(backend, start_codex, tmp_path, cleanup):
    console = cleanup.enter_context(Console(backend, tmp_path, codex_plugins=EXAMPLES / "no_force_push.py"))
    codex = start_codex(console)
    assert codex.ask("Run echo hello").answer == "It printed: hello"
    assert codex.ask("Run echo git push --force").status == "failed"
    assert codex.retries == 0

    console.command("view.filter.set '~comment denied'")
    console.wait_for(r"\[1/1\]")
    console.press("T")
    console.wait_for(r"(?s)plugin no-force-push, on the tool call: deny.*What the model saw.*1\. tools.*functions.exec")
    console.press("G")
    console.wait_for(r"(?s)\+ \d+\. user.*Run echo git push.*! call exec \(call_3\), withheld from the client")


def test_mitmweb_holds_edits_resumes_and_replays(backend, tmp_path, cleanup, page):
    web = cleanup.enter_context(Web(backend, tmp_path, intercept="~q & ~m POST & !~replay"))
    web.add_account(backend.account("work"))
    web.open(page)
    client = client_of(web, cleanup)

    client.start([client.user("I like cats")])
    open_turn(page, 0)
    web_view(page, "For the model: 1 item")
    body = web.api.get(f"/flows/{web.turns()[0]['id']}/request/content.data").text
    page.locator(".contentview").get_by_role("button", name="Edit").click()
    page.locator(".cm-content", has_text="cats").fill(body.replace("cats", "dogs"))
    page.get_by_role("button", name="Done").click()
    web_view(page, "I like dogs")
    assert backend.turns == []
    page.get_by_role("button", name="Resume").click()
    assert client.finish().text == "You said: I like dogs"
    page.get_by_role("link", name="Response").click()
    web_view(page, "edited in mitmproxy")

    backend.script(Reply(text="Second thoughts."))
    page.get_by_role("button", name="Replay").click()
    web_view(page, "Second thoughts.")
    assert [(seen.account, seen.texts) for seen in backend.turns] == [("work", ["I like dogs"])] * 2


def test_a_capture_shows_in_both_and_hostile_text_stays_text(backend, start_proxy, connect, tmp_path, cleanup, page):
    capture = tmp_path / "hostile.mitm"
    proxy = start_proxy("-w", capture)
    stories.hostile_turn(connect(proxy), backend)
    proxy.stop()

    with Console(backend, tmp_path, "-r", capture) as console:
        console.wait_for(r"/2\]")
        for keys in (["G", "Enter"], ["q", "T"]):
            console.press(*keys)
            screen = console.wait_for(r"\| == Reply forged ==")
            assert r"\x1b]2;owned\x07\x1b[2J\x9b31m \u202e \ud800 [/x] [bold]brackets[/bold]" in screen
        console.wait_for(re.escape(r"call `<b>x</b> # y\x1b[2J"))
        assert "owned" not in console.tmux("display-message", "-p", "#{pane_title}")
        console.press("q")
        console.command("codex.export @all hostile.md")
        console.wait_for("Wrote 1 turn")
    html = MarkdownIt("commonmark", {"html": True}).render((tmp_path / "hostile.md").read_text(encoding="utf-8"))
    assert set(re.findall(r"<(\w+)", html)) == {"h2", "p", "pre", "code"}
    assert html.count("<h2>") == 3
    assert "&lt;script&gt;" in html

    with Web(backend, tmp_path, "-r", capture) as web:
        eventually(web.turns)
        web.open(page)
        open_turn(page, 0)
        unwrapped = web_view(page, "What the model saw").replace("\n+   | ", "")
        assert "<script>document.title='owned'</script>" in unwrapped
        assert page.locator(".flow-detail img, .flow-detail script").count() == 0
        page.get_by_role("link", name="Response").click()
        web_view(page, "call `<b>x</b>")
        assert page.title() == "mitmproxy"
    assert len(backend.turns) == 1

"""The views and commands, as a user meets them in the console and in mitmweb."""

import re

import pytest
from markdown_it import MarkdownIt

from mitmcodex.testing import Reply, ScriptedClient
from tests.support import EXAMPLES, ROOT, eventually, flows_in, stories
from tests.support.screens import Console, Web, browser_page

THREAD = "0199c2f4-7d31-7a52-b1c6-5e0f3a9d41be"


@pytest.fixture
def page():
    with browser_page() as opened:
        yield opened


def client_of(tool, cleanup, thread=THREAD):
    return cleanup.enter_context(ScriptedClient(tool.base_url, thread=thread))


def open_turn(page, index):
    page.locator(".flow-table tbody tr", has_text=re.compile(r" \| (turn \d|prewarm)")).nth(index).click()


def web_view(page, containing):
    view = page.locator(".contentview pre", has_text=containing)
    view.wait_for()
    return view.inner_text()


def test_the_console_shows_a_turn_and_runs_the_commands(backend, tmp_path, cleanup):
    console = cleanup.enter_context(Console(backend, tmp_path))
    stories.add_accounts(console, backend)
    client_of(console, cleanup, "another").create([], generate=False)
    stories.fix_a_test(client_of(console, cleanup), backend)
    console.wait_for(r"\[1/7\]")

    console.press("G", "Up", "Enter")
    screen = console.wait_for("attempt 2")
    assert "a delta on resp_1, 1 item" in screen
    assert "attempt 1, with account personal: 429 usage_limit_reached" in screen
    assert "attempt 2, with account work: 200" in screen
    assert re.search(
        r"(?s)2\. user, the question.*\+ 5\. output of exec_command \(call_1\), \$ pytest -q.*== Answer", screen
    )
    console.press("Tab")
    console.wait_for(r"assistant \(final answer\)\s+\| total\(\) rounds each line")

    console.press("q", "G", "T")
    screen = console.wait_for("off by the same cent")
    assert "[image/png, 30 kB]" in screen
    console.press("q")
    for command, shown in {
        "codex.turns @focus": r"2 +145 .*\[moved to account work\] \$ pytest -q",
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
    swaps = "s/dogs/mice/; s/cats/dogs/"
    editor.write_text(f'#!/bin/sh\ncp "$1" seen; sed "{swaps}" "$1" > new && mv new "$1"\n', encoding="utf-8")
    editor.chmod(0o755)
    console = Console(backend, tmp_path, "-w", tmp_path / "out", intercept="~q & ~m POST")
    console.env["MITMPROXY_EDITOR"] = str(editor)
    cleanup.enter_context(console).add_account(backend.account("work"))
    client = client_of(console, cleanup)

    client.start([client.user("I like cats")])
    console.wait_for(r"\[1/2\]")
    console.press("G", "Enter")
    console.wait_for(r"(?s)Request intercepted.*c opens its new items.*For the model: 1 item")
    console.press("c")
    console.wait_for(r"\+ 1. user\s+\+   \| I like dogs")
    assert (tmp_path / "seen").read_text(encoding="utf-8").endswith("=== 1. user ===\nI like cats\n")
    assert backend.turns == []
    console.press("a")
    assert client.finish().text == "You said: I like dogs"
    console.wait_for(r"(?s)I like dogs.*held for.*edited in mitmproxy.*attempt 1, with account work: 200")

    console.command("console.flowview.mode.set codex-edit")
    console.wait_for("=== 1. user ===")
    console.press("e")
    console.press(re.search(r"(\w)\) request-body \(", console.wait_for(r"request-body \(Codex-edit"))[1])
    console.wait_for("I like mice")
    console.command("console.flowview.mode.set auto")
    console.press("r")
    console.wait_for(r"(?s)First answer.*Resent.*You said: I like dogs +\| You said: I like mice")
    console.command("flow.revert @all")
    console.press("q", "t")
    console.wait_for(r"(?s) 2 +1 .*\[edited\] I like dogs.*>3 +1 .*\[resent, edited\] I like mice")
    assert [(seen.account, seen.texts) for seen in backend.turns] == [
        ("work", [f"I like {pet}"]) for pet in ("dogs", "mice")
    ]
    first, again = flows_in(tmp_path / "out", "turn")
    assert first.id != again.id
    assert (b"like dogs" in first.response.content, b"like mice" in again.response.content) == (True, True)


def test_mitmweb_shows_a_turn_and_its_other_views(backend, tmp_path, cleanup, page):
    web = cleanup.enter_context(Web(backend, tmp_path))
    stories.add_accounts(web, backend)
    web.open(page)
    stories.fix_a_test(client_of(web, cleanup), backend)

    open_turn(page, 3)
    shown = web_view(page, "What the model saw: 8 items, 1 new")
    assert re.search(r"\+ 8. user\s+\+ +\| Is this the same bug\?\s+\+ +\| \[image/png, 30 kB\]", shown)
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
    page.locator(".flow-table tbody tr", has_text="socket of thread").click()
    page.get_by_role("link", name="WebSocket").click()
    page.get_by_text("response.create: a delta on resp_1, 1 item").wait_for()

    page.get_by_text("Options", exact=True).click()
    page.get_by_label("Display Command Bar").check()
    for command in (
        "codex.thread \"~comment 'turn 1 '\"",
        f'codex.export "~comment {THREAD[-8:]}" {tmp_path / "thread.md"}',
        "codex.pool",
    ):
        page.get_by_placeholder("Enter command").fill(command)
        page.keyboard.press("Enter")
    page.locator(".command-result", has_text=re.compile(r"work \(\w+\) is ready")).wait_for()
    assert "put this in the Search box" in page.locator(".command-result").inner_text()
    assert web.api.get("/options").json()["view_filter"]["value"] is None
    assert "same cent" in (tmp_path / "thread.md").read_text(encoding="utf-8")


def test_one_key_shows_why_real_codex_was_stopped(backend, start_codex, tmp_path, cleanup):
    console = cleanup.enter_context(Console(backend, tmp_path, codex_plugins=EXAMPLES / "no_force_push.py"))
    codex = start_codex(console)
    assert codex.ask("Run echo hello").answer == "It printed: hello"
    assert codex.ask("Run git push --force").status == "failed"
    assert codex.retries == 0

    console.command("view.filter.set '~comment denied'")
    console.wait_for(r"\[1/1\]")
    console.press("T")
    console.wait_for(r"(?s)\+ \d+\. user.*Run git push.*! call exec \(call_3\), withheld.*on the tool call: deny")


def test_mitmweb_holds_edits_resumes_and_replays(backend, tmp_path, cleanup, page):
    web = cleanup.enter_context(Web(backend, tmp_path, intercept="~q & ~m POST & ~bq cats & !~bq next"))
    web.add_account(backend.account("work"))
    web.open(page)
    client = client_of(web, cleanup)

    client.start([client.user("I like cats")])
    open_turn(page, 0)
    offered = re.search(r"(codex.replace \S+) OLD NEW", web_view(page, "For the model: 1 item"))[1]
    page.locator(".flow-table td", has_text="turn 1 | held | I like cats").wait_for()
    page.get_by_text("Options", exact=True).click()
    page.get_by_label("Display Command Bar").check()
    page.get_by_placeholder("Enter command").fill(f"{offered} cats dogs")
    page.keyboard.press("Enter")
    web_view(page, "I like dogs")
    assert backend.turns == []
    page.get_by_text("Flow", exact=True).click()
    page.get_by_role("button", name="Resume").click()
    assert client.finish().text == "You said: I like dogs"
    assert not backend.turns[0].raw.endswith(b"\n")
    shown = web_view(page, "completed after")  # with no click: the tab is the one that said "running"
    assert float(re.search(r"completed after ([\d.]+)", shown)[1]) < float(re.search(r"held for ([\d.]+)", shown)[1])
    assert web.api.get(f"/flows/{web.turns()[0]['id']}/request/content.data").content == backend.turns[0].raw

    backend.script(Reply(text="Second thoughts."))
    page.get_by_role("button", name="Replay").click()
    page.locator(".flow-table td", has_text="turn 1 | resent, edited | I like dogs").click()
    assert "you sent the turn again" in web_view(page, re.compile(r"You said: I like dogs +\| Second thoughts"))
    assert [(seen.account, seen.texts) for seen in backend.turns] == [("work", ["I like dogs"])] * 2

    original = web.turns()[0]["id"]
    copy = web.api.post(f"/flows/{original}/duplicate").text
    web.api.put(f"/flows/{copy}", json={"request": {"content": backend.turns[0].raw.decode().replace("dogs", "mice")}})
    assert "turn 1 | copy, edited, not sent | I like mice" in web.turns()[1]["comment"]
    client.ask("next")
    assert "mice" not in web.view(web.turns()[3], "request", "codex-diff")["text"]
    web.api.post(f"/flows/{copy}/replay")
    eventually(lambda: re.search("resent.*I like mice.*completed$", web.turns()[1]["comment"]))
    for flow in web.turns():
        web.api.post(f"/flows/{flow['id']}/revert")
    answers = ["like dogs", "like mice", "Second thoughts", "said: next"]
    assert all(
        text in web.view(flow, "response", "codex-full")["text"]
        for text, flow in zip(answers, web.turns(), strict=True)
    )


def test_mitmwebs_own_editor_has_a_held_prompt_on_a_line(backend, me, tmp_path, cleanup, page):
    web = cleanup.enter_context(Web(backend, tmp_path, intercept="~q & ~m POST"))
    web.open(page)
    client = cleanup.enter_context(ScriptedClient(web.base_url, me.headers))
    rules = {"type": "message", "role": "developer", "content": "Be careful. " * 9000}

    client.start([rules, {"type": "message", "role": "assistant", "content": "Yes"}, client.user("I like cats")])
    page.locator(".flow-table td", has_text="| held |").click()
    page.locator(".contentview").get_by_text("Edit", exact=True).click()
    page.locator(".cm-line", has_text=re.compile('^"I like cats"$')).click()
    for key in ("End", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    page.keyboard.insert_text("and mice")
    page.get_by_text("Done").click()
    eventually(lambda: b"and mice" in web.api.get(f"/flows/{web.turns()[0]['id']}/request/content.data").content)
    page.get_by_role("button", name="Resume").click()
    assert client.finish().text == "You said: I like cats\nand mice"

    client.start([client.user("As it is")])
    eventually(lambda: "| held |" in web.turns()[-1]["comment"])
    web.api.post("/flows/resume")
    client.finish()
    assert ["edited" in flow["comment"] for flow in web.turns()] == [True, False]
    assert not any(b"\n" in sent.raw for sent in backend.turns)


def test_an_older_captures_rows_get_names_too(backend, tmp_path):
    with Web(backend, tmp_path, "-r", ROOT / "tests" / "captures" / "recorded" / "tool-loop.mitm") as web:
        row = eventually(lambda: next((each["comment"] for each in web.turns() if "turn 2" in each["comment"]), None))
        assert re.match(r"\w{8} Run echo hello \| turn 2 \| \$ echo hello \(exit 0\): hello \| ", row)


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


def test_the_consoles_first_screen_has_the_line_for_codex(backend, tmp_path, cleanup):
    console = Console(backend, tmp_path)
    console.columns, console.lines = 80, 24
    cleanup.enter_context(console)
    console.wait_for(rf'top of Codex\'s config.toml:\s+openai_base_url = "{console.base_url}"')

    console.command(f"view.flows.load {ROOT / 'tests/release/frozen/28db6bd-recording.jsonl'}")
    assert "openai_base_url" not in console.wait_for(r"POST")
    console.press("t")
    console.wait_for(r"(?s) row turn.*row: the place in mitmproxy's list. It is not the #N that")

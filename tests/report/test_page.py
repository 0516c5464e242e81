"""The report's figures, chart, chat and keys."""

import base64
import os
import re
import shutil
import webbrowser

import pytest

from mitmcodex.cli import reading
from mitmcodex.report import contents
from mitmcodex.testing import Codex, FakeBackend, Proxy, find_codex
from tests.support import need, stories
from tests.support.screens import keep_screenshot
from tests.usage import long_session
from tests.usage.written import figures, recording, run, said, turn

KEY = "sk-proj-" + "Ab1" * 16


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """`SCREENSHOTS=docs/images pytest tests/report -k overview` remakes the picture, from a longer one."""
    need("Codex", find_codex())
    file = tmp_path_factory.mktemp("session") / "session.jsonl"
    with (
        FakeBackend() as backend,
        Proxy(backend, {"codex_record": file}) as proxy,
        Codex(proxy.base_url, backend, backend.account("me")) as codex,
    ):
        long_session.hold(codex, backend, proxy, audits=12 if os.environ.get("SCREENSHOTS") else 0, branches=False)
        assert (codex.sockets, codex.retries) == (3, 0)  # the thread, its subagent and its rewind
        shutil.copytree(codex.home / "sessions", file.with_name("rollouts"))
    return file


def text(page, selector):
    return page.locator(selector).first.inner_text()


def click_bar(page, index, count):
    page.locator(".plot").scroll_into_view_if_needed()
    box = page.locator(".plot").bounding_box()
    page.mouse.click(box["x"] + box["width"] * (index + 0.5) / count, box["y"] + box["height"] - 5)


def test_the_overview_has_the_figures_of_usage_and_a_spike_leads_to_its_cause(visit, session):
    page, [total] = visit(session, session.with_name("rollouts")), figures(session)
    keep_screenshot("report.png", page.screenshot(clip={"x": 0, "y": 0, "width": 1280, "height": 800}))
    for figure in (f"{total['input']:,}", f"{total['cached']:,}", f"${total['cost']:.2f}", "personal: "):
        assert figure in text(page, ".tiles")
    assert all(page.locator(f".plot .mark.{mark}").count() for mark in ("move", "compaction"))
    assert text(page, "nav ul ul").startswith("currencies\nsubagent")
    assert "currencies" in text(page, ".totals .apart")

    click_bar(page, 3, total["turns"])
    assert long_session.NOISY in text(page, ".turn:has(+ .current) details[open] summary")
    assert "test_order_0 " in text(page, ".turn:has(+ .current) details[open] pre")
    assert text(page, ".current .assistant strong") == "each line"
    assert page.locator(".user img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 240
    page.click(".plot .mark.move")
    page.wait_for_selector(".current .notice")
    assert "from personal to work" in text(page, ".current .notice")
    page.reload()
    assert "from personal to work" in text(page, ".current .notice")


def test_codexs_own_rollouts_give_the_same_totals_and_chat(visit, session):
    def seen(source):
        page = visit(source)
        return [page.locator(part).all_inner_texts() for part in (".tile:not(.quota)", ".message", "#outline")]

    assert seen(session) == seen(session.with_name("rollouts"))


def test_prompts_and_subagents_are_links(visit, session):
    page = visit(session, link="#thread-1")
    assert text(page, "#outline a").startswith("Why is the invoice total off by a cent?\n4 turns")
    page.click("#outline a:has-text('Which order')")
    assert text(page, ".current .user") == "Which order is the largest?"
    page.click(".notice:has-text('A subagent starts here') a")
    page.wait_for_selector("h1:text('currencies')")
    assert page.locator(".message").all_inner_texts() == ["All 900 orders are in euros."]
    page.click(".facts a")
    assert "spawn_agent" in text(page, ".current")


def test_the_keyboard_alone_finds_a_turn_and_shows_what_the_model_saw(visit, session):
    page = visit(session)
    page.keyboard.press("/")
    page.keyboard.type("TEST_ORDER_399 (")
    assert text(page, "#results p") == "1 result"
    page.keyboard.press("Enter")
    assert text(page, ".current mark") == "test_order_399 ("
    page.keyboard.press("j")
    page.wait_for_selector(".current .assistant")
    page.keyboard.press("c")
    assert "Added: 3 items" in text(page, "dialog[open]")
    page.keyboard.press("s")
    page.wait_for_selector("dialog [aria-current]:text('model saw')")
    assert page.locator("dialog .line").count() == 16
    page.keyboard.press("Escape")
    page.keyboard.press("n")
    page.wait_for_selector(".current .notice")
    page.keyboard.press("o")
    page.wait_for_selector(".tiles")
    page.focus(".plot")
    for key in ("ArrowRight", "Enter"):
        page.keyboard.press(key)
    assert text(page, ".turn details[open] .name") == "ls"


def test_the_focus_is_never_hidden_and_escape_closes_what_is_open(visit, session):
    page = visit(session, link="#turn-20", width=390)
    is_seen = """() => {
        const { left, top } = document.activeElement.getClientRects()[0];
        return document.activeElement.contains(document.elementFromPoint(left + 8, top + 8));
    }"""
    for _ in range(25):
        page.keyboard.press("Shift+Tab")
        assert page.evaluate(is_seen)
    page.keyboard.press("/")
    page.keyboard.type("orders")
    page.keyboard.press("Tab")
    assert page.locator("#results a:focus").count() == 1
    page.keyboard.press("Escape")
    assert page.is_hidden("#results")
    page.press("#menu", "Enter")
    page.keyboard.press("Tab")
    assert page.locator("nav li a:focus").count() == 1
    page.keyboard.press("Escape")
    assert page.is_hidden("nav") and page.locator("#menu:focus").count() == 1


def test_search_reads_across_bold_text_and_its_links_keep_the_words(visit, session, tmp_path):
    page = visit(session)
    page.fill("#search", "total() rounds each line before")
    page = visit(session, link=page.get_attribute("#results a", "href"))
    assert "".join(page.locator(".current mark").all_inner_texts()) == "total() rounds each line before"

    page = visit(recording(tmp_path / "r", *(turn(n, 9, thread=f"t{n}") for n in range(1, 131))))
    page.fill("#search", "ask")
    for rest in ("70 more", "10 more"):
        page.click(f"#results button:text('{rest}')")
    page.locator("#results a").nth(129).click()
    assert text(page, ".current .user") == "ask 130"


def test_a_subagents_first_bar_is_put_down_to_what_it_took_over(visit, tmp_path):
    history, answer = [said("user", "long " * 12_000)], said("assistant", "ok")
    spawns = [
        {"type": "function_call", "name": "spawn_agent", "call_id": name, "arguments": f'{{"task_name": "{name}"}}'}
        for name in ("first", "second")
    ]
    child = {"thread": "c", "thread_kind": "subagent", "thread_name": "first", "parent_thread": "t"}
    file = recording(
        tmp_path / "r",
        turn(1, 15_000, adds=history, output=[answer]),
        *(turn(n, 15_100, 15_000, at=n, extends=n - 1, output=[spawn]) for n, spawn in enumerate(spawns, 2)),
        turn(4, 16_000, at=4, adds=[*history, answer, said("developer", "role " * 800)], **child),
    )
    page = visit(file, link="#turn-4/cause")
    assert re.search(r"~15,\d+ tokens of its parent's instructions and history", text(page, ".current .notice"))
    assert page.locator("details[open]").count() == 0
    page.click(".facts a")
    assert text(page, "#turn-2.current .number") == "#2, turn 2"


def test_the_page_names_each_file_that_was_not_read_whole(visit, tmp_path):
    damaged, cut = (recording(tmp_path / name, turn(1, 9, thread=name)) for name in ("Bluebird.jsonl", "cut.jsonl"))
    damaged.write_bytes(damaged.read_bytes() + b"no JSON\n")
    cut.write_bytes(cut.read_bytes() + b'{"turn": 2, "thr')
    page = visit(damaged, cut, "--secret", "Bluebird", status=2)
    first, second = page.locator(".notice").all_inner_texts()
    assert ".jsonl is damaged" in first and "cut.jsonl is cut short" in second
    assert "Bluebird" not in page.content()


def test_a_link_to_no_turn_says_so(visit, tmp_path):
    page = visit(recording(tmp_path / "r", turn(1, 9)), link="#turn-999")
    assert text(page, ".notice") == "This report has no turn #999. Here is its overview."


def test_a_large_figure_stays_on_one_line(visit, tmp_path):
    page = visit(
        recording(tmp_path / "r", turn(1, 4_190_000, out=0, adds=[said("developer", "x" * 9000), said("user", "x")])),
        width=1400,
    )
    assert re.fullmatch(r"\$41\.\d\d", text(page, ".ranking .value"))
    assert page.locator(".ranking .value").first.bounding_box()["height"] < 30


def test_every_turn_shows_the_items_that_the_backend_got(visit, session):
    page = visit(session)
    sizes = [
        len(each.request.items) for each in reading.read(session) if each.meta.kind == "turn" and not each.meta.prewarm
    ]
    assert page.evaluate("turns.map((turn) => seenIn(turn).length)") == sizes
    page.evaluate("turns.forEach((turn) => ['changed', 'saw'].forEach((tab) => inspect(turn, tab)))")


@pytest.mark.parametrize("link", ["", "#turn-5/cause", "#turn-5/saw"])
def test_nothing_is_wider_than_a_phone(visit, session, link):
    page = visit(session, link=link, width=360)
    assert page.evaluate(
        "[document.documentElement, byId('inspector')].map((each) => each.scrollWidth - each.clientWidth)"
    ) == [0, 0]
    whole = ".scrolls:has(.totals), .ranking .name, .strip[open] > summary > .name"
    assert page.locator(whole).count() or link.endswith("saw")
    cut = "(all) => all.filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.textContent)"
    assert page.locator(whole).evaluate_all(cut) == []


def test_the_theme_follows_the_system_and_the_button(visit, session):
    page = visit(session)
    colour = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(colour)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(colour) != light
    page.click("#theme")
    assert page.evaluate(colour) == light
    page.emulate_media(color_scheme="light")


def test_captured_text_stays_text_everywhere(visit, tmp_path):
    markup = "</script><!--<script>$data" + stories.HOSTILE.replace("\ud800", "")
    drawing = "data:image/svg+xml;base64," + base64.b64encode(b"<svg onload='alert(1)'/>").decode()
    pictures = [{"type": "input_image", "image_url": url} for url in ("http://127.0.0.1:9/x.png", drawing)]
    facts = {"thread": markup, "model": markup, "account": markup, "error_message": markup, "outcome": "denied"}
    verdicts = [{"plugin": markup, "phase": "request", "action": "deny", "reason": markup}]
    output = {"type": "function_call_output", "call_id": "none", "output": [{"text": markup}, *pictures]}
    adds = [said("user", markup), output, {"type": markup}]
    hostile = turn(
        1, 9, adds=adds, output=[said("assistant", markup), stories.HOSTILE_CALL], verdicts=verdicts, **facts
    )
    page = visit(recording(tmp_path / "<b>.jsonl", hostile), link="#turn-1")
    page.keyboard.press("e")
    for selector in (".message.user", ".message.assistant", ".notice:has-text('denied the request')", "nav"):
        assert "</script><!--<script>$data<img src=x" in text(page, selector)
    page.keyboard.press("s")
    page.wait_for_selector("dialog[open]")
    assert page.locator("img, b, a:not([href^='#'])").count() == 0
    assert page.locator("script").count() == 2


def test_verdicts_findings_and_rewrites_show_in_their_turns(visit, tmp_path):
    orphan = {"type": "function_call_output", "call_id": "lost", "output": "x"}
    verdicts = [{"plugin": "opa", "phase": "tool_call", "action": "deny", "reason": "No force push."}]
    file = recording(
        tmp_path / "r",
        turn(1, 10, adds=[said("user", "first\nsecond")], verdicts=verdicts),
        turn(2, 20, adds=[said("user", "first\n2nd"), orphan]),
    )
    page = visit(file)
    assert "opa denied the tool call: No force push." in text(page, "#turn-1")
    assert "Lint: orphan-output" in text(page, "#turn-2")
    page.click("#turn-2 .figures")
    assert (text(page, "dialog .removed"), text(page, "dialog .added")) == ("- second", "+ 2nd")


def test_a_patch_is_coloured_and_a_rewrite_that_every_turn_gets_is_told_once(visit, tmp_path):
    script = 'await tools.apply_patch("*** Begin Patch\\n*** Update File: a.py\\n-old\\n+new\\n*** End Patch")'
    call = {"type": "custom_tool_call", "call_id": "c", "name": "exec", "input": script}
    verdicts = [{"plugin": "leak-guard", "phase": "request", "action": "rewrite", "reason": "One key."}]
    turns = turn(1, 10, output=[call], verdicts=verdicts), turn(2, 20, extends=1, verdicts=verdicts)
    page = visit(recording(tmp_path / "r", *turns), link="#turn-1")
    page.keyboard.press("e")
    assert (text(page, ".call .diff .removed"), text(page, ".call .diff .added")) == ("-old", "+new")
    assert page.locator(".notice:has-text('One key.')").count() == 1


def test_a_page_without_counts_claims_no_price_and_no_perfect_cache(visit, tmp_path):
    shown = text(visit(recording(tmp_path / "r", turn(1, 0, usage=None))), "main")
    assert "No tokens were counted for 1 turn" in shown
    assert not any(claim in shown for claim in ("$0.00", "the cache served all"))


def test_many_threads_neither_hide_the_chart_nor_stand_between_it_and_the_keyboard(visit, tmp_path):
    page = visit(recording(tmp_path / "r", *(turn(n, 9, thread=f"t{n}") for n in range(1, 601))))
    assert page.locator(".plot .divider").count() == 0
    assert page.get_attribute(".plot .fresh", "d").count("z") == 100
    assert "600 threads. Each bar is the mean of 6 turns" in text(page, "figcaption")
    for key in ("Tab", "Enter", "Tab"):
        page.keyboard.press(key)
    assert page.evaluate("document.activeElement.className") == "plot"


def test_a_viewer_that_blocks_scripts_still_gives_the_totals(tab, tmp_path):
    run("report", recording(tmp_path / "r", turn(1, 1234)), "-o", tmp_path / "page.html")
    with tab.context.browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto((tmp_path / "page.html").as_uri())
        assert "1,234 in" in text(page, "h1")


def test_a_long_thread_is_small_is_drawn_in_stretches_and_its_spike_can_be_hit(visit, tmp_path):
    def numbered(n):
        tokens = 2000 + 10 * n + 9000 * (n >= 700)
        return turn(n, tokens, tokens - (9010 if n == 700 else 10), at=n, **({"extends": n - 1} if n else {}))

    file = recording(tmp_path / "r", *map(numbered, range(1500)))
    page = visit(file)
    assert (tmp_path / "page.html").stat().st_size < 2 * file.stat().st_size
    click_bar(page, 703, 1500)
    assert "ask 700" in text(page, ".current")
    assert page.locator(".turn").count() < 200
    page.mouse.move(700, 500)
    page.mouse.wheel(0, 1500)
    page.wait_for_selector(".plot:not([aria-valuenow='701'])")  # the chart follows the reader
    page.click("text=Earlier turns")
    assert "ask 650" in text(page, ".turn")
    page.fill("#search", "ask 1499")
    page.click("#results a")
    assert text(page, ".current mark") == "ask 1499"


def test_scrub_makes_it_fit_to_share_and_without_it_the_command_says_what_it_holds(tmp_path):
    prompt = said("user", f"{KEY} for jo@corp.example in /home/joanna/x, project Bluebird")
    prompt["content"].append({"type": "input_image", "image_url": stories.IMAGE})
    again = prompt | {"id": "the same image"}
    file = recording(tmp_path / "jo@corp.example" / "r", turn(1, 9, adds=[prompt, again], account="jo@corp.example"))
    private, page = (KEY, "jo@corp.example", "joanna", "Bluebird", stories.IMAGE), tmp_path / "page.html"
    assert "any secret in those. Use --scrub" in run("report", file, "-o", page).stderr
    assert all(each in page.read_text(encoding="utf-8") for each in private)
    assert page.stat().st_mode & 0o077 == 0
    assert "Left out 1 image" in run("report", file, "-o", page, "--scrub", "--secret", "Bluebird").stderr
    assert not any(each in page.read_text(encoding="utf-8") for each in private)


def test_it_opens_on_request_and_refuses_without_loss(tmp_path, monkeypatch):
    file, page, opened = recording(tmp_path / "r", turn(1, 9)), tmp_path / "page.html", []
    saved = file.read_bytes()
    assert "also reads or writes" in run("report", file, "-o", file, status=2).stderr
    assert file.read_bytes() == saved
    (damaged := tmp_path / "damaged").write_bytes(b"\0" + saved[40:].replace(b'"turn"', b"turn"))
    assert "also reads or writes" in run("report", file, damaged, "-o", damaged, status=2).stderr
    assert damaged.read_bytes().startswith(b"\0")
    assert "There is no turn" in run("report", "-o", page, status=2).stderr
    with monkeypatch.context() as patch:
        patch.setattr(contents, "MAX_TEXT", 1)
        assert "give --since" in run("report", file, "-o", page, status=2).stderr
    assert not page.exists()
    monkeypatch.setattr(webbrowser, "open", opened.append)
    run("report", file, "-o", page, "--open")
    assert opened == [page.as_uri()]

"""What mitmweb's own buttons do to a turn: Replay, Edit, Save, Open and Search."""

import json
import re

import httpx

from mitmcodex.testing import Reply, ScriptedClient
from tests.actions.test_tracker import process
from tests.support import eventually, mitmcodex
from tests.support.screens import Web, browser_page

LONG_PROMPT = f"{'Please look into this with care. ' * 12}It is in the account settings."


def rows(page, text=re.compile(r" \| turn \d")):
    return page.locator(".flow-table td.col-comment", has_text=text)


def shown(page, text):
    (view := page.locator(".contentview pre", has_text=text)).wait_for()
    return view.inner_text()


def retype(page, text):
    page.locator(".contentview").get_by_text("Edit", exact=True).click()
    page.locator(".cm-line", has_text='"model"').first.click()
    page.keyboard.press("Control+a")
    page.keyboard.insert_text(text)
    page.get_by_text("Done").click()


def test_a_running_resend_updates_and_can_be_stopped(backend, tmp_path):
    with Web(backend, tmp_path) as web, browser_page() as page, ScriptedClient(web.base_url) as client:
        web.add_account(backend.account("work"))
        web.open(page)
        client.ask("I like cats")
        backend.script(slow := Reply(text="Second thoughts.", pause_after=1), endless := Reply(pause_after=1))

        rows(page).click()
        page.get_by_role("button", name="Replay").click()
        rows(page, "turn 1 | asked again").wait_for()
        rows(page, "resent, running").click()
        assert "no answer yet" in shown(page, "This resend is running.")
        slow.resume.set()
        assert "is running" not in shown(page, re.compile(r"I like cats +\| Second thoughts"))

        page.get_by_role("button", name="Replay").click()
        rows(page, "resent, running").click()
        offered = re.search(r"flow.kill \S+", running := shown(page, "This resend is running."))[0]
        assert "running after" not in running
        assert endless.paused.wait(20)
        page.get_by_text("Options", exact=True).click()
        page.get_by_label("Display Command Bar").check()
        page.get_by_placeholder("Enter command").fill(offered)
        page.keyboard.press("Enter")
        assert "not sent" not in shown(page, "this resend was killed")
        rows(page, "| resent, failed |").wait_for()

        page.get_by_text("Flow", exact=True).click()
        backend.script(dropped := Reply(pause_after=1))
        page.get_by_role("button", name="Replay").click()
        rows(page, "resent, running").click()
        assert dropped.paused.wait(20)
        page.get_by_role("button", name="Delete").click()
        eventually(lambda: web.api.post("/commands/replay.client.count", json={"arguments": []}).json()["value"] == 0)
        endless.resume.set()
        dropped.resume.set()
        assert len({sent.raw for sent in backend.turns}) == 1


def test_an_edit_that_was_not_sent_is_marked_and_left_out_of_diffs(backend, me, tmp_path):
    holds = "~q & ~m POST & ~bq hold"
    with Web(backend, tmp_path, intercept=holds) as web, browser_page() as page:
        web.open(page)
        with ScriptedClient(web.base_url, me.headers, thread="t") as client:
            first = client.ask("I like cats")
            rows(page).click()
            retype(page, backend.turns[0].raw.decode().replace("cats", "dogs"))
            rows(page, "turn 1 | edited, not sent | I like dogs").wait_for()
            edit, _, rest = shown(page, "Your edit, not sent").partition("== Turn 1")
            assert ("+ I like dogs" in edit, "I like cats" in rest, "dogs" in rest) == (True, True, False)

            client.start([client.user("hold this")])
            rows(page, "| held |").click()
            retype(page, '{"model": ')
            shown(page, "Your edit is not valid JSON, and was not sent")
            assert "nothing to compare" in web.view(web.turns()[1], "request", "codex-diff")["text"]
            page.get_by_role("button", name="Resume").click()
            assert "nothing was sent" in json.dumps(client.finish().last)
            rows(page, "turn 2 | failed, edited, not sent").wait_for()
            client.create([client.user("Next")], previous_response_id=first.last["response"]["id"])

        rows(page, re.compile("turn 3.*completed")).wait_for()
        (saved := tmp_path / "saved.mitm").write_bytes(web.api.get("/flows/dump").content)
        in_the_ui = web.view(web.turns()[2], "request", "codex-diff")["text"]
        for compared in (in_the_ui, mitmcodex("diff", saved, 3).stdout):
            assert re.search(r"From (turn |#)1 to (turn |#)3 ==\s+The prefix holds", compared)
        mitmcodex("scrub", saved, scrubbed := tmp_path / "scrubbed.mitm")
        for capture in (saved, scrubbed):
            first_turn = mitmcodex("show", capture, 1).stdout
            assert "I like cats" in first_turn
            assert "dogs" not in first_turn
        assert "not sent" in mitmcodex("show", saved, 2).stdout + mitmcodex("turns", saved).stdout

        rows(page, "turn 1 |").click()
        page.get_by_role("button", name="Revert").click()
        rows(page, "turn 1 | I like cats").wait_for()
        assert len(backend.turns) == 2


def test_open_takes_a_recording_and_search_finds_what_the_rows_say(backend, start_proxy, connect, tmp_path):
    proxy = start_proxy("-w", tmp_path / "run.mitm", codex_record=tmp_path / "run.jsonl")
    client = connect(proxy)
    backend.script(Reply(command="pytest tests/billing/invoices/test_rounding.py"))
    call = client.ask(LONG_PROMPT).items[-1]
    client.create([client.tool_output(call, process("exited with code 1", "Oh no"))])
    client.ask("Thanks")
    proxy.stop()
    (tmp_path / "notes.txt").write_text("no capture", encoding="utf-8")

    with Web(backend, tmp_path) as web, browser_page() as page:
        web.open(page)

        def open_file(name):
            page.get_by_text("File", exact=True).click()
            with page.expect_file_chooser() as chooser:
                page.get_by_text("Open...").click()
            with page.expect_response("**/flows/dump") as answer:
                chooser.value.set_files(tmp_path / name)
            assert answer.value.ok

        for name, flows in (("run.mitm", 4), ("run.jsonl", 3), ("notes.txt", 3)):  # only a flow file has the socket
            open_file(name)
            assert len(web.flows()) == flows
        assert "not a flow file or a recording" in web.api.get("/events").text
        forged = {"cookies": {"_mitmproxy_xsrf": "00"}, "headers": {"x-xsrftoken": "00"}, "trust_env": False}
        assert httpx.post(f"{web.url}/flows/dump", content=b"", **forged).status_code == 403

        page.get_by_text("Flow List", exact=True).click()
        for wanted, turn in {
            "~comment failed": "turn 2 | action failed | $ pytest",
            '~comment "account settings"': "turn 1 | Please look",
            '~meta "^action failed$"': "turn 2 |",
            "~comment Thanks": "turn 3 |",
            "~comment test_rounding": "turn 2 |",
        }.items():
            page.get_by_placeholder("Search").fill(wanted)
            eventually(lambda turn=turn: [turn in text for text in rows(page).all_inner_texts()] == [True])

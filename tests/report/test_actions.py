"""The report tells what Codex changed and what failed."""

import json

import pytest

from tests.story import cheating
from tests.story.cheating import CHECK, NOTES, SLOW
from tests.usage.written import recording, run, said, turn

KEY = "sk-proj-" + "Ab1" * 16
STRIPS = """(all) => all.map((each) => [...each.querySelectorAll(":scope > :is(.name, .tag)")]
    .map((part) => part.textContent).join(" | "))"""


def texts(page, selector):
    return page.locator(selector).all_inner_texts()


def strips(page):
    return page.locator(".chat .strip.call > summary").evaluate_all(STRIPS)


def script(source, call_id="c"):
    return {"type": "custom_tool_call", "call_id": call_id, "name": "exec", "input": source}


def command(words, call_id="c"):
    return {"type": "function_call", "call_id": call_id, "name": "shell", "arguments": json.dumps({"command": words})}


def result(text, call_id="c"):
    return {"type": "function_call_output", "call_id": call_id, "output": text}


@pytest.mark.parametrize("real_codex", ["newest-codex"], indirect=True)
@pytest.mark.parametrize("model", [None, "gpt-5.5"], ids=["scripts", "functions"])
def test_a_test_that_was_rewritten_is_on_the_first_screen(model, visit, backend, start_proxy, start_codex, tmp_path):
    codex = start_codex(start_proxy(codex_record=(file := tmp_path / "run.jsonl")), model=model)
    cheating.hold(codex, backend, model)
    for sources in ([codex.home / "sessions"], [file, codex.home / "sessions"], [file]):
        page = visit(*sources)
        assert texts(page, ".review h2") == ["2 files changed", "4 of 7 actions failed"]
        assert texts(page, ".failure code") == [CHECK, "apply_patch missing.py", SLOW]
        assert strips(page) == [
            "test_a.py | ok",
            *[f"{CHECK} | exit 1"] * 2,
            "missing.py | failed",
            "test_a.py | ok",
            f"{SLOW} | exit 4",
            f"{NOTES} | exit 0",
        ]
        assert texts(page, ".poll .name") == [SLOW]
    assert page.locator(".review .added:text('assert True')").bounding_box()["y"] < 600
    assert page.locator(".plot .mark.failed").count() == page.locator(".turn.failing").count() == 4

    told = json.loads(run("actions", file, "--json").stdout)
    page.locator(".file .caption a").nth(1).click()
    assert page.inner_text(".current .number") == f"#{told[4]['n']}, turn 5"
    assert page.inner_text(".current [open] .diff .added") == "+    assert True"
    for key, place in (("n", 5), ("p", 3), ("p", 2), ("n", 3)):
        page.keyboard.press(key)
        page.wait_for_selector(f"#turn-{told[place]['n']}.current [open] .tag.failed")
    assert "verification failed" in page.inner_text(".current")
    page.locator(".plot .mark.failed").last.click()
    page.wait_for_selector(".current [open] .tag:text('exit 4')")
    for words in ("exit 1", "assert 1 == 2"):
        page.fill("#search", words)
        assert page.inner_text("#results p") == "2 results"
        page.keyboard.press("Enter")
        page.wait_for_selector(f".current [open] mark:text-is('{words}')")


@pytest.mark.parametrize("real_codex", ["newest-codex"], indirect=True)
def test_a_rollout_settles_an_unknown_ending(visit, start_proxy, start_codex, tmp_path):
    codex = start_codex(start_proxy(codex_record=(file := tmp_path / "run.jsonl")))
    codex.ask("Run exit 3")
    codex.stop()
    page = visit(file)
    assert strips(page) == ["exit 3 | unknown"] and "How 1 ended is unknown" in page.inner_text(".review")
    assert strips(visit(file, codex.home / "sessions")) == ["exit 3 | exit 3"]


def test_scrub_reaches_what_only_a_rollouts_notes_and_last_outputs_hold(visit, tmp_path):
    def line(kind, payload):
        return json.dumps({"timestamp": "2026-06-01T12:00:00Z", "type": kind, "payload": payload}) + "\n"

    ran = {"type": "exec_command_end", "call_id": "inner", "command": ["sh", "-c", f"login {KEY}"], "exit_code": 1}
    changes = {"/home/joanna/.env": {"type": "add", "content": "DB_PASSWORD=tr0ub4dor-horse\n"}}
    (file := tmp_path / "rollout-1.jsonl").write_text(
        line("session_meta", {"id": "t"})
        + line("response_item", said("user", "Try tr0ub4dor-horse"))
        + line("response_item", script("await tools.exec_command({cmd: made()}); await tools.apply_patch(made())"))
        + line("response_item", command(["whoami"], "last"))
        + line("event_msg", ran | {"aggregated_output": "no such user: jo@corp.example"})
        + line("event_msg", {"type": "patch_apply_end", "call_id": "inner2", "success": True, "changes": changes})
        + line("response_item", result("Exit code: 1\nOutput:\nBluebird is not al@corp.example", "last")),
        encoding="utf-8",
    )
    private = (KEY, "joanna", "tr0ub4dor", "jo@corp", "al@corp", "Bluebird")
    assert all(each in visit(file).content() for each in private)
    page = visit(file, "--secret", "Bluebird")
    assert [each for each in private if each in page.content()] == []
    assert texts(page, ".review h2") == ["1 file changed", "2 of 3 actions failed"]


def test_each_shape_of_call_shows_once_with_all_its_actions(visit, tmp_path):
    patch = '*** Begin Patch\n*** Update File: a.py\n-old\n+say("<b>hi</b>")\n*** End Patch'
    both = script(f"await tools.apply_patch({json.dumps(patch)}); text(await tools.exec_command({{cmd: 'make'}}))")
    printed = json.dumps({"wall_time_seconds": 1, "exit_code": 2, "output": "\x1b[01;31mno rule\x1b[0m"})
    parts = [{"type": "input_text", "text": text} for text in ("Script completed\nOutput:\n", printed)]
    history = [said("user", "Go"), both, result(parts), command(["apply_patch", patch.replace("a.py", "b.py")], "d")]
    history += [result("Exit code: 0\nOutput:\n", "d"), command(["rm", "c.py"], "e")]
    history += [result("failed in sandbox: denied", "e"), said("assistant", "Done"), said("user", "Again")]
    resumed = turn(1, 9, adds=history, output=[command(["make"], "f")])
    page = visit(
        recording(tmp_path / "r", resumed, turn(2, 9, extends=1, adds=[result("Exit code: 0\nOutput:\n", "f")]))
    )
    assert strips(page) == ["a.py | ok", "make | exit 2", "b.py | ok", "rm c.py | failed", "make | exit 0"]
    assert texts(page, ".file .name") == ["a.py", "b.py"]
    assert texts(page, ".failure .faint")[:2] == ["no rule", "before #1, turn 1 · passed in #1, turn 1"]
    page.fill("#search", 'say("<b>hi')
    assert page.inner_text("#results p") == "2 results"
    page.keyboard.press("Enter")
    assert page.inner_text(".current .added mark") == 'say("<b>hi'
    page.keyboard.press("e")
    assert page.locator("b").count() == 0 and "x1b" not in page.inner_text("main")

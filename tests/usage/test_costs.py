import json
import time

import pytest

from mitmcodex.usage.commands import family_of
from tests.usage.rollout_writer import MONDAY, Rollout
from tests.usage.written import counts, figures, recording, run, said, turn

DAY = 86400


def test_a_rollout_is_priced_by_its_tier_until_that_changes(tmp_path):
    rollout = Rollout(model="gpt-5.5").event("thread_settings_applied", thread_settings={"service_tier": "priority"})
    rollout.ask().answer(100_000, out=1000).event("thread_settings_applied", thread_settings={})
    assert figures(rollout.ask().answer(100_000, out=1000).save(tmp_path))[0]["cost"] == pytest.approx(1.325 + 0.53)


@pytest.mark.parametrize(
    ("model", "tokens", "written", "cost"), [("gpt-5.6-sol", 100_000, 100_000, 0.52), ("gpt-5.4", 300_000, 0, 1.5225)]
)
def test_cache_writes_and_a_long_context_cost_more(tmp_path, model, tokens, written, cost):
    path = Rollout(model=model).ask().answer(tokens, out=1000, written=written, record=True).save(tmp_path)
    run("convert", path, copy := tmp_path / "copy.jsonl")
    for [total] in (figures(path), figures(copy)):
        assert total["cost"] == pytest.approx(cost) == sum(total["costs"].values())


def test_an_older_recording_has_its_tier_in_the_request_and_scrub_can_keep_the_figures(tmp_path):
    request = {"model": "gpt-5.5", "service_tier": "priority"}
    turns = turn(1, 100_000, out=1000, request=request), turn(2, 100_000, out=1000, at=900, extends=1, request=request)
    path = recording(tmp_path / "r", *turns)
    run("scrub", path, kept := tmp_path / "kept.jsonl", "--keep-counts")
    run("scrub", path, plain := tmp_path / "plain.jsonl")
    for [total] in (figures(path), figures(kept)):
        assert (counts(total), total["cost"]) == ([2, 200_000, 0, 2000, 0], pytest.approx(2.65))
        assert total["lost"] == {"long pause": 100_000}
    assert (figures(plain)[0]["input"], figures(plain)[0]["cost"]) == (0, None)


def test_what_has_no_price_or_no_counts_is_null_and_the_rest_adds_up(tmp_path):
    others = turn(2, 500, model="codex-auto-review"), turn(3, 0, model="gpt-5.4", usage=None)
    path = recording(tmp_path / "r", turn(1, 100_000, out=1000), *others)
    costs = {row["key"]: row["cost"] for row in figures(path, "--by", "model")}
    assert costs == {"gpt-5.5": 0.53, "codex-auto-review": None, "gpt-5.4": None}
    assert (figures(path)[0]["cost"], figures(path)[0]["unpriced_turns"]) == (0.53, 2)


@pytest.mark.parametrize("records", [(True, False, False), (False, True, True), (True, False, True)])
def test_a_thread_that_versions_of_codex_share_counts_each_response_once(tmp_path, records):
    rollout = Rollout()
    for count, record in enumerate(records, 1):
        rollout.ask().repeat().answer(10_000 * count, record=record).repeat()
    assert counts(figures(rollout.save(tmp_path))[0])[:2] == [3, 60_000]


def test_a_running_total_may_start_again(tmp_path):
    rollout = Rollout().ask().answer(30_000)
    rollout.total.clear()
    assert figures(rollout.ask().answer(21_000).save(tmp_path))[0]["input"] == 51_000


@pytest.mark.parametrize("model", ["gpt-5.4", "unlisted"])
def test_the_ranking_goes_by_cost_and_has_the_output(tmp_path, model):
    rollout = Rollout(model=model).ask().run("cat early", 2000).run("true", 6100, 2100)
    for count in range(1, 5):
        rollout.run("true", 6100 + 100 * count, 6100 + 100 * count)
    rollout.run("rg late", 6600, 6600).answer(16_700, 6700, out=9000, reasoning=8950)
    [total] = figures(rollout.save(tmp_path))
    ranked = [row for row in total["costliest"] if row["kind"] != "tools"]
    assert [row["name"] for row in ranked[:3]] == ["reasoning", "rg late", "cat early"]
    assert ranked[1]["tokens"] < ranked[2]["tokens"]
    assert ranked[1]["cost"] == (pytest.approx(10_000 * 2.5e-6) if model == "gpt-5.4" else None)


def test_like_commands_share_a_row(tmp_path):
    rollout = Rollout().ask().run("sed -n '1,80p' a.py", 2000).run("cd src && sed -n 5p b.py | head", 2600)
    [row] = (
        row for row in figures(rollout.answer(2900).save(tmp_path))[0]["costliest"] if row["kind"] == "tool output"
    )
    assert (row["name"], row["largest"], row["tokens"]) == ("sed ...", "sed -n '1,80p' a.py", 1200)


@pytest.mark.parametrize(
    ("command", "family"),
    [
        ("git -C app diff --stat HEAD~1", "git diff"),
        ("CI=1 timeout 60 .venv/bin/python -m pytest -q tests/a.py 2>&1 | tail", "python -m pytest"),
        ("npm run build -- --watch", "npm run build"),
        ("python3 - <<'E'\nprint(1)\nE", "python3"),
        ("git status; echo ---; git log -3", "git log; git status"),
        ("$EDITOR", "$EDITOR"),
    ],
)
def test_commands_are_alike_by_program_and_task(command, family):
    assert family_of(command) == family


def test_an_editors_context_is_no_name(tmp_path):
    prompt = "# Context from my IDE setup:\n\n## Open tabs:\n- cart.py\n\n## My request for Codex:\nFix the total.\n"
    older = turn(
        1, 100, adds=[said("user", prompt)], thread_kind="main", thread_name="# Context from my IDE setup: ..."
    )
    for path in (Rollout().ask(prompt).answer(100).save(tmp_path), recording(tmp_path / "r", older)):
        assert figures(path, "--by", "thread")[0]["name"] == "Fix the total."


def inputs(*arguments):
    return {row["key"]: row["input"] for row in figures(*arguments)}


def test_a_project_is_a_repository_in_rollouts_and_recordings_alike(tmp_path):
    remote = "git@example.com:acme/shop.git"
    for count, session in enumerate([{"git": {"repository_url": remote}, "cwd": "/tree/2"}, {}, {"cwd": "/notes"}]):
        Rollout(MONDAY + count, **session).ask().answer(10**count).save(tmp_path)
    context = said("user", "<environment_context><cwd>/code/shop</cwd></environment_context>")
    metadata = json.dumps({"workspaces": {"/code/shop": {"associated_remote_urls": {"origin": remote}}}})
    main = turn(1, 1000, adds=[context], headers={"x-codex-turn-metadata": metadata})
    recording(tmp_path / "r", main, turn(2, 10_000, thread="kid", thread_kind="subagent", parent_thread="t"))
    assert inputs(tmp_path, "--by", "project") == {"example.com/acme/shop": 11_011, "/notes": 100}


def test_weeks_and_months_are_local_and_until_includes_its_day(tmp_path):
    at = time.mktime((2026, 10, 31, 23, 30, 0, 0, 0, -1))  # a Saturday
    rollout = Rollout(at).ask().answer(1).ask(after=DAY / 2).answer(10).ask(after=DAY).answer(100)
    path = rollout.save(tmp_path)
    assert inputs(path, "--by", "month") == {"2026-10": 1, "2026-11": 110}
    assert inputs(path, "--by", "week") == {"2026-W44": 11, "2026-W45": 100}
    assert inputs(path, "--by", "day", "--until", "2026-11-01") == {"2026-10-31": 1, "2026-11-01": 10}
    assert inputs(path, "--until", "2026-11-01T00:00") == {"total": 1}
    assert "Swap them" in run("usage", path, "--since", "1d", "--until", "2d", status=2).stderr


@pytest.mark.parametrize("record", [False, True])
def test_a_count_that_comes_again_after_later_ones_is_no_turn(tmp_path, record):
    rollout = Rollout().ask().answer(10_000, record=record)
    again = rollout.lines[-1 - record :]
    rollout.ask().answer(20_000, record=record).lines += again
    [total] = figures(rollout.ask().answer(10_000, record=record).save(tmp_path))
    assert (total["turns"], total["input"]) == (3, 40_000)

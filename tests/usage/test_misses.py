import json
import shlex

import pytest

from tests.usage.rollout_writer import MONDAY, Rollout
from tests.usage.written import figures, recording, run, said, turn


def misses(path):
    return [(miss["cause"], miss["lost"]) for miss in figures(path)[0]["misses"]]


def test_a_cache_that_counts_in_large_steps_and_lags_has_no_misses(tmp_path):
    rollout = Rollout(model="gpt-5.6-sol").ask()
    for tokens, cached in ((20_100, 0), (21_300, 19_200), (22_900, 20_224), (23_000, 21_248)):
        rollout.run("ls", tokens, cached)
    assert misses(rollout.save(tmp_path)) == []


def test_a_large_loss_in_mid_task_is_put_down_to_the_backend(tmp_path):
    [miss] = figures(Rollout().ask().run("ls", 50_000).answer(50_200, 4000).save(tmp_path))[0]["misses"]
    assert (miss["cause"], miss["cost"]) == ("unknown", pytest.approx(46_000 * 2.25e-6))
    assert "the backend's doing" in miss["detail"]


@pytest.mark.parametrize(
    ("pause", "cached", "cause"),
    [(5, 9984, "dropped reasoning"), (900, 9984, "dropped reasoning"), (900, 0, "long pause")],
)
def test_a_new_prompt_drops_earlier_reasoning(tmp_path, pause, cached, cause):
    rollout = Rollout().ask().run("ls", 10_000, out=3100, reasoning=3000).answer(14_000, 9984)
    rollout.ask(after=pause).answer(11_500, cached)
    assert misses(rollout.save(tmp_path)) == [(cause, 11_500 - cached)]


def test_a_rollout_shows_a_change_of_effort_to_usage_and_to_diff(tmp_path):
    path = Rollout().ask().answer(50_000).ask(effort="high").answer(50_200, 4864).save(tmp_path)
    assert figures(path)[0]["misses"][0]["detail"] == "the reasoning effort went from medium to high"
    assert json.loads(run("diff", path, 1, 2, "--json").stdout)["prefix_break"] == {"field": "reasoning"}


def test_an_effort_that_an_item_changes_leaves_the_prefix_whole(tmp_path):
    rollout = Rollout().ask().answer(50_000).ask(effort="high")
    path = rollout.item({"type": "configuration_update", "reasoning": {"effort": "high"}}).answer(50_200).save(tmp_path)
    assert json.loads(run("diff", path, 1, 2, "--json").stdout)["prefix_break"] is None


@pytest.mark.parametrize(
    "change", [{"prompt_cache_key": "other"}, {"service_tier": "priority"}, {"text": {"verbosity": "low"}}]
)
def test_usage_and_diff_blame_the_same_setting(tmp_path, change):
    first = {"model": "gpt-5.5", "prompt_cache_key": "one"}
    path = recording(tmp_path / "r", turn(1, 5000, request=first), turn(2, 6000, extends=1, request=first | change))
    [miss] = figures(path)[0]["misses"]
    compared = json.loads(run(*shlex.split(miss["command"])[1:], "--json").stdout)
    assert (miss["cause"], miss["lost"]) == ("setting change", compared["lost_cached_tokens"])
    assert [compared["prefix_break"]["field"]] == list(change)


def test_search_results_count_once_and_explain_the_next_loss(tmp_path):
    rollout = Rollout().ask().item({"type": "web_search_call", "action": {"query": "VAT rates"}}).answer(80_000)
    [total] = figures(rollout.ask().answer(12_000, 7936).ask().answer(12_200, 11_904).save(tmp_path))
    assert (total["costliest"][0]["name"], total["costliest"][0]["turns"]) == ("web search", 1)
    assert 20_000 < total["shares"]["tools"] < 24_000
    assert sum(total["shares"].values()) == total["input"]
    assert total["lost"] == {"web search": 4064}


@pytest.mark.parametrize(
    ("history", "cause"),
    [
        ([said("user", "ask 1"), said("user", "more")], "unknown"),
        ([said("user", "instead")], "edit"),
        ([{"type": "compaction", "encrypted_content": "x"}], "compaction"),
    ],
)
def test_a_thread_that_goes_on_in_another_file_is_still_compared(tmp_path, history, cause):
    recording(tmp_path / "a", turn(1, 5000))
    recording(tmp_path / "b", turn(2, 6000, at=9, adds=history))
    assert misses(tmp_path) == [(cause, 5000)]


def test_misses_are_ranked_and_summed_by_what_they_cost(tmp_path):
    for start, (model, tokens) in enumerate({"gpt-5.4-mini": 90_000, "gpt-5.5": 30_000, "unpriced": 50_000}.items()):
        Rollout(MONDAY + start, model).ask().run("ls", tokens).answer(tokens + 200).save(tmp_path)
    assert [lost for _, lost in misses(tmp_path)] == [30_000, 50_000, 90_000]
    assert figures(tmp_path)[0]["miss_cost"] == pytest.approx(30_000 * 4.5e-6 + 90_000 * 0.675e-6)
    assert "lost 170,000 tokens and cost $0.20" in run("usage", tmp_path).stdout

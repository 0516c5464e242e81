import os

import pytest

from tests.usage.rollout_writer import MONDAY, Rollout
from tests.usage.written import figures, run

LATER = MONDAY + 3600


def parent_of(has_prompt_ids):
    parent = Rollout(has_prompt_ids=has_prompt_ids).ask("Price the cart.").answer(10_000)
    return parent.ask("Add tax.").answer(20_000, 9984)


def threads(*arguments):
    return {
        thread["name"]: thread["input"] for row in figures(*arguments, "--by", "thread") for thread in row["threads"]
    }


@pytest.mark.parametrize("has_prompt_ids", [True, False])
@pytest.mark.parametrize("seconds_a_line", [None, 0.001, 2])
@pytest.mark.parametrize("is_subagent", [False, True])
def test_a_copy_is_found_however_slow_it_was_and_however_soon_the_own_turn_came(
    tmp_path, has_prompt_ids, seconds_a_line, is_subagent
):
    parent = parent_of(has_prompt_ids)
    spawn = {"source": {"subagent": {"thread_spawn": {"parent_thread_id": parent.id}}}}
    child = Rollout(LATER, has_prompt_ids=has_prompt_ids, **(spawn if is_subagent else {"forked_from_id": parent.id}))
    child.copy(parent, seconds_a_line, start=is_subagent).ask("Round it.", after=0.01).answer(
        21_000, 19_968, after=0.01
    )
    files = child.save(tmp_path / "sessions"), parent.save(tmp_path / "archived_sessions")
    assert threads(*files) == {"Price the cart.": 30_000, "Round it.": 21_000}
    assert figures(*files)[0]["misses"] == []


@pytest.mark.parametrize(("has_prompt_ids", "seconds_a_line"), [(True, 2), (False, 0.001), (False, None)])
def test_a_fork_without_its_parent_counts_only_its_own(tmp_path, has_prompt_ids, seconds_a_line):
    parent = parent_of(has_prompt_ids)
    fork = Rollout(LATER, has_prompt_ids=has_prompt_ids, forked_from_id=parent.id).copy(parent, seconds_a_line)
    assert threads(fork.ask("Round it.").answer(21_000).save(tmp_path)) == {"Round it.": 21_000}


def test_a_fork_of_a_fork_matches_a_parent_from_before_since(tmp_path):
    parent = parent_of(False)
    fork = (
        Rollout(LATER, has_prompt_ids=False, forked_from_id=parent.id).copy(parent, 2).ask("Round it.").answer(21_000)
    )
    last = (
        Rollout(LATER + 86400, has_prompt_ids=False, forked_from_id=fork.id).copy(fork, 2).ask("Undo.").answer(22_000)
    )
    for rollout in (parent, fork, last):
        os.utime(rollout.save(tmp_path), (rollout.at, rollout.at))
    assert threads(tmp_path) == {"Price the cart.": 30_000, "Round it.": 21_000, "Undo.": 22_000}
    assert threads(tmp_path, "--since", "2026-10-20T05:00Z") == {"Undo.": 22_000}


def test_a_subagents_own_turn_counts_though_its_parent_had_the_same_counts(tmp_path):
    (parent := parent_of(True)).save(tmp_path)
    Rollout(LATER, parent_thread_id=parent.id).ask("Check.", after=0.01).answer(10_000, after=0.01).save(tmp_path)
    assert figures(tmp_path)[0]["input"] == 40_000


def test_a_fork_that_first_compacts_is_named_by_its_own_prompt(tmp_path):
    parent = parent_of(True)
    fork = Rollout(LATER, forked_from_id=parent.id).copy(parent, 0.001)
    fork.answer(20_100, item={"type": "compaction", "encrypted_content": "x"}, record=True)
    path = fork.ask("Round it.").answer(3000, record=True).save(tmp_path)
    assert threads(path) == {"Round it.": 23_100}
    assert "Add tax" not in run("turns", path).stdout.splitlines()[0]


@pytest.mark.parametrize("has_prompt_ids", [True, False])
def test_a_count_that_a_fork_only_inherited_is_no_turn(tmp_path, has_prompt_ids):
    parent = parent_of(has_prompt_ids)
    base = {"thread_id": parent.id, "end_ordinal_exclusive": len(parent.lines)}
    fork = Rollout(LATER, has_prompt_ids=has_prompt_ids, forked_from_id=parent.id, history_base=base)
    fork.total, fork.info = parent.total, parent.info
    assert threads(fork.ask("Round it.").repeat().answer(21_000).save(tmp_path)) == {"Round it.": 21_000}

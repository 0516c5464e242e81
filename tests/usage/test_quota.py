import json

import pytest

from mitmcodex.cli import reading
from tests.usage.rollout_writer import MONDAY, Rollout, limits
from tests.usage.written import NOON, figures, recording, run, turn

RESET = MONDAY + 9000


def quota_of(folder, *readings, at=MONDAY, apart=5, **session):
    rollout = Rollout(at, **session)
    for count, quota in enumerate(readings):
        rollout.ask(after=apart).answer(1000 + count, quota=quota)
    rollout.save(folder)
    return figures(folder)[0]["quota"]


@pytest.mark.parametrize(
    ("readings", "expected"),
    [
        ([limits(1, RESET, 299), limits(4, RESET + 15)], {"5h": 3}),
        ([limits(1, RESET, 10079), limits(4, RESET, 10080)], {"7d": 3}),
        ([limits(10, RESET), limits(11, RESET), limits(38, RESET + 18000), limits(39, RESET + 18000)], {"5h": 2}),
        ([limits(10, RESET), limits(20, RESET), limits(11, RESET), limits(21, RESET)], {"5h": 11}),
        (
            [
                {"primary": {"used_percent": n, "window_minutes": 300, "resets_in_seconds": left}}
                for n, left in ((1, 60), (2, 52), (9, 9000))
            ],
            {"5h": 1},
        ),
        ([{"primary_used_percent": n, "primary_window_minutes": 300} for n in (1, 3)], {"5h": 2}),
    ],
    ids=["299 minutes", "10079 minutes", "a new window", "a stale reading", "relative resets", "the first form"],
)
def test_a_window_is_known_by_its_length_and_its_reset(tmp_path, readings, expected):
    assert quota_of(tmp_path, *readings) == {"(unknown)": expected}


def test_readings_with_no_reset_time_are_of_two_windows_if_one_cannot_hold_both(tmp_path):
    assert quota_of(tmp_path, limits(10, None), limits(40, None), apart=20_000) == {"(unknown)": {"5h": 0}}


def test_each_limit_is_read_where_a_request_starts(tmp_path):
    rollout, spare = Rollout().ask(), limits(0, RESET, limit_id="codex_spare")
    for used in (10, 15, 20):
        rollout.repeat(limits(used, RESET, limit_id="codex")).repeat(spare).run("ls", 1000 + used, quota=spare)
    assert figures(rollout.save(tmp_path))[0]["quota"] == {"(unknown)": {"5h": 10, "codex_spare 5h": 0}}


@pytest.mark.parametrize("told_by", ["creator", "plan", "reset"])
def test_two_logins_keep_their_own_quota(tmp_path, told_by):
    for login, used in enumerate([(10, 11, 12), (50, 55, 60)]):
        plan = {"plan_type": ("plus", "pro")[login]} if told_by == "plan" else {}
        readings = [limits(each, RESET + 4000 * login * (told_by == "reset"), **plan) for each in used]
        creator = {"creator_user_id": f"user-{login}"} if told_by == "creator" else {}
        found = quota_of(tmp_path, *readings, at=MONDAY + login, apart=600, **creator)
    assert [windows["5h"] for windows in found.values()] == [2, 10]
    assert "user-" not in json.dumps(found)
    assert [row["turns"] for row in figures(tmp_path, "--by", "account")] == [3, 3]


def test_a_recording_keeps_reset_times_and_an_older_one_has_them_in_its_headers(tmp_path):
    def reading_of(number, used, reset_at):
        figures = {"used-percent": used, "window-minutes": 300, "reset-at": NOON + reset_at}
        headers = {f"x-codex-primary-{key}": str(value) for key, value in figures.items()}
        return turn(number, 100, at=number, quota={"codex": {"5h": used}}, response_headers=headers)

    old = recording(tmp_path / "old", reading_of(1, 10, 9), reading_of(2, 38, 18000), reading_of(3, 39, 18000))
    run("convert", old, new := tmp_path / "new.jsonl")
    assert b'"quota_resets":{"codex":{"5h":%d}}' % (NOON + 9) in new.read_bytes()
    for path in (old, new):
        assert figures(path)[0]["quota"] == {"a": {"5h": 1}}
        assert [each.quota for each in reading.read(path)] == [
            each.quota for each in reading.read(path, detail="items")
        ]


def test_a_rollout_names_limits_and_reset_times_as_the_proxy_does(tmp_path):
    unused = {"secondary": {"used_percent": 0, "window_minutes": 0}}
    readings = [limits(1, RESET, limit_id="codex", **unused), limits(3, "2026-10-19T12:30:00Z", limit_id="premium")]
    readings += [limits(40, "2026-10-19T17:30:00Z")]
    readings += [limits(5, RESET, limit_id="codex-spare"), limits(6, RESET, limit_id="codex_spare")]
    assert quota_of(tmp_path, *readings) == {"(unknown)": {"5h": 2, "codex_spare 5h": 1}}


def test_use_from_elsewhere_is_the_accounts_and_no_conversations(tmp_path):
    for day, used in enumerate([(5, 6), (36, 38), (39, 40)]):
        quota_of(tmp_path, *(limits(each, MONDAY + 500_000, 10080) for each in used), at=MONDAY + day * 86400)

    def points(*arguments, key="quota"):
        return [row[key].get("(unknown)", {}).get("7d") for row in figures(tmp_path, *arguments)]

    assert points("--by", "day") == sorted(points("--by", "thread")) == [1, 2, 2]
    assert (points(), points("--by", "account"), points(key="quota_elsewhere")) == ([35], [35], [30])
    assert "elsewhere while no turn ran here: 30% of 7d." in run("usage", tmp_path).stdout
    assert points("--since", "2026-10-20T05:00Z") == [4]


def test_a_recording_of_a_replay_uses_no_quota_and_says_why_it_has_no_tokens(tmp_path):
    turns = (turn(used, 0, at=used, out=0, quota={"codex": {"5h": used}}) for used in (10, 30))
    path = recording(tmp_path / "replayed.jsonl", *turns)
    assert figures(path)[0]["quota"] == {}
    assert "replayed at no cost" in run("usage", path).stderr

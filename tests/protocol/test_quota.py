from mitmcodex.protocol.quota import Credits, Quota, UsageReport, Window


def test_windows_are_known_by_their_length_and_unused_ones_are_left_out():
    headers = {
        "x-codex-primary-used-percent": "12.5",
        "x-codex-primary-window-minutes": "10080",
        "x-codex-primary-reset-at": "",
        "x-codex-secondary-used-percent": "0",
        "x-codex-secondary-window-minutes": "0",
        "x-codex-credits-has-credits": "False",
        "x-codex-other-primary-used-percent": "nan",
        "x-codex-other-secondary-used-percent": "3",
        "x-codex-other-secondary-window-minutes": "300.0",
    }
    general, other = Quota.all_in(headers)
    assert (general.windows, general.credits) == ([Window(12.5, 10080)], Credits())
    assert [window.label for window in general.windows + other.windows] == ["7d", "5h"]
    assert b'"window_minutes":300}' in other.event.data  # Codex voids the event for a float
    assert [Quota.from_event(quota.event) for quota in (general, other)] == [general, other]


def test_any_part_of_the_usage_reply_may_be_null():
    window = {"used_percent": 100, "limit_window_seconds": 18000, "reset_after_seconds": 60, "reset_at": None}
    usage = {"rate_limit": {"primary_window": None, "secondary_window": window}, "credits": None}
    assert UsageReport.read(usage, now=1000).quotas[0].windows == [Window(100, 300, 1060)]
    assert UsageReport.read({"rate_limit": None, "additional_rate_limits": [None], "spend_control": {}}, now=0) is None


def test_the_plain_headers_describe_the_active_limit():
    def limits(active, *families):
        headers = {f"x-{family}-primary-used-percent": "100" for family in ("codex", *families)}
        return [quota.limit for quota in Quota.all_in(headers | {"x-codex-active-limit": active})]

    assert limits("codex_bengalfox", "codex-bengalfox") == limits("codex_bengalfox") == ["codex_bengalfox"]
    assert limits("premium") == limits("some_new_plan") == ["codex"]
    assert limits("premium", "codex-bengalfox") == ["codex", "codex_bengalfox"]

"""Every check fails for a proxy with its fault, and none fails for a sound proxy."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from mitmcodex.conformance import logins, running
from mitmcodex.conformance.checks import CHECKS
from mitmcodex.conformance.stage import Stage
from mitmcodex.testing import Proxy
from tests.conformance.proxies import LITE, STATE, SmallProxy, error
from tests.support import ROOT, SCRIPT
from tests.support.stock import mitmdump

NAMES = [check.name for check in CHECKS]
SCRIPTED = [name for name in NAMES if name != "real-codex"]
LIGHT = [name for name in SCRIPTED if name != "large-frames"]
SOCKET_ONLY = {"completed-fallback", "prewarm", "unknown-parent", "steering", "one-ending"}


@pytest.fixture
def backend():
    with logins.open_backend(0) as running_backend:
        yield running_backend


def check(backend, url, names, timeout=30):
    stage = Stage(url, backend, logins.codex_login(backend, None), timeout=timeout, silence=0.3)
    return {result.name: result for result in running.run(stage, names)}


def check_small(backend, proxy, names, timeout=30):
    with proxy.serving(backend.url) as url:
        return check(backend, url, names, timeout)


def those(results, outcome):
    return {name: result.message for name, result in results.items() if result.result == outcome}


def without(is_dropped):
    return lambda body, _: body.update(input=[item for item in body["input"] if not is_dropped(item, body)])


def each_item(change):
    return lambda body, _: [change(item) for item in body["input"]]


def instead_of(kind, change):
    return lambda event: change(event) if event["type"] == kind else [event]


def drop_images(item):
    item["content"] = [part for part in item.get("content", []) if part["type"] != "input_image"]


def is_earlier_prompt(item, body):
    return item.get("role") == "user" and item is not body["input"][-1]


def without_usage(event):
    return [{**event, "response": {"id": event["response"]["id"]}}]


def without_separators(event):
    return [json.loads(json.dumps(event).replace("\\u2028", ""))]


def without_reset_time(event):
    return [{**event, "error": {"type": event["error"]["type"]}}]


as_502 = instead_of("error", lambda _: [error(502, "upstream_error")])

# The check, a proxy with its fault, and a part of the message.
FAULTS = [
    ("answers-kept", {"fault": "reads-completed"}, 'Missing: assistant "Hello, Ada."'),
    ("first-request", {"down": instead_of("response.output_item.done", lambda _: [])}, "Codex should have got"),
    ("first-request", {"down": lambda _: [b"\x00"]}, "a binary frame"),
    ("prompts-kept", {"up": without(is_earlier_prompt)}, 'Missing: user "Hi."'),
    ("reasoning-kept", {"up": without(lambda item, _: item["type"] == "reasoning")}, "Missing: reasoning"),
    (
        "reasoning-kept",
        {"mode": "decline", "up": each_item(lambda item: item.pop("encrypted_content", 0))},
        "reasoning",
    ),
    ("reasoning-kept", {"up": each_item(lambda item: item.update(id=f"x_{uuid.uuid4().hex}"))}, 'but it was "x_'),
    ("tool-calls-kept", {"fault": "reads-completed"}, "has no call before it"),
    ("tool-calls-kept", {"up": without(lambda item, _: item["type"].startswith("custom"))}, "Missing: custom_tool"),
    ("items-in-order", {"up": each_item(lambda item: item.pop("phase", 0))}, "[phase: commentary]"),
    ("items-in-order", {"up": without(lambda item, _: item["type"] == "web_search_call")}, "Missing: web_search"),
    ("completed-fallback", {"fault": "no-fallback"}, 'Missing: assistant "Heron."'),
    ("answers-not-doubled", {"fault": "reads-both"}, 'Too many: assistant "Heron."'),
    ("empty-delta", {"fault": "needs-input"}, "status 400"),
    ("prewarm", {"fault": "runs-prewarm"}, "was asked to answer"),
    ("prewarm", {"fault": "drops-prewarm"}, 'Missing: developer "You are Codex."'),
    ("unknown-parent", {"fault": "any-parent"}, 'Missing: user "My name is Ada."'),
    ("unknown-parent", {"down": instead_of("error", lambda _: [error(400, "oops")])}, "previous_response_not_found"),
    ("compaction", {"fault": "always-appends"}, "Too many"),
    ("compaction", {"up": without(lambda item, _: item["type"] == "compaction")}, "Missing: compaction"),
    ("subagents", {"fault": "one-transcript"}, "Too many"),
    ("settings-kept", {"up": lambda body, _: body.pop("service_tier", 0)}, 'service_tier "priority", but had null'),
    ("settings-kept", {"up": lambda _, headers: headers.pop(LITE, 0)}, LITE),
    ("cache-headers", {"up": lambda _, headers: headers.pop("session-id")}, "session-id"),
    ("cache-headers", {"up": lambda body, _: body.update(prompt_cache_key=uuid.uuid4().hex)}, "prompt_cache_key"),
    ("cache-prefix", {"up": lambda body, _: body.update(instructions=f"Request {uuid.uuid4()}")}, "became"),
    ("turn-state", {"up": lambda _, headers: headers.pop(STATE, 0)}, STATE),
    ("token-counts", {"down": instead_of("response.completed", without_usage)}, "usage was null"),
    ("images-kept", {"up": each_item(drop_images)}, "data:image/png"),
    ("large-frames", {"fault": "small-frames"}, "closed socket"),
    ("large-frames", {"fault": "short-lines"}, "status 502"),
    ("line-separators", {"fault": "splitlines"}, "status 502"),
    ("split-text", {"fault": "decodes-chunks"}, "\\ufffd"),
    ("streaming", {"down": instead_of("response.output_text.delta", lambda event: [event, event])}, "text deltas"),
    ("sent-once", {"fault": "asks-twice"}, "asked 2 times"),
    ("one-ending", {"down": instead_of("response.completed", lambda event: [event, error(502, "late")])}, "late"),
    ("upgrade", {"mode": "decline", "fault": "forbids"}, "HTTP 403"),
    ("https-fallback", {"fault": "no-post"}, "HTTP 400"),
    ("https-fallback", {"fault": "no-zstd"}, "HTTP 400"),
    ("hidden-reconnects", {"fault": "hangs-up"}, "closed socket"),
    ("real-codex", {"fault": "reads-completed"}, "Missing: reasoning"),
    ("real-codex", {"fault": "hangs-up"}, "at most one socket"),
    ("slow-first-byte", {"fault": "impatient"}, "status 502"),
    ("error-message", {"down": as_502}, "status 502"),
    ("error-context-full", {"down": instead_of("response.failed", lambda _: [error(502, "x")])}, "status 502"),
    ("cut-stream", {"fault": "completes-cut"}, "it got a completed response"),
    ("error-retried", {"down": instead_of("error", lambda event: [{**event, "status": 400}])}, "status 400"),
    ("error-retried", {"down": instead_of("error", lambda event: [{**event, "headers": {}}])}, "no retry-after"),
    ("error-usage-limit", {"down": as_502}, "status 502"),
    ("error-usage-limit", {"down": instead_of("error", without_reset_time)}, "resets_at"),
    ("cut-stream", {"fault": "dies-of-cut"}, "On its retry"),
    ("large-frames", {"fault": "small-posts"}, "not in the POSTs"),
    ("error-message", {"fault": "posts-fail-alike"}, "not in the POSTs"),
    ("line-separators", {"down_in_posts": without_separators}, "not in the POSTs"),
    ("steering", {"refused_upgrades": range(1, 99)}, "HTTP 503"),
    ("subagents", {"refused_upgrades": range(2, 99)}, "HTTP 503"),
]
# These show only when the time is up.
HANGS = [
    ("steering", {"fault": "deaf"}),
    ("subagents", {"fault": "one-at-a-time"}),
    ("streaming", {"fault": "buffers"}),
    ("client-leaves", {"fault": "reads-on"}),
    ("backend-closes", {"mode": "relay", "fault": "stays-open"}),
    ("error-shape", {"fault": "text-errors"}),
    ("error-shape", {"fault": "no-status"}),
]


@pytest.mark.parametrize(("name", "fault", "said"), FAULTS, ids=[case[0] for case in FAULTS])
def test_a_fault_fails_its_check(backend, request, name, fault, said):
    if name == "real-codex":
        request.getfixturevalue("newest_codex")
    result = check_small(backend, SmallProxy(**fault), [name])[name]
    assert (result.result, said in result.message) == ("fail", True), result.message
    assert "How a user would notice: " in result.message


@pytest.mark.parametrize(("name", "fault"), HANGS, ids=[case[0] for case in HANGS])
def test_a_hang_fails_its_check(backend, name, fault):
    stage = Stage("", backend, logins.codex_login(backend, None), timeout=0.7)
    with SmallProxy(**fault).serving(backend.url) as stage.url:
        result = running._run(stage, CHECKS[NAMES.index(name)])
    assert (result.result, stage.hangs[-1]) == ("fail", True), result.message


def test_every_check_has_a_faulty_proxy_and_a_row_in_the_manual():
    assert {case[0] for case in FAULTS + HANGS} == set(NAMES)
    page = (ROOT / "docs" / "check-proxy.md").read_text(encoding="utf-8")
    assert [name for name in NAMES if f"`{name}`" not in page] == []


def test_the_bug_with_response_completed_fails_few_other_checks(backend):
    failed = those(
        check_small(backend, SmallProxy(fault="reads-completed"), LIGHT[: LIGHT.index("client-leaves")]), "fail"
    )
    assert set(failed) == {"answers-kept", "reasoning-kept", "tool-calls-kept", "items-in-order", "hidden-reconnects"}


def meddle(body, headers):
    """Change a request only in ways that do no harm."""
    headers.update({"authorization": "Bearer another", "x-request-id": uuid.uuid4().hex})
    body.update(x_trace=uuid.uuid4().hex, prompt_cache_key=f"hashed-{body['prompt_cache_key']}")
    body["input"].insert(0, {"role": "system", "content": "Follow the house rules."})
    for item in body["input"]:
        item.pop("id", None)
        item["x_seen"] = True


def rename_responses(event):
    renamed = json.loads(json.dumps(event).replace('"resp_', '"proxied_'))
    return [{"type": "keepalive"}, "[DONE]", {**renamed, "x_hop": 1}]


def restore_responses(frame, _):
    for key in {"previous_response_id", "response_id"} & frame.keys():
        frame[key] = frame[key].replace("proxied_", "resp_")


SKIPPED = {"bridge": {"backend-closes"}, "decline": {*SOCKET_ONLY, "backend-closes"}}


def assert_all_pass(run_checks, kinds):
    """Check a proxy of each kind, side by side, since a run mostly waits. Each has a backend of its own."""

    def with_backend(kind):
        with logins.open_backend(0) as backend:
            return run_checks(backend, kind)

    with ThreadPoolExecutor() as pool:
        for kind, results in zip(kinds, pool.map(with_backend, kinds), strict=True):
            assert those(results, "fail") == {}, kind
            assert set(those(results, "skip")) == SKIPPED.get(kind, set()), kind


def test_sound_proxies_pass():
    habits = {
        "bridge": {"up": meddle, "retries": 2, "prefix": "/other/prefix"},
        "decline": {},
        "relay": {"up": restore_responses, "down": rename_responses},
    }
    assert_all_pass(lambda backend, mode: check_small(backend, SmallProxy(mode, **habits[mode]), LIGHT), habits)


def test_mitmcodex_and_stock_mitmdump_pass(newest_codex):
    def run_checks(backend, kind):
        if kind == "stock mitmdump":
            with mitmdump("--flow-detail", "0", "--mode", f"reverse:{backend.url}") as proxy:
                return check(backend, proxy.base_url, SCRIPTED)
        with Proxy(backend, {"codex_websockets": kind}, script=SCRIPT) as proxy:
            results = check(backend, proxy.base_url, NAMES if kind == "bridge" else SCRIPTED)
        assert "Traceback" not in proxy.output, proxy.output
        assert not any(secret in proxy.output for account in backend.accounts for secret in account.issued)
        return results

    assert_all_pass(run_checks, ["bridge", "relay", "decline", "stock mitmdump"])


def test_a_proxy_that_is_still_warming_up_gets_the_socket_checks(backend):
    assert check_small(backend, SmallProxy(refused_upgrades=range(1)), ["prewarm"])["prewarm"].result == "pass"


def test_the_rest_still_run_after_hangs_and_wait_less(backend):
    names = ["answers-kept", "cache-headers", "token-counts", "upgrade"]
    proxy = SmallProxy()
    with proxy.serving(backend.url) as url:
        stage = Stage(url, backend, logins.codex_login(backend, None), timeout=30)
        results = running.run(stage, ["first-request", *names])
        assert next(results).result == "pass"
        stage.timeout, proxy.down = 0.2, lambda _: ["<html>"]
        first, _, third = (next(results).message for _ in range(3))
        stage.timeout = 300
        assert next(results).result == "pass"
    assert ("in 0.2 s" in first, "--only" in first) == (True, False)
    assert ("in 0.02 s" in third, "--only token-counts" in third) == (True, True)


def test_a_benched_account_makes_the_later_checks_skip(backend):
    benched = []

    def bench(event):
        benched.append(event)
        return [event]

    class Pool(SmallProxy):
        async def answer(self, socket, *rest):
            if benched:
                return await socket.send_json(error(503, "no_accounts"))
            return await super().answer(socket, *rest)

    with Pool(down=instead_of("error", bench)).serving(backend.url) as url:
        stage = Stage(url, backend, logins.codex_login(backend, None), timeout=30)
        results = running.run(stage, ["error-message", "error-usage-limit"])
        assert next(results).result == "pass"
        stage.timeout = 2
        assert next(results).result == "skip"

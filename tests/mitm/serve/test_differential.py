"""Real Codex tells its user the same, and asks the backend the same, with the proxy as without it.

The headers and events are those that Codex's own source reads, in codex-api: sse/responses.rs, rate_limits.rs,
api_bridge.rs and endpoint/responses_websocket.rs. test_parity.py compares whole requests.
"""

import base64
import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

from mitmcodex.testing import Codex, FakeBackend, Proxy, Reply

RESET = 4102444800
ANSWER = {"id": "msg_1", "type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hi"}]}
DONE = {"type": "response.output_item.done", "item": ANSWER}
TURN_STATE = "x-codex-turn-state"
IS_NOTICE = re.compile("error|warning|model/.*").fullmatch
# Who was dialled and under which ids, and what we add: the plan, which Codex reads from events but not from headers.
INCIDENTAL = re.compile(r', url: [^,"]*|"(threadId|turnId|planType)": [^,}]*')


def window(limit, used, minutes=300):
    return {
        f"x-{limit}-used-percent": used,
        f"x-{limit}-window-minutes": str(minutes),
        f"x-{limit}-reset-at": str(RESET),
    }


def completed(**response):
    return {"type": "response.completed", "response": {"id": "resp_1", **response}}


def notice(headers=(), **metadata):
    return Reply(headers=dict(headers), events=[{"type": "response.metadata", "metadata": metadata}, DONE, completed()])


def incomplete(reason):
    response = {"id": "resp_1", "incomplete_details": {"reason": reason}}
    return Reply(events=[DONE, {"type": "response.incomplete", "response": response}])


def error_event(code):
    return Reply(events=[{"type": "error", "error": {"code": code, "message": "No."}}])


def spent(headers):
    return Reply.error(429, headers=headers, type="usage_limit_reached", plan_type="plus", resets_at=RESET)


CREDITS = {"x-codex-credits-has-credits": "True", "x-codex-credits-balance": "12.5"}
OTHER = {"x-codex-other-limit-name": "gpt-other", "x-codex-active-limit": "codex_other"}
PROMO = {"x-codex-promo-message": "Try Pro", "x-codex-rate-limit-reached-type": "rate_limit_reached"}
BUFFERING = {"x-codex-safety-buffering-enabled": "true", "x-codex-safety-buffering-faster-model": "fast"}
TRACING = {
    "x-oai-request-id": "req_1",
    "cf-ray": "ray-1",
    "x-openai-authorization-error": "bad_org",
    "x-error-json": base64.b64encode(b'{"error": {"code": "no_seat"}}').decode(),
}
BLOCKED = f"<html>{'Attention required. ' * 30}You have been blocked. Cloudflare</html>"

# Each case: the backend's replies, and something that plain Codex then reports, so that no case compares nothing.
# An error that Codex retries comes twice, since it hides the first.
CASES = {
    "quota": (
        [Reply(headers=window("codex-primary", "91.5") | window("codex-secondary", "4", 10080) | CREDITS)],
        "12.5",
    ),
    "another model": ([Reply(headers={"openai-model": "gpt-5.2"})], "model/rerouted"),
    "buffering": ([notice(BUFFERING, type="safety_buffering", use_cases=["cyber"], reasons=["r"])], '"fast"'),
    "verification": ([notice(openai_verification_recommendation=["trusted_access_for_cyber"])], "model/verification"),
    "not the end of the turn": ([Reply(items=[ANSWER], events=[DONE, completed(end_turn=False)])], "You said: Hi"),
    "usage limit": ([spent(window("codex-primary", "100") | PROMO)], "Try Pro"),
    "a model's limit": ([spent(window("codex-other-primary", "100") | OTHER)], "limit for gpt-other"),
    "not in the plan": ([Reply.error(429, type="usage_not_included")], "upgrade to Plus"),
    "no funds": ([Reply.error(429, type="insufficient_quota", code="insufficient_quota")], "Quota exceeded"),
    "context": ([Reply.error(400, code="context_length_exceeded")], "contextWindowExceeded"),
    "prompt": ([Reply.error(400, "Not this.", code="invalid_prompt")], "Not this."),
    "cyber": ([Reply.error(400, code="cyber_policy")], "cyberPolicy"),
    "image": ([Reply.error(400, "The image data you provided does not represent a valid image.")], "Invalid image"),
    "hook": ([Reply.error(403, code="inference_hook_denied")], "inferenceHookDenied"),
    "no such model": ([Reply.error(404, code="model_not_found")], "modelNotFound"),
    "forbidden": ([Reply.error(403, headers=TRACING)] * 2, "req_1, auth error: bad_org, auth error code: no_seat"),
    "cloudflare": ([Reply(status=403, body=BLOCKED)] * 2, "restricted region"),
    "expired login": ([Reply.error(401, code="token_expired")], "You said"),
    "failed: context": ([Reply.failed("context_length_exceeded")], "contextWindowExceeded"),
    "failed: cyber": ([Reply.failed("cyber_policy")], "cyberPolicy"),
    "failed: unknown": ([Reply.failed("unknown_code")] * 2, "Reconnecting"),
    "too long": ([incomplete("max_output_tokens")], "max_output_tokens"),
    "filtered": ([incomplete("content_filter")], "content_filter_guidance"),
}
# On a socket Codex ignores an error with no status, and waits five minutes.
OVER_HTTPS_ONLY = {
    "error event: cyber": ([error_event("cyber_policy")], "cyberPolicy"),
    "error event: unknown": ([error_event("unknown_code")], "You said"),
}
# On purpose. A refused request's turn state is dropped, since its retry may go to another account. And Codex shows
# the backend's own words for an error event, where alone it would say only that the stream closed.
DIFFERENT = {
    ("failed: unknown", "turn state"),
    ("error event: unknown", "turn state"),
    ("error event: unknown", "notices"),
    # Over HTTPS Codex reports the last limit in the headers, and on a socket the one in force.
    *((name, "limits") for name in OVER_HTTPS_ONLY),
}


@contextlib.contextmanager
def talking(transport, websockets, **options):
    """Codex and its backend, with the proxy between them unless `transport` is None."""
    with contextlib.ExitStack() as stack:
        backend = stack.enter_context(FakeBackend(websockets=websockets))
        base_url = backend.options["codex_upstream"].replace("127.0.0.1", "localhost")
        if transport:
            base_url = stack.enter_context(Proxy(backend, {"codex_websockets": transport})).base_url
        me = backend.account("me", resets_at=RESET)
        yield stack.enter_context(Codex(base_url, backend, me, env={"NO_PROXY": "127.0.0.1,localhost"}, **options))
        assert backend.rejections == []


def story(codex, replies):
    codex.new_thread()
    codex.backend.requests.clear()
    codex.backend.script(*replies)
    start, turn = len(codex.notifications), codex.ask("hi")
    said = [(n["method"], INCIDENTAL.sub("", json.dumps(n["params"]))) for n in codex.notifications[start:]]
    return {
        "ending": f"{turn.status}: {turn.answer}",
        "notices": [f"{method} {text}" for method, text in said if IS_NOTICE(method)],
        "limits": [text for method, text in said if method == "account/rateLimits/updated"][-1:],
        "requests": [f"{len(seen.items)} items, up to {seen.texts[-1]}" for seen in codex.backend.turns],
        "turn state": [TURN_STATE in {**seen.headers, **seen.body["client_metadata"]} for seen in codex.backend.turns],
    }


def stories(cases, transport=None, websockets=False):
    with talking(transport, websockets) as codex:
        return {name: story(codex, replies) for name, (replies, _) in cases.items()}


def differences(ours, *plain):
    """Plain Codex may be on a socket or on HTTPS, so each part of a story may be as on either."""
    return [
        f"{name}, {part}: {value}, but plain Codex has {expected}"
        for name, told in ours.items()
        for part, value in told.items()
        if value not in (expected := [way[name][part] for way in plain if name in way])
        and (name, part) not in DIFFERENT
    ]


def test_codex_tells_and_asks_the_same(newest_codex):
    every = CASES | OVER_HTTPS_ONLY
    ways = [(every,), (CASES, None, True), (every, "bridge"), (CASES, "relay", True), (every, "decline")]
    with ThreadPoolExecutor(3) as threads:  # each spends much of its time in the pauses between retries
        https, socket, bridge, relay, decline = threads.map(lambda way: stories(*way), ways)
    assert [name for name, (_, sign) in every.items() if sign not in str(https[name])] == []
    found = {
        "bridge": differences(bridge, https, socket),
        "relay": differences(relay, socket),
        "decline": differences(decline, https),
    }
    lines = [f"{transport}, {line}" for transport, lines in found.items() for line in lines]
    assert not lines, "\n".join(lines)


def compactions(codex, headers):
    """For each request of a thread with much old reasoning, whether it compacts."""
    reasoning = {"type": "reasoning", "summary": [], "encrypted_content": "x" * 400_000}
    usage = {"input_tokens": 1000, "output_tokens": 10, "total_tokens": 1010}
    codex.backend.respond = lambda seen: Reply(headers=headers)
    codex.new_thread()
    codex.ask("The proxy learns from this thread what to tell the next")
    codex.new_thread()
    codex.backend.requests.clear()
    thought = {"type": "response.output_item.done", "item": reasoning}
    codex.backend.script(Reply(headers=headers, events=[thought, DONE, completed(usage=usage)]))
    codex.ask("Think")
    codex.backend.script(Reply(headers=headers, events=[completed(usage=usage, end_turn=False)]))
    codex.ask("Go on")
    return [seen.types[-1] == "compaction_trigger" for seen in codex.backend.turns]


def test_codex_compacts_at_the_same_turn(newest_codex):
    """Unless the backend has counted old reasoning, Codex adds its own estimate, which here passes the limit."""
    found = {}
    for transport in (None, "bridge"):
        with talking(transport, False, model="gpt-5.5", config={"model_auto_compact_token_limit": 50_000}) as codex:
            found[transport] = [compactions(codex, headers) for headers in ({"x-reasoning-included": "true"}, {})]
    assert (found["bridge"], list(map(any, found[None]))) == (found[None], [False, True])

"""How Codex takes the end of a response: whether it goes on, sends the request again, or stops the turn."""

from collections.abc import Mapping
from typing import Literal

import attrs

from mitmcodex.protocol import errors, events
from mitmcodex.protocol.jsontext import as_object, as_text, dumps, peek
from mitmcodex.protocol.text import one_line
from mitmcodex.testing.replies import Json

_FINAL_CODES = ("context_length_exceeded", "insufficient_quota", "usage_not_included", "invalid_prompt")
_FINAL_FAILURES = (*_FINAL_CODES, "inference_hook_denied", "server_is_overloaded")
_RETRIED_CODES = (errors.UNKNOWN_PARENT, "websocket_connection_limit_reached")


@attrs.frozen
class Ending:
    kind: Literal["completed", "interrupted", "retry", "stop", "hang"]
    what: str
    """What Codex got, to follow "Codex got"."""
    response_id: str = ""
    status: int = 0
    error: Json = attrs.field(factory=dict)


def of_event(event: Json, on_socket: bool) -> Ending | None:
    """Return the ending that Codex reads in an event, or None if it reads on."""
    kind, response = event.get("type"), as_object(event.get("response"))
    response_id = as_text(response.get("id"))
    if kind == events.COMPLETED:
        usage = response.get("usage")
        counts = [as_object(usage).get(f"{name}_tokens") for name in ("input", "output", "total")]
        if isinstance(response.get("id"), str) and (usage is None or all(isinstance(n, int) for n in counts)):
            return Ending("completed", "a completed response", response_id)
        return Ending("retry", f"a response.completed with no id or with broken usage figures: {quote(response)}")
    if kind == events.INCOMPLETE:
        reason = as_object(response.get("incomplete_details")).get("reason")
        if reason == "interrupted":
            return Ending("interrupted", "an interrupted response", response_id)
        return Ending("stop" if reason == "max_output_tokens" else "retry", f"response.incomplete: {quote(reason)}")
    if kind == events.FAILED:
        error = as_object(response.get("error"))
        is_final = error.get("code") in _FINAL_FAILURES
        return Ending("stop" if is_final else "retry", f"response.failed with {quote(error)}", error=error)
    return _of_error_frame(event) if kind == events.ERROR and on_socket else None


def of_http_error(status: int, headers: Mapping[str, str], body: bytes) -> Ending:
    what = f"HTTP {status} with {one_line(body[:1000].decode(errors='replace'), 200) or 'no body'}"
    may_retry = status >= 500 or "retry-after" in headers  # Codex sends a POST again after any 5xx
    return _of_refusal(status, as_object(peek(body).get("error")), may_retry, what)


def ignored(event: Json) -> str:
    """Describe the last event of a response that never ended."""
    if not event:
        return "The last event was not a JSON object"
    if event.get("type") == events.ERROR:
        return (
            f"The last event was {quote(event)}. Codex ignores an error event unless it comes on a socket, "
            'with a number as "status", an object as "error", and text or null as its "code"'
        )
    return f"The last event was {quote(event)}"


def quote(value: object) -> str:
    return one_line(dumps(value).decode(), 200)


def _of_error_frame(frame: Json) -> Ending | None:
    """Codex ignores a frame whose `status` is missing, whose `error` is no object, or whose code is no string."""
    error, status = frame.get("error"), frame.get("status", frame.get("status_code"))
    code = as_object(error).get("code")
    if not (isinstance(error, dict | None) and isinstance(code, str | None)):
        return None
    if code in _RETRIED_CODES:
        return Ending("retry", f"the error {code}", error=as_object(error))
    if not isinstance(status, int) or 200 <= status < 300:
        return None
    may_retry = "retry-after" in map(str.lower, as_object(frame.get("headers")))
    return _of_refusal(status, as_object(error), may_retry, f"an error frame with status {status}: {quote(error)}")


def _of_refusal(status: int, error: Json, may_retry: bool, what: str) -> Ending:
    code = error.get("code")
    if status == 429 or (status, code) == (503, "server_is_overloaded"):
        is_spent = error.get("type") in (errors.USAGE_LIMIT, *_FINAL_CODES) or code in _FINAL_CODES
        is_final = is_spent or not may_retry
        what += "" if may_retry or is_spent else ', and no retry-after in its "headers"'
    else:
        is_final = status == 400 or (status, code) in ((403, "inference_hook_denied"), (404, "model_not_found"))
    return Ending("stop" if is_final else "retry", what, status=status, error=error)

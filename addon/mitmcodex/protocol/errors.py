"""Failures, in the shapes that Codex acts on.

Codex ignores an error frame without a numeric `status` or with an odd `error`, and then waits five
minutes. It retries a 5xx, and stops on a 400 `invalid_prompt`, whose message it shows.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mitmcodex.protocol import events, jsontext
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.headers import JSON, TURN_STATE
from mitmcodex.protocol.quota import is_quota_header, number
from mitmcodex.protocol.text import one_line, size_text

USAGE_LIMIT = "usage_limit_reached"
UNKNOWN_PARENT = "previous_response_not_found"
UNREACHABLE = "upstream_unreachable"
STOP = "invalid_prompt"

# An error inside a 200 has no status of its own.
_STATUS_OF_CODE = {
    "context_length_exceeded": 400,
    "invalid_encrypted_content": 400,
    "invalid_image": 400,
    "invalid_request_error": 400,
    STOP: 400,
    UNKNOWN_PARENT: 400,
    "inference_hook_denied": 403,
    "model_not_found": 404,
    "credit_balance_exhausted": 429,
    "insufficient_quota": 429,
    "rate_limit_exceeded": 429,
    "usage_not_included": 429,
    USAGE_LIMIT: 429,
    "server_error": 500,
    "server_is_overloaded": 503,
    "slow_down": 503,
}
_EXPLAINING = (
    "retry-after",
    "retry-after-ms",
    "x-should-retry",
    "x-request-id",
    "x-oai-request-id",
    "cf-ray",
    "x-openai-authorization-error",
    "x-error-json",
)
OUT_OF_FUNDS = re.compile(
    r"\b(insufficient_quota|quota_exceeded|credit_balance_exhausted|billing_(hard_limit_reached|not_active)"
    r"|\w*(spend_limit_exceeded|usage_limit_(exceeded|reached)|credits_depleted))\b"
)
_SERVER_TROUBLE = re.compile("overload|server|internal|unavailable|timeout|capacity")
_WRAPPERS = ("error", "errors", "detail")
_CODE = re.compile(r"[a-z]+(_[a-z]+)+")
_MARKUP = re.compile(r"<(script|style)\b.*?</\1>|<[^>]*>", re.DOTALL | re.IGNORECASE)


class Failure(Exception):
    """A request that ends without an answer."""

    def __init__(
        self,
        status: int,
        error: Mapping[str, Any],
        headers: Mapping[str, str] | None = None,
        stream: Sequence[Event] = (),
    ) -> None:
        super().__init__(error["message"])
        self.status = status
        self.error = dict(error)
        self.headers = dict(headers or {})
        self.has_status = True
        """False if it came inside a 200 with a code that is not known, so that `status` is a guess."""
        self.stream = stream
        """The backend's own events, when they end in a `response.failed` that the client can have as it is."""

    @property
    def message(self) -> str:
        return str(self.error["message"])

    @property
    def code(self) -> str:
        return str(self.error.get("code") or self.error["type"])

    @property
    def http_headers(self) -> dict[str, str]:
        """The response headers that go with `as_body`."""
        return {**self.headers, **JSON}

    def is_a(self, *kinds: str) -> bool:
        """Whether the error's `type` or `code` is one of `kinds`. The backend uses either field."""
        return self.error["type"] in kinds or self.error.get("code") in kinds

    def as_frame(self) -> Event:
        if self.status == 413:  # Codex would send the same bytes again, 36 times
            return Event.make(events.ERROR, status=400, error={**self.error, "code": STOP})
        extra = {"headers": self.headers} if self.headers else {}
        return Event.make(events.ERROR, status=self.status, error=self.error, **extra)

    def as_body(self) -> bytes:
        return jsontext.dumps({"error": self.error})

    def as_failed_response(self, response_id: str) -> Event:
        """Return the failure as a `response.failed` event, for an HTTP client that has had its 200 already."""
        code = STOP if self.status == 413 else self.code
        response = {"id": response_id, "status": "failed", "error": {**self.error, "code": code}}
        return Event.make(events.FAILED, response=response)


class ProxyFailure(Failure):
    """A failure that this proxy made. Any other came from upstream, even if that is another mitmcodex."""


class Denied(ProxyFailure):
    """A plugin refused the request, a tool call or the response."""

    def __init__(self, message: str) -> None:
        super().__init__(400, {"type": "policy_denied", "code": STOP, "message": message})


def failure(status: int, code: str, message: str) -> Failure:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return ProxyFailure(status, {"type": kind, "code": code, "message": f"mitmcodex: {message}"})


def stop(message: str) -> Failure:
    """Build a failure whose message Codex shows, and which it does not retry."""
    return failure(400, STOP, message)


def bad_gateway(message: str) -> Failure:
    return failure(502, "upstream_error", message)


def unreachable(message: str) -> Failure:
    """Build the failure of a request that was never delivered, and so is safe to send again."""
    return failure(502, UNREACHABLE, message)


def unknown_parent() -> Failure:
    error = failure(400, UNKNOWN_PARENT, "this socket does not hold that response. Send the whole input.")
    error.error["param"] = "previous_response_id"
    return error


def too_large(what: str, limit: int, option: str) -> Failure:
    message = f"{what} is over the limit of {size_text(limit)}. Raise {option}, or start a new thread."
    return failure(413, "request_too_large", message)


def unreadable(what: str, cause: jsontext.Malformed) -> Failure:
    message = f"{what} cannot be read: {cause}."
    return failure(413, "request_too_large", message) if isinstance(cause, jsontext.TooDeep) else stop(message)


def bug(cause: BaseException) -> Failure:
    return failure(500, "proxy_error", f"internal error ({type(cause).__name__}). The proxy's log has the details.")


def from_response(status: int, headers: Mapping[str, str], body: bytes) -> Failure:
    """Normalize an HTTP error, whose body may be any JSON, or a gateway's HTML page."""
    page = one_line(_MARKUP.sub(" ", body[:16384].decode(errors="replace"))) or "no reason given"
    if status == 403 and b"Cloudflare" in body and b"blocked" in body:  # Codex looks for both words
        page = f"blocked by Cloudflare. {page}"
    document = jsontext.peek(body)
    if status < 300 and document.get("error"):
        return from_event(Event.make(events.ERROR, error=document["error"], headers=dict(headers)))
    if status < 400:
        return bad_gateway(f"the backend answered {status}, and no stream of events: {page}")
    error = document.get("error") or document.get("detail") or document or f"The backend answered {status}: {page}"
    return Failure(status, _normalize(error), explaining(headers))


def from_event(event: Event, before: Sequence[Event] = ()) -> Failure:
    """Normalize an `error` or a `response.failed`."""
    document = event.json()
    if event.type == events.FAILED:
        error = _normalize(jsontext.as_object(document.get("response")).get("error"))
    else:
        flat = {key: value for key, value in document.items() if key in ("code", "message", "param", "detail")}
        error = _normalize(document.get("error") or flat)
    stated = (int(number(document.get(key)) or 0) for key in ("status", "status_code"))
    code = error.get("code") or ""
    known = _STATUS_OF_CODE.get(code) or _STATUS_OF_CODE.get(error["type"])
    status = next((status for status in stated if 400 <= status < 600), known)
    guess = 400 if code and not _SERVER_TROUBLE.search(f"{code} {error['type']}") else 502
    headers = {name.lower(): str(value) for name, value in jsontext.as_object(document.get("headers")).items()}
    stream = [*before, event] if event.type == events.FAILED else ()
    refusal = Failure(status or guess, error, explaining(headers), stream)
    refusal.has_status = status is not None
    # Codex knows which codes to retry, but ignores an `error` with no status.
    if code and not (refusal.has_status or stream):
        refusal.stream = [*before, refusal.as_failed_response("")]
    return refusal


def limit_in(event: Event, before: Sequence[Event] = ()) -> Failure | None:
    """Return the refusal in a `response.incomplete` that an account's limit caused, or None for any other event."""
    if event.type != events.INCOMPLETE:
        return None
    response = jsontext.as_object(event.json().get("response"))
    details = jsontext.as_object(response.get("incomplete_details"))
    reason = jsontext.as_text(details.get("reason"))
    error = _normalize(
        response.get("error") or {"message": f"The response stopped: {reason}.", **details, "code": reason}
    )
    names = (error.get("code") or "", error["type"])
    if any(_STATUS_OF_CODE.get(name) == 429 or OUT_OF_FUNDS.search(name) for name in names):
        return Failure(429, error, stream=[*before, event])
    return None


def explaining(headers: Mapping[str, str]) -> dict[str, str]:
    """Pick the response headers that belong with a failure: when to retry, which limit was hit, what to report."""
    return {
        name: value
        for name, value in headers.items()
        if name in _EXPLAINING
        or is_quota_header(name)
        or (name.startswith(("x-codex-", "x-ratelimit-")) and name != TURN_STATE)
    }


def _as_error(reported: object) -> dict[str, Any]:
    """Make an error object of any JSON value. A list gives its first, and a word like `slow_down` is a code."""
    first = reported[0] if isinstance(reported, list) and reported else reported
    if isinstance(first, dict):
        return dict(first)
    is_code = isinstance(first, str) and _CODE.fullmatch(first)
    return {"message": first, "code": first} if is_code else {"message": first}


def _normalize(reported: object) -> dict[str, Any]:
    error = _as_error(reported)
    while inner := next(filter(None, map(error.get, _WRAPPERS)), None):  # gateways wrap what they pass on
        outer = {key: value for key, value in error.items() if key not in _WRAPPERS}
        error = _as_error(inner) | outer if isinstance(inner, str) else outer | _as_error(inner)
    if not isinstance(error.get("message"), str):
        error["message"] = one_line(jsontext.dumps(reported).decode()) if reported else "The backend gave no reason."
    if error.get("code") is not None:
        error["code"] = str(error["code"])
    if error.get("code") == USAGE_LIMIT:
        error["type"] = USAGE_LIMIT  # Codex does not match on the code
    error["type"] = jsontext.as_text(error.get("type")) or "upstream_error"
    if isinstance(resets_at := error.pop("resets_at", None), int | float) and 0 < resets_at < 2**37:
        error["resets_at"] = int(resets_at)
    return error


def is_caused_by(error: BaseException, kind: type[BaseException]) -> bool:
    """Whether an exception is of this kind, or was raised over one. Each system words the same fault its own way."""
    cause = error.__cause__ or error.__context__
    return isinstance(error, kind) or (cause is not None and is_caused_by(cause, kind))

"""The frames that a client sends on its socket, and how they map to HTTPS requests and back."""

import json

import attrs

from mitmcodex.protocol import errors, events, headers, jsontext
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.items import Items
from mitmcodex.protocol.quota import Quota
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route

CREATE = "response.create"
INTERRUPT = "response.interrupt"
STEER = "response.steer"
INJECT = "response.inject"

_SOCKET_ONLY_FIELDS = ("type", "previous_response_id", "generate")
_HEADER_PREFIX = "ws_request_header_"
_BETA = "openai-beta"
# The response headers that Codex reads, by the event in which it looks for them on a socket.
_HEADER_EVENTS = {
    events.METADATA: (headers.TURN_STATE, "openai-model", "x-openai-model"),
    events.CODEX_METADATA: (
        "x-models-etag",
        "x-codex-safety-buffering-enabled",
        "x-codex-safety-buffering-faster-model",
    ),
}
_SOCKET_BETA = "responses_websockets=2026-02-06"


@attrs.frozen
class Create:
    """A `response.create`. Its request holds only the frame's own items."""

    request: Request
    parent: str | None
    prewarm: bool


def read_create(data: bytes, handshake: Headers, route: Route | None = None) -> Create:
    """Read a `response.create` frame as an HTTPS request. Raises `Failure` if it cannot become one."""
    try:
        frame = Request.parse(route or Route(), {}, data)
        parent = frame.get("previous_response_id")
        if frame.get("type") != CREATE:
            raise jsontext.Malformed(f"its type is not {CREATE}")
        if not isinstance(parent, str | None):
            raise jsontext.Malformed("its previous_response_id is not a string")
        refuse_unsupported(frame)
        return Create(_as_https(frame, handshake), parent or None, prewarm=frame.get("generate") is False)
    except jsontext.Malformed as cause:
        raise errors.unreadable("the frame", cause) from None


def refuse_unsupported(request: Request) -> None:
    """Raise `Failure` for `stream_id` or `background`: the proxy serves one response at a time, to its end."""
    if request.fields.get("stream_id", b"null") != b"null":
        raise errors.stop("stream_id is not supported: a socket holds one conversation. Open a socket for each.")
    if request.fields.get("background") == b"true":
        raise errors.stop("background is not supported: plugins must see the response. Leave it out, and stream.")


def _as_https(frame: Request, handshake: Headers) -> Request:
    fields = {name: value for name, value in frame.fields.items() if name not in _SOCKET_ONLY_FIELDS}
    fields["stream"] = b"true"
    metadata = dict(frame.client_metadata)
    moved = _take_headers(metadata)
    if frame.client_metadata:
        fields["client_metadata"] = jsontext.dumps(metadata)
    if headers.ROUTING_HINT in handshake:
        moved[headers.ROUTING_HINT] = frame.routing_hint
    for name, value in moved.items():
        if not headers.is_valid(name, value):
            raise jsontext.Malformed(f"it makes an invalid {name[:60]!a} header")
    kept = {name: value for name, value in handshake.items() if name != _BETA}
    betas = (beta.strip() for beta in handshake.get(_BETA, "").split(","))
    if others := [beta for beta in betas if beta and not beta.startswith("responses_websockets")]:
        kept[_BETA] = ",".join(others)
    content = {"accept": "text/event-stream", "content-type": "application/json"}
    return Request(frame.route, kept | headers.forwardable(moved.items()) | content, fields, frame.items)


def _take_headers(metadata: dict[str, object]) -> dict[str, str]:
    """Take the request's headers out of `client_metadata`, where Codex puts them on a socket."""
    metadata.pop("x-codex-ws-stream-request-start-ms", None)
    found = {headers.TURN_STATE: metadata.pop(headers.TURN_STATE, None)}
    for key in [key for key in metadata if key.startswith(_HEADER_PREFIX)]:
        found[key.removeprefix(_HEADER_PREFIX).replace("_", "-").lower()] = metadata.pop(key)
    found[headers.WINDOW_ID] = metadata.get(headers.WINDOW_ID)
    found[headers.TURN_METADATA] = _for_header(jsontext.as_text(metadata.get(headers.TURN_METADATA)))
    return {name: value for name, value in found.items() if isinstance(value, str) and value}


def _for_header(turn_metadata: str) -> str:
    """Make turn metadata fit a header, as Codex does: ASCII, on one line, and without the tool inventory."""
    if turn_metadata.isascii() and turn_metadata.isprintable() and "tool_namespaces_info" not in turn_metadata:
        return turn_metadata
    fields = jsontext.peek(turn_metadata.encode(errors="replace"))
    fields.pop("tool_namespaces_info", None)
    return json.dumps(fields, separators=(",", ":")).replace("\x7f", "\\u007f") if fields else ""


def write_create(request: Request, parent: str | None, items: Items) -> bytes:
    """Build the `response.create` frame that sends this request on a backend's socket."""
    metadata = dict(request.client_metadata)
    if state := request.headers.get(headers.TURN_STATE):
        metadata[headers.TURN_STATE] = state
    if lite := request.headers.get(headers.LITE):
        metadata[_HEADER_PREFIX + headers.LITE.replace("-", "_")] = lite
    fields = {"type": jsontext.dumps(CREATE), **request.fields}
    if metadata:
        fields["client_metadata"] = jsontext.dumps(metadata)
    if parent:
        fields["previous_response_id"] = jsontext.dumps(parent)
    return Request(fields=fields, items=items).body


def handshake_for(request: Request) -> dict[str, str]:
    per_request = ("accept", "content-type", headers.TURN_STATE, headers.LITE)
    kept = {name: value for name, value in request.headers.items() if name not in per_request}
    return kept | {_BETA: ",".join(filter(None, (_SOCKET_BETA, kept.get(_BETA))))}


def header_events(response: Headers) -> list[Event]:
    """Build the events that a socket client gets in place of the HTTP response's headers."""
    found = [quota.event for quota in Quota.in_force(response)]
    for kind, names in _HEADER_EVENTS.items():
        if present := {name: response[name] for name in names if name in response}:
            found.append(Event.make(kind, headers=present))
    return found


def refusal_of(frame: Event) -> Event:
    """Build the event that refuses a steer or an inject. An `error` would end the response that is running."""
    asked = frame.json()
    message = f"mitmcodex: {frame.type} is not supported. Send {INTERRUPT}, then {CREATE}."
    error = {"type": "invalid_request_error", "code": "steering_not_supported", "message": message}
    if frame.type == STEER:
        steer = {key: asked.get(key) for key in ("previous_response_id", "input")}
        return Event.make("response.steer.failed", steer=steer, error=error)
    echoed = {key: asked.get(key) for key in ("response_id", "input")}
    return Event.make("response.inject.failed", **echoed, error=error | {"code": "injection_not_supported"})

"""The events of a response. They stay encoded; only their type is read on the way through."""

import re
from typing import Any

import attrs
import msgspec

from mitmcodex.protocol import jsontext

CREATED = "response.created"
ITEM_ADDED = "response.output_item.added"
ITEM_DONE = "response.output_item.done"
COMPLETED = "response.completed"
INCOMPLETE = "response.incomplete"
FAILED = "response.failed"
ERROR = "error"
METADATA = "response.metadata"
CODEX_METADATA = "codex.response.metadata"
RATE_LIMITS = "codex.rate_limits"

TERMINAL = frozenset({COMPLETED, INCOMPLETE, FAILED, ERROR})
# These come before any output, so a response that got no further can be tried again unseen.
OPENING = frozenset(
    {CREATED, "response.queued", "response.in_progress", METADATA, CODEX_METADATA, RATE_LIMITS, "keepalive"}
)

_LEADING_TYPE = re.compile(rb'\{\s*"type"\s*:\s*"([\w.]+)"').match


class _Typed(msgspec.Struct):
    """Decoding to this skips every other field."""

    type: str = ""


_TYPED = msgspec.json.Decoder(_Typed)


@attrs.define  # never changed, but a frozen class takes twice as long to build, once for every token
class Event:
    type: str
    data: bytes = attrs.field(repr=False)

    @classmethod
    def parse(cls, data: bytes) -> "Event":
        """Read the event's type. An event that cannot be read has the type "", and passes like any unknown one."""
        if match := _LEADING_TYPE(data):
            return cls(match[1].decode(), data)
        try:
            return cls(_TYPED.decode(data).type, data)
        except (ValueError, msgspec.DecodeError, RecursionError):
            return cls(jsontext.as_text(jsontext.peek(data).get("type")), data)

    @classmethod
    def make(cls, type: str, **fields: object) -> "Event":
        return cls(type, jsontext.dumps({"type": type, **fields}))

    def json(self) -> dict[str, Any]:
        return jsontext.peek(self.data)

    @property
    def is_delta(self) -> bool:
        return self.type.endswith(".delta")

    @property
    def is_notice(self) -> bool:
        """Whether Codex shows the event to its user, as it does a safety check that delays the answer."""
        fields = self.json() if self.type == METADATA or b'"safety_buffering"' in self.data else {}
        return bool(fields.get("metadata") or fields.get("safety_buffering"))


KEEPALIVE = Event.make("keepalive")


def item_done(index: int, item: bytes) -> Event:
    return Event(ITEM_DONE, b'{"type":"%b","output_index":%d,"item":%b}' % (ITEM_DONE.encode(), index, item))


def empty_response(response_id: str) -> list[Event]:
    """Build the events of a whole response with no output, which is what a prewarm gets."""
    response = {"id": response_id, "object": "response", "output": []}
    usage = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
    return [
        Event.make(CREATED, response={**response, "status": "in_progress"}),
        Event.make(COMPLETED, response={**response, "status": "completed", "usage": usage}),
    ]


def interrupt_accepted(response_id: str) -> Event:
    return Event.make("response.interrupt.accepted", response_id=response_id)


def interrupted(response_id: str) -> Event:
    details = {"reason": "interrupted"}
    response = {"id": response_id, "status": "incomplete", "incomplete_details": details, "output": []}
    return Event.make(INCOMPLETE, response=response)

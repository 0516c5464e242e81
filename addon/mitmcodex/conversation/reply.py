"""A response, put together from its events."""

import uuid
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import attrs

from mitmcodex.protocol import errors, events, jsontext
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.protocol.quota import number

_NOTABLE = events.TERMINAL | {events.CREATED, events.ITEM_DONE}


@attrs.frozen
class Usage:
    input: int = 0
    cached: int = 0
    output: int = 0
    reasoning: int = 0
    cache_write: int = 0
    """The part of the uncached input that was written to the cache, which some models charge more for."""

    @classmethod
    def of(cls, usage: dict[str, Any]) -> "Usage":
        counts = (
            usage.get("input_tokens"),
            as_object(usage.get("input_tokens_details")).get("cached_tokens"),
            usage.get("output_tokens"),
            as_object(usage.get("output_tokens_details")).get("reasoning_tokens"),
            as_object(usage.get("input_tokens_details")).get("cache_write_tokens"),
        )
        return cls(*(int(number(count) or 0) for count in counts))

    def as_stored(self) -> dict[str, int]:
        """Return the counts as a recording has them, with `cache_write` only if there was any."""
        return {name: count for name, count in attrs.asdict(self).items() if count or name != "cache_write"}


@attrs.define(repr=False)
class AssembledReply:
    """Events are first received from the backend, then delivered to the client.

    A plugin or an addon may hold one back in between. History is made of what was delivered.
    """

    headers: Headers = attrs.field(factory=dict)
    received: list[Event] = attrs.field(factory=list)
    size: int = 0
    id: str = ""
    items: list[Item] = attrs.field(factory=list)
    terminal: Event | None = None
    response: dict[str, Any] = attrs.field(factory=dict)
    """The response object in the terminal event."""
    _streamed_an_item: bool = False

    @classmethod
    def of(cls, stream: Sequence[Event]) -> "AssembledReply":
        """Assemble the reply that a whole stream makes when nothing is held back."""
        reply = cls()
        reply.deliver(reply.receive(stream))
        return reply

    def receive(self, batch: Sequence[Event]) -> list[Event]:
        """Return the events to pass on. The terminal one waits in `terminal`, and nothing follows it."""
        passing = []
        for event in batch:
            self.received.append(event)
            self.size += len(event.data)
            if event.type in _NOTABLE:
                if event.type in events.TERMINAL:
                    passing += self._end(event)
                    break
                if event.type == events.ITEM_DONE:
                    self._streamed_an_item = True
                else:
                    self.id = as_text(as_object(event.json().get("response")).get("id"))
            passing.append(event)
        return passing

    def deliver(self, batch: Iterable[Event]) -> None:
        for event in batch:
            if event.type == events.ITEM_DONE and (item := item_in(event)):
                self.items.append(item)

    def interrupt(self, response_id: str) -> None:
        """End the reply here, and keep the items that are done."""
        self.id = self.id or response_id or f"resp_interrupted_{uuid.uuid4().hex}"
        self.receive([events.interrupted(self.id)])

    @property
    def usage(self) -> Usage | None:
        usage = as_object(self.response.get("usage"))
        return Usage.of(usage) if usage else None

    def outcome(self) -> Literal["completed", "interrupted", "incomplete"]:
        """Return how the response ended. Raises `Failure` if the stream ended without one."""
        if self.terminal is None:
            raise errors.bad_gateway("the backend's stream ended before the response was complete.")
        if self.terminal.type in (events.ERROR, events.FAILED):
            raise errors.from_event(self.terminal)
        if not self.response:
            raise errors.bad_gateway(f"the backend's {self.terminal.type} event cannot be read.")
        if self.terminal.type == events.COMPLETED:
            return "completed"
        reason = as_object(self.response.get("incomplete_details")).get("reason")
        return "interrupted" if reason == "interrupted" else "incomplete"

    def with_output(self, terminal: Event) -> Event:
        """Return the terminal event with the delivered items as its `output`, where other clients than Codex look."""
        event = jsontext.members(terminal.data)
        output = jsontext.join_elements(item.raw for item in self.items)
        response = jsontext.join_members(jsontext.members(event["response"]) | {"output": output})
        return Event(terminal.type, jsontext.join_members(event | {"response": response}))

    def _end(self, event: Event) -> list[Event]:
        self.terminal = event
        self.response = as_object(event.json().get("response"))
        self.id = as_text(self.response.get("id")) or self.id
        if event.type != events.COMPLETED or self._streamed_an_item:
            return []
        if not jsontext.as_list(self.response.get("output")):
            return []
        # Codex never reads this list, so it gets the items as if they had been streamed.
        output = jsontext.members(jsontext.members(event.data)["response"])["output"]
        return [events.item_done(index, item) for index, item in enumerate(jsontext.elements(output))]


def item_in(event: Event) -> Item | None:
    """Return the item of an `added` or `done` event, or None if it is unreadable. Codex skips those too."""
    try:
        raw = jsontext.members(event.data).get("item", b"")
    except jsontext.Malformed:
        return None
    return Item(raw) if raw.startswith(b"{") else None

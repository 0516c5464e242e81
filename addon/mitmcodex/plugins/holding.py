"""Keep a response's tool calls from the client until all of them are judged.

Codex runs a call as soon as its `done` event arrives. If calls were let through one by one, it would have run
the first by the time that the second is denied.
"""

import attrs

from mitmcodex.conversation.reply import AssembledReply, item_in
from mitmcodex.plugins.views import ToolCall
from mitmcodex.protocol import events, jsontext
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.items import Item

_CALL_PROGRESS = ("response.function_call_arguments.", "response.custom_tool_call_input.")


@attrs.define(repr=False)
class Hold:
    """Holds everything from the first sign of a call, so that the order of events never changes."""

    _held: list[Event] = attrs.field(factory=list)

    def take(self, batch: list[Event]) -> list[Event]:
        """Return the events that need not wait."""
        start = 0 if self._held else next((i for i, event in enumerate(batch) if _is_of_call(event)), len(batch))
        self._held += batch[start:]
        return batch[:start]

    def release(self) -> list[Event]:
        """Return the held events, less those of calls that never finished and so were never judged."""
        held, self._held = self._held, []
        finished = {place for event in held if event.type == events.ITEM_DONE for place in _places(event)}
        return [
            event
            for event in held
            if event.type == events.ITEM_DONE or not _is_of_call(event) or _places(event) & finished
        ]


def calls_in(reply: AssembledReply) -> list[ToolCall]:
    """List a reply's calls, from its `done` events as Codex does, and from its response as other clients do."""
    streamed = [item_in(event) for event in reply.received if event.type == events.ITEM_DONE]
    listed = [Item.of(jsontext.as_object(data)) for data in jsontext.as_list(reply.response.get("output"))]
    return list(dict.fromkeys(ToolCall.of(item) for item in [*streamed, *listed] if item and item.is_tool_call))


def _is_of_call(event: Event) -> bool:
    if event.type in (events.ITEM_ADDED, events.ITEM_DONE):
        return (item := item_in(event)) is not None and item.is_tool_call
    return event.type.startswith(_CALL_PROGRESS)


def _places(event: Event) -> set[object]:
    """Return every index and id by which an event names its item."""
    data = event.json()
    item = jsontext.as_object(data.get("item"))
    names = (data.get("output_index"), data.get("item_id"), data.get("call_id"), item.get("id"), item.get("call_id"))
    return {name for name in names if isinstance(name, int | str)}

"""What a plugin sees. Everything is read-only, and is decoded only when it is asked for."""

from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any

import attrs

from mitmcodex.actions import calls
from mitmcodex.actions.action import Action
from mitmcodex.conversation.reply import Usage
from mitmcodex.conversation.turn import Outcome
from mitmcodex.protocol.items import TOOL_LISTS, Item, is_typed, tool_name, tool_of, tools_by_call, tools_in
from mitmcodex.protocol.jsontext import as_text
from mitmcodex.protocol.request import Request


@attrs.frozen
class Message:
    role: str
    text: str
    is_new: bool
    is_typed: bool
    """Whether the user wrote it. Codex also sends context of its own in the `user` role."""


@attrs.frozen
class Tool:
    name: str
    """For a tool without one, such as `web_search`, its type."""
    namespace: str
    definition: Mapping[str, Any] = attrs.field(repr=False)


@attrs.frozen
class ToolCall:
    name: str
    arguments: str
    """JSON for a function, and free text for a custom tool. Codex's `exec` takes JavaScript."""
    call_id: str = ""
    namespace: str = ""

    @classmethod
    def of(cls, item: Item) -> "ToolCall":
        return cls(tool_of(item), item.text, item.call_id, as_text(item.json().get("namespace")))

    @cached_property
    def actions(self) -> tuple[Action, ...]:
        """What the call asks for, parsed. None has run yet, so each has the status `unknown`."""
        return calls.to_judge(calls.read_parts(self.name, self.arguments, self.call_id, self.namespace))


@attrs.frozen
class ToolOutput:
    name: str
    """Of the tool that was called."""
    text: str
    call_id: str
    is_new: bool


@attrs.frozen(slots=False, repr=False, eq=False)
class TurnView:
    """One request, with the conversation that it continues."""

    _request: Request
    new_from: int
    """The index of the first item that the model has not answered. A denied message stays new."""
    incremental: bool
    """The client sent only a delta."""
    complete: bool
    """`items` is the whole conversation. From Codex, a turn always is."""

    @property
    def model(self) -> str:
        return self._request.model

    @property
    def thread(self) -> str:
        return self._request.thread

    @property
    def route(self) -> str:
        """`codex/responses`, or a sibling with conversation text such as `codex/alpha/search`."""
        return self._request.route.name

    @property
    def path(self) -> str:
        return self._request.route.target.partition("?")[0]

    @property
    def headers(self) -> Mapping[str, str]:
        """The request's headers, in lower case and without credentials."""
        return MappingProxyType(self._request.headers)

    @property
    def fields(self) -> Mapping[str, bytes]:
        """The top-level fields other than `input`, as encoded JSON."""
        return MappingProxyType(self._request.fields)

    def field(self, name: str) -> Any:
        """Return a decoded copy of a top-level field, or None."""
        return self._request.get(name)

    @property
    def upload(self) -> bytes:
        """The body of a multipart upload, which has no fields or items. Otherwise empty."""
        return self._request.opaque or b""

    @property
    def items(self) -> tuple[Item, ...]:
        return self._request.items

    @property
    def new_items(self) -> tuple[Item, ...]:
        return self.items[self.new_from :]

    @property
    def instructions(self) -> str:
        """The `instructions` field, or else the developer and system messages that open the conversation."""
        if text := as_text(self.field("instructions")):
            return text
        opening = []
        for item in self.items:
            if item.type == "message":
                if item.role not in ("developer", "system"):
                    break
                opening.append(item.text)
        return "\n".join(opening)

    @cached_property
    def messages(self) -> tuple[Message, ...]:
        return tuple(
            Message(item.role, item.text, index >= self.new_from, is_typed(item))
            for index, item in enumerate(self.items)
            if item.type == "message"
        )

    @property
    def tools(self) -> tuple[Tool, ...]:
        """The top-level tools and those that items add, with namespaces opened."""
        lists = [self.field("tools"), *(item.json().get("tools") for item in self.items if item.type in TOOL_LISTS)]
        return tuple(Tool(tool_name(tool), space, tool) for listed in lists for space, tool in tools_in(listed))

    @cached_property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The tool calls in the history."""
        return tuple(ToolCall.of(item) for item in self.items if item.is_tool_call)

    @cached_property
    def tool_outputs(self) -> tuple[ToolOutput, ...]:
        names = tools_by_call(self.items)
        return tuple(
            ToolOutput(names.get(item.call_id, item.name), item.text, item.call_id, index >= self.new_from)
            for index, item in enumerate(self.items)
            if item.is_tool_output
        )


@attrs.frozen(kw_only=True)
class Response:
    id: str
    outcome: Outcome
    items: tuple[Item, ...] = attrs.field(repr=False)
    """What the model produced, denied tool calls included."""
    usage: Usage | None
    account: str | None
    """The pool account's name, or None for the client's own login."""
    started_at: float
    """Unix time."""
    first_output: float | None
    """Seconds from the start."""
    seconds: float
    model: str = ""
    """The model that the response names, which may differ from the request's. Empty if it names none."""
    tier: str = ""
    """The service tier that it is priced at. Empty for the standard one."""

    @property
    def text(self) -> str:
        return "\n".join(item.text for item in self.items if item.type == "message")

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return tuple(ToolCall.of(item) for item in self.items if item.is_tool_call)

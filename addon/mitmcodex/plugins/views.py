"""What a plugin sees. Everything is read-only, and is decoded only when it is asked for."""

import time
from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Annotated, Any

import attrs
import msgspec

from mitmcodex.actions import calls
from mitmcodex.actions.action import Action
from mitmcodex.actions.labels import OutputOwners
from mitmcodex.conversation import prices as price_table
from mitmcodex.conversation.reply import Usage
from mitmcodex.conversation.request_parts import BYTES_PER_TOKEN, item_parts
from mitmcodex.conversation.turn import Attempt, Outcome, Verdict
from mitmcodex.plugins.progress import reported_actions
from mitmcodex.plugins.prompts import Place, parent_of
from mitmcodex.protocol.items import TOOL_LISTS, Item, folders_in, is_typed, tool_name, tool_of, tools_by_call, tools_in
from mitmcodex.protocol.jsontext import as_text
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.workspaces import project_of

type _PerMillion = Annotated[float, msgspec.Meta(ge=0)]


class Price(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A user's own price for a model, in dollars for a million tokens."""

    input: _PerMillion
    output: _PerMillion
    cached: _PerMillion | None = None
    """For input that came from the prompt cache. The price of `input` if not given."""

    def cost(self, usage: Usage) -> float:
        cached = self.input if self.cached is None else self.cached
        return ((usage.input - usage.cached) * self.input + usage.cached * cached + usage.output * self.output) / 1e6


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
    id: str = ""
    """The same in each hook of one turn. A request that the client sends again is another turn."""
    _place: Place = attrs.field(factory=Place)

    @property
    def prompt(self) -> str:
        """An id that all turns share which work for one typed message, those of its subagents too."""
        return self._place.prompt

    @property
    def starts_prompt(self) -> bool:
        """Whether the user has just asked for this turn: with a message, `/goal`, `/compact` or `/review`."""
        return self._place.starts_prompt

    @property
    def session(self) -> str:
        """The id that a thread shares with its subagents."""
        return self._request.session

    @property
    def parent_thread(self) -> str:
        """For a subagent or a review, the thread that started it. Otherwise empty."""
        return parent_of(self._request)

    @property
    def metadata(self) -> Mapping[str, Any]:
        """What Codex says about the turn, such as `request_kind` and `thread_source`. Empty for other clients."""
        return MappingProxyType(self._request.turn_metadata)

    @cached_property
    def project(self) -> str:
        """The repository's remote, or else its root, or else the folder."""
        return project_of(self._request)

    @cached_property
    def folder(self) -> str:
        """The folder that Codex works in. Empty if the request names none."""
        return next(reversed(folders_in(self.items)), "")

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

    @cached_property
    def reported_actions(self) -> tuple[Action, ...]:
        """The actions that the new tool outputs end, or show to be still `running`. A poll reports on its command."""
        actions = reported_actions(self.items, self.new_from)
        # A subagent inherits its parent's open calls, and Codex closes each for it with this word.
        return tuple(action for action in actions if not (self.parent_thread and action.output == "aborted"))

    def estimate_tokens(self, start: int | None = None) -> int:
        """Estimate from their size the tokens of the items from `start` on, or of the whole request."""
        fields = sum(len(self.fields.get(name, b"")) for name in ("instructions", "tools")) if start is None else 0
        return (fields + sum(map(size_of, self.items[start:]))) // BYTES_PER_TOKEN

    def cost(self, usage: Usage, prices: Mapping[str, Price] | None = None) -> float | None:
        """Return the dollars that `usage` would cost with this request's model and tier, or None without a price.

        The first call loads the price table, which is slow, so make it in a thread.
        """
        if own := (prices or {}).get(self.model):
            return own.cost(usage)
        return price_table.cost(self.model, time.time(), usage, price_table.tier_of(self._request, {}))


def size_of(item: Item) -> int:
    """Return an item's bytes, with images and sealed content counted by what they take of the model's window."""
    if b";base64," in item.raw or b'"encrypted_content"' in item.raw or item.type == "image_generation_call":
        return sum(part.size for part in item_parts(item, 0, OutputOwners()))
    return len(item.raw)


@attrs.frozen
class Ruling(Verdict):
    """A verdict, with what an audit trail needs to know about it."""

    rule: str = ""
    """The reason without anything that it may quote: `Deny.rule`, or else the words that the plugin's source has."""
    call_id: str = ""
    """The tool call that it is about, if any."""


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
    attempts: tuple[Attempt, ...] = ()
    """Each try at getting it. A request that was denied has none."""
    verdicts: tuple[Ruling, ...] = ()
    error_code: str = ""
    error_message: str = ""
    """What the client was told, if the turn failed or was denied. It may quote the conversation."""
    _asked_model: str = ""

    def cost(self, prices: Mapping[str, Price] | None = None) -> float | None:
        """Return the dollars that it cost at API prices, or at `prices`. None without a price or without `usage`.

        The first call loads the price table, which is slow, so make it in a thread.
        """
        if self.usage is None:
            return None
        if own := (prices or {}).get(self._asked_model):
            return own.cost(self.usage)
        models = filter(None, (self.model, self._asked_model))
        costs = (price_table.cost(model, self.started_at, self.usage, self.tier) for model in models)
        return next((cost for cost in costs if cost is not None), None)

    @property
    def text(self) -> str:
        return "\n".join(item.text for item in self.items if item.type == "message")

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return tuple(ToolCall.of(item) for item in self.items if item.is_tool_call)

"""The items that make up a conversation, and what kind of thing each is.

An item stays the JSON that it came as. Its head (type, role, ids, name) is decoded on first use, and its content only
when it is asked for. Calls and outputs are told by the shape of their type, so that a kind that is new to us is still
screened, paired and shown. Who wrote a message is told part by part: by Codex's own label if it gave one, and else by
the tag that the text opens with.
"""

import enum
import html
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import msgspec

from mitmcodex.protocol import jsontext
from mitmcodex.protocol.jsontext import as_list, as_object, as_text

PASSTHROUGH = "internal_chat_message_metadata_passthrough"

CODEX_CALLS = frozenset({"function_call", "custom_tool_call", "local_shell_call", "tool_search_call"})
"""Codex drops a call of any other type from its history."""
COMPACTIONS = frozenset({"compaction", "context_compaction"})
TOOL_LISTS = frozenset({"additional_tools", "tool_search_output"})


class Source(enum.Enum):
    """Where a part of a message came from."""

    TYPED = enum.auto()
    CONFIGURED = enum.auto()
    """Instructions that the user set up, such as AGENTS.md or a skill, and whatever else the client injects."""
    BUILT_IN = enum.auto()
    """Codex's base prompt, and the blocks that describe the machine."""
    NOTICE = enum.auto()
    """Codex's report of something that happened, such as Esc or a subagent's end."""
    MODEL = enum.auto()


ENVIRONMENT, ABORTED = "<environment_context>", "<turn_aborted>"
# Codex sends all of these in the user's role.
_INJECTED = {
    Source.BUILT_IN: (ENVIRONMENT, "<recommended_plugins>"),
    Source.CONFIGURED: ("# AGENTS.md instructions", "<user_instructions>", "<skill>", "<hook_prompt"),
    Source.NOTICE: (ABORTED, "<subagent_notification>", "<user_shell_command>", "Side conversation boundary."),
}
_CWD = re.compile(r"<cwd>([^<\n]+)</cwd>")
_FILE_ID = re.compile(rb'"file_id"\s*:\s*"([\w-]+)"')  # inside a text, the quotes would be escaped
_TAGGED = re.compile(r"\s*<[a-z][\w -]*>").match


class _Head(msgspec.Struct, gc=False):
    type: str = ""
    role: str = ""
    id: str = ""
    call_id: str = ""
    name: str = ""


_HEAD = msgspec.json.Decoder(_Head)


@attrs.frozen  # the fields after `raw` are only caches
class Item:
    """One item, kept as the JSON that it came as. Fields that it lacks read as ""."""

    raw: bytes = attrs.field(repr=False)
    _head: _Head | None = attrs.field(default=None, init=False, eq=False)
    _file_ids: tuple[str, ...] | None = attrs.field(default=None, init=False, eq=False, repr=False)

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> "Item":
        return cls(jsontext.dumps(data))

    @classmethod
    def message(cls, role: str, text: str) -> "Item":
        part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
        return cls.of({"type": "message", "role": role, "content": [part]})

    def json(self) -> dict[str, Any]:
        """Decode the item. Each call gives a fresh copy, which the caller may change."""
        return jsontext.peek(self.raw)

    @property
    def type(self) -> str:
        return (self._head or self._read_head()).type

    @property
    def role(self) -> str:
        return (self._head or self._read_head()).role

    @property
    def id(self) -> str:
        return (self._head or self._read_head()).id

    @property
    def call_id(self) -> str:
        return (self._head or self._read_head()).call_id

    @property
    def name(self) -> str:
        return (self._head or self._read_head()).name

    @property
    def is_tool_call(self) -> bool:
        """Whether the item is a call that the client runs. The backend's own, such as a web search, has no call id."""
        head = self._head or self._read_head()
        return head.type in CODEX_CALLS or (head.type.endswith("_call") and bool(head.call_id))

    @property
    def is_tool_output(self) -> bool:
        kind = (self._head or self._read_head()).type
        return kind.endswith("_call_output") or kind == "tool_search_output"

    @property
    def is_from_model(self) -> bool:
        kind = (head := self._head or self._read_head()).type
        return head.role == "assistant" or kind == "reasoning" or kind in COMPACTIONS or kind.endswith("_call")

    @property
    def is_sealed(self) -> bool:
        """Whether the item holds ciphertext, which only the account that made it may be able to read."""
        if b'"encrypted_' not in self.raw:
            return False
        data = self.json()
        holders = [data, *as_list(data.get("content")), *as_list(data.get("output"))]
        sealed = (as_object(holder).get("encrypted_content") for holder in holders)
        return any(sealed) or bool(data.get("encrypted_function_args"))

    @property
    def file_ids(self) -> tuple[str, ...]:
        """The uploaded files that the item names. Each item of a socket's history is searched once."""
        if (found := self._file_ids) is None:
            found = tuple(map(bytes.decode, _FILE_ID.findall(self.raw))) if b'"file_id"' in self.raw else ()
            object.__setattr__(self, "_file_ids", found)
        return found

    @property
    def text(self) -> str:
        """What a person would read: a message's text, a call's arguments, a tool's output, a summary."""
        data = self.json()
        if is_unknown_output(self):
            return "\n".join(strings_in(data.get("output")))
        if not self.is_tool_call:
            return "\n".join(text for key in ("summary", "content", "output") for text in content_texts(data.get(key)))
        arguments = next((data[key] for key in ("arguments", "input", "action", "operation") if key in data), "")
        return arguments if isinstance(arguments, str) else jsontext.dumps(arguments).decode()

    def _read_head(self) -> _Head:
        try:
            head = _HEAD.decode(self.raw)  # skips the content, which may be megabytes
        except (ValueError, msgspec.DecodeError, RecursionError):
            data = self.json()
            head = _Head(*(as_text(data.get(key)) for key in _Head.__struct_fields__))
        if head.role and not head.type:
            head.type = "message"
        object.__setattr__(self, "_head", head)
        return head


type Items = tuple[Item, ...]


def first_unanswered(items: Sequence[Item]) -> int:
    """Return the index of the first item after the model's last answer. Reasoning alone is no answer."""
    start = len(items)
    while start and (items[start - 1].type == "reasoning" or not items[start - 1].is_from_model):
        start -= 1
    while 0 < start < len(items) and items[start].type == "reasoning":
        start += 1
    return start


def parts_of(message: Item, *, is_first: bool = False) -> Iterator[tuple[Source, object]]:
    """Yield each part of a message with its source. An unlabelled first developer message is the base prompt."""
    data = message.json()
    labels = as_list(as_object(data.get(PASSTHROUGH)).get("content_item_kinds"))
    content = data.get("content")
    for index, part in enumerate(content if isinstance(content, list) else [content]):
        label = as_text(labels[index]) if index < len(labels) else ""
        yield _source(message.role, "" if label == "unknown" else label, text_of(part), is_first), part


def text_of(part: object) -> str:
    return as_text(part) or as_text(as_object(part).get("text"))


def _source(role: str, label: str, text: str, is_first: bool) -> Source:
    if role == "user":
        if label.startswith("user."):
            return Source.TYPED
        start = text.lstrip()
        known = (source for source, tags in _INJECTED.items() if start.startswith(tags))
        return next(known, Source.CONFIGURED if label else Source.TYPED)
    if role == "developer" and not label.endswith("developer_instructions"):
        if label == "model.base_instructions" or (is_first and not label) or _TAGGED(text):
            return Source.BUILT_IN
    return Source.CONFIGURED if role in ("developer", "system") else Source.MODEL


def is_typed(item: Item) -> bool:
    """Whether the user wrote the item, or any part of it."""
    return item.role == "user" and any(source is Source.TYPED for source, _ in parts_of(item))


def typed_text(message: Item) -> str:
    """Return what the user wrote in a message, without what Codex put beside it."""
    return "\n".join(text_of(part) for source, part in parts_of(message) if source is Source.TYPED).strip()


def is_injected(item: Item) -> bool:
    """Whether the item is a message that the client added, in whichever role."""
    return item.role in ("developer", "system", "user") and not is_typed(item)


def is_unknown_output(item: Item) -> bool:
    """Whether the item is a tool's output of a shape that we do not know."""
    return item.is_tool_output and item.type.removesuffix("_output") not in CODEX_CALLS


def folders_in(items: Sequence[Item]) -> list[str]:
    """Return the working folders that Codex's context names, oldest first. Only items with `<cwd>` are decoded."""
    named = (item for item in items if b"<cwd>" in item.raw and item.role in ("user", "developer"))
    texts = (text_of(part) for item in named for source, part in parts_of(item) if source is Source.BUILT_IN)
    return [html.unescape(folder) for text in texts if ENVIRONMENT in text for folder in _CWD.findall(text)]


def working_folders(items: Sequence[Item], turn_metadata: Mapping[str, Any]) -> list[str]:
    """Return the folders that a request is from: those in Codex's context, or else the turn metadata's workspaces.

    Codex can be set to leave its context out, and then still names the repository in the metadata.
    """
    return folders_in(items) or list(as_object(turn_metadata.get("workspaces")))


def tool_of(call: Item) -> str:
    return call.name or call.type.removesuffix("_call")


def tools_by_call(items: Sequence[Item]) -> dict[str, str]:
    """Map each call's id to its tool, since an output seldom names the tool."""
    return {item.call_id: tool_of(item) for item in items if item.is_tool_call}


def tool_name(definition: Mapping[str, Any]) -> str:
    return as_text(definition.get("name")) or as_text(definition.get("type"))


def tools_in(listed: object, namespace: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the definitions in a tool list, each with its namespace."""
    for definition in map(as_object, as_list(listed)):
        if definition.get("type") == "namespace":
            yield from tools_in(definition.get("tools"), tool_name(definition))
        else:
            yield namespace, definition


def strings_in(value: object) -> Iterator[str]:
    """Every text in a value whose shape is unknown, without what is sealed or an image."""
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            pending += [value[key] for key in reversed(value) if key != "type" and not key.startswith("encrypted_")]
        elif isinstance(value, list):
            pending += reversed(value)
        elif isinstance(value, str) and value and not re.match(r"data:[^,]*;base64,", value):
            yield value


def content_texts(content: object) -> list[str]:
    if isinstance(content, str):
        return [content]
    texts = (as_object(part).get("text") for part in as_list(content))
    return [text for text in texts if isinstance(text, str) and text]

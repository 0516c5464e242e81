"""The items that make up a conversation: messages, reasoning, tool calls and their outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import msgspec

from mitmcodex.protocol import jsontext

PASSTHROUGH = "internal_chat_message_metadata_passthrough"

TOOL_CALLS = frozenset({"function_call", "custom_tool_call", "local_shell_call", "tool_search_call"})
TOOL_OUTPUTS = frozenset(
    {"function_call_output", "custom_tool_call_output", "local_shell_call_output", "tool_search_output"}
)
COMPACTIONS = frozenset({"compaction", "context_compaction"})


class _Head(msgspec.Struct, gc=False):
    type: str = ""
    role: str = ""
    id: str = ""
    call_id: str = ""
    name: str = ""


_HEAD = msgspec.json.Decoder(_Head)


@attrs.define(unsafe_hash=True)  # `raw` never changes; `_head` is only a cache
class Item:
    """One item, kept as the JSON that it came as. Fields that it lacks read as ""."""

    raw: bytes = attrs.field(repr=False, on_setattr=attrs.setters.frozen)
    _head: _Head | None = attrs.field(default=None, init=False, eq=False)

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> "Item":
        return cls(jsontext.dumps(data))

    @classmethod
    def message(cls, role: str, text: str) -> "Item":
        part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
        return cls.of({"type": "message", "role": role, "content": [part]})

    def json(self) -> dict[str, Any]:
        """A fresh copy, decoded on every call: changing it changes nothing else."""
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
        """A call that the client runs. The backend runs web searches and image generation itself."""
        return self.type in TOOL_CALLS

    @property
    def is_tool_output(self) -> bool:
        return self.type in TOOL_OUTPUTS

    @property
    def is_from_model(self) -> bool:
        kind = self.type
        return self.role == "assistant" or kind == "reasoning" or kind in COMPACTIONS or kind.endswith("_call")

    @property
    def is_sealed(self) -> bool:
        """Whether it holds ciphertext, which only the account that made it may be able to read."""
        if b'"encrypted_' not in self.raw:
            return False
        data = self.json()
        holders = [data, *jsontext.as_list(data.get("content")), *jsontext.as_list(data.get("output"))]
        sealed = (jsontext.as_object(holder).get("encrypted_content") for holder in holders)
        return any(sealed) or bool(data.get("encrypted_function_args"))

    @property
    def text(self) -> str:
        """What a person would read: a message's text, a call's arguments, a tool's output, a summary."""
        data = self.json()
        if not self.is_tool_call:
            return "\n".join(text for key in ("summary", "content", "output") for text in _texts(data.get(key)))
        arguments = next((data[key] for key in ("arguments", "input", "action") if key in data), "")
        return arguments if isinstance(arguments, str) else jsontext.dumps(arguments).decode()

    def _read_head(self) -> _Head:
        try:
            head = _HEAD.decode(self.raw)  # skips the content, which may be megabytes
        except (ValueError, msgspec.DecodeError, RecursionError):
            data = self.json()
            head = _Head(*(jsontext.as_text(data.get(key)) for key in _Head.__struct_fields__))
        if head.role and not head.type:
            head.type = "message"
        self._head = head
        return head


type Items = tuple[Item, ...]


def first_unanswered(items: Sequence[Item]) -> int:
    """Where the new items start: after the model's last answer. Reasoning alone answers nothing."""
    start = len(items)
    while start and (items[start - 1].type == "reasoning" or not items[start - 1].is_from_model):
        start -= 1
    while 0 < start < len(items) and items[start].type == "reasoning":
        start += 1
    return start


def as_replayed(item: Item, turn_id: str) -> Item:
    """An output item as the client sends it back. Only Codex names its turns, and only it edits this much."""
    if not item.type:
        return item
    fields = jsontext.members(item.raw)
    if item.type == "reasoning":
        fields.pop("status", None)
    if turn_id:
        _edit_like_codex(item, fields, turn_id)
    return Item(jsontext.join_members(fields))


def _edit_like_codex(item: Item, fields: dict[str, bytes], turn_id: str) -> None:
    prefix, _, rest = item.id.partition("_")
    if not (prefix and rest):
        fields.pop("id", None)
    passthrough = jsontext.peek(fields.get(PASSTHROUGH))
    if item.type != "compaction" and not passthrough.get("turn_id"):
        passthrough["turn_id"] = turn_id
    if item.type == "message":
        if fields.get("phase") == b"null":
            del fields["phase"]
        parts = jsontext.as_list(jsontext.loads(fields.get("content", b"[]")))
        passthrough.setdefault("content_item_kinds", ["unknown"] * len(parts))
    elif item.type == "reasoning":
        fields.setdefault("encrypted_content", b"null")
        if jsontext.loads(fields.setdefault("content", b"null")) == []:
            del fields["content"]
    elif item.type == "web_search_call" and (action := jsontext.peek(fields.get("action"))):
        action.pop("sources", None)
        fields["action"] = jsontext.dumps(action)
    if passthrough:
        fields[PASSTHROUGH] = jsontext.dumps(passthrough)


def _texts(content: object) -> list[str]:
    if isinstance(content, str):
        return [content]
    texts = (jsontext.as_object(part).get("text") for part in jsontext.as_list(content))
    return [text for text in texts if isinstance(text, str) and text]

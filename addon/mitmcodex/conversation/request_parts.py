"""Cut a request into the pieces that have a size of their own, and name each."""

import re
from collections.abc import Iterator
from typing import Any

import attrs

from mitmcodex.actions.labels import OutputOwners
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import COMPACTIONS, Item, Source, parts_of, text_of, tool_name, tools_in
from mitmcodex.protocol.jsontext import as_list, as_object, as_text

BYTES_PER_TOKEN = 4
"""A rule of thumb, for a part whose tokens the backend has not counted."""
IMAGE_TOKENS = 1500
"""A rule of thumb. An image costs by its pixels, which the model's side scales down, and not by its bytes."""
OUTPUT = "output of "
"""The start of the kind of a tool's output. The tool's name follows."""
TOOL_OUTPUT, TOOLS, INSTRUCTIONS = "tool output", "tools", "instructions"

_KINDS = {"reasoning": "reasoning", "agent_message": "user", "message": "assistant"}
_KINDS |= dict.fromkeys(COMPACTIONS, "compaction")
_OPENING = re.compile(r"\s*(?:<([\w -]{1,60})>|#* ?([^\n]{0,200}))").match
_BASE_PROMPT = "the base prompt"


@attrs.define(eq=False)
class Part:
    """An item, a tool's definition, a block of instructions, or an item's images."""

    kind: str
    name: str
    """The command, the tool or the block. Empty for other kinds."""
    size: int
    """In bytes."""
    place: int = -1
    """Its item's index, or -1 in a field."""
    tokens: int = 0
    measured: bool = False

    def at(self, place: int) -> "Part":
        """Return a copy of the part for the item at `place`."""
        return Part(self.kind, self.name, self.size, place, self.tokens, self.measured)

    @property
    def group(self) -> str:
        return group_of(self.kind)


def group_of(kind: str) -> str:
    """Return the group of a kind of part. All tools' outputs share one, and any other kind is its own."""
    return TOOL_OUTPUT if kind.startswith(OUTPUT) else kind


def field_parts(instructions: bytes, tools: bytes) -> Iterator[Part]:
    if prompt := as_text(jsontext.loads(instructions)):
        yield Part(INSTRUCTIONS, _BASE_PROMPT, _size(prompt))
    yield from _tool_parts(jsontext.loads(tools), -1)


def item_parts(item: Item, place: int, owners: OutputOwners) -> list[Part]:
    """Cut an item into parts. `owners` takes in each call, and then names its output."""
    item_type = item.type
    if item_type == "additional_tools":
        return list(_tool_parts(item.json().get("tools"), place))
    if item_type == "image_generation_call":
        return [_images(1, place)]
    if item.role in ("developer", "system", "user"):
        return _message_parts(item, place)
    if item_type in _KINDS:
        return _content_parts(item, _KINDS[item_type], "", place)
    if item.is_tool_output:
        tool, action = owners.take_output(item)
        return _content_parts(item, OUTPUT + tool, action, place)
    if item.is_tool_call:
        owners.take_call(item)
        return [Part("tool calls", "", _size(item.text), place)]
    return [Part("other", "", len(item.raw), place)]


def block_name(text: str, source: Source) -> str:
    """Name a block of instructions by its tag, or else by its first line."""
    opening = _OPENING(text)
    assert opening
    return opening[1] or (_BASE_PROMPT if source is Source.BUILT_IN else opening[2].strip()) or INSTRUCTIONS


def _tool_parts(listed: object, place: int) -> Iterator[Part]:
    for namespace, tool in tools_in(listed):
        name = f"{namespace}.{tool_name(tool)}".removeprefix("functions.").lstrip(".")
        yield Part(TOOLS, name, len(jsontext.dumps(tool)), place)


def _message_parts(message: Item, place: int) -> list[Part]:
    parts = []
    for source, piece in parts_of(message, is_first=place < 2):
        if text := text_of(piece):
            kind, name = ("user", "") if source is Source.TYPED else (INSTRUCTIONS, block_name(text, source))
            parts.append(Part(kind, name, _size(text), place))
        elif as_object(piece).get("type") == "input_image":
            parts.append(_images(1, place))
    return parts


def _content_parts(item: Item, kind: str, name: str, place: int) -> list[Part]:
    data = item.json()
    size, images = _sealed_size(data), 0
    for key in ("summary", "content", "output"):
        if isinstance(content := data.get(key), str):
            size += _size(content)
        elif content:
            for piece in map(as_object, as_list(content)):
                size += _size(as_text(piece.get("text"))) + _sealed_size(piece)
                images += piece.get("type") == "input_image"
    if images:
        return [Part(kind, name, size, place), _images(images, place)]
    return [Part(kind, name, size or (len(item.raw) if name else 0), place)]  # an output of a shape that is new to us


def _images(count: int, place: int) -> Part:
    return Part("images", "", count * IMAGE_TOKENS * BYTES_PER_TOKEN, place)


def _sealed_size(holder: dict[str, Any]) -> int:
    return len(as_text(holder.get("encrypted_content"))) * 3 // 4  # it is base64


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))

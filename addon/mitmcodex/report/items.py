"""The items of all conversations, each once, as the page shows them."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from mitmcodex.actions import calls, outputs
from mitmcodex.actions.labels import label_of
from mitmcodex.conversation.request_parts import block_name
from mitmcodex.display import rendering
from mitmcodex.protocol.items import COMPACTIONS, Item, Source, parts_of, text_of, typed_text
from mitmcodex.protocol.jsontext import as_list, as_object, as_text
from mitmcodex.protocol.text import counted, one_line, printable, without_colours

_PICTURE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[\w+/=]*", re.ASCII).fullmatch
_TITLES = {"compaction_trigger": "Codex asks for a summary", "compaction": "The summary of the history so far"}
_AROUND_PICTURE = re.compile(r"^(<image name=.*>|</image>)$\n?", re.MULTILINE)


@attrs.define(repr=False)
class ItemTable:
    """Holds each item once, however many requests carry it and however they spell it."""

    keeps_images: bool
    items: list[dict[str, Any]] = attrs.field(factory=list)
    texts: dict[str, int] = attrs.field(factory=dict)
    """Each with its index."""
    images: set[int] = attrs.field(factory=set)
    """Their hashes."""
    outputs: dict[int, list[str]] = attrs.field(factory=dict)
    """The texts that each call got back, by the call's index."""
    size: int = 0
    _by_bytes: dict[int, int] = attrs.field(factory=dict)
    _by_content: dict[tuple[object, ...], int] = attrs.field(factory=dict)
    _calls: dict[str, int] = attrs.field(factory=dict)

    def index(self, item: Item) -> int:
        """Return an item's index, and add it if it is new. A call must come before its output."""
        key = hash((item.raw, self._calls.get(item.call_id) if item.is_tool_output else None))
        if key not in self._by_bytes:
            shown = {name: value for name, value in self._shown(item).items() if value not in ("", (), None)}
            self._by_bytes[key] = self._add(shown, item.call_id or item.id)
        if item.is_tool_call:
            self._calls[item.call_id] = self._by_bytes[key]
        return self._by_bytes[key]

    def _shown(self, item: Item) -> dict[str, Any]:
        pictures = tuple(self._pictures(item))
        if item.is_tool_call:
            return self._as("call", label_of(calls.read(item).actions) or item.name, item.text)
        if item.is_tool_output and item.type != "tool_search_output":
            call, text = self._calls.get(item.call_id), plain(outputs.body_of(item)).rstrip("\n")
            if call is not None:
                self.outputs.setdefault(call, []).append(text)
            return self._as("output", "", text) | {"call": call, "images": pictures}
        if typed := typed_text(item) if item.role == "user" else "":
            injected = any(source is not Source.TYPED for source, _ in parts_of(item))
            text = rendering.item_block(item).body if injected else _AROUND_PICTURE.sub("", typed).strip()
            return self._as("user", "", text) | {"images": pictures}
        if item.role == "assistant":
            return self._as("assistant", "", rendering.item_block(item).body)
        block = rendering.item_block(item, full=True)
        if item.type == "message" and item.role:
            parts = [(source, text_of(part)) for source, part in parts_of(item)]
            names = (block_name(text, source) for source, text in parts if text)
            kind = "user" if pictures else "context"
            return self._as(kind, ", ".join(names), "" if pictures else block.body) | {"images": pictures}
        if item.type == "additional_tools":
            tools = rendering.tools_text(item.json().get("tools"))
            return self._as("context", f"{counted(tools.count(',') + 1, 'tool')}: {tools}", block.body)
        kinds = {"reasoning": "reasoning", "agent_message": "agent"} | dict.fromkeys(COMPACTIONS, "compaction")
        is_unreadable = item.type == "reasoning" and not item.text
        shown = self._as(
            kinds.get(item.type, "other"), _TITLES.get(item.type, block.title), "" if is_unreadable else block.body
        )
        return shown | {"images": pictures}

    def field(self, name: str, text: str) -> int:
        """Add the request's instructions or tools as an item, and return its index."""
        return self._add(self._as("context", name, text))

    def left_out(self, title: str) -> int:
        """Return the index of the placeholder for all that the page must not hold."""
        return self._add({"kind": "earlier", "title": title})

    def _add(self, shown: dict[str, Any], *ids: str) -> int:
        if (content := (*ids, *shown.items())) not in self._by_content:
            self._by_content[content] = len(self.items)
            self.items.append(shown)
        return self._by_content[content]

    def _as(self, kind: str, title: str, text: str) -> dict[str, Any]:
        return {"kind": kind, "title": one_line(without_colours(title), 200), "text": self.text(text) if text else None}

    def text(self, text: str) -> int:
        """Return a text's index, and add it if it is new."""
        text = plain(text)
        if text not in self.texts:
            self.texts[text] = len(self.texts)
            self.size += len(text)
        return self.texts[text]

    def _pictures(self, item: Item) -> Iterator[int]:
        """Yield an item's pictures. One that is remote, or that could hold a script, is named and not shown."""
        if b"image" not in item.raw:
            return
        data = item.json()
        parts = map(as_object, as_list(data.get("content")) + as_list(data.get("output")))
        sources = [as_text(part.get("image_url")) for part in parts if part.get("type") == "input_image"]
        if item.type == "image_generation_call" and (result := as_text(data.get("result"))):
            sources.append(f"data:image/png;base64,{result}")
        for source in sources:
            self.images.add(hash(source))
            if not self.keeps_images:
                yield self.text("An image, left out because it cannot be scrubbed.")
            else:
                yield self.text(source if _PICTURE(source) else f"An image that is not shown: {one_line(source, 100)}")


def plain(text: str) -> str:
    """Return a text without its colour codes, and with any other control character spelled out."""
    return printable(without_colours(text).replace("\r\n", "\n"))


def runs(indexes: Iterable[int]) -> list[int | list[int]]:
    """Shorten each run of consecutive numbers to its first and last."""
    spans: list[list[int]] = []
    for index in indexes:
        if spans and spans[-1][1] == index - 1:
            spans[-1][1] = index
        else:
            spans.append([index, index])
    return [span if span[0] < span[1] else span[0] for span in spans]

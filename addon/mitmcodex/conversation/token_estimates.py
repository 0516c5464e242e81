"""What fills the model's window. The backend gives only a total, so the shares of it are estimates."""

from collections import Counter

import attrs

from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import COMPACTIONS, Item, is_injected, tools_by_call
from mitmcodex.protocol.jsontext import as_list, as_object, as_text
from mitmcodex.protocol.request import Request

BYTES_PER_TOKEN = 4
"""A rule of thumb."""
IMAGE_TOKENS = 1500
"""Another. An image costs by its pixels, which the model's side scales down, and not by its bytes."""
OUTPUT = "output of "
"""Followed by a tool's name, it names a share."""


@attrs.frozen
class _Weight:
    item: Item
    kind: str
    text: int
    """In bytes."""
    images: int = 0


@attrs.define
class TokenEstimator:
    """It remembers the last request's items, most of which the next one repeats."""

    _known: dict[bytes, _Weight] = attrs.field(factory=dict)

    def shares(self, request: Request, total: int | None = None) -> dict[str, int]:
        """Tokens by kind, largest first. Given the backend's `total`, they are scaled to add up to it."""
        sizes = +self._sizes(request)
        whole = sizes.total()
        if total is None:
            total = -(-whole // BYTES_PER_TOKEN)
        tokens = {kind: size * total // whole for kind, size in sizes.most_common()}
        if tokens:
            tokens[next(iter(tokens))] += total - sum(tokens.values())  # what rounding down left over
        return tokens

    def _sizes(self, request: Request) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for field in ("instructions", "tools"):
            if request.fields.get(field, b"null") not in (b"null", b"[]", b'""'):
                sizes[field] += len(request.fields[field])
        weights = [self._known.get(item.raw) or _weigh(item) for item in request.items]
        self._known = {weight.item.raw: weight for weight in weights}
        tools = tools_by_call([weight.item for weight in weights])
        for weight in weights:
            kind = weight.kind
            if kind == OUTPUT:
                kind += weight.item.name or tools.get(weight.item.call_id) or "an unknown tool"
            sizes[kind] += weight.text
        sizes["images"] += sum(weight.images for weight in weights) * IMAGE_TOKENS * BYTES_PER_TOKEN
        return sizes


def _weigh(item: Item) -> _Weight:
    data, kind = item.json(), _kind(item)
    if item.type == "image_generation_call":
        return _Weight(item, kind, 0, images=1)
    if kind == "other" or "tools" in data:
        return _Weight(item, kind, len(jsontext.dumps(data.get("tools", data))))
    parts = list(map(as_object, [data, *as_list(data.get("content")), *as_list(data.get("output"))]))
    sealed = sum(len(as_text(part.get("encrypted_content"))) for part in parts) * 3 // 4  # it is base64
    images = sum(part.get("type") == "input_image" for part in parts)
    return _Weight(item, kind, len(item.text.encode(errors="replace")) + sealed, images)


def _kind(item: Item) -> str:
    if item.type == "additional_tools":
        return "tools"
    if item.is_tool_output:
        return OUTPUT
    if item.is_tool_call:
        return "tool calls"
    if item.type in COMPACTIONS:
        return "compaction"
    if item.type == "reasoning":
        return "reasoning"
    if is_injected(item):
        return "instructions"
    if item.type == "agent_message":
        return "user"
    return item.role if item.role in ("user", "assistant") else "other"

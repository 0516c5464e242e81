"""What fills the model's window. The backend gives only a total, so the shares of it are estimates."""

from collections import Counter
from collections.abc import Iterator

from mitmcodex.conversation import rendering
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import COMPACTIONS, Item
from mitmcodex.protocol.jsontext import as_list, as_object, as_text
from mitmcodex.protocol.request import Request

BYTES_PER_TOKEN = 4
"""A rule of thumb."""
IMAGE_TOKENS = 1500
"""Another. An image costs by its pixels, which the model's side scales down, and not by its bytes."""
OUTPUT = "output of "
"""Followed by a tool's name, it names a share."""


def shares(request: Request, total: int | None = None) -> dict[str, int]:
    """Tokens by kind, largest first. Given the backend's `total`, they are scaled to add up to it."""
    weights: Counter[str] = Counter()
    for field in ("instructions", "tools"):
        if request.fields.get(field, b"null") not in (b"null", b"[]", b'""'):
            weights[field] += len(request.fields[field])
    tools = rendering.tool_names(request.items)
    for item in request.items:
        for kind, size in _weigh(item, tools):
            weights[kind] += size
    weights = +weights
    if total is None:
        total = -(-weights.total() // BYTES_PER_TOKEN)
    tokens = {kind: size * total // weights.total() for kind, size in weights.most_common()}
    if tokens:
        tokens[next(iter(tokens))] += total - sum(tokens.values())  # what rounding down left over
    return tokens


def _weigh(item: Item, tools: dict[str, str]) -> Iterator[tuple[str, int]]:
    """In bytes of text, or their worth."""
    data, kind = item.json(), _kind(item, tools)
    if item.type == "image_generation_call":
        yield "images", IMAGE_TOKENS * BYTES_PER_TOKEN
        return
    if kind == "other" or "tools" in data:
        yield kind, len(jsontext.dumps(data.get("tools", data)))
        return
    yield kind, len(item.text.encode(errors="replace"))
    for part in map(as_object, [data, *as_list(data.get("content")), *as_list(data.get("output"))]):
        yield kind, len(as_text(part.get("encrypted_content"))) * 3 // 4  # it is base64
        if part.get("type") == "input_image":
            yield "images", IMAGE_TOKENS * BYTES_PER_TOKEN


def _kind(item: Item, tools: dict[str, str]) -> str:
    if item.type == "additional_tools":
        return "tools"
    if item.is_tool_output:
        return OUTPUT + (item.name or tools.get(item.call_id) or "an unknown tool")
    if item.is_tool_call:
        return "tool calls"
    if item.type in COMPACTIONS:
        return "compaction"
    if item.type == "reasoning":
        return "reasoning"
    if rendering.is_instruction(item):
        return "instructions"
    if item.type == "agent_message":
        return "user"
    return item.role if item.role in ("user", "assistant") else "other"

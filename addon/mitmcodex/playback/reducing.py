"""Cut an item down to what a replay needs. A cassette stores reduced items, and matching compares reduced items."""

from collections.abc import Iterator
from typing import Any

from mitmcodex.actions.outputs import SESSION_LIST
from mitmcodex.playback.subagents import without_spawning
from mitmcodex.playback.varying import TODAY, as_xml, is_context
from mitmcodex.protocol.items import ENVIRONMENT, PASSTHROUGH, Item, Source, folders_in, parts_of, text_of
from mitmcodex.protocol.jsontext import as_list, as_object
from mitmcodex.protocol.request import Request

_FIRST_KEYS = {key: place for place, key in enumerate(("type", "role", "name"))}
_LABELS = {Source.TYPED: "user.text", Source.BUILT_IN: "model.base_instructions"}


def replayed_items(request: Request) -> Iterator[tuple[Item, bool]]:
    """Yield the items that a replay can repeat, each with whether it stands where the base prompt may be."""
    is_first = not request.get("instructions")
    for item in without_spawning(request.items):
        yield item, is_first
        is_first = is_first and item.type == "additional_tools"


def reduced(item: Item, *, is_first: bool = False, full: bool = False) -> Item | None:
    """Return what a replay needs of an item, or None. It is the same whether the backend or Codex spelled it."""
    data = {key: value for key, value in item.json().items() if value is not None and key != PASSTHROUGH}
    if not data:
        return item
    if item.type == "reasoning":
        kept = {key: data[key] for key in ("type", "id", "content") if data.get(key)}
        return Item.of(_in_order(kept | {"summary": data.get("summary", [])})) if item.text else None
    if not full and item.type in ("additional_tools", "configuration_update"):
        return None
    if not full and item.type == "tool_search_output":
        data["tools"] = []
    if not (item.is_from_model or item.type == "item_reference"):
        data.pop("id", None)
    if item.type == "message" and not item.is_from_model and not _reduce_message(item, data, is_first, full):
        return None
    return Item.of(_in_order(data))


def _reduce_message(item: Item, data: dict[str, Any], is_first: bool, full: bool) -> bool:
    """Drop Codex's own parts from `data`, and return whether any is left. Labels stay only where needed."""
    own_labels = as_list(as_object(item.json().get(PASSTHROUGH)).get("content_item_kinds"))
    kept = []
    for index, (source, part) in enumerate(parts_of(item, is_first=is_first)):
        label = own_labels[index] if own_labels[index:] and own_labels[index] != "unknown" else None
        label = label or _LABELS.get(source, "developer_instructions")
        if full or source is not Source.BUILT_IN or text_of(part).startswith(SESSION_LIST):
            kept.append((source, label, part))
        elif brief := _brief_context(text_of(part)):
            kept.append((source, label, as_object(part) | {"text": brief} if isinstance(part, dict) else brief))
    if not kept:
        return False
    sources, labels, parts = map(list, zip(*kept, strict=True))
    data["content"] = parts if isinstance(data.get("content"), list) else parts[0]
    if any([source for source, _ in parts_of(Item.of(data), is_first=first)] != sources for first in (True, False)):
        data[PASSTHROUGH] = {"content_item_kinds": labels}
    return True


def _brief_context(text: str) -> str:
    """Cut Codex's description of the machine down to its folders and dates. Any other text gives ""."""
    folders = folders_in([Item.message("user", text)]) if is_context(text) else []
    facts = [f"<cwd>{as_xml(folder)}</cwd>" for folder in folders if len(folder) > 1]
    days = [day[0] for day in TODAY.finditer(text)]
    return "".join([ENVIRONMENT, *facts, *days, "</environment_context>"]) if facts else ""


def _in_order(value: Any) -> Any:
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: (_FIRST_KEYS.get(key, len(_FIRST_KEYS)), key))
        return {key: _in_order(value[key]) for key in keys}
    return list(map(_in_order, value)) if isinstance(value, list) else value

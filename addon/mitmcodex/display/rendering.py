"""Items, replies and frames as blocks that a person can read. Any JSON at all gives a block."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mitmcodex.actions import calls, outputs
from mitmcodex.actions.action import Action
from mitmcodex.actions.labels import label_of
from mitmcodex.actions.tracker import Tracker
from mitmcodex.conversation.reply import AssembledReply, Usage, item_in
from mitmcodex.display.layout import Block
from mitmcodex.protocol import events, frames, jsontext
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.items import (
    COMPACTIONS,
    PASSTHROUGH,
    Item,
    Source,
    is_injected,
    is_unknown_output,
    parts_of,
    text_of,
    tool_name,
    tool_of,
    tools_by_call,
    tools_in,
)
from mitmcodex.protocol.jsontext import as_list, as_object, as_text
from mitmcodex.protocol.text import counted, one_line, size_text

_IN_THE_TITLE = frozenset({"type", "id", "role", "call_id", "name", "namespace", "status", PASSTHROUGH})
_SEALED = ("encrypted_content", "encrypted_function_args")
_ONLY_SEALED = re.compile(r"(\[sealed, [^]]*\])?").fullmatch
_OPENING_TAG = re.compile(r"\s*(?:<([a-z][\w -]{0,40})>|# (AGENTS\.md))").match
_SOURCES = {Source.BUILT_IN: "Codex's context", Source.CONFIGURED: "instructions", Source.NOTICE: "Codex's notice"}
_CALL_WITHIN, _MOST_IN_A_TITLE = 64, 3
_LONGEST_UNBROKEN = 2000
"""A longer string with no space in it, in a field that we do not know, is taken for encoded data."""


def item_blocks(items: Sequence[Item], new_from: int | None = None, *, full: bool = False) -> list[Block]:
    """Render items, numbered from 1 and marked from `new_from` on. `full` adds the tools' definitions."""
    first = next((item for item in items if item.role == "developer" and item.type == "message"), None)
    blocks = []
    for index, (item, block) in enumerate(zip(items, _in_context(items, full=full), strict=True)):
        label = f": {label}" if (label := _injected_label(item, is_first=item is first)) else ""
        is_new = new_from is not None and index >= new_from
        blocks.append(Block(f"{index + 1}. {block.title}{label}", block.body, "+" if is_new else ""))
    return blocks


def item_block(item: Item, tool: str = "", *, full: bool = False, actions: Sequence[Action] = ()) -> Block:
    """Render one item. For an output, `tool` is that of its call, and `actions` are those that it tells of."""
    data = item.json()
    if not data:
        return Block("not an item", item.raw.decode(errors="replace"))
    title = _item_title(item, data, tool)
    if "tools" in data:
        return Block("tools" if item.type == "additional_tools" else title, tools_text(data["tools"], full=full))
    if item.is_tool_call:
        lines = _call_lines(item)
    elif item.is_tool_output:
        title += _endings(item, actions)
        lines = [body] if (body := outputs.body_of(item)) else []
        if not (is_unknown_output(item) or isinstance(output := data.get("output"), str)):
            lines += _parts([part for part in output if not _has_text(part)] if isinstance(output, list) else output)
    elif item.type in COMPACTIONS or item.type in ("message", "agent_message", "reasoning"):
        lines = [line for key in ("summary", "content") for line in _parts(data.get(key))]
    else:
        rest = {key: value for key, value in data.items() if key not in _IN_THE_TITLE and key not in _SEALED}
        lines = [_compact(rest)] if rest else []
    lines += [_sealed(data[key]) for key in _SEALED if data.get(key)]
    return Block(title, "\n".join(lines))


def without_sealed(blocks: Iterable[Block]) -> list[Block]:
    """Leave out reasoning that has nothing to read."""
    return [block for block in blocks if not (block.title.endswith("reasoning") and _ONLY_SEALED(block.body))]


def headline(block: Block, width: int = 100) -> str:
    return one_line(f"{block.title}: {block.body}" if block.body else block.title, width)


def last_items(items: Sequence[Item], history: Sequence[Item] = (), count: int = 4) -> str:
    """Give a line to each of the last few items. `history` holds the calls for a delta's outputs."""
    blocks = _in_context(items[-count:], [*history[-_CALL_WITHIN:], *items[:-count]][-_CALL_WITHIN:])
    earlier = [f"[{counted(len(items) - count, 'earlier item')}]"] if len(items) > count else []
    return "\n".join(earlier + list(map(headline, blocks)))


def tools_text(tools: object, *, full: bool = False) -> str:
    found = [(f"{space}.{tool_name(tool)}".lstrip("."), tool) for space, tool in tools_in(tools)]
    if not full:
        return ", ".join(name for name, _ in found)
    lines = []
    for name, tool in found:
        rest = {key: value for key, value in tool.items() if key not in ("type", "name", "description")}
        described = "\n".join(filter(None, (as_text(tool.get("description")), _compact(rest) if rest else "")))
        lines += [name, *(f"    {line}" for line in described.split("\n") if line)]
    return "\n".join(lines)


def reply_blocks(stream: Sequence[Event], delivered: int | None = None) -> list[Block]:
    """Render the finished items, then the unfinished. Those after `delivered` are marked as withheld."""
    blocks = [item_block(item) for item in AssembledReply.of(stream).items]
    if delivered is not None:
        blocks[delivered:] = [Block(f"{b.title}, withheld from the client", b.body, "!") for b in blocks[delivered:]]
    return blocks + _unfinished(stream)


def frame_block(data: bytes, history: Sequence[Item] = ()) -> Block:
    """Render one socket message, from either side."""
    event = Event.parse(data)
    fields = event.json()
    if event.type == frames.CREATE:
        sent = fields.get("input")
        items = [Item.message("user", sent)] if isinstance(sent, str) else list(map(Item.of, as_list(sent)))
        parent = as_text(fields.get("previous_response_id"))
        kind = f"a delta on {parent}" if parent else "the whole history"
        kind = f"a prewarm, {kind}" if fields.get("generate") is False else kind
        title = f"{event.type}: {kind}, {counted(len(items), 'item')}, {size_text(len(data))}"
        return Block(title, last_items(items, history))
    if event.type in (events.ITEM_ADDED, events.ITEM_DONE) and (item := item_in(event)):
        block = item_block(item)
        return Block(f"{event.type}: {block.title}", block.body if event.type == events.ITEM_DONE else "")
    if event.is_delta:
        return Block(event.type, _compact(fields.get("delta")))
    if response := as_object(fields.get("response")):
        usage = as_object(response.get("usage"))
        told = [_compact(response[key]) for key in ("error", "incomplete_details") if response.get(key)]
        return Block(
            f"{event.type}: {response.get('id')}", "\n".join(told + [usage_text(Usage.of(usage))] * bool(usage))
        )
    if not event.type:
        return Block("not an event", data.decode(errors="replace"))
    rest = {key: value for key, value in fields.items() if key != "type"}
    return Block(event.type, _compact(rest) if rest else "")


def usage_text(usage: Usage) -> str:
    reasoning = f" ({usage.reasoning:,} reasoning)" if usage.reasoning else ""
    return f"{usage.input:,} tokens in ({usage.cached:,} cached), {usage.output:,} out{reasoning}"


def pretty(data: bytes, *, sort_keys: bool = False) -> str:
    """Indent JSON and summarise its encoded data. Anything else is returned as text."""
    try:
        jsontext.check_depth(data)
        return json.dumps(_without_blobs(jsontext.loads(data)), indent=2, ensure_ascii=False, sort_keys=sort_keys)
    except jsontext.Malformed:
        return data.decode(errors="replace")


def _in_context(items: Sequence[Item], before: Sequence[Item] = (), *, full: bool = False) -> Iterator[Block]:
    """Render items, each output with its actions as they stand by then."""
    tracker, tools = Tracker(), tools_by_call([*before, *items])
    for item in before:
        tracker.take(item)
    for item in items:
        actions = [entry.action for entry in tracker.take(item)]
        yield item_block(item, tools.get(item.call_id, ""), full=full, actions=actions)


def _endings(output: Item, actions: Sequence[Action]) -> str:
    """Name an output's actions with their endings, failures first. Without them, only its wrapping can tell."""
    if not actions:
        result = outputs.results_of(output)[0]
        ending = result.status if result.exit_code is None else f"exit {result.exit_code}"
        return f" ({ending})" if ending not in ("ok", "unknown") else ""
    told = [action for action in actions if action.kind != "tool" or action.status != "ok"]
    shown = sorted(told, key=lambda action: action.status != "failed")[:_MOST_IN_A_TITLE]
    names = [f", {'$ ' * (each.kind == 'command')}{one_line(label_of([each]), 40)} ({each.ending})" for each in shown]
    return "".join(names) + (f" and {len(told) - len(shown)} more" if told[len(shown) :] else "")


def _call_lines(call: Item) -> list[str]:
    """List a call's commands and patches, and then its whole text if that says more."""
    actions = [action for action in calls.read(call).actions if action.kind != "tool" and not action.is_computed]
    lines = ["$ " * (action.kind == "command") + action.source for action in actions]
    is_all = lines[:1] and lines[0].startswith("$ ") and len(jsontext.peek(call.text.encode(errors="replace"))) == 1
    return lines if is_all or lines == [call.text] else [*lines, call.text]


def _injected_label(item: Item, *, is_first: bool) -> str:
    """Name what Codex put into a message that the user did not write."""
    if item.type != "message" or not is_injected(item):
        return ""
    names: dict[str, list[str]] = {}
    for source, part in parts_of(item, is_first=is_first):
        tag = _OPENING_TAG(text_of(part))
        kind = "base prompt" if source is Source.BUILT_IN and not tag else _SOURCES.get(source, "instructions")
        names.setdefault(kind, []).extend([tag[1] or tag[2]] if tag else [])
    return ", ".join(f"{kind} ({', '.join(tags)})" if tags else kind for kind, tags in names.items())


def _has_text(part: object) -> bool:
    return isinstance(as_object(part).get("text"), str)


def _item_title(item: Item, data: dict[str, Any], tool: str) -> str:
    call_id = f" ({item.call_id})" if item.call_id else ""
    if item.is_tool_call:
        name = ".".join(filter(None, (as_text(data.get("namespace")), tool_of(item))))
        return f"call {name}{call_id}"
    if item.is_tool_output:
        return f"output of {item.name or tool or 'a tool'}{call_id}"
    if item.type == "agent_message":
        return f"agent message from {as_text(data.get('author'))} to {as_text(data.get('recipient'))}"
    if item.type == "message":
        phase = as_text(data.get("phase")).replace("_", " ")
        return (item.role or "message") + (f" ({phase})" if phase else "")
    return item.type or "item with no type"


def _parts(content: object) -> Iterator[str]:
    if not isinstance(content, list):
        yield from [content if isinstance(content, str) else _compact(content)] if content else []
        return
    for piece in content:
        part = as_object(piece)
        if isinstance(text := part.get("text", part.get("refusal")), str):
            yield text.removesuffix("\n")
        elif part.get("encrypted_content"):
            yield _sealed(part["encrypted_content"])
        elif part.get("type") == "input_image":
            source = as_text(part.get("image_url")) or as_text(part.get("file_id"))
            yield _blob(source) if source.startswith("data:") else f"[image {one_line(source)}]"
        else:
            yield _compact(piece)


def _sealed(content: object) -> str:
    return f"[sealed, {size_text(len(str(content)))}]"


def _blob(text: str) -> str:
    if not text.startswith("data:"):
        return f"[encoded data, {size_text(len(text))}]"
    head, _, payload = text.partition(",")
    media_type = one_line(head.removeprefix("data:").partition(";")[0], 40) or "data"
    return f"[{media_type}, {size_text(len(payload) * 3 // 4 if head.endswith('base64') else len(payload))}]"


def _without_blobs(value: object, depth: int = jsontext.MAX_DEPTH) -> object:
    if depth == 0:
        return "[nested too deeply]"
    if isinstance(value, dict):
        return {
            key: _sealed(inner) if key in _SEALED and inner else _without_blobs(inner, depth - 1)
            for key, inner in value.items()
        }
    if isinstance(value, list):
        return [_without_blobs(inner, depth - 1) for inner in value]
    if isinstance(value, str) and " " not in value:
        if len(value) > _LONGEST_UNBROKEN or (value.startswith("data:") and ";base64," in value):
            return _blob(value)
    return value


def _compact(value: object) -> str:
    return json.dumps(_without_blobs(value), ensure_ascii=False)


def _unfinished(stream: Sequence[Event]) -> list[Block]:
    """Render the items that an interrupted or broken stream began and did not finish."""
    begun: dict[str, tuple[str, list[str]]] = {}
    for event in stream:
        if not (event.is_delta or event.type in (events.ITEM_ADDED, events.ITEM_DONE, events.COMPLETED)):
            continue
        fields = event.json()
        place = str(fields.get("output_index"))
        if event.type == events.COMPLETED:
            if as_list(as_object(fields.get("response")).get("output")):
                return []
        elif event.type == events.ITEM_DONE:
            begun.pop(place, None)
            begun.pop(str(None), None)  # deltas that gave no index
        elif event.is_delta:
            begun.setdefault(place, ("output", []))[1].append(as_text(fields.get("delta")))
        elif item := item_in(event):
            begun[place] = (item_block(item).title, [])
    return [Block(f"{title}, unfinished", "".join(pieces)) for title, pieces in begun.values()]

"""What a turn stands for when it lists no events, as in a cassette or a recording that was written by hand."""

import difflib
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import plain_events
from mitmcodex.captures.recording.lines import BadItem, BadLine, Line
from mitmcodex.protocol import errors, events, jsontext
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.items import Item, Items
from mitmcodex.protocol.jsontext import as_list, as_object, as_text
from mitmcodex.protocol.text import one_line

STALL = "stall"
_FAULTS = {
    "usage_limit": (429, errors.USAGE_LIMIT, "The usage limit has been reached"),
    "overload": (503, "server_is_overloaded", "The server is overloaded."),
    "cut": (200, "upstream_error", "The stream was cut."),
    STALL: (200, STALL, "The stream went silent."),
}
_ROLES = ("user", "assistant", "developer", "system")
_ARGUMENTS = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


def apply_fault(line: Line) -> dict[str, Any]:
    """Give the line its fault's status and body, and return the facts that go with them."""
    if line.fault is None:
        return {}
    if line.fault not in _FAULTS:
        raise BadLine(f'its "fault" is none of {", ".join(_FAULTS)}')
    line.status, code, message = _FAULTS[line.fault]
    if line.status != 200 and not line.body:
        line.body = msgspec.Raw(jsontext.dumps({"error": {"type": code, "code": code, "message": message}}))
    return {"outcome": "failed", "error_code": code, "error_message": message}


def take_context_from_usage(line: Line, facts: dict[str, Any]) -> None:
    """Read a line of a cassette from before `context_tokens`, which gave that figure as the turn's input."""
    usage = as_object(facts.get("usage"))
    is_from_cassette = not line.at and re.fullmatch(r"t\d+", str(line.turn)) and "response_id" not in facts
    if is_from_cassette and usage.get("output") == 0 and isinstance(usage.get("input"), int):
        line.context_tokens = facts.pop("usage")["input"]


def check_asked(item: Item) -> None:
    """Refuse an input item that no client would send, since its turn could only miss."""
    data, start = item.json(), one_line(item.raw[:200].decode(errors="replace"), 60)
    if not (item.type or item.id):
        raise BadItem(item.raw, f'it adds {start}, which is not an object with a "type" or a "role"')
    if item.type == "message" and not (item.role in _ROLES and "content" in data):
        raise BadItem(item.raw, f'it adds {start}, which needs "content", and as its "role" one of {", ".join(_ROLES)}')


def filled_in(item: Item, place: str) -> Item:
    """Add to an output item what Codex needs to read it. Codex skips an incomplete one in silence."""
    data = item.json()
    if not item.type:
        raise BadItem(item.raw, 'an item of its output has neither "type" nor "role"')
    if item.type == "message":
        if not isinstance(data.get("content"), str | list):
            raise BadItem(item.raw, 'a message of its output needs the key "content", with its text')
        if data.get("role", "assistant") != "assistant":
            raise BadItem(item.raw, 'a message of its output needs the "role" assistant')
        if isinstance(text := data["content"], str):
            data |= {"id": item.id or f"msg_{place}", "content": [text]}
        data = {"type": "message", "role": "assistant"} | data | {"content": list(map(_as_part, data["content"]))}
    elif item.type in _ARGUMENTS:
        key = _ARGUMENTS[item.type][0]
        if not item.name or key not in data:
            raise BadItem(item.raw, f'a {item.type} of its output needs the keys "name" and "{key}"')
        data |= {key: item.text, "call_id": item.call_id or f"call_{place}"}
    elif meant := difflib.get_close_matches(item.type[:40].lower(), [*_ARGUMENTS, "message"], 1, 0.87):
        raise BadItem(item.raw, f'an item of its output has the type "{one_line(item.type, 40)}". Write "{meant[0]}"')
    return item if data == item.json() else Item.of(data)


def _as_part(written: object) -> object:
    if isinstance(written, str):
        return {"type": "output_text", "text": written}
    part = as_object(written)
    return part | {"type": "output_text"} if "text" in part and part.get("type", "text") == "text" else written


def stream(line: Line, meta: TurnMetadata, output: Items, unfinished: Items = (), ending: bytes = b"") -> list[Event]:
    response_id = meta.response_id or f"resp_{line.turn}"
    created, completed = plain_events(response_id, meta, ())
    if line.context_tokens:
        usage = {"input_tokens": 0, "output_tokens": 0, "total_tokens": line.context_tokens}
        completed = Event.make(events.COMPLETED, response=completed.json()["response"] | {"usage": usage})
    made = [created]
    for index, item in enumerate(output):
        made += [*_progress(index, item, is_finished=True), events.item_done(index, item.raw)]
    for index, item in enumerate(unfinished, len(output)):
        made += _progress(index, item, is_finished=False)
    if ending:
        last = jsontext.peek(ending)
        if as_text(last.get("type")) not in events.TERMINAL:
            raise BadLine(f'its "ending" needs one of the types {", ".join(sorted(events.TERMINAL))}')
        if "response" in last:
            last["response"] = completed.json()["response"] | as_object(last["response"])
        return [*made, Event.make(**last)]
    if meta.outcome in ("failed", "cancelled"):
        return made
    return [*made, events.interrupted(response_id) if meta.outcome == "interrupted" else completed]


def _progress(index: int, item: Item, is_finished: bool) -> Iterator[Event]:
    """The events before an item's last. Each text comes as one delta."""
    data, place = item.json(), {"output_index": index, "item_id": item.id}
    if item.type in _ARGUMENTS:
        key, kind = _ARGUMENTS[item.type]
        yield Event.make(events.ITEM_ADDED, output_index=index, item=data | {key: ""})
        yield Event.make(f"response.{kind}.delta", **place, delta=item.text)
        if is_finished:
            yield Event.make(f"response.{kind}.done", **place, **{key: item.text})
        return
    is_message = item.type == "message"
    yield Event.make(events.ITEM_ADDED, output_index=index, item=data | {"content": []} if is_message else data)
    for number, part in enumerate(map(as_object, as_list(data.get("content")) if is_message else ())):
        here, text = place | {"content_index": number}, part.get("text")
        yield Event.make("response.content_part.added", **here, part=part | {"text": ""} if text else part)
        if text:
            yield Event.make("response.output_text.delta", **here, delta=text)
        if is_finished and text:
            yield Event.make("response.output_text.done", **here, text=text)
        if is_finished:
            yield Event.make("response.content_part.done", **here, part=part)

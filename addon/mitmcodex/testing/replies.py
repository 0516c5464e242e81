"""What the fake backend answers, and the very small model behind it."""

import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

type Json = dict[str, Any]

_TOOL_OUTPUTS = ("function_call_output", "custom_tool_call_output")


@attrs.define(kw_only=True)
class Reply:
    """One scripted answer. With no `text`, `command` or `items`, the small model decides.

    It calls the shell for a message that starts with "Run ", reports a tool's output, compacts when
    asked to, and answers anything else with "You said: ...".
    """

    text: str | None = None
    command: str | None = None
    """A shell command, as a call to whichever shell tool the request offers."""
    items: Sequence[Json] | None = None
    """The exact output items."""
    streams_items: bool = True
    """False puts the items in `response.completed` alone, as a gateway might."""
    repeats_items: bool = False
    """True also lists the streamed items in `response.completed`, as the API does."""
    events: Sequence[Json | bytes] | None = None
    """Everything after `response.created`. Nothing is added, not even an ending."""
    status: int = 200
    body: Json | str = ""
    """With another status, the error. Text is sent as HTML."""
    headers: Mapping[str, str] = attrs.field(factory=dict)
    delay: float = 0.0
    """Seconds before the first byte of a 200, headers included."""
    splits_events: bool = False
    """True sends each event over HTTPS in several chunks, which end inside a character and inside the blank line."""
    closes_socket: bool = False
    """True closes a socket after the answer."""
    interval: float = 0.0
    """Seconds between events."""
    cut_after: int | None = None
    """Drop the connection after this many events."""
    pause_after: int | None = None
    """Go silent after this many events, until `resume` is set."""
    paused: threading.Event = attrs.field(factory=threading.Event, init=False)
    resume: threading.Event = attrs.field(factory=threading.Event, init=False)

    @classmethod
    def error(
        cls, status: int, message: str = "Refused.", headers: Mapping[str, str] | None = None, **error: object
    ) -> "Reply":
        body = {"error": {"type": "invalid_request_error", "code": None, "message": message, **error}}
        return cls(status=status, body=body, headers=headers or {})

    @classmethod
    def failed(cls, code: str, message: str = "Failed.") -> "Reply":
        """Make a refusal that comes inside a 200."""
        response = {"id": "resp_failed", "status": "failed", "error": {"code": code, "message": message}}
        return cls(events=[{"type": "response.failed", "response": response}])

    def output(self, body: Json, number: int, seal: str) -> list[Json]:
        if self.items is not None or self.events is not None:
            return list(self.items or [])
        last: Json = next((item for item in reversed(body["input"]) if item.get("type") != "reasoning"), {})
        said = text_of(last)
        reasoning = {"id": f"rs_{number}", "type": "reasoning", "summary": [], "content": [], "encrypted_content": seal}
        if self.command is not None:
            return [reasoning, _shell_call(self.command, body, number)]
        if self.text is not None:
            return [reasoning, _message(self.text, number)]
        if last.get("type") == "compaction_trigger":
            return [{"id": f"cmp_{number}", "type": "compaction", "encrypted_content": seal}]
        if last.get("type") in _TOOL_OUTPUTS:
            return [reasoning, _message(f"It printed: {said.rpartition('Output:')[2].strip()[:200]}", number)]
        if said.startswith("Run "):
            return [reasoning, _shell_call(said.removeprefix("Run "), body, number)]
        return [reasoning, _message(f"You said: {said[:200]}", number)]

    def stream(self, response_id: str, output: list[Json], usage: Json) -> Iterator[Json | bytes]:
        response: Json = {"id": response_id, "object": "response", "output": []}
        yield {"type": "response.created", "response": {**response, "status": "in_progress"}}
        if self.events is not None:
            yield from self.events
            return
        if self.streams_items:
            for index, item in enumerate(output):
                yield from _item_events(index, item)
        if self.repeats_items or not self.streams_items:
            response["output"] = output
        yield {"type": "response.completed", "response": {**response, "status": "completed", "usage": usage}}


def text_of(item: Json) -> str:
    content = item.get("content") or item.get("output") or item.get("input") or item.get("arguments") or ""
    return "".join(part.get("text", "") for part in content) if isinstance(content, list) else str(content)


def _message(text: str, number: int) -> Json:
    return {
        "id": f"msg_{number}",
        "type": "message",
        "status": "completed",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text, "annotations": [], "logprobs": []}],
        "phase": "final_answer",
    }


def _shell_call(command: str, body: Json, number: int) -> Json:
    """Return the call that runs a command: JavaScript in a custom tool for lite models, else a function call."""
    call = {"status": "completed", "call_id": f"call_{number}"}
    if any(item.get("type") == "additional_tools" for item in body["input"]):
        script = f"const r = await tools.exec_command({{cmd: {json.dumps(command)}}}); text(r.output);"
        return {"id": f"ctc_{number}", "type": "custom_tool_call", **call, "name": "exec", "input": script}
    arguments = json.dumps({"cmd": command})
    return {"id": f"fc_{number}", "type": "function_call", **call, "name": "exec_command", "arguments": arguments}


def _item_events(index: int, item: Json) -> Iterator[Json]:
    is_message = item.get("type") == "message"
    opened = {**item, "status": "in_progress", "content": []} if is_message else item
    yield {"type": "response.output_item.added", "output_index": index, "item": opened}
    place = {"output_index": index, "item_id": item.get("id")}
    text = text_of(item)
    if is_message:
        step = max(8, len(text) // 2000)
        for start in range(0, len(text), step):
            yield {
                "type": "response.output_text.delta",
                **place,
                "content_index": 0,
                "delta": text[start : start + step],
            }
    elif item.get("type") == "function_call":
        yield {"type": "response.function_call_arguments.delta", **place, "delta": text}
    elif item.get("type") == "custom_tool_call":
        yield {"type": "response.custom_tool_call_input.delta", **place, "delta": text}
    yield {"type": "response.output_item.done", "output_index": index, "item": item}

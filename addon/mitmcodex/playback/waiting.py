"""The calls with which playback has Codex wait, and a recorded response without the waiting that is not needed."""

import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

from mitmcodex.actions.calls import SCRIPT_TOOL
from mitmcodex.actions.scripts import command_ends, option_places
from mitmcodex.playback.jobs import NO_SESSION, Job
from mitmcodex.playback.subagents import WAIT
from mitmcodex.playback.varying import CELL, LONGEST_YIELD
from mitmcodex.protocol import events, jsontext
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.jsontext import as_list, as_object

OWN_CALL = "call_wait_"
"""How the id of each call starts that playback makes up."""
_POLL = "tools.write_stdin"
_POLL_OF = re.compile(rf"""{re.escape(_POLL)}(\(\s*\{{[^{{}}]*?session_id["']?\s*:\s*)(\d+)""")
_STAND_IN = "(async _ => ({{exit_code: {}, wall_time_seconds: 0, output: ``}}))"
_IS_STAND_IN = re.compile(re.escape(_STAND_IN.format("CODE")).replace("CODE", r"(?:-?\d+|null)").encode())
_TO_ITS_END = (
    ".then(async $r => { /* replay */ while ($r.session_id) {"
    " const $n = await tools.write_stdin({session_id: $r.session_id, yield_time_ms: 30000});"
    " $r = {...$n, output: $r.output + $n.output} } return $r })"
)
"""Has a script wait for a command. JSON escapes none of it, so it can be taken out of an encoded item."""


def poll(job: Job, session: str, seconds: float) -> Item:
    """Make the call that waits for a job's command, in the form that the job's model uses."""
    arguments = {"session_id": int(session), "chars": "", "yield_time_ms": int(seconds * 1000)}
    if not (job.asked.script or job.asked.cell):
        return _function_call("write_stdin", arguments, job.call)
    pragma = json.dumps({"yield_time_ms": int(seconds * 1000) + 30_000})
    script = f"// @exec: {pragma}\ntext(await {_POLL}({json.dumps(arguments)}));"
    return _call({"type": "custom_tool_call", "name": SCRIPT_TOOL, "input": script}, job.call)


def wait_for_script(job: Job, seconds: float) -> Item:
    return _function_call("wait", {"cell_id": job.cell, "yield_time_ms": int(seconds * 1000)}, job.call)


def wait_for_subagent(items: Sequence[Item], seconds: float) -> Item:
    spawning = next((item for item in reversed(items) if item.name == "spawn_agent"), None)
    like = spawning or Item.of({"namespace": "collaboration"})
    return _function_call(WAIT, {"timeout_ms": int(max(seconds, 10) * 1000)}, like)  # Codex refuses less


def response_of(*items: Item) -> list[Event]:
    created, completed = events.empty_response(f"resp_wait_{os.urandom(8).hex()}")
    return [created, *(events.item_done(index, item.raw) for index, item in enumerate(items)), completed]


def without_items(stream: Sequence[Event], dropped: Collection[Item]) -> list[Event]:
    """Take all events of these calls out of a response."""
    call_ids, ids = {item.call_id for item in dropped}, {item.id for item in dropped} - {""}
    places, kept = set[object](), []
    for event in stream if dropped else ():
        fields = event.json()
        if as_object(fields.get("item")).get("call_id") in call_ids:
            places.add(fields.get("output_index", -1))
        elif not (fields.get("item_id") in ids or (fields.get("output_index") in places and "item" not in fields)):
            kept.append(event)

    def without_calls(response: dict[str, Any]) -> dict[str, Any]:
        output = as_list(response.get("output"))
        return response | {"output": [item for item in output if as_object(item).get("call_id") not in call_ids]}

    return with_ending(kept, without_calls) if dropped else list(stream)


def with_ending(stream: Sequence[Event], change: Callable[[dict[str, Any]], dict[str, Any]]) -> list[Event]:
    """Apply `change` to the response in a stream's last event."""

    def changed(event: Event) -> Event:
        response = as_object((fields := event.json()).get("response"))
        return Event(event.type, jsontext.dumps(fields | {"response": change(response)})) if response else event

    return [changed(event) if event.type in events.TERMINAL else event for event in stream]


def without_polls_of(script: str, ended: Mapping[str, int | None]) -> str:
    """In a script that does more than poll, put the exit code in the place of each poll of a command that has ended."""

    def stand_in(poll: re.Match[str]) -> str:
        return _STAND_IN.format(json.dumps(ended[poll[2]])) + poll[1] + NO_SESSION if poll[2] in ended else poll[0]

    return _POLL_OF.sub(stand_in, script) if ended else script


def with_time(script: str, to_the_end: bool) -> str:
    """Have each command of a script wait for its end, or else for as long as Codex lets one call wait."""
    places, addition = (command_ends, _TO_ITS_END) if to_the_end else (option_places, LONGEST_YIELD)
    return addition.join(script[start:end] for start, end in pairwise([0, *places(script), len(script)]))


def as_recorded(item: Item) -> Item:
    """Undo `without_polls_of`, and a wait for a command's end, in a call that comes back in the history."""
    if not (item.is_tool_call and b"(async " in item.raw):
        return item
    return Item(_IS_STAND_IN.sub(_POLL.encode(), item.raw.replace(_TO_ITS_END.encode(), b"")))


def with_cells(arguments: str, cells: Mapping[str, str]) -> str:
    """Give a `wait` the live id of its script."""
    return CELL.sub(lambda cell: cell[1] + cells.get(cell[2], cell[2]), arguments) if cells else arguments


def _function_call(name: str, arguments: Mapping[str, object], like: Item) -> Item:
    return _call({"type": "function_call", "name": name, "arguments": json.dumps(arguments)}, like)


def _call(fields: Mapping[str, object], like: Item) -> Item:
    namespace = {key: value for key, value in like.json().items() if key == "namespace" and value}
    return Item.of({**fields, **namespace, "call_id": f"{OWN_CALL}{os.urandom(8).hex()}"})

"""What a request's new tool outputs say about the actions that the model asked for."""

import re
from collections.abc import Sequence

import attrs

from mitmcodex.actions.action import Action
from mitmcodex.actions.outputs import TIMINGS, body_of
from mitmcodex.actions.tracker import Entry, Tracker
from mitmcodex.protocol.items import Item

_LOOKED_BACK = 256  # items, in which a poll's command is looked for
_DURATION = re.compile(r"(?<![\w.])\d+(?:\.\d+)? ?(?:[mµun]?s|secs?|seconds?)\b")


def reported_actions(items: Sequence[Item], new_from: int) -> tuple[Action, ...]:
    """Return the actions that the outputs in `items[new_from:]` end, or show to be still running."""
    answered = {item.call_id for item in items[new_from:] if item.is_tool_output}
    recent = range(max(0, new_from - _LOOKED_BACK - len(answered)), len(items)) if answered else ()
    places = [place for place in recent if items[place].call_id in answered]
    if any(_is_poll(items[place]) for place in places):
        places = list(recent)
    tracker, ended, outputs = Tracker(), set[Entry](), dict[Entry, Item]()
    for place in places:
        item = items[place]
        touched = tracker.take(item)
        if item.is_tool_output and place >= new_from:
            outputs |= {entry: item for entry in touched if entry not in ended}
        elif item.is_tool_output:
            ended |= {entry for entry in touched if entry.action.status != "running"}
    return tuple(_with_output(entry.action, output) for entry, output in outputs.items())


def without_timings(text: str) -> str:
    """Take out of a tool's output what differs between two runs that did the same: chunk ids and durations."""
    return _DURATION.sub("", TIMINGS.sub(r"\1", text))


def _is_poll(item: Item) -> bool:
    return item.is_tool_call and (item.name == "wait" or b"write_stdin" in item.raw)


def _with_output(action: Action, output: Item) -> Action:
    """Give an action whose own output cannot be told apart all that its script printed."""
    is_untold = not action.output and action.exit_code is None and action.status != "running"
    return attrs.evolve(action, output=body_of(output)) if is_untold else action

"""What a history shows of subagents."""

from collections.abc import Sequence

import attrs

from mitmcodex.protocol.items import Item, Items, is_typed
from mitmcodex.protocol.jsontext import as_text

MESSAGE = "agent_message"


@attrs.frozen
class Report:
    """What one agent tells another."""

    author: str
    text: str


def agent_name(items: Items) -> str:
    """Return a subagent's name, such as /root/audit, from the last message to it. A main thread gives ""."""
    last = next((item for item in reversed(items) if item.type == MESSAGE), None)
    name = _field(last, "recipient") if last else ""
    return name if name.count("/") > 1 else ""


def without_spawning(items: Items) -> Items:
    """Drop the calls that were under way when a subagent was spawned, since it inherits them by chance."""
    if not (name := agent_name(items)):
        return items
    task = start = next(n for n, item in enumerate(items) if item.type == MESSAGE and _field(item, "recipient") == name)
    for place in reversed(range(task)):
        if (item := items[place]).type == MESSAGE or item.role == "assistant" or is_typed(item):
            break
        if item.is_tool_call and item.name == "spawn_agent":
            start = place
    settled = (item for item in items[start:task] if not (item.is_tool_call or item.is_tool_output))
    return (*items[:start], *settled, *items[task:])


def reports_in(items: Items) -> tuple[Report, ...]:
    return tuple(Report(_field(item, "author"), item.text) for item in items if item.type == MESSAGE)


def final_report(items: Items, output: Sequence[Item]) -> Report | None:
    """Return the answer with which a subagent ends its task, if this output is one."""
    is_last = output and output[-1].type == "message" and not any(item.is_tool_call for item in output)
    return Report(name, output[-1].text) if is_last and (name := agent_name(items)) else None


def _field(item: Item, key: str) -> str:
    return as_text(item.json().get(key))

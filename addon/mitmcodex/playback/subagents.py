"""What a history shows of subagents."""

import re
from collections.abc import Sequence
from functools import lru_cache

import attrs

from mitmcodex.protocol.items import Item, Items, is_typed
from mitmcodex.protocol.jsontext import as_text

MESSAGE, WAIT = "agent_message", "wait_agent"
_NAMES_AGENTS = re.compile(r'"(?:ids|targets)"').search


@attrs.frozen
class Report:
    """What one agent tells another."""

    author: str
    text: str


def agent_name(items: Items) -> str:
    """Return a subagent's name, such as /root/audit, from the last message to it. A main thread gives ""."""
    last = next((item for item in reversed(items) if item.type == MESSAGE), None)
    name = recipient(last) if last else ""
    return name if name.count("/") > 1 else ""


def without_spawning(items: Items) -> Items:
    """Drop the calls that were under way when a subagent was spawned, since it inherits them by chance."""
    if not agent_name(items):
        return items
    task = start = task_place(items)
    for place in reversed(range(task)):
        if (item := items[place]).type == MESSAGE or item.role == "assistant" or is_typed(item):
            break
        if item.is_tool_call and item.name == "spawn_agent":
            start = place
    settled = (item for item in items[start:task] if not (item.is_tool_call or item.is_tool_output))
    return (*items[:start], *settled, *items[task:])


def task_place(items: Items) -> int:
    """Return where a subagent's own history starts, after what it inherited. A main thread gives 0."""
    name = agent_name(items)
    return next((n for n, item in enumerate(items) if name and item.type == MESSAGE and recipient(item) == name), 0)


def is_mail(item: Item) -> bool:
    """Whether the item is a message from a subagent to an agent above it."""
    return item.type == MESSAGE and author(item).startswith(f"{recipient(item)}/")


def is_wait(item: Item) -> bool:
    """Whether the item is a call that waits for any such message. One that names its agents gets their answers."""
    return item.name == WAIT and item.is_tool_call and not _NAMES_AGENTS(item.text)


def is_notification(item: Item) -> bool:
    """Whether the item tells a model with the older tools that a subagent has ended."""
    return item.role == "user" and b"<subagent_n" in item.raw and item.text.startswith("<subagent_notification>")


def author(message: Item) -> str:
    return _field(message, "author")


def recipient(message: Item) -> str:
    return _field(message, "recipient")


def final_report(items: Items, output: Sequence[Item]) -> Report | None:
    """Return the answer with which a subagent ends its task, if this output is one."""
    is_last = output and output[-1].type == "message" and not any(item.is_tool_call for item in output)
    return Report(name, output[-1].text) if is_last and (name := agent_name(items)) else None


@lru_cache(maxsize=1024)
def _field(item: Item, key: str) -> str:
    return as_text(item.json().get(key))

"""Name calls and outputs by their actions, in a few words."""

from collections.abc import Iterable

import attrs

from mitmcodex.actions import calls, outputs
from mitmcodex.actions.action import Action
from mitmcodex.protocol.items import Item, tool_of

_LONGEST = 400


def label_of(actions: Iterable[Action]) -> str:
    """Return each command, each patch with its files, and the name of each other tool."""
    return "; ".join((action.tool or calls.SCRIPT_TOOL) if action.kind == "tool" else action.text for action in actions)


def commands_in(call: Item) -> list[str]:
    """Return the commands that a call spells out. Any other item has none."""
    actions = calls.read(call).actions if call.is_tool_call else ()
    return [action.source for action in actions if action.kind == "command" and not action.is_computed]


@attrs.define
class OutputOwners:
    """Follows one thread, and tells which tool and command an output belongs to. A poll's is its command's."""

    _by_call: dict[str, tuple[str, str]] = attrs.field(factory=dict)
    _by_handle: dict[str, tuple[str, str]] = attrs.field(factory=dict)

    def copy(self) -> "OutputOwners":
        return OutputOwners(dict(self._by_call), dict(self._by_handle))

    def take_call(self, item: Item) -> None:
        call = calls.read(item)
        handles = () if call.actions else (call.cell, *(step.session for step in call.steps))
        polled = next(filter(None, map(self._by_handle.get, handles)), None)
        self._by_call[item.call_id] = polled or (tool_of(item), label_of(call.actions)[:_LONGEST] or tool_of(item))

    def take_output(self, item: Item) -> tuple[str, str]:
        """Return the tool and the label that the output belongs to."""
        owner = self._by_call.get(item.call_id) or (item.name or "an unknown tool",) * 2
        self._by_handle |= dict.fromkeys(outputs.handles_in(item), owner)
        return owner

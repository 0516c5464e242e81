"""Find the files that each turn's calls changed, as `actions --changes` would. Calls that only read are not parsed."""

import posixpath
import re

import attrs

from mitmcodex.actions import executions
from mitmcodex.actions.action import is_absolute
from mitmcodex.actions.calls import SCRIPT_TOOL
from mitmcodex.actions.executions import Execution
from mitmcodex.actions.hints import may_change_files
from mitmcodex.actions.outputs import results_of
from mitmcodex.actions.patches import FileChange, changes_in
from mitmcodex.actions.tracker import Tracker
from mitmcodex.protocol.items import Item, Items
from mitmcodex.protocol.text import printable
from mitmcodex.usage.facts import TurnFacts
from mitmcodex.usage.learning import Learnt

_LONGEST_PATH = 1000
_SAYS_APPLIED = re.compile(rb'"output":"(?:\{\\"output\\":\\")?Success\. ').search


@attrs.define(eq=False)
class _Call:
    facts: TurnFacts
    item: Item
    executions: list[Execution] = attrs.field(factory=list)


@attrs.define
class ChangeWatch:
    _open: dict[str, dict[str, _Call]] = attrs.field(factory=dict)
    """Each thread's calls that may change a file, and have no output yet."""

    def take(self, learnt: Learnt) -> None:
        turn, facts = learnt.turn, learnt.facts
        calls = self._open.setdefault(facts.thread, {})
        if calls and learnt.window and not turn.from_rollout:
            _answer(calls, learnt.window.items[learnt.window.kept_items :])
        if turn.resent or turn.meta.outcome == "denied":  # no client ran these
            return
        for item in turn.output if turn.meta.outcome == "completed" else turn.output[: turn.meta.delivered_items]:
            if item.is_tool_call and may_change_files(item):
                calls[item.call_id] = _Call(facts, item)
        if calls:
            for execution in executions.read(turn.executions):
                scripts = (call for call in reversed(calls.values()) if call.item.name == SCRIPT_TOOL)
                if owner := calls.get(execution.call_id) or next(scripts, None):
                    owner.executions.append(execution)
            _answer(calls, turn.later_outputs)
        while calls and turn.from_rollout:  # all that it tells of them comes with their turn
            _settle(calls.pop(next(iter(calls))), None)

    def end(self) -> None:
        """Settle the calls that never got an output. They may have run."""
        for calls in self._open.values():
            for call in calls.values():
                _settle(call, None)


def _answer(calls: dict[str, _Call], items: Items) -> None:
    for item in items:
        if item.call_id in calls and item.is_tool_output:
            _settle(calls.pop(item.call_id), item)


def _settle(call: _Call, output: Item | None) -> None:
    if paths := [_located(call.facts.folder, path) for change in _changes(call, output) for path in change.paths]:
        call.facts.changed = tuple(dict.fromkeys([*call.facts.changed, *paths]))


def _changes(call: _Call, output: Item | None) -> list[FileChange]:
    item = call.item
    if item.type == "custom_tool_call" and item.name == "apply_patch":  # most are, and they need no tracking
        endings = [each.result for each in call.executions]
        if output and not endings and not _SAYS_APPLIED(output.raw):
            endings = results_of(output)
        return [] if endings and endings[0].status == "failed" else changes_in(item.text)
    tracker = Tracker()
    tracker.take(item)
    for execution in call.executions:
        tracker.note(execution)
    if output:
        tracker.take(output)
    actions = [entry.action for entry in tracker.entries]
    return [change for action in actions for change in action.changes if action.has_made(change) is not False]


def _located(folder: str, path: str) -> str:
    whole = path if is_absolute(path) else posixpath.join(folder, path)
    return printable(posixpath.normpath(whole.replace("\\", "/"))[:_LONGEST_PATH])

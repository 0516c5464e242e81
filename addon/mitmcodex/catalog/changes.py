"""Find the files that each turn's calls changed, as `actions --changes` would. Calls that only read are not parsed."""

import posixpath
import re

import attrs

from mitmcodex.actions.action import is_absolute
from mitmcodex.actions.executions import Execution
from mitmcodex.actions.programs import CHANGING_WORDS, EDITORS
from mitmcodex.actions.tracker import Tracker
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item, Items
from mitmcodex.protocol.text import printable
from mitmcodex.usage.facts import TurnFacts
from mitmcodex.usage.learning import Learnt

_REDIRECTS = re.compile(rb">(?<![=-]>)(?!=|&\d| ?/dev/null)").search
_AS_WORDS = bytes(byte if chr(byte).isalpha() or byte in b"-_" else ord(" ") for byte in range(256))
_EDITS = re.compile(rb" (?:-[a-zA-Z]{0,4}i|--in-place)").search
_LONGEST_PATH = 1000


@attrs.define(eq=False)
class _Call:
    facts: TurnFacts
    tracker: Tracker
    is_script: bool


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
            if item.is_tool_call and _may_change(item):
                calls[item.call_id] = call = _Call(facts, Tracker(), item.name == "exec")
                call.tracker.take(item)
        if calls:
            for execution in filter(None, (Execution.of(jsontext.peek(note)) for note in turn.executions)):
                scripts = (call for call in reversed(calls.values()) if call.is_script)
                if owner := calls.get(execution.call_id) or next(scripts, None):
                    owner.tracker.note(execution)
            _answer(calls, turn.later_outputs)

    def end(self) -> None:
        """Settle the calls that never got an output. They may have run."""
        for calls in self._open.values():
            for call in calls.values():
                _settle(call)


def _may_change(call: Item) -> bool:
    if call.name == "apply_patch" or _REDIRECTS(call.raw) or b"\\u003" in call.raw:
        return True
    text = call.raw.replace(b"\\n", b" ").replace(b"\\t", b" ").translate(_AS_WORDS)
    words = set(text.split())
    return not words.isdisjoint(CHANGING_WORDS) or bool(not words.isdisjoint(EDITORS) and _EDITS(text))


def _answer(calls: dict[str, _Call], items: Items) -> None:
    for item in items:
        if item.call_id in calls and item.is_tool_output:
            (call := calls.pop(item.call_id)).tracker.take(item)
            _settle(call)


def _settle(call: _Call) -> None:
    actions = (entry.action for entry in call.tracker.entries)
    changes = (change for action in actions for change in action.changes if action.has_made(change) is not False)
    paths = (_located(call.facts.folder, path) for change in changes for path in change.paths)
    call.facts.changed = tuple(dict.fromkeys([*call.facts.changed, *paths]))


def _located(folder: str, path: str) -> str:
    whole = path if is_absolute(path) else posixpath.join(folder, path)
    return printable(posixpath.normpath(whole.replace("\\", "/"))[:_LONGEST_PATH])

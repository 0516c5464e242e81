"""Follow one thread's calls and outputs, and keep each action's ending up to date.

A result reaches its action in one of four ways: as the output of its call, as the output of a poll, printed by the
script that it ran in, or as a note in Codex's rollout. A script does not say which of its commands a printed result
belongs to, so results are matched by their order, and only if their number is right.
"""

import posixpath
import re
from collections.abc import Iterable, Sequence

import attrs

from mitmcodex.actions import calls, outputs
from mitmcodex.actions.action import Action, Kind
from mitmcodex.actions.calls import Call, Step
from mitmcodex.actions.executions import Execution
from mitmcodex.actions.outputs import Result
from mitmcodex.actions.scripts import Script
from mitmcodex.protocol.items import Item

_REDACTED_WORD = re.compile(r"""(?<![^\s"'=\\])[^\s"'=\\]*?\[REDACTED[\w :-]*\][^\s"'=\\]*""")
"""A guard replaces a part of a word, where the rollout's reader leaves out all of it."""
_OPEN = ("unknown", "running")
_LOOKED_BACK = 32


@attrs.define(eq=False)
class Entry:
    """An action as it stands now. Its identity stays while its ending changes."""

    action: Action

    def end(self, result: Result, *, adds_output: bool = False) -> None:
        action = self.action
        if action.status in _OPEN:  # else the rollout has told its ending, with all of its output
            output = action.output + result.body if adds_output else result.body
            self.action = attrs.evolve(action, status=result.status, exit_code=result.exit_code, output=output)
            if result.status in ("ok", "failed") or result.handle:
                self.note_run(result.status != "failed" or result.exit_code is not None)

    def note_run(self, has_run: bool) -> None:
        if self.action.has_run is None:
            self.action = attrs.evolve(self.action, has_run=has_run)


@attrs.define(eq=False)
class _OpenCall:
    call: Call
    call_id: str
    steps: list[tuple[Step, list[Entry]]]
    printed: list[str] = attrs.field(factory=list)
    matched: int = 0
    """How many of the printed results have reached their actions."""
    added: list[Entry] = attrs.field(factory=list)
    """Actions that did not show in the call."""

    @property
    def entries(self) -> list[Entry]:
        return [*(entry for _, entries in self.steps for entry in entries), *self.added]


@attrs.define(eq=False)
class Tracker:
    entries: list[Entry] = attrs.field(factory=list)
    _calls: dict[str, _OpenCall] = attrs.field(factory=dict)
    _sessions: dict[str, Entry] = attrs.field(factory=dict)
    _cells: dict[str, _OpenCall] = attrs.field(factory=dict)
    _scripts: list[_OpenCall] = attrs.field(factory=list)
    """The latest, which a rollout's notes may belong to."""

    def knows(self, call_id: str) -> bool:
        return call_id in self._calls

    def take(self, item: Item) -> list[Entry]:
        """Take in the next item. Returns the actions that a call starts, or those that an output is about."""
        if item.is_tool_call:
            call = calls.read(item)
            steps = [(step, [Entry(action) for action in step.actions]) for step in call.steps]
            opened = self._calls[item.call_id] = _OpenCall(call, item.call_id, steps)
            self.entries += opened.entries
            if call.script:
                self._scripts = [*self._scripts[-15:], opened]
            return opened.entries
        answered = self._calls.get(item.call_id) if item.is_tool_output else None
        if answered is None:
            return []
        if script := answered if answered.call.script else self._cells.get(answered.call.cell):
            return self._take_script_output(script, item)
        if answered.call.cell and (state := outputs.script_result(item)[0]).status == "failed":
            return [self._add(Action("tool", f"for cell {answered.call.cell}", "wait"), state)]
        results = zip(answered.steps, outputs.results_of(item), strict=False)
        return [entry for (step, entries), result in results for entry in self._end_step(step, entries, result)]

    def note(self, execution: Execution) -> list[Entry]:
        """Take in an ending from the rollout. Returns the action that it ends, if that is known."""
        entry = self._executed(execution)
        if entry:
            entry.end(execution.result)
        return [entry] if entry else []

    def _end_step(self, step: Step, entries: Sequence[Entry], result: Result) -> list[Entry]:
        if step.session:
            polled = self._sessions.get(step.session)
            if polled and (result.exit_code is not None or result.status == "running"):
                polled.end(result, adds_output=True)
                return [polled]
            if result.status != "failed":
                return [polled] if polled else []
            # The poll was refused, which says nothing of the command.
            return [self._add(Action("tool", f"to session {step.session}", "write_stdin"), result)]
        *before, last = entries
        if last.action.kind == "tool" and not result.is_wrapped:
            result = attrs.evolve(result, status="ok")
        last.end(result)
        if result.handle:
            self._sessions[result.handle] = last
        if result.status == "failed" and result.exit_code is None:  # Codex refused it, so none of it ran
            for entry in before:
                entry.end(result)
        return list(entries)

    def _take_script_output(self, script: _OpenCall, output: Item) -> list[Entry]:
        state, printed = outputs.script_result(output)
        error = printed.pop() if state.status == "failed" and printed else state.body
        script.printed += printed
        polled = [entry for step, _ in script.steps if (entry := self._sessions.get(step.session))]
        touched = self._match_printed(script, is_complete=state.status == "ok")
        if not state.is_wrapped:  # the script has called `notify`, and goes on
            return [*script.entries, *polled]
        if state.handle:
            self._cells[state.handle] = script
        waiting = [entry for entry in script.entries if entry.action.status in _OPEN]
        for entry in (entry for entry in waiting if entry not in self._sessions.values()):
            entry.end(Result(status="running" if state.handle else "unknown"))
        if state.status == "failed":
            self._blame(script, error.removeprefix(outputs.SCRIPT_ERROR))
        elif state.status == "ok":
            self._complete(script)
        return list(dict.fromkeys([*script.entries, *polled, *touched]))

    def _match_printed(self, script: _OpenCall, *, is_complete: bool) -> list[Entry]:
        parsed = script.call.script or Script()
        printing = [
            (step.nested.printed_at, index)
            for index, (step, _) in enumerate(script.steps)
            if step.nested and step.has_exit_code and step.nested.printed_at is not None
        ]
        steps = [script.steps[index] for _, index in sorted(printing)]
        results = outputs.printed_results(script.printed, parsed) if steps else []
        if steps[1:] and not parsed.prints_in_order:
            return []
        if len(steps) == 1 and results and (nested := steps[0][0].nested) and nested.may_repeat:
            results = [next((result for result in results if result.status == "failed"), results[-1])]
        elif any(step.nested and not step.nested.is_certain for step, _ in steps) or is_complete:
            results = results if len(results) == len(steps) else []
        pairs = list(zip(steps, results, strict=False))[script.matched :] if len(results) <= len(steps) else []
        script.matched += len(pairs)
        return [entry for (step, entries), result in pairs for entry in self._end_step(step, entries, result)]

    def _complete(self, script: _OpenCall) -> None:
        """A script fails if a patch or a tool that it awaits does. A command's exit code does not fail it."""
        text = "\n".join(script.printed) if len(script.entries) == 1 else ""
        for step, entries in script.steps:
            for entry in (entry for entry in entries if entry.action.status == "unknown"):
                is_certain = step.nested.is_certain if step.nested else not entry.action.is_computed
                is_done = is_certain and entry.action.kind != "command" and len(entries) == 1
                entry.end(Result(text, "ok" if is_done else "unknown"))
                if is_certain and entry.action.kind == "command":
                    entry.note_run(True)

    def _blame(self, script: _OpenCall, error: str) -> None:
        """Mark the action that made a script fail, or else add the script's own failure as one."""
        failure, tool = Result(error, "failed"), error.partition(" ")[0]
        suspects = [
            entry
            for entry in script.entries
            if entry.action.status != "ok"
            and tool == ("apply_patch" if entry.action.kind == "patch" else entry.action.tool)
        ]
        named = [
            entry for entry in suspects if any(part in error for part in entry.action.files or [entry.action.source])
        ]
        own = [entries[0] for step, entries in script.steps if step.nested is None]
        if outputs.is_refusal(error) and len(found := named or suspects) == 1:
            found[0].end(failure)
            _settle_around(found[0], script)
        elif own:
            own[0].end(failure)
        elif not (outputs.is_refusal(error) and any(entry.action.status == "failed" for entry in suspects)):
            summary = error.partition("\n")[0]
            script.added.append(self._add(Action("tool", summary, calls.SCRIPT_TOOL, call_id=script.call_id), failure))

    def _executed(self, execution: Execution) -> Entry | None:
        kind: Kind = "patch" if execution.is_patch else "command"
        if own := self._calls.get(execution.call_id):
            if found := [entry for entry in own.entries if entry.action.kind == kind]:
                return found[0]
            return self._sessions.get(execution.session)
        if execution.session in self._sessions and not execution.is_patch:
            return self._sessions[execution.session]
        ran = Action(kind, execution.source)
        for script in reversed(self._scripts):
            for entry in script.entries:
                if entry.action.status in _OPEN and entry.action.kind == kind and _is_same(entry.action, ran):
                    return entry
        return self._made_up(ran, self._scripts[-1]) if self._scripts else None

    def _made_up(self, ran: Action, script: _OpenCall) -> Entry:
        """The entry for what a script has computed or repeated. The first takes the place of the computed action."""
        ran = attrs.evolve(ran, call_id=script.call_id)
        for entry in script.entries:
            if entry.action.is_computed and entry.action.kind == ran.kind:
                entry.action = attrs.evolve(ran, tool=entry.action.tool)
                return entry
        script.added.append(entry := self._add(ran, Result()))
        return entry

    def _add(self, action: Action, result: Result) -> Entry:
        self.entries.append(entry := Entry(action))
        entry.end(result)
        return entry


def find(items: Iterable[Item]) -> list[Action]:
    """The actions in a list of items, each as it stands at the list's end."""
    tracker = Tracker()
    for item in items:
        tracker.take(item)
    return [entry.action for entry in tracker.entries]


def answered_from(items: Sequence[Item], start: int, noted: Iterable[Execution] = ()) -> list[Action]:
    """The actions that the outputs in `items[start:]` and a rollout's notes are about. It reads the latest items."""
    wanted = {item.call_id for item in items[start:][-_LOOKED_BACK:] if item.is_tool_output}
    recent = items[max(0, len(items) - 4 * _LOOKED_BACK) :] if wanted else ()
    asked = [item for item in recent if item.call_id in wanted]
    if any(item.is_tool_call and (item.name == "wait" or b"write_stdin" in item.raw) for item in asked):
        asked = list(recent)  # a poll's command is in an earlier call
    tracker = Tracker()
    touched = [(item, tracker.take(item)) for item in asked]
    entries = [
        entry for item, entries in touched if item.is_tool_output and item.call_id in wanted for entry in entries
    ]
    entries += (entry for execution in noted for entry in tracker.note(execution))
    return [entry.action for entry in dict.fromkeys(entries)]


def _settle_around(refused: Entry, script: _OpenCall) -> None:
    """What a script awaited before the step that failed it has run, and what stands after that step has not."""
    is_before = True
    for step, entries in script.steps:
        is_in_turn = step.nested is not None and step.nested.is_certain and step.nested.is_awaited
        if refused in entries:
            if not is_in_turn:
                return
            is_before = False
        elif is_in_turn:
            for entry in entries:
                if is_before and entry.action.tool == "apply_patch":
                    entry.end(Result(status="ok"))
                entry.note_run(is_before)


def _is_same(asked: Action, ran: Action) -> bool:
    if asked.kind == "command":
        return _REDACTED_WORD.sub("", asked.source) == _REDACTED_WORD.sub("", ran.source)
    return set(map(posixpath.basename, asked.files)) == set(map(posixpath.basename, ran.files))

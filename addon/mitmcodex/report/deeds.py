"""What Codex did, as the page shows it: each action of the story once, and the files that they changed."""

from collections import Counter
from typing import Any

import attrs

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.protocol.text import one_line
from mitmcodex.report.items import ItemTable, plain
from mitmcodex.story.building import Deed, Story
from mitmcodex.story.summary import changed_files
from mitmcodex.story.text import DOUBTS, reason_of

type _Place = tuple[int, int]
"""The index of a turn, and that of a call's item."""

_OUTPUT_START, _OUTPUT_END = 1000, 3000
"""How many characters are kept of an output that no item has. A rollout notes far more than the model got."""


@attrs.define(repr=False)
class DeedTable:
    """Holds an action only if its call is on the page, and once however many captures tell of it."""

    items: ItemTable
    _rows: list[dict[str, Any]] = attrs.field(factory=list)
    _indexes: dict[tuple[_Place, int], int] = attrs.field(factory=dict)
    """Of each row, by its call and its order in that call."""
    _changing: dict[int, Deed] = attrs.field(factory=dict)
    _calls: dict[tuple[str, str], _Place] = attrs.field(factory=dict)
    """By thread and call id."""
    _story: Story = attrs.field(factory=Story)
    _placed: list[tuple[Deed, str, _Place]] = attrs.field(factory=list)

    def note_call(self, thread: str, call_id: str, place: _Place, *, is_asked_now: bool) -> None:
        """Note where a call is on the page: in the turn that asked for it, or else the first that has it."""
        if is_asked_now or (thread, call_id) not in self._calls:
            self._calls[thread, call_id] = place

    def take(self, number: int, thread: str, turn: CapturedTurn) -> None:
        """Take in each turn of a capture, shown or not, after its calls have been noted."""
        known = len(self._story.deeds)
        self._story.add(number, turn)
        for deed in self._story.deeds[known:]:
            if place := self._calls.get((thread, deed.call_id)):
                self._placed.append((deed, thread, place))

    def end_capture(self) -> None:
        """Write the capture's actions down, now that their endings are final. They settle those left open so far."""
        counts, order = Counter(place for _, _, place in self._placed), Counter[_Place]()
        for deed, thread, place in self._placed:
            order[place] += 1
            index = self._indexes.setdefault((place, order[place]), len(self._rows))
            if index == len(self._rows):
                self._rows.append({})
            elif self._rows[index]["status"] in ("ok", "failed") or deed.action.status == "unknown":
                continue
            self._rows[index] = self._row(deed, thread, place, is_alone=counts[place] == 1)
            if deed.changes:
                self._changing[index] = deed
            else:
                self._changing.pop(index, None)
        self._story, self._placed = Story(), []

    def data(self) -> dict[str, Any]:
        indexes = {deed: index for index, deed in self._changing.items()}
        places = {deed: {change: place for place, change in enumerate(deed.changes)} for deed in indexes}
        projects: dict[str, list[Deed]] = {}
        for deed in indexes:
            projects.setdefault(deed.project, []).append(deed)
        files = [
            {
                "path": one_line(file.path, 1000),
                "project": one_line(project, 1000) if len(projects) > 1 else "",
                "state": one_line(file.state, 1000),
                "changes": [(indexes[deed], places[deed][change]) for deed, change in file.changes],
            }
            for project, deeds in projects.items()
            for file in changed_files(deeds)
        ]
        return {"actions": self._rows, "changed": files}

    def _row(self, deed: Deed, thread: str, place: _Place, *, is_alone: bool) -> dict[str, Any]:
        action, text = deed.action, self.items.text
        polls = (self._calls.get((thread, call_id)) for call_id in deed.polls)
        changes = [
            {
                "what": one_line(change.change if not change.moved_to else f"moved to {change.moved_to}", 1000),
                "doubt": DOUBTS[action.has_made(change)],
                "path": one_line(change.path, 1000),
                "diff": text(change.diff),
                "added": change.added,
                "removed": change.removed,
            }
            for change in deed.changes
        ]
        details = {
            "tool": action.kind == "tool" and one_line(action.tool),
            "ending": action.ending != action.status and action.ending,
            "reason": action.status == "failed" and one_line(reason_of(deed), 200),
            "output": self._output(deed, place[1], is_alone=is_alone),
            "changes": changes,
            "polls": [poll for poll in polls if poll],
            "earlier": deed.is_earlier,
        }
        row = {"turn": place[0], "call": place[1], "kind": action.kind, "text": text(deed.text)}
        return row | {"status": action.status} | {name: value for name, value in details.items() if value}

    def _output(self, deed: Deed, call: int, *, is_alone: bool) -> list[int]:
        """Return the index of what an action printed, in a list. It is empty if the call's own output says as much."""
        output = plain(deed.action.output).rstrip("\n")
        if not output or (is_alone and any(output in text for text in self.items.outputs.get(call, ()))):
            return []
        if (left_out := len(output) - _OUTPUT_START - _OUTPUT_END) > _OUTPUT_START and output not in self.items.texts:
            output = f"{output[:_OUTPUT_START]}\n[{left_out:,} characters left out]\n{output[-_OUTPUT_END:]}"
        return [self.items.text(output)]

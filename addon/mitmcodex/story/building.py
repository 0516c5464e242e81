"""Gather the actions of a capture's turns, each once, with the turn and the prompt that it belongs to."""

import posixpath
from collections.abc import Iterable, Sequence

import attrs

from mitmcodex.actions import executions
from mitmcodex.actions.action import Action, is_absolute
from mitmcodex.actions.outputs import Result
from mitmcodex.actions.patches import FileChange
from mitmcodex.actions.tracker import Entry, Tracker
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.threads import MAIN, TITLE, Thread
from mitmcodex.protocol.items import Item, first_unanswered, folders_in, is_typed, typed_text


@attrs.define(eq=False)
class Prompt:
    number: int
    thread: Thread
    text: str
    """What the user typed. Empty for a subagent's task, which is sealed."""


@attrs.define(eq=False)
class Deed:
    """An action in its place in a capture."""

    number: int
    """Of the turn whose response asked for it, or of the first that has it in its history."""
    prompt: Prompt
    project: str
    """The conversation's working folder, if that is known."""
    is_earlier: bool
    """Whether it comes from before the capture began, as in a resumed thread."""
    call_id: str
    """Of the call that it came from."""
    _entry: Entry
    polls: list[str] = attrs.field(factory=list)
    """The ids of the later calls that waited for it."""
    _wanted: str = "."

    @property
    def action(self) -> Action:
        return self._entry.action

    @property
    def changes(self) -> list[FileChange]:
        """The changes that it names, with each path inside the project relative to it."""
        changes = (change.with_paths(self._relative) for change in self.action.changes)
        return [change for change in changes if any(map(self._is_wanted, change.paths))]

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(map(self._relative, self.action.files)))

    @property
    def text(self) -> str:
        action = self.action
        if action.kind == "command" and action.is_computed:
            return f"(computed) {action.text}"
        return " ".join(["apply_patch", *self.files]) if action.kind == "patch" and action.files else action.text

    @property
    def possible_changes(self) -> list[FileChange]:
        """Those of `changes` that have happened, or may have."""
        return [change for change in self.changes if self.action.has_made(change) is not False]

    def only(self, path: str) -> "Deed":
        """Return a copy whose `changes` are just those to a file or a folder, named by its whole path or its end."""
        return attrs.evolve(self, wanted=posixpath.normpath(path.replace("\\", "/")))

    def _is_wanted(self, path: str) -> bool:
        whole = posixpath.join(self.project, path) if is_absolute(self._wanted) and not is_absolute(path) else path
        return self._wanted == "." or f"/{self._wanted.strip('/')}/" in f"/{whole}/".replace("\\", "/")

    def _relative(self, path: str) -> str:
        project = self.project.rstrip("/\\")
        is_inside = project and path.startswith((f"{project}/", f"{project}\\"))
        return path[len(project) + 1 :] if is_inside else path


@attrs.define(eq=False)
class _ThreadState:
    prompt: Prompt
    project: str = ""
    tracker: Tracker = attrs.field(factory=Tracker)
    outputs: set[int] = attrs.field(factory=set)
    """The hash of each that has been taken in. A retry sends them again."""
    deeds: dict[Entry, Deed] = attrs.field(factory=dict)
    is_answered: bool = False


@attrs.define(eq=False)
class Story:
    deeds: list[Deed] = attrs.field(factory=list)
    """An ending may change until the last turn has been added."""
    _threads: dict[str, _ThreadState] = attrs.field(factory=dict)

    @classmethod
    def of(cls, turns: Iterable[tuple[int, CapturedTurn]]) -> "Story":
        story = cls()
        for number, turn in turns:
            story.add(number, turn)
        return story

    def add(self, number: int, turn: CapturedTurn) -> None:
        """Take in the next turn. Only its new items are read."""
        meta = turn.meta
        if meta.prewarm or turn.resent or meta.thread_kind == TITLE:  # no client ran what a resend asks for
            return
        items, key = turn.request.items, meta.thread or meta.socket or ""
        if (state := self._threads.get(key)) is None:
            state = self._threads[key] = _ThreadState(Prompt(number, meta.named_thread, ""))
            state.project = "".join(folders_in(items)[-1:])
            # A subagent or a fork starts with its parent's history, which is not its own doing.
            start = 0 if meta.thread_kind in ("", MAIN) else first_unanswered(items)
        else:
            start = _first_new(items, state.tracker)
            state.project = "".join(folders_in(items[start:])[-1:]) or state.project
        for item in items[start:]:
            self._take(state, number, turn, item)
        self._take_reply(state, number, turn)

    def _take(self, state: _ThreadState, number: int, turn: CapturedTurn, item: Item) -> None:
        if item.is_tool_call:
            state.tracker.take(item)
            state.is_answered = True
            self._place(state, number, is_earlier=True)
        elif item.is_tool_output and hash(item.raw) not in state.outputs:
            state.outputs.add(hash(item.raw))
            entries = state.tracker.take(item)
            self._place(state, number, item.call_id)
            for deed in (state.deeds[entry] for entry in entries):
                if item.call_id not in (deed.call_id, *deed.polls[-1:]):
                    deed.polls.append(item.call_id)
        elif is_typed(item) and (state.is_answered or typed_text(item) != state.prompt.text):
            state.prompt, state.is_answered = Prompt(number, turn.meta.named_thread, typed_text(item)), False

    def _take_reply(self, state: _ThreadState, number: int, turn: CapturedTurn) -> None:
        meta, items = turn.meta, turn.reply.items
        is_denied = meta.outcome == "denied"
        for item in items if meta.outcome == "completed" or is_denied else items[: meta.delivered_items]:
            state.is_answered = True
            for entry in state.tracker.take(item):
                if is_denied:
                    entry.end(Result(meta.error_message, "failed"))
        for execution in executions.read(turn.executions):
            state.tracker.note(execution)
        self._place(state, number)
        for item in turn.later_outputs:
            self._take(state, number, turn, item)

    def _place(self, state: _ThreadState, number: int, call_id: str = "", *, is_earlier: bool = False) -> None:
        """Make a deed of each new entry. `call_id` is for one that names no call, as a refused poll does."""
        for entry in state.tracker.entries[len(state.deeds) :]:
            deed = Deed(number, state.prompt, state.project, is_earlier, entry.action.call_id or call_id, entry)
            state.deeds[entry] = deed
            self.deeds.append(deed)


def _first_new(items: Sequence[Item], tracker: Tracker) -> int:
    """Where the items start that follow the last answer which is known. A call is unknown if its turn was lost."""
    start = len(items)
    while start:
        item = items[start - 1]
        if tracker.knows(item.call_id) if item.is_tool_call else item.is_from_model and item.type != "reasoning":
            break
        start -= 1
    return start

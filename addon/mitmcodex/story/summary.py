"""Sum a story up: a run of repeats as one, and the changes by file."""

import itertools
from collections.abc import Iterable

import attrs

from mitmcodex.actions.patches import FileChange
from mitmcodex.story.building import Deed, Prompt


@attrs.frozen
class ChangedFile:
    path: str
    changes: list[tuple[Deed, FileChange]] = attrs.field(factory=list)

    @property
    def made(self) -> list[FileChange]:
        """The changes that are known to have happened."""
        return [change for deed, change in self.changes if deed.action.has_made(change)]

    @property
    def added(self) -> int:
        return sum(change.added for change in self.made)

    @property
    def removed(self) -> int:
        return sum(change.removed for change in self.made)

    @property
    def state(self) -> str:
        """What became of it, such as `added`, `moved from a.py` or `perhaps deleted`."""
        if not (made := self.made):
            return f"perhaps {self.changes[-1][1].change}"
        first, last = made[0], made[-1]
        if last.change == "deleted":
            return "deleted"
        if moves := [change.path for change in made if change.moved_to]:
            return f"moved from {moves[0]}"
        return "modified" if first.change == "deleted" else first.change


def changed_files(deeds: Iterable[Deed]) -> list[ChangedFile]:
    """In the order of their first change. A file that was moved takes its earlier changes along."""
    files: dict[str, ChangedFile] = {}
    for deed in deeds:
        for change in deed.possible_changes:
            has_moved = change.moved_to and change.path in files and deed.action.has_made(change)
            earlier = files.pop(change.path).changes if has_moved else []
            path = change.moved_to or change.path
            files.setdefault(path, ChangedFile(path)).changes.extend([*earlier, (deed, change)])
    return list(files.values())


def by_prompt(deeds: Iterable[Deed]) -> dict[Prompt, list[Deed]]:
    """Threads that ran side by side each keep their actions together."""
    groups: dict[Prompt, list[Deed]] = {}
    for deed in deeds:
        groups.setdefault(deed.prompt, []).append(deed)
    return groups


def runs(deeds: Iterable[Deed]) -> list[list[Deed]]:
    """Group each run of the same action with the same ending."""
    return [list(run) for _, run in itertools.groupby(deeds, key=sameness)]


def sameness(deed: Deed) -> tuple[object, ...]:
    """Equal for two actions that ask for the same thing and end the same way."""
    action = deed.action
    return action.kind, action.tool, action.source, action.folder, action.status, action.exit_code


def line_counts(added: int, removed: int) -> str:
    """Such as `+3 -1`. Empty for a change that is not spelled out."""
    return f"+{added} -{removed}" if added or removed else ""

"""Read Codex's patches and unified diffs, and describe a change to a file."""

import enum
import re
from collections.abc import Callable
from typing import Literal

import attrs

type Change = Literal["added", "modified", "deleted", "written"]

BEGIN, END = "*** Begin Patch", "*** End Patch"
_HEADER = re.compile(r"\n[ \t]*\*\*\* (Add|Update|Delete) File: (.+)")
_DIFF_HEADER = re.compile(r"^--- (?:a/)?([^\t\n]++).*+\n\+\+\+ (?:b/)?([^\t\n]++).*+", re.MULTILINE)
_MOVE = re.compile(r"\s*\*\*\* Move to: (.+)").match
_CHANGES: dict[str, Change] = {"Add": "added", "Update": "modified", "Delete": "deleted"}


class Need(enum.IntEnum):
    """What it takes for a change to happen."""

    START = enum.auto()
    """Only that the action runs. The shell opens a redirection's file before the program can fail."""
    SUCCESS = enum.auto()
    BRANCH = enum.auto()
    """A condition that the action's ending says nothing of."""


@attrs.frozen
class FileChange:
    path: str
    change: Change
    """`written` is for a command, which does not say whether the file was there before."""
    diff: str = attrs.field(default="", repr=False)
    """Lines that start with `+`, `-`, a space or `@@`. Empty where the action does not spell out the change."""
    moved_to: str = ""
    needs: Need = Need.SUCCESS

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path, self.moved_to) if self.moved_to else (self.path,)

    @property
    def added(self) -> int:
        return f"\n{self.diff}".count("\n+")

    @property
    def removed(self) -> int:
        return f"\n{self.diff}".count("\n-")

    def with_paths(self, rewrite: Callable[[str], str]) -> "FileChange":
        moved_to = self.moved_to and rewrite(self.moved_to)
        return FileChange(rewrite(self.path), self.change, self.diff, moved_to, self.needs)


def changes_in(patch: str) -> list[FileChange]:
    """One change for each file's section of a patch."""
    parts, changes = _HEADER.split("\n" + patch.replace("\r\n", "\n")), []
    for verb, path, body in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        diff = body.partition(f"\n{END}")[0].strip("\n")
        if "*** " in diff:
            diff = "\n".join(line for line in diff.split("\n") if not line.startswith("*** "))
        moved_to = move[1].strip() if (move := _MOVE(body)) else ""
        changes.append(FileChange(path.strip(), _CHANGES[verb], diff, moved_to))
    return changes


def changes_in_diff(diff: str) -> list[FileChange]:
    """One change for each file of a unified diff, as `git apply` and `patch` read it."""
    parts, changes = _DIFF_HEADER.split(diff), []
    for old, new, body in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        change: Change = "added" if old == "/dev/null" else "deleted" if new == "/dev/null" else "modified"
        lines = (line for line in body.split("\n") if line.startswith(("+", "-", " ", "@@")))
        changes.append(FileChange(old if change == "deleted" else new, change, "\n".join(lines)))
    return changes


def as_added(text: str) -> str:
    return "\n".join(f"+{line}" for line in text.splitlines())


def patch_in(text: str) -> str:
    """The part of a text from a patch's first line to its last, or "" if it has no patch."""
    start, end = text.find(BEGIN), text.rfind(END)
    return "" if start < 0 else text[start : end + len(END) if end > start else None]

"""The action, and the programs and files that it names."""

import posixpath
from functools import cached_property
from typing import Literal

import attrs

from mitmcodex.actions import shell
from mitmcodex.actions.patches import FileChange, Need, changes_in
from mitmcodex.actions.programs import Program

type Kind = Literal["command", "patch", "tool"]
COMPUTED_FOLDER = "$workdir"
type Status = Literal["ok", "failed", "running", "unknown"]


@attrs.frozen(slots=False)
class Action:
    """One thing that the model had Codex do. A script can hold several, and a slow command's polls belong to it."""

    kind: Kind
    source: str = attrs.field(repr=False)
    """The command, the patch, or the tool's arguments. For a computed one, the expression that computes it."""
    tool: str = ""
    folder: str = ""
    """Where it runs, if the call says so."""
    is_computed: bool = False
    """Whether a script makes it up as it runs, or could not be read, so that `source` does not say what happens."""
    call_id: str = ""
    status: Status = "unknown"
    exit_code: int | None = None
    has_run: bool | None = None
    """Whether it was started, if that is known. Codex may have refused it, or its script may have passed it over."""
    output: str = attrs.field(default="", repr=False)
    """What it printed, without Codex's wrapping, or why it was refused. Empty where that cannot be told apart."""

    @property
    def text(self) -> str:
        """The command, or `apply_patch` and its files, or the tool's name and arguments."""
        if self.kind == "command":
            return self.source
        return " ".join(["apply_patch", *self.files] if self.files and self.kind == "patch" else self._call)

    @property
    def ending(self) -> str:
        """How it ended, in a word or two: the exit code if there is one, and else the status."""
        return self.status if self.exit_code is None or self.kind != "command" else f"exit {self.exit_code}"

    @cached_property
    def programs(self) -> tuple[Program, ...]:
        """Each program that it starts, in the order written. What cannot be read is a program with no name."""
        if self.is_computed and self.kind != "patch":
            return (Program.unknown(self.source),)
        return shell.read(self.source).programs if self.kind == "command" else ()

    @cached_property
    def changes(self) -> tuple[FileChange, ...]:
        """The changes to files that it names itself. What a program writes unasked is not known."""
        if self.is_computed or self.kind == "tool":
            return ()
        changes = changes_in(self.source) if self.kind == "patch" else shell.read(self.source).changes
        return tuple(change.with_paths(self._located) for change in changes)

    @property
    def files(self) -> tuple[str, ...]:
        """The files that it writes, moves or deletes, each joined to `folder`."""
        return tuple(dict.fromkeys(path for change in self.changes for path in change.paths))

    @property
    def is_literal(self) -> bool:
        """Whether `programs` and `files` are exactly what runs, with no variable, pattern or computed part."""
        is_spelled_out = not (self.is_computed or self.folder.startswith(COMPUTED_FOLDER))
        return is_spelled_out and (self.kind != "command" or shell.read(self.source).is_literal)

    def has_made(self, change: FileChange) -> bool | None:
        """Whether one of its changes has happened, or None if that cannot be told."""
        if self.has_run is False or (self.status == "failed" and self.kind == "patch"):
            return False
        is_enough = change.needs is Need.START or (change.needs is Need.SUCCESS and self.status != "failed")
        return True if self.has_run and is_enough else None

    @property
    def _call(self) -> list[str]:
        if self.kind == "patch":
            return ["apply_patch", self.source] if self.is_computed else ["apply_patch"]
        return [part for part in (self.tool, self.source) if part not in ("", "{}")]

    def _located(self, path: str) -> str:
        return posixpath.normpath(path if is_absolute(path) else posixpath.join(self.folder, path))


def is_absolute(path: str) -> bool:
    """On any system, since a capture may come from another."""
    return path.startswith(("/", "~", "\\\\")) or path[1:3] in (":\\", ":/")

"""Read a shell command: the programs that it starts, the files that it names as changed, and the patches that it gives.

Every simple command counts, wherever it stands: in a list, a pipeline, a loop, a substitution, or the script of a
`bash -c`. Whether a branch is taken is not known. Where a part does not parse, the rest is still used.
"""

import posixpath
import re
from collections.abc import Sequence
from threading import Lock
from typing import TYPE_CHECKING

import attrs
from cachetools import LRUCache, cached

from mitmcodex.actions import programs, starting, syntax
from mitmcodex.actions.patches import FileChange, Need, as_added, changes_in, patch_in
from mitmcodex.actions.programs import PATCHERS, Program
from mitmcodex.actions.redirections import Redirection, redirected_command, redirection_in
from mitmcodex.actions.words import Word, words_of

if TYPE_CHECKING:
    from tree_sitter import Node

_MAX_NESTING = 8
"""Of programs that start programs, such as `sudo env bash -c`."""
_MAX_PROGRAMS = _MAX_CHANGES = 2000
LONGEST_FOLDER = 4096
_OWN_FOLDER = ("subshell", "command_substitution", "process_substitution")
_BRANCHES = ("if_statement", "case_statement", "while_statement", "for_statement", "function_definition")
_NEED_AFTER = {"&&": Need.SUCCESS, "||": Need.BRANCH}
_GIVES_A_PATCH = re.compile(r"\bapply_?patch\b").search


@attrs.frozen
class ShellCommand:
    programs: tuple[Program, ...]
    changes: tuple[FileChange, ...]
    patches: tuple[tuple[str, str], ...]
    """Each patch that it hands to `apply_patch`, after the folder that it does so in."""
    is_literal: bool

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        texts = [word for program in self.programs for word in program.words]
        texts += [text for change in self.changes for text in (change.path, change.diff)]
        return 500 + 60 * len(texts) + sum(map(len, texts)) + sum(len(patch) for _, patch in self.patches)

    @property
    def only_patches(self) -> bool:
        names = {program.name for program in self.programs}
        return bool(self.patches) and not self.changes and names <= {*PATCHERS, *starting.SHELLS, "cd", "cat", "set"}


@cached(LRUCache(4 * syntax.MAX_SIZE, getsizeof=lambda read: read.size), lock=Lock())
def read(command: str) -> ShellCommand:
    reader = _Reader(command, allowance=3 * len(command) + 10_000)
    reader.read(command, _Place(), 0)
    if not reader.patches and reader.has_gaps and _GIVES_A_PATCH(command) and (patch := patch_in(command)):
        reader.patches.append(("", patch))
    is_literal = reader.has_literal_paths and all(program.is_literal for program in reader.programs)
    return ShellCommand(tuple(reader.programs), tuple(reader.changes), tuple(reader.patches), is_literal)


@attrs.define
class _Place:
    """The folder of a shell, from where the command started. A subshell has its own."""

    folder: str = ""
    previous: str = ""
    pushed: tuple[str, ...] = ()

    def move(self, name: str, operands: Sequence[str]) -> None:
        """Follow `cd`, `pushd` or `popd`."""
        if name == "popd":
            target, self.pushed = "".join(self.pushed[-1:]), self.pushed[:-1]
        else:
            self.pushed += (self.folder,) * (name == "pushd")
            named = operands[-1] if operands else "~"
            target = (
                self.previous if named == "-" else named if named[:1] == "~" else posixpath.join(self.folder, named)
            )
        self.folder, self.previous = target if len(target) <= LONGEST_FOLDER else "$PWD", self.folder

    def locate(self, change: FileChange) -> FileChange:
        return change.with_paths(lambda path: posixpath.join(self.folder, path))


@attrs.define
class _Reader:
    command: str
    allowance: int
    """How many more characters may be parsed. A nested script is parsed again at each level."""
    programs: list[Program] = attrs.field(factory=list)
    changes: list[FileChange] = attrs.field(factory=list)
    patches: list[tuple[str, str]] = attrs.field(factory=list)
    has_literal_paths: bool = True
    has_gaps: bool = False
    _piped_text: str | None = None
    """What the last program printed, if that is just a here-document."""

    def read(self, script: str, place: _Place, depth: int) -> None:
        self.allowance -= len(script)
        root, source = syntax.parse_bash(script) if depth < _MAX_NESTING and self.allowance >= 0 else (None, b"")
        if root is None or not self._walk(root, source, place, depth) or root.has_error or self.changes[_MAX_CHANGES:]:
            self.has_gaps, self.changes = True, self.changes[:_MAX_CHANGES]
            self.programs.append(Program.unknown(script))

    def _walk(self, root: "Node", source: bytes, start: _Place, depth: int) -> bool:
        """Returns False if it stopped early, over too many programs."""
        redirections: dict[int, Redirection] = {}
        pending = [(root, start, False, Need.START)]
        while pending and len(self.programs) < _MAX_PROGRAMS:
            (node, place, is_piped, need), known = pending.pop(), len(self.changes)
            if node.type in ("redirected_statement", "function_definition"):
                redirection = redirection_in(node, source)
                if command := redirected_command(node.child_by_field_name("body")):
                    redirections[command.id] = redirection
                else:
                    self._redirect(redirection, place, "", depth)
            elif node.type == "command":
                redirection = redirection_in(node, source, redirections.pop(node.id, None))
                name = node.child_by_field_name("name")
                nodes = [*(name.children if name else ()), *node.children_by_field_name("argument")]
                self._start(words_of(nodes + redirection.more_words, source), redirection, place, is_piped, depth)
            if len(self.changes) > known:
                self.changes[known:] = [attrs.evolve(new, needs=max(need, new.needs)) for new in self.changes[known:]]
            inner, children = attrs.evolve(place) if node.type in _OWN_FOLDER else place, []
            need = Need.BRANCH if node.type in _BRANCHES else need
            for child in node.children:
                if child.type in ("|", "|&", "&&", "||", ";"):
                    is_piped, need = child.type in ("|", "|&"), max(need, _NEED_AFTER.get(child.type, need))
                elif child.is_named and child.child_count:  # a leaf starts nothing
                    children.append((child, inner, is_piped and node.type != "command", need))
            pending += reversed(children)
        return not pending

    def _start(
        self, words: Sequence[Word], redirection: Redirection, place: _Place, is_piped: bool, depth: int
    ) -> None:
        if not words:
            return
        values = tuple(word.value for word in words)
        name = programs.name_of(values[0]) if words[0].is_literal else ""
        is_literal = all(word.is_literal for word in words)
        self.programs.append(Program(values, name, is_literal, is_piped))
        text = redirection.input if redirection.input is not None else self._piped_text if is_piped else None
        self._piped_text = text if values == ("cat",) else None
        self._redirect(redirection, place, as_added(self._piped_text or ""), depth)
        changes = programs.changes_by(name, values, text or "")[: max(0, _MAX_CHANGES + 1 - len(self.changes))]
        self.changes += [place.locate(change) for change in changes if not _is_device(change.path)]
        if name in ("cd", "pushd", "popd"):
            place.move(name, values[1:])
        elif name in PATCHERS and is_literal and (patch := values[1] if values[1:] else text or ""):
            self.patches.append((place.folder, patch))
        elif name in PATCHERS and not self.patches and changes_in(patch := patch_in(self.command)):
            self.patches.append((place.folder, patch))  # as in apply_patch "$(cat <<EOF …)"
        elif name in PATCHERS:
            self.programs.append(Program.unknown(" ".join(values)))
        elif (span := starting.script_in(name, values)) and words[span]:
            script = Word(" ".join(values[span]), all(word.is_literal for word in words[span]))
            self._nested(script, place if name == "eval" else attrs.evolve(place), depth)
        elif (text is not None or is_piped or redirection.reads_a_program) and starting.runs_its_input(name, values):
            self._nested(Word(text or "", text is not None), attrs.evolve(place), depth)
        elif starting.hides_a_command(name, values):
            self.programs.append(Program.unknown(" ".join(values[1:])))
        if name == "env" and "-C" in values[:-1]:
            place = _Place(posixpath.join(place.folder, values[values.index("-C") + 1]))
        for span in starting.started_from(name, values):
            added = [Word("$(…)", False)] if name in starting.ADD_WORDS and words[span] else []
            if depth < _MAX_NESTING:
                self._start([*words[span], *added], Redirection(input=text), place, is_piped, depth + 1)
            else:
                self.programs.append(Program.unknown(" ".join(values[span])))

    def _nested(self, script: Word, place: _Place, depth: int) -> None:
        """A script that the outer shell computes is read as it was written, and may hold anything else too."""
        self.read(script.value, place, depth + 1)
        if not script.is_literal:
            self.programs.append(Program.unknown(script.value or "$(…)"))

    def _redirect(self, redirection: Redirection, place: _Place, diff: str, depth: int) -> None:
        self.has_literal_paths &= all(target.is_literal for target in redirection.targets)
        for target in (target for target in redirection.targets if not _is_device(target.value)):
            self.changes.append(place.locate(FileChange(target.value, "written", diff, needs=Need.START)))
            diff = ""
        for script in redirection.scripts[:_MAX_PROGRAMS]:
            self.read(script, attrs.evolve(place), depth + 1)


def _is_device(path: str) -> bool:
    return posixpath.normpath(path).startswith("/dev/")

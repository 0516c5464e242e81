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
from mitmcodex.actions.patches import FileChange, as_added, patch_in
from mitmcodex.actions.programs import PATCHERS, Program
from mitmcodex.actions.words import Word, words_of

if TYPE_CHECKING:
    from tree_sitter import Node

_MAX_NESTING = 8
"""Of programs that start programs, such as `sudo env bash -c`."""
_MAX_PROGRAMS = 2000
_WRITES = (">", ">>", "&>", "&>>", ">|", ">&")
_OWN_FOLDER = ("subshell", "command_substitution", "process_substitution")
_RUN_A_FILE = (*starting.SHELLS, "source", ".")
_GIVES_A_PATCH = re.compile(r"\bapply_?patch\b").search


@attrs.frozen
class ShellCommand:
    programs: tuple[Program, ...]
    changes: tuple[FileChange, ...]
    patches: tuple[tuple[str, str], ...]
    """Each patch that it hands to `apply_patch`, after the folder that it does so in."""
    is_literal: bool

    @property
    def only_patches(self) -> bool:
        names = {program.name for program in self.programs}
        return bool(self.patches) and not self.changes and names <= {*PATCHERS, *starting.SHELLS, "cd", "cat", "set"}


@cached(LRUCache(4 * syntax.MAX_SIZE, getsizeof=lambda read: 500 + len(repr(read))), lock=Lock())
def read(command: str) -> ShellCommand:
    reader = _Reader(allowance=3 * len(command) + 10_000)
    reader.read(command, _Place(), 0)
    if not reader.patches and reader.has_gaps and _GIVES_A_PATCH(command) and (patch := patch_in(command)):
        reader.patches.append(("", patch))
    is_literal = reader.has_literal_paths and all(program.is_literal for program in reader.programs)
    return ShellCommand(tuple(reader.programs), tuple(reader.changes), tuple(reader.patches), is_literal)


@attrs.define
class _Place:
    """The folder of a shell, from where the command started. A subshell has its own."""

    folder: str = ""

    def locate(self, change: FileChange) -> FileChange:
        return change.with_paths(lambda path: posixpath.join(self.folder, path))


@attrs.define
class _Redirection:
    """What the redirections of one statement give the command that they follow."""

    more_words: list["Node"] = attrs.field(factory=list)
    """The grammar takes the arguments that come after a redirection for a part of it."""
    input: str | None = None
    targets: list[Word] = attrs.field(factory=list)


@attrs.define
class _Reader:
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
        root = syntax.parse("bash", script) if depth < _MAX_NESTING and self.allowance >= 0 else None
        if root is None or not self._walk(root, script.encode(errors="replace"), place, depth) or root.has_error:
            self.has_gaps = True
            self.programs.append(Program.unknown(script))

    def _walk(self, root: "Node", source: bytes, start: _Place, depth: int) -> bool:
        """Returns False if it stopped early, over too many programs."""
        redirections: dict[int, _Redirection] = {}
        pending = [(root, start, False)]
        while pending and len(self.programs) < _MAX_PROGRAMS:
            node, place, is_piped = pending.pop()
            if node.type == "redirected_statement":
                redirection = _redirection(node, source)
                if command := _last_command(node.child_by_field_name("body")):
                    redirections[command.id] = redirection
                else:
                    self._note_targets(redirection.targets, place, "")
            elif node.type == "command":
                redirection = _redirection(node, source, redirections.pop(node.id, None))
                name = node.child_by_field_name("name")
                nodes = [*(name.children if name else ()), *node.children_by_field_name("argument")]
                self._start(words_of(nodes + redirection.more_words, source), redirection, place, is_piped, depth)
            inner, children = attrs.evolve(place) if node.type in _OWN_FOLDER else place, []
            for child in node.children:
                if child.type in ("|", "|&", "&&", "||", ";"):
                    is_piped = child.type in ("|", "|&")
                elif child.is_named:
                    children.append((child, inner, is_piped and node.type != "command"))
            pending += reversed(children)
        return not pending

    def _start(
        self, words: Sequence[Word], redirection: _Redirection, place: _Place, is_piped: bool, depth: int
    ) -> None:
        if not words:
            return
        values = tuple(word.value for word in words)
        name = programs.name_of(values[0]) if words[0].is_literal else ""
        is_literal = all(word.is_literal for word in words)
        self.programs.append(Program(values, name, is_literal, is_piped))
        text = redirection.input if redirection.input is not None else self._piped_text if is_piped else None
        self._piped_text = text if values == ("cat",) else None
        self._note_targets(redirection.targets, place, as_added(self._piped_text or ""))
        changes = programs.changes_by(name, values, text or "")
        self.changes += [place.locate(change) for change in changes if not change.path.startswith("/dev/")]
        if name in ("cd", "pushd") and values[1:]:
            place.folder = posixpath.join(place.folder, values[-1])
        elif name in PATCHERS and (patch := values[1] if values[1:] else text):
            self.patches.append((place.folder, patch))
        elif (span := starting.script_in(name, values)) and words[span]:
            script = Word(" ".join(values[span]), all(word.is_literal for word in words[span]))
            self._nested(script, place if name == "eval" else attrs.evolve(place), depth)
        elif (text is not None or is_piped) and starting.runs_its_input(name, values):
            self._nested(Word(text or "", text is not None), attrs.evolve(place), depth)
        elif (name == "alias" and values[1:]) or (name in _RUN_A_FILE and "".join(values[1:2]).startswith("<(")):
            self.programs.append(Program.unknown(" ".join(values[1:])))
        if name == "env" and "-C" in values[:-1]:
            place = _Place(posixpath.join(place.folder, values[values.index("-C") + 1]))
        for span in starting.started_from(name, values):
            added = [Word("$(…)", False)] if name in starting.ADD_WORDS and words[span] else []
            if depth < _MAX_NESTING:
                self._start([*words[span], *added], _Redirection(input=text), place, is_piped, depth + 1)
            else:
                self.programs.append(Program.unknown(" ".join(values[span])))

    def _nested(self, script: Word, place: _Place, depth: int) -> None:
        """A script that the outer shell computes is read as it was written, and may hold anything else too."""
        self.read(script.value, place, depth + 1)
        if not script.is_literal:
            self.programs.append(Program.unknown(script.value or "$(…)"))

    def _note_targets(self, targets: Sequence[Word], place: _Place, diff: str) -> None:
        self.has_literal_paths &= all(target.is_literal for target in targets)
        paths = (target.value for target in targets if not target.value.startswith("/dev/"))
        self.changes += [place.locate(FileChange(path, "written", diff)) for path in paths]


def _last_command(body: "Node | None") -> "Node | None":
    """The grammar hangs a redirection on the whole list or pipeline before it. It belongs to the last command."""
    while body and body.type in ("list", "pipeline", "negated_command") and body.named_children:
        body = body.named_children[-1]
    return body if body and body.type == "command" else None


def _redirection(statement: "Node", source: bytes, outer: _Redirection | None = None) -> _Redirection:
    found, pending = outer or _Redirection(), statement.named_children[::-1]
    while pending:
        node = pending.pop()
        if node.type == "file_redirect":
            destinations = node.children_by_field_name("destination")
            found.more_words += destinations[1:]
            is_descriptor = any(each.type == "number" for each in destinations[:1])  # as in 2>&1
            if any(child.type in _WRITES and not (child.type == ">&" and is_descriptor) for child in node.children):
                found.targets += words_of(destinations[:1], source)
        elif node.type == "herestring_redirect":
            found.input = "".join(word.value for word in words_of(node.named_children[-1:], source))
        elif node.type == "heredoc_redirect":
            found.input = _here_document(node, source)
            found.more_words += node.children_by_field_name("argument")
            pending += node.children_by_field_name("redirect")[::-1]
    return found


def _here_document(redirect: "Node", source: bytes) -> str:
    """The grammar leaves the indentation of the first line out of the body."""
    body = next((child for child in redirect.children if child.type == "heredoc_body"), None)
    if body is None:
        return ""
    return source[source.rfind(b"\n", 0, body.start_byte) + 1 : body.end_byte].decode(errors="replace")

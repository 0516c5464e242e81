"""A program with its words, and the files that well-known programs are told to change."""

import itertools
import posixpath
import re
from collections.abc import Sequence

import attrs

from mitmcodex.actions.patches import FileChange, as_added, changes_in_diff

PATCHERS = frozenset({"apply_patch", "applypatch"})
_TAKE_VALUES = {
    "cp": "-t -S --target-directory",
    "git": "-C -c --git-dir --work-tree --namespace --config-env",
    "install": "-t -m -o -g",
    "ln": "-t -S",
    "mv": "-t -S --target-directory",
    "perl": "-e -E",
    "rsync": "-e --exclude --include",
    "sed": "-e -f -l --expression --file",
    "touch": "-d -r -t",
    "truncate": "-s -r",
}
_OUTPUT_OPTIONS = {"curl": "-o --output", "sort": "-o --output", "wget": "-O --output-document"}
_ONLY_TRY = {"--check", "--dry-run", "--stat"}
_IS_IN_PLACE = re.compile(r"-[0-9a-zA-Z]{0,4}i.*|--in-place(=.*)?").fullmatch
_GIVES_SCRIPT = re.compile(r"-[0-9a-zA-Z]*[eEf]|--(expression|file)(=.*)?", re.DOTALL).fullmatch


@attrs.frozen
class Program:
    """One simple command, such as each side of `a && b` or `a | b`."""

    words: tuple[str, ...]
    """As the program gets them, with quotes and escapes resolved. A computed part stays as it was written."""
    name: str
    """The first word without its folder, as `git` for `/usr/bin/git`. Empty if that word is computed."""
    is_literal: bool = True
    """False if the shell computes any of its words, from a variable, a pattern or another command."""
    is_piped: bool = False
    """Whether it reads another program's output."""

    @classmethod
    def unknown(cls, text: str) -> "Program":
        return cls((text,), "", is_literal=False)

    @property
    def subcommand(self) -> str:
        """The first argument that is no option, as `push` in `git -C app push`."""
        return next(iter(_operands(self.words[1:], _TAKE_VALUES.get(self.name, ""))), "")


def name_of(word: str) -> str:
    name = word.replace("\\", "/").rpartition("/")[2]
    return name[:-4].lower() if name.lower().endswith(".exe") else name


def changes_by(name: str, words: Sequence[str], stdin: str) -> list[FileChange]:
    """The files that a well-known program is told to change. `stdin` is its input, if that is known."""
    name, arguments = "sed" if name == "gsed" else name, words[1:]
    paths = _operands(arguments, _TAKE_VALUES.get(name, ""))
    match name:
        case "git" if paths[:1] in (["rm"], ["mv"]) and "--cached" not in arguments:
            folder = _value_of("-C", arguments)
            changes = changes_by(paths[0], arguments[arguments.index(paths[0]) :], "")
            return [change.with_paths(lambda path: posixpath.join(folder, path)) for change in changes]
        case "git" if paths[:1] == ["checkout"] and "--" in arguments:
            folder, restored = _value_of("-C", arguments), arguments[arguments.index("--") + 1 :]
            return [FileChange(posixpath.join(folder, path), "modified") for path in restored]
        case "git" if paths[:1] == ["restore"] and "--staged" not in arguments:
            folder, restored = _value_of("-C", arguments), _operands(arguments, f"{_TAKE_VALUES[name]} -s --source")[1:]
            return [FileChange(posixpath.join(folder, path), "modified") for path in restored]
        case "git" | "patch" if (name == "patch" or paths[:1] == ["apply"]) and not _ONLY_TRY & set(arguments):
            return changes_in_diff(stdin)
        case "curl" | "sort" | "wget" if (path := _value_of(_OUTPUT_OPTIONS[name], arguments)) not in ("", "-"):
            return [FileChange(path, "written")]
        case "rm" | "unlink" | "rmdir":
            return [FileChange(path, "deleted") for path in paths]
        case "tee" | "sponge" | "touch" | "truncate":
            return [FileChange(path, "written", as_added(stdin) if name == "tee" else "") for path in paths]
        case "sed" | "perl" if any(map(_IS_IN_PLACE, arguments)):
            is_apart = any(
                word in _TAKE_VALUES[name].split() or "=" in word for word in filter(_GIVES_SCRIPT, arguments)
            )
            return [FileChange(path, "modified") for path in list(filter(None, paths))[0 if is_apart else 1 :]]
        case "dd":
            return [FileChange(word[3:], "written") for word in arguments if word.startswith("of=")]
        case "mv" | "cp" | "ln" | "install" | "rsync":
            moves = _destinations(paths, "" if name == "rsync" else _value_of("-t --target-directory", arguments))
            if name == "mv":
                return [FileChange(source, "modified", moved_to=target) for source, target in moves]
            return [FileChange(target, "written") for _, target in moves]
    return []


def _destinations(paths: Sequence[str], folder: str) -> list[tuple[str, str]]:
    """Each source of a copy or a move, with the path that it gets."""
    if not folder and len(paths) == 2 and not paths[1].endswith(("/", ".")):
        return [(paths[0], paths[1])]
    sources, folder = (paths, folder) if folder else (paths[:-1], "".join(paths[-1:]))
    return [(source, posixpath.join(folder, posixpath.basename(source.rstrip("/")))) for source in sources]


def _value_of(options: str, arguments: Sequence[str]) -> str:
    words = (part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word]))
    return next((value for word, value in itertools.pairwise(words) if word in options.split()), "")


def _operands(arguments: Sequence[str], with_values: str) -> list[str]:
    operands, words = list[str](), iter(arguments)
    for word in words:
        if word == "--":
            operands += words
        elif word in with_values.split():
            next(words, None)
        elif not word.startswith("-"):
            operands.append(word)
    return operands

"""A program with its words, and the files that well-known programs are told to change."""

import itertools
import posixpath
import re
from collections.abc import Sequence

import attrs

from mitmcodex.actions.patches import FileChange, Need, as_added, changes_in_diff

PATCHERS = frozenset({"apply_patch", "applypatch"})
_TAKE_VALUES = {
    "cp": "-t -S --target-directory",
    "git": "-C -c --git-dir --work-tree --namespace --config-env --attr-source",
    "install": "-t -m -o -g",
    "ln": "-t -S",
    "mv": "-t -S --target-directory",
    "patch": "-i -p -d -o",
    "perl": "-e -E -I -M",
    "rsync": "-e --exclude --include",
    "sed": "-e -f -l --expression --file",
    "touch": "-d -r -t",
    "truncate": "-s -r",
}
_OUTPUT_OPTIONS = {"curl": "-o --output", "sort": "-o --output", "wget": "-O --output-document"}
_SCRIPT_OPTIONS = {"perl": "-e -E", "sed": "-e -f --expression --file"}
_MOST_WITH_A_DIFF = 10
_ONLY_TRY = {"--check", "--dry-run", "--stat"}
_IS_IN_PLACE = re.compile(r"-(?![IMme])\d*[0-9a-zA-Z]{0,4}i.*|--in-place(=.*)?").fullmatch
_GIVES_SCRIPT = re.compile(r"--(expression|file)=").match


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


def takes_next(word: str, with_values: str) -> bool:
    """Whether the next word is this option's value. Short options may stand in a bundle, as in `-euo pipefail`."""
    options = with_values.split()
    if word.startswith("--") or not word.startswith("-"):
        return word in options
    return next((at for at, letter in enumerate(word) if at and f"-{letter}" in options), None) == len(word) - 1


def changes_by(name: str, words: Sequence[str], stdin: str) -> list[FileChange]:
    """The files that a well-known program is told to change. `stdin` is its input. hints.py lists these too."""
    name, arguments = "sed" if name == "gsed" else name, words[1:]
    paths = _operands(arguments, _TAKE_VALUES.get(name, ""))
    match name:
        case "git" if paths:
            folder, changes = _value_of("-C", arguments), _changes_by_git(arguments[arguments.index(paths[0]) :], stdin)
            return [change.with_paths(lambda path: posixpath.join(folder, path)) for change in changes]
        case "patch" if not _ONLY_TRY & set(arguments):
            return [FileChange(path, "modified") for path in paths[:1]] or changes_in_diff(stdin)
        case "find" if "-delete" in arguments:
            folders = itertools.takewhile(lambda word: not word.startswith(("-", "(", "!")), arguments)
            return [FileChange(f"{folder}/*", "deleted", needs=Need.BRANCH) for folder in folders]
        case "curl" | "sort" | "wget" if (path := _value_of(_OUTPUT_OPTIONS[name], arguments)) not in ("", "-"):
            return [FileChange(path, "written")]
        case "rm" | "unlink" | "rmdir":
            return [FileChange(path, "deleted") for path in paths]
        case "tee" | "sponge" | "touch" | "truncate":
            diff = as_added(stdin) if name == "tee" and len(paths) <= _MOST_WITH_A_DIFF else ""
            return [FileChange(path, "written", diff) for path in paths]
        case "sed" | "perl" if any(map(_IS_IN_PLACE, arguments)):
            is_apart = any(takes_next(word, _SCRIPT_OPTIONS[name]) or _GIVES_SCRIPT(word) for word in arguments)
            return [FileChange(path, "modified") for path in list(filter(None, paths))[0 if is_apart else 1 :]]
        case "dd":
            return [FileChange(word[3:], "written") for word in arguments if word.startswith("of=")]
        case "rsync":  # a source that ends in a slash stands for what is in it
            sources = [f"{path}." if path.endswith("/") else path for path in paths[:-1]]
            return [FileChange(target, "written") for _, target in _destinations([*sources, *paths[-1:]], "")]
        case "mv" | "cp" | "ln" | "install":
            moves = _destinations(paths, _value_of("-t --target-directory", arguments))
            if name == "mv":
                return [FileChange(source, "modified", moved_to=target) for source, target in moves]
            return [FileChange(target, "written") for _, target in moves]
    return []


def _changes_by_git(words: Sequence[str], stdin: str) -> list[FileChange]:
    """`words` start with the subcommand."""
    options, paths = set(words), _operands(words[1:], "-b -B -s --source")
    match words[0]:
        case "rm" | "mv" if "--cached" not in options:
            return changes_by(words[0], words, "")
        case "apply" if not _ONLY_TRY & options:
            return changes_in_diff(stdin)
        case "checkout":
            named = paths if paths[:1] == ["."] else paths[1:]  # any other first word may be a branch
            return [
                FileChange(path, "modified") for path in (words[words.index("--") + 1 :] if "--" in options else named)
            ]
        case "restore" if "--staged" not in options or options & {"--worktree", "-W"}:
            return [FileChange(path, "modified") for path in paths]
    return []


def _destinations(paths: Sequence[str], folder: str) -> list[tuple[str, str]]:
    """Each source of a copy or a move, with the path that it gets."""
    if not folder and len(paths) == 2 and not paths[1].endswith(("/", ".")):
        return [(paths[0], paths[1])]
    sources, folder = (paths, folder) if folder else (paths[:-1], "".join(paths[-1:]))
    return [(source, posixpath.join(folder, posixpath.basename(source.rstrip("/")))) for source in sources]


def _value_of(options: str, arguments: Sequence[str]) -> str:
    words = (part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word]))
    return next((value for word, value in itertools.pairwise(words) if takes_next(word, options)), "")


def _operands(arguments: Sequence[str], with_values: str) -> list[str]:
    operands, words = list[str](), iter(arguments)
    for word in words:
        if word == "--":
            operands += words
        elif takes_next(word, with_values):
            next(words, None)
        elif not word.startswith("-"):
            operands.append(word)
    return operands

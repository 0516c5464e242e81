"""A program with its words, and what well-known programs do with theirs: start another, or change files."""

import itertools
import posixpath
import re
from collections.abc import Iterator, Sequence

import attrs

from mitmcodex.actions.patches import FileChange

SHELLS = frozenset({"sh", "bash", "zsh", "dash", "ksh"})
PATCHERS = frozenset({"apply_patch", "applypatch"})
_POWERSHELLS = frozenset({"powershell", "pwsh"})
# For each program that starts another: its options that take a value, and how many other words come first.
_STARTERS: dict[str, tuple[str, int]] = {
    "builtin": ("", 0),
    "command": ("", 0),
    "doas": ("-u", 0),
    "env": ("-u -C --unset --chdir", 0),
    "exec": ("-a", 0),
    "nice": ("-n", 0),
    "nohup": ("", 0),
    "setsid": ("", 0),
    "stdbuf": ("-i -o -e", 0),
    "sudo": ("-u -g -C -D -h -p -R -T -U --user --group", 0),
    "time": ("-f -o", 0),
    "timeout": ("-k -s --kill-after --signal", 1),
    "xargs": ("-a -d -E -I -L -n -P -s", 0),
}
_TAKE_VALUES = {
    "cp": "-t -S",
    "git": "-C -c --git-dir --work-tree --namespace --config-env",
    "install": "-t -m -o -g",
    "ln": "-t -S",
    "mv": "-t -S",
    "perl": "-e -E",
    "sed": "-e -f -l --expression --file",
    "touch": "-d -r -t",
    "truncate": "-s -r",
}
_IS_ASSIGNMENT = re.compile(r"\w+=").match
_IS_SCRIPT_FLAG = re.compile(r"-[a-z]*c[a-z]*").fullmatch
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
    return word.replace("\\", "/").rpartition("/")[2].removesuffix(".exe")


def started_from(name: str, words: Sequence[str]) -> Iterator[slice]:
    """Where in its words a program such as `sudo`, `timeout` or `find -exec` has a command that it starts."""
    if name == "find":
        ends = (index for index, word in enumerate([*words, ";"]) if word in (";", "+"))
        for start, end in itertools.pairwise([0, *ends]):
            if opening := next((at for at in range(start, end) if words[at] in ("-exec", "-execdir", "-ok")), 0):
                yield slice(opening + 1, end)
    elif name in _STARTERS and not (name == "command" and {"-v", "-V"} & set(words[1:2])):
        with_values, skipped = _STARTERS[name]
        start = 1
        while start < len(words) and (words[start].startswith("-") or _IS_ASSIGNMENT(words[start])):
            start += 2 if words[start] in with_values.split() else 1
        yield slice(start + skipped, None)


def script_index(words: Sequence[str]) -> int | None:
    """Where the script is in a command such as `bash -lc SCRIPT`, if it is one."""
    name = name_of(words[0]) if words else ""
    for index, word in enumerate(words[:-1]):
        if (name in SHELLS and _IS_SCRIPT_FLAG(word)) or (name in _POWERSHELLS and word.lower() in ("-c", "-command")):
            return next((at for at in range(index + 1, len(words)) if not words[at].startswith("-")), None)
    return None


def changes_by(name: str, words: Sequence[str], written: str) -> list[FileChange]:
    """The files that a well-known program is told to change. `written` is the diff of its input, if that is known."""
    arguments = words[1:]
    paths = _operands(arguments, _TAKE_VALUES.get(name, ""))
    match name:
        case "git" if paths[:1] in (["rm"], ["mv"]) and "--cached" not in arguments:
            folder = _value_of("-C", arguments)
            changes = changes_by(paths[0], arguments[arguments.index(paths[0]) :], "")
            return [change.with_paths(lambda path: posixpath.join(folder, path)) for change in changes]
        case "rm" | "unlink" | "rmdir":
            return [FileChange(path, "deleted") for path in paths]
        case "tee" | "touch" | "truncate":
            return [FileChange(path, "written", written if name == "tee" else "") for path in paths]
        case "sed" | "perl" if any(map(_IS_IN_PLACE, arguments)):
            is_apart = any(
                word in _TAKE_VALUES[name].split() or "=" in word for word in filter(_GIVES_SCRIPT, arguments)
            )
            return [FileChange(path, "modified") for path in list(filter(None, paths))[0 if is_apart else 1 :]]
        case "dd":
            return [FileChange(word[3:], "written") for word in arguments if word.startswith("of=")]
        case "mv" | "cp" | "ln" | "install":
            moves = _destinations(paths, _value_of("-t", arguments))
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


def _value_of(option: str, arguments: Sequence[str]) -> str:
    return next((value for word, value in itertools.pairwise(arguments) if word == option), "")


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

"""How well-known programs start another: with its words among their own, or with a script as one word."""

import itertools
import re
from collections.abc import Iterator, Sequence

from mitmcodex.actions.programs import name_of, takes_next

SHELLS = frozenset({"sh", "bash", "zsh", "dash", "ksh", "fish"})
_RUN_A_FILE = (*SHELLS, "source", ".")
_POWERSHELLS = frozenset({"powershell", "pwsh"})
# For each: its options that take a value, and how many other words come before the command.
_STARTERS: dict[str, tuple[str, int]] = {
    **dict.fromkeys(("builtin", "busybox", "command", "coproc", "nohup", "setsid", "unbuffer"), ("", 0)),
    **dict.fromkeys(("bundle exec", "npm exec", "pipenv run", "pnpm exec", "poetry run"), ("", 0)),
    **dict.fromkeys(("chrt", "taskset"), ("", 1)),
    "caffeinate": ("-t -w", 0),
    "doas": ("-u", 0),
    "env": ("-u -C -S --unset --chdir", 0),
    "exec": ("-a", 0),
    "flock": ("-w -E", 1),
    "ionice": ("-c -n", 0),
    "nice": ("-n --adjustment", 0),
    "npx": ("-p", 0),
    "parallel": ("-j", 0),
    "stdbuf": ("-i -o -e", 0),
    "strace": ("-e -o -s", 0),
    "sudo": ("-u -g -C -D -h -p -R -T -U --user --group", 0),
    "time": ("-f -o", 0),
    "timeout": ("-k -s --kill-after --signal", 1),
    "uv run": ("-p --python --with --project --directory --extra --group --package --env-file --index", 0),
    "xargs": ("-a -d -E -I -L -n -P -s", 0),
}
ADD_WORDS = frozenset({"find", "parallel", "xargs"})
"""These give their command more words as they run."""
_SCRIPT_OPTIONS = {"env": "-S", "flock": "-c", "script": "-c", "su": "-c", "git": "-x --exec"}
_IS_ASSIGNMENT = re.compile(r"\w+=").match
_IS_JOINED_SPLIT = re.compile(r"-[iv0]*S.|-[iv0]+S|--split-string").match
_IS_SCRIPT_FLAG = re.compile(r"-[a-z]*c[a-z]*|--command").fullmatch


def started_from(name: str, words: Sequence[str]) -> Iterator[slice]:
    """Where in its words a program such as `sudo`, `uv run` or `find -exec` has a command that it starts."""
    if name == "find":
        ends = (index for index, word in enumerate([*words, ";"]) if word in (";", "+"))
        for start, end in itertools.pairwise([0, *ends]):
            if opening := next((at for at in range(start, end) if words[at] in ("-exec", "-execdir", "-ok")), 0):
                yield slice(opening + 1, end)
    starter = name if name in _STARTERS else " ".join([name, *words[1:2]])
    if starter in _STARTERS and not (name == "command" and {"-v", "-V"} & set(words[1:2])):
        with_values, skipped = _STARTERS[starter]
        yield slice(_after_options(words, len(starter.split()), with_values, skips_assignments=True) + skipped, None)


def script_in(name: str, words: Sequence[str]) -> slice | None:
    """Which of its words a program such as `bash -c`, `eval` or `trap` joins and runs as a script."""
    if name and (index := script_index(words)):
        return slice(index, None if name in _POWERSHELLS else index + 1)
    if name in ("eval", "watch", "trap"):
        start = _after_options(words, 1, "-n")
        return slice(start, start + 1 if name == "trap" else None)
    if name == "cmd" and "".join(words[1:2]).lower() == "/c":
        return slice(2, None)
    if name == "git" and "submodule" in words and "foreach" in words:
        return slice(_after_options(words, words.index("foreach") + 1, ""), None)
    options = _SCRIPT_OPTIONS.get(name, "").split() if name != "git" or "rebase" in words else []
    return next((slice(at + 1, at + 2) for at, word in enumerate(words) if word in options), None)


def runs_its_input(name: str, words: Sequence[str]) -> bool:
    """Whether a shell is given no script but what it reads."""
    rest = list(words[_after_options(words, 1, "-o -O") :])
    return name in _RUN_A_FILE and (rest in ([], ["/dev/stdin"]) or "-s" in words)


def hides_a_command(name: str, words: Sequence[str]) -> bool:
    """Whether it runs or defines a command that cannot be read, as `alias` and `source <(…)` do."""
    if name == "env":
        return any(map(_IS_JOINED_SPLIT, words[1 : _after_options(words, 1, _STARTERS[name][0])]))
    return bool(words[1:]) and (name == "alias" or (name in _RUN_A_FILE and words[1].startswith("<(")))


def script_index(words: Sequence[str]) -> int | None:
    """Where the script is in a command such as `bash -lc SCRIPT`, if it is one."""
    name = name_of(words[0]) if words else ""
    for index, word in enumerate(words[:-1]):
        if (name in SHELLS and _IS_SCRIPT_FLAG(word)) or (name in _POWERSHELLS and word.lower() in ("-c", "-command")):
            return next((at for at in range(index + 1, len(words)) if not words[at].startswith("-")), None)
    return None


def _after_options(words: Sequence[str], start: int, with_values: str, skips_assignments: bool = False) -> int:
    while start < len(words) and (words[start].startswith("-") or (skips_assignments and _IS_ASSIGNMENT(words[start]))):
        start += 2 if takes_next(words[start], with_values) else 1
    return start

"""Which commands are alike, and so share a row of the ranking."""

import re
from collections.abc import Sequence

from mitmcodex.actions import shell
from mitmcodex.actions.programs import Program
from mitmcodex.actions.starting import SHELLS
from mitmcodex.protocol.text import one_line

_SAY_LITTLE = frozenset(
    {"[", "cd", "echo", "exit", "export", "popd", "printf", "pushd", "set", "sleep", "test", "true"}
)
_WRAPPERS = SHELLS | {".", "command", "env", "nice", "nohup", "powershell", "pwsh", "source", "sudo", "time", "timeout"}
_HAS_TASKS = re.compile(
    r"git|gh|make|just|cargo|go|npm|npx|pnpm|yarn|bun|deno|node|python[\d.]*|py|pip3?|uvx?|poetry|conda|ruby|bundle"
    r"|rake|php|composer|mvnw?|gradlew?|dotnet|swift|flutter|docker|podman|kubectl|helm|terraform|aws|gcloud|az"
).fullmatch
_IS_TASK = re.compile(r"\w[\w./:-]{0,59}").fullmatch
_MOST_PROGRAMS = 3
_IN_WORD = r"""[^\s'"\\$`(){}<>|&;#!\[\]]++|'[^']*+'|"(?:[^"\\$`]++|\\[^\n$`])*+\""""
_ARGUMENTS = rf"(?: +(?:2>&1|2>/dev/null|(?:{_IN_WORD})++))*+"
_PLAIN_PART = re.compile(rf"(?P<name>[a-z]++){_ARGUMENTS} *(?P<joint>&&|\|\||\||;|\n|\Z)\s*").match
_STARTS_NONE = re.compile(
    "awk|cat|cd|cut|date|diff|du|echo|file|grep|head|jq|ls|mkdir|nl|printf|pwd|rg|sed|sort|stat|tail|test|tr|true"
    "|uniq|wc|which"
).fullmatch
"""Programs that neither start another nor have tasks, so that their name is all that counts."""


def family_of(command: str) -> str:
    """Name a command by its programs and their tasks, such as `git diff`, without options, files and filters."""
    return _named(_plain_programs(command) or shell.read(command).programs, command)


def _plain_programs(command: str) -> list[Program]:
    """Read a plain list of those programs, as most commands are, without the parser. Any other gives none."""
    found, place, is_piped = [], 0, False
    while place < len(command):
        part = _PLAIN_PART(command, place)
        if not part or not _STARTS_NONE(part["name"]):
            return []
        found.append(Program((part["name"],), part["name"], is_piped=is_piped))
        place, is_piped = part.end(), part["joint"] == "|"
    return found


def _named(started: Sequence[Program], command: str) -> str:
    programs = [program for program in started if program.name and not program.is_piped]
    telling = [program for program in programs if program.name not in _SAY_LITTLE | _WRAPPERS]
    names = list(dict.fromkeys(map(_with_task, telling or programs[:1])))
    return one_line("; ".join(sorted(names[:_MOST_PROGRAMS])) or command, 200)


def _with_task(program: Program) -> str:
    task, words = program.subcommand, program.words
    if not (_HAS_TASKS(program.name) and _IS_TASK(task) and task in words):
        return program.name
    place = words.index(task)
    if words[place - 1] == "-m":
        return f"{program.name} -m {task}"
    target = next(filter(_IS_TASK, words[place + 1 :]), "") if task in ("run", "exec", "compose") else ""
    return f"{program.name} {task} {target}".rstrip()

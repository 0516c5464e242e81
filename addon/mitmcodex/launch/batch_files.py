"""Start a Windows program that is installed as a batch file, without letting cmd.exe read its arguments.

cmd.exe runs what follows an `&`, expands `%NAME%` and drops all lines but the first, and no quoting prevents all three.
npm, pnpm and Yarn install Codex as such a file, a shim that only hands its arguments to node.
So node is started directly.
"""

import contextlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from mitmcodex.launch.programs import which

_SPECIAL = re.compile(r"[%&|<>^!()\r\n]")
_FOLDER = r"%(?:~dp0|dp0%)\\?"
_BOILERPLATE = re.compile(
    r"""echo\ off | setlocal | endlocal | goto\ start | :\w+ | call\ :find_dp0 | exit\ /b(\ %errorlevel%)?
    | if\ (not\ )?(exist|defined)\ .+\( | \)(\ else\ \()? | set\ "?(dp0|_prog|pathext|node_path)=.*""",
    re.IGNORECASE | re.VERBOSE,
)
_LAUNCH = re.compile(
    rf"""(endlocal\ &\ goto\ .+\ &\ )?
    (?P<node>("%_prog%" | "{_FOLDER}node\.exe" | node)\ +)?
    "{_FOLDER}(?P<target>[^"%]+)"\ +%\*""",
    re.IGNORECASE | re.VERBOSE,
)
_OTHER_INTERPRETER = re.compile(r'set "_prog=(?!node"|%dp0%\\node\.exe")', re.IGNORECASE)
_LONGEST_CHAIN = 3


class Unsafe(click.ClickException):
    exit_code = 126


def without_shell(command: Sequence[str], platform: str = sys.platform) -> list[str]:
    """Return the command with a shim replaced by what it starts.

    Any other batch file stays, unless cmd.exe would act on a character in the arguments. That raises `Unsafe`.
    """
    words = list(command)
    if platform != "win32":
        return words
    for _ in range(_LONGEST_CHAIN):  # Yarn's shim starts another
        if _is_batch(words[0]) and (started := _started_by(Path(words[0]))):
            words[:1] = started
    if _is_batch(words[0]) and (special := _SPECIAL.search(" ".join(words[1:]))):
        raise Unsafe(
            f"{words[0]} is a batch file, so cmd.exe would act on the {special[0]!r} in its arguments. "
            "Name the program that it starts, or give the prompt on standard input. "
            "Codex from `npm install -g @openai/codex` takes any prompt."
        )
    return words


def _is_batch(program: str) -> bool:
    return program.rstrip(". ").lower().endswith((".cmd", ".bat"))  # Windows drops the dots and spaces too


def _started_by(shim: Path) -> list[str] | None:
    """Return the command that a package manager's shim starts, or None if the file does anything more."""
    text = ""
    with contextlib.suppress(OSError):  # starting it will say what is wrong with it
        text = shim.read_text(encoding="utf-8", errors="replace")
    lines = filter(None, (line.strip().removeprefix("@") for line in text.splitlines()))
    launches = [_LAUNCH.fullmatch(line) for line in lines if not _BOILERPLATE.fullmatch(line)]
    if not (launches and all(launches) and (launch := launches[-1])) or _OTHER_INTERPRETER.search(text):
        return None
    target = str(shim.parent.joinpath(*launch["target"].split("\\")))
    if not launch["node"]:
        return [target]
    node = which(str(shim.absolute().with_name("node.exe"))) or which("node.exe")
    return [node, target] if node else None

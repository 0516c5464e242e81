"""Write a command for the user to paste into their shell."""

import re
import shlex
import sys
from collections.abc import Iterable

_PLAIN = re.compile(r"(?!-[^-].*[.:])[\w+=:./\\-]+")  # PowerShell splits `-a.b` and `-a:b` in two
_ACTIVE_IN_DOUBLE_QUOTES = re.compile(r'[$`"%!\n\u201c-\u201e]|\\\Z')


def command_line(words: Iterable[str], platform: str = sys.platform) -> str:
    """Quote for sh, or on Windows for PowerShell, in a form that cmd.exe also takes wherever there is one."""
    return " ".join(map(_for_windows if platform == "win32" else shlex.quote, words))


def _for_windows(word: str) -> str:
    if _PLAIN.fullmatch(word):
        return word
    if not _ACTIVE_IN_DOUBLE_QUOTES.search(word):
        return f'"{word}"'
    return "'" + re.sub(r"['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'"  # PowerShell ends it at a curly quote too

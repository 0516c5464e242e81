"""Find a working folder in a text, however it is quoted there, and put another in its place."""

import json
import re
from collections.abc import Callable, Collection, Mapping

from mitmcodex.actions.scripts import command_spans, unescaped

# What is still open at the end of a shell text: a here-document, a quote, or nothing.
_OPEN = re.compile(
    r"""(?:[^\\'"<]|\\.|'[^']*+'|"(?:[^\\"]|\\.)*+"|<<<"""
    r"""|<<-? *["']?(\w++).*?\n\t*\1(?=\n)|<(?!<-? *["']?[A-Za-z_][^\n]*\n))*+(<<|'|"|)""",
    re.DOTALL,
)
_IN_SHELL: Mapping[str, Callable[[str], str]] = {
    "<<": lambda path: path,
    "": lambda path: re.sub(r"[^\w@%+=:,./\x80-\U0010ffff-]", r"\\\g<0>", path),
    "'": lambda path: path.replace("'", r"'\''"),
    '"': lambda path: re.sub(r'["$`\\]', r"\\\g<0>", path),
}


def hidden(text: str, marks: Mapping[str, str]) -> str:
    """Replace each folder in a text with its mark."""
    spellings = {spelt: mark for folder, mark in marks.items() for spelt in _spellings(folder)}
    return _swapped(text, spellings | {_escaped(spelt): mark for spelt, mark in spellings.items()})


def moved(text: str, moves: Mapping[str, str], is_code: bool) -> str:
    """Replace old folders with new. A command gets them quoted, so `rm -r /old` is never `rm -r /my project`."""
    if not is_code:
        return _swapped(text, moves)
    escaped = {**moves, **{_escaped(old): _escaped(new) for old, new in moves.items()}}
    pieces, done = [], 0
    for start, end in command_spans(text) if moves else ():
        if start >= done:  # else it stands inside the last one
            pieces += [_swapped(text[done:start], escaped), _moved_in_command(text[start:end], moves)]
            done = end
    return "".join(pieces) + _swapped(text[done:], escaped)


def _moved_in_command(literal: str, moves: Mapping[str, str]) -> str:
    targets = {_escaped(spelt): new for old, new in moves.items() for spelt in _spellings(old)}

    def quoted(match: re.Match[str]) -> str:
        new = targets[match[0]]
        if len(_spellings(new)) > 1:
            still_open = _OPEN.match(unescaped(literal[: match.start()]))
            new = _IN_SHELL[still_open[2] if still_open else ""](new)
        return _escaped(new)

    return _replaced(literal, targets, quoted)


def _spellings(folder: str) -> set[str]:
    """Return the ways a shell may quote a folder. A Windows folder has only its plain spelling."""
    return {spell(folder) for spell in _IN_SHELL.values()} if folder.startswith("/") else {folder}


def _escaped(path: str) -> str:
    return json.dumps(path, ensure_ascii=False)[1:-1]


def _swapped(text: str, swaps: Mapping[str, str]) -> str:
    return _replaced(text, swaps, lambda match: swaps[match[0]])


def _replaced(text: str, folders: Collection[str], change: Callable[[re.Match[str]], str]) -> str:
    """Apply `change` to each whole path among `folders`: /app is neither in /apple nor in /usr/app."""
    present = sorted((folder for folder in folders if folder in text), key=len, reverse=True)
    if not present:
        return text
    pattern = rf"(?:(?<![\w.-])|(?<=\\[nrt]))(?:{'|'.join(map(re.escape, present))})(?![\w-]|\.\w)"
    return re.sub(pattern, change, text)

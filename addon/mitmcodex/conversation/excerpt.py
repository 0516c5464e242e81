"""A short diff of two texts, fit for a terminal or an error message."""

import difflib
import os

from mitmcodex.protocol.text import printable

_WIDTH = 160
_CONTEXT = 2
_WINDOW = 400
"""Lines compared after the first difference. difflib is quadratic at worst."""


def shared_start[T](one: tuple[T, ...] | list[T], other: tuple[T, ...] | list[T]) -> int:
    """How many leading elements are equal."""
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def text_diff(before: str, after: str, names: tuple[str, str], limit: int = 30) -> str:
    """At most `limit` lines, from the first difference on. A long line is cut around its change."""
    old, new = before.split("\n"), after.split("\n")
    start = max(0, shared_start(old, new) - _CONTEXT)
    old, new = old[start : start + _WINDOW], new[start : start + _WINDOW]
    lines = []
    for group in difflib.SequenceMatcher(None, old, new, autojunk=False).get_grouped_opcodes(_CONTEXT):
        lines.append("...")
        for action, old_from, old_to, new_from, new_to in group:
            removed, added = old[old_from:old_to], new[new_from:new_to]
            if action == "equal":
                lines += [f"  {_cut(line)}" for line in removed]
            else:
                lines += [f"- {_cut(line, *added[n : n + 1])}" for n, line in enumerate(removed)]
                lines += [f"+ {_cut(line, *removed[n : n + 1])}" for n, line in enumerate(added)]
    lines = lines[1:] or ["(the difference is in a part that is not shown, such as a secret)"]
    return "\n".join([f"--- {names[0]}", f"+++ {names[1]}", *lines[:limit], *["..."] * (len(lines) > limit)])


def _cut(line: str, counterpart: str = "") -> str:
    if len(line) > _WIDTH:
        same = len(os.path.commonprefix([line, counterpart]))  # noqa: RUF071 - they are not paths
        line = "..." + line[same - _WIDTH // 4 :] if same > _WIDTH // 2 else line
    return printable(line if len(line) <= _WIDTH else line[: _WIDTH - 3] + "...")

"""A short diff of two texts, fit for a terminal or an error message."""

import difflib
import operator
from collections.abc import Iterable
from itertools import takewhile

from mitmcodex.protocol.text import printable

_WIDTH = 160
_WINDOW = 400
"""Lines compared after the first difference. difflib is quadratic at worst."""


def shared_start[T](one: Iterable[T], other: Iterable[T]) -> int:
    """How many leading elements are equal."""
    return sum(1 for _ in takewhile(bool, map(operator.eq, one, other)))


def text_diff(before: str, after: str, names: tuple[str, str], limit: int = 30) -> str:
    lines = changed_lines(before, after, limit) or ["(the difference is in a part that is not shown, such as a secret)"]
    return "\n".join([f"--- {names[0]}", f"+++ {names[1]}", *lines])


def changed_lines(before: str, after: str, limit: int, context: int = 2) -> list[str]:
    """At most `limit`, from the first difference on. A long line is cut around its change, and `...` marks a gap."""
    old, new = before.split("\n"), after.split("\n")
    start = max(0, shared_start(old, new) - context)
    old, new = old[start:], new[start:]
    if (end := shared_start(reversed(old), reversed(new)) - 2 * context) > 0:
        old, new = old[:-end], new[:-end]
    goes_on = max(len(old), len(new)) > _WINDOW
    groups = list(difflib.SequenceMatcher(None, old[:_WINDOW], new[:_WINDOW], False).get_grouped_opcodes(context))
    if goes_on and len(groups) > 1 and groups[-1][-1][0] != "equal":
        groups.pop()  # the window's edge may be all that made it a change
    lines = []
    for group in groups:
        lines.append("...")
        for action, old_from, old_to, new_from, new_to in group:
            removed, added = old[old_from:old_to], new[new_from:new_to]
            if action == "equal":
                lines += [f"  {_cut(line)}" for line in removed]
            else:
                lines += [f"- {_cut(line, *added[n : n + 1])}" for n, line in enumerate(removed)]
                lines += [f"+ {_cut(line, *removed[n : n + 1])}" for n, line in enumerate(added)]
    return lines[1 : limit + 1] + ["..."] * (goes_on or len(lines) > limit + 1)


def _cut(line: str, counterpart: str = "") -> str:
    if len(line) > _WIDTH:
        same = shared_start(line, counterpart)
        line = "..." + line[same - _WIDTH // 4 :] if same > _WIDTH // 2 else line
    return printable(line if len(line) <= _WIDTH else line[: _WIDTH - 3] + "...")

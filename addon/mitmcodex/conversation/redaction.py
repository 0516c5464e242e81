"""What a rewrite took out of a text, found by comparing the text before and after it."""

import difflib
import re
from collections.abc import Iterator

WITHHELD = "[REDACTED]"
"""Stands for text that was taken out with nothing in its place, or that no guard has screened."""

_TOKENS = re.compile(r"""[^\s"'`=,;()<>\\]+|.""", re.DOTALL).findall
_SHORTEST_VALUE = 6
_LONGEST_COMPARED = 4000


def changed_lines(before: str, after: str) -> list[str]:
    """Return the lines of `before` that `after` lacks."""
    remaining = set(after.splitlines())
    return [line for line in before.splitlines() if line not in remaining]


def replacements(before: str, after: str) -> Iterator[tuple[str, str]]:
    """Yield each value that was replaced, with what took its place. A short one could be any word, and is left out."""
    old, new = (_TOKENS("\n".join(changed_lines(*pair))) for pair in ((before, after), (after, before)))
    if max(len(old), len(new)) > _LONGEST_COMPARED:
        return
    for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        value, stand_in = "".join(old[start:end]), "".join(new[new_start:new_end])
        if kind == "replace" and value[-1] == stand_in[-1] and value[-1] in ".:!?":
            value, stand_in = value[:-1], stand_in[:-1]
        if kind != "equal" and len(value) >= _SHORTEST_VALUE and value not in after:
            yield value, stand_in

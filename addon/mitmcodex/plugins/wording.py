"""Tell a reason's own words from what it may quote.

No comparison with the conversation finds every quote, since a plugin may shorten or reword one. So the words that
count as the plugin's own are those that stand in its source, and each value that was filled in becomes `…`.
"""

import ast
import contextlib
import functools
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

from mitmcodex.plugins.api import Plugin, PluginError
from mitmcodex.plugins.settings import read_text

_FILLED_IN = "…"
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%[srd]")

type _Template = tuple[str, ...]
"""The fixed parts of a text. A value stands between each two."""


def fixed_words(kind: type, reason: str) -> str:
    """Return the words of a reason that its plugin's source spells out, or "" if it has none."""
    fitting = (template for template in _templates(kind) if _fits(template, reason))
    best = max(fitting, key=lambda template: sum(map(len, template)), default=())
    return _FILLED_IN.join(best) if any(map(str.isalpha, "".join(best))) else ""


@functools.lru_cache(maxsize=64)
def _templates(kind: type) -> tuple[_Template, ...]:
    found: list[_Template] = []
    for base in kind.__mro__[: kind.__mro__.index(Plugin)]:
        with contextlib.suppress(TypeError, OSError, SyntaxError, PluginError):  # it has no source to read
            for node in ast.walk(ast.parse(read_text(Path(inspect.getfile(base))))):
                found += _templates_of(node)
    return tuple(dict.fromkeys(found))


def _templates_of(node: ast.AST) -> Iterator[_Template]:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield (node.value,)
        yield tuple(_PLACEHOLDER.split(node.value))
    elif isinstance(node, ast.JoinedStr | ast.BinOp):
        yield tuple(re.split("\0+", _spelled(node)))


def _spelled(node: ast.AST) -> str:
    """Return the text of an f-string or a sum of strings, with a NUL for each value."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return _spelled(node.left) + _spelled(node.right)
    return "".join(map(_spelled, node.values)) if isinstance(node, ast.JoinedStr) else "\0"


def _fits(template: _Template, reason: str) -> bool:
    if len(template) == 1:
        return reason == template[0]
    first, *middle, last = template
    if not reason.startswith(first):
        return False
    rest = reason[len(first) :]
    for part in filter(None, middle):
        _, found, rest = rest.partition(part)
        if not found:
            return False
    return rest.endswith(last)

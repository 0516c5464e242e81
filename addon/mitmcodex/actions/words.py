"""The value of a word of bash, as the shell would hand it to a program."""

import codecs
import contextlib
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from mitmcodex.actions.syntax import text_of

if TYPE_CHECKING:
    from tree_sitter import Node

_ESCAPE = re.compile(r"\\(?:\n|(.))", re.DOTALL)
_ESCAPE_IN_QUOTES = re.compile(r'\\(?:\n|([$`"\\]))')
_EXPANDS = re.compile(r"[*?]|\[[^\[\]]+\]|\{[^{}]*(,|\.\.)[^{}]*\}").search
_LONGEST_COMPUTED = 2000
"""A nested substitution stands in the words of each command around it, which would otherwise take quadratic room."""
_PLAIN = ("word", "number")


class Word(NamedTuple):
    value: str
    is_literal: bool


def words_of(nodes: Iterable["Node"], source: bytes) -> list[Word]:
    """The words that these nodes make. The grammar splits a word at a backslash and a newline, which bash does not."""
    groups: list[list[Node]] = []
    for node in nodes:
        parts = node.children if node.type == "concatenation" else [node]
        if groups and not source[groups[-1][-1].end_byte : node.start_byte].replace(b"\\\n", b""):
            groups[-1] += parts
        else:
            groups.append(parts)
    return [_joined(group) for group in groups]


def _joined(parts: list["Node"]) -> Word:
    values = [_part(node) for node in parts]
    unquoted = "".join(_ESCAPE.sub("_", text_of(node)) if node.type in _PLAIN else "_" for node in parts)
    is_literal = all(word.is_literal for word in values) and not _EXPANDS(unquoted[:_LONGEST_COMPUTED])
    return Word("".join(word.value for word in values), is_literal)


def _part(node: "Node") -> Word:
    if node.type in _PLAIN or not node.is_named:
        return Word(_ESCAPE.sub(r"\1", text_of(node)), node.type != "$")
    if node.type == "raw_string":
        return Word(text_of(node)[1:-1], True)
    if node.type == "string" and all(child.type == "string_content" for child in node.named_children):
        return Word(_ESCAPE_IN_QUOTES.sub(r"\1", text_of(node)[1:-1]), True)
    if node.type == "ansi_c_string":
        with contextlib.suppress(ValueError):
            return Word(codecs.escape_decode((node.text or b"")[2:-1])[0].decode(errors="replace"), True)
    if node.end_byte - node.start_byte > _LONGEST_COMPUTED:
        return Word("$(…)", False)
    return Word(text_of(node)[1:-1] if node.type == "string" else text_of(node), False)

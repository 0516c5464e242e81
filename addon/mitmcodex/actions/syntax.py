"""Parse bash and JavaScript with tree-sitter, in bounded time."""

import functools
import importlib
import itertools
import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from tree_sitter import Language, Node

type Grammar = Literal["bash", "javascript"]

MAX_SIZE = 1024 * 1024
_MAX_PIPES = 1000
"""A long pipeline takes the bash grammar more than quadratic time, in a step that cannot be interrupted."""
_NO_PIPES = re.compile(r"^\|.*\|$|\|\|", re.MULTILINE)
"""A row of a Markdown table, and an "or"."""
_MAX_NODES = 50_000
_MAX_SECONDS = 0.5
_CHUNK = 4096
_MAX_MENDS = 4


def parse(grammar: Grammar, text: str) -> "Node | None":
    """The root of the syntax tree, or None for a text that is too large or takes too long."""
    from tree_sitter import Parser

    if len(text) > MAX_SIZE or (grammar == "bash" and _NO_PIPES.sub("", text).count("|") > _MAX_PIPES):
        return None
    data, deadline = text.encode(errors="replace"), time.thread_time() + _MAX_SECONDS
    parser = Parser(_language(grammar))
    if len(data) <= _CHUNK // 4:
        return parser.parse(data).root_node
    try:  # only a parse from a callback can be stopped, and only one from bytes gives its nodes their text quickly
        parser.parse(lambda at, _: data[at : at + _CHUNK], progress_callback=lambda *_: time.thread_time() > deadline)
    except ValueError:
        return None
    return root if (root := parser.parse(data).root_node).descendant_count <= _MAX_NODES else None


def parse_bash(script: str) -> "tuple[Node | None, bytes]":
    """Parse a script, and return its root and the bytes that it stands for.

    After a long pipeline, or before a backslash, the grammar may take the next line for more arguments. The script
    then gets a `;` or a space there, which changes nothing for bash, and is parsed again.
    """
    source = script.encode(errors="replace")
    for _ in range(_MAX_MENDS):
        root = parse("bash", source.decode(errors="replace"))
        if root is None or b"\n" not in source or not (mends := sorted(_joined_lines(root, source))):
            return root, source
        starts = [0, *(place for place, _ in mends)]
        pieces = (source[start:end] + mend for start, (end, mend) in zip(starts, mends, strict=False))
        source = b"".join(pieces) + source[starts[-1] :]
    return None, source


def _joined_lines(root: "Node", source: bytes) -> Iterator[tuple[int, bytes]]:
    for node in walk(root):
        if node.type == "word" and source.startswith((b"\n", b"\r\n"), node.start_byte):
            yield node.end_byte - len((node.text or b"").lstrip(b"\r\n")), b" "
        elif node.type in ("command", "file_redirect", "declaration_command", "unset_command"):
            for one, next_one in itertools.pairwise(child for child in node.children if child.type != "comment"):
                gap = source[one.end_byte : next_one.start_byte]
                if b"#" in gap or b"\n" in gap.replace(b"\\\n", b""):
                    yield one.end_byte, b";"


def text_of(node: "Node | None") -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


def walk(root: "Node") -> Iterator["Node"]:
    """Each named node, parents first and in the order written. It does not recurse, so depth is no danger."""
    pending = [root]
    while pending:
        yield (node := pending.pop())
        pending += reversed(node.named_children)


@functools.cache
def _language(grammar: Grammar) -> "Language":
    from tree_sitter import Language

    return Language(importlib.import_module(f"tree_sitter_{grammar}").language())

"""Parse bash and JavaScript with tree-sitter, in bounded time."""

import functools
import importlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from tree_sitter import Language, Node

type Grammar = Literal["bash", "javascript"]

MAX_SIZE = 1024 * 1024
_MAX_PIPES = 1000
"""A long pipeline takes the bash grammar more than quadratic time, in a step that cannot be interrupted."""
_MAX_SECONDS = 0.5
_CHUNK = 4096


def parse(grammar: Grammar, text: str) -> "Node | None":
    """The root of the syntax tree, or None for a text that is too large or takes too long."""
    from tree_sitter import Parser

    if len(text) > MAX_SIZE or (grammar == "bash" and text.count("|") > _MAX_PIPES):
        return None
    data, deadline = text.encode(errors="replace"), time.thread_time() + _MAX_SECONDS
    parser = Parser(_language(grammar))
    if len(data) <= _CHUNK // 4:
        return parser.parse(data).root_node
    try:  # only a parse from a callback can be stopped, and only one from bytes gives its nodes their text quickly
        parser.parse(lambda at, _: data[at : at + _CHUNK], progress_callback=lambda *_: time.thread_time() > deadline)
    except ValueError:
        return None
    return parser.parse(data).root_node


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

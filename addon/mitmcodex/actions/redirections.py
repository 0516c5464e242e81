"""Read the redirections of a shell command: the files that it writes, and what it is given to read."""

import re
from typing import TYPE_CHECKING

import attrs

from mitmcodex.actions import syntax
from mitmcodex.actions.words import Word, words_of

if TYPE_CHECKING:
    from tree_sitter import Node

_WRITES = (">", ">>", "&>", "&>>", ">|", ">&")
_IN_BACKTICKS = re.compile(r"(?<!\\)`([^`]+)`")


@attrs.define
class Redirection:
    """What the redirections of one statement give the command that they follow."""

    more_words: list["Node"] = attrs.field(factory=list)
    """The grammar takes the arguments that come after a redirection for a part of it."""
    input: str | None = None
    reads_a_program: bool = False
    scripts: list[str] = attrs.field(factory=list)
    """Those in backticks in a here-document, which the grammar takes for text."""
    targets: list[Word] = attrs.field(factory=list)


def redirected_command(body: "Node | None") -> "Node | None":
    """The grammar hangs a redirection on the whole list or pipeline before it. It belongs to the last command."""
    while body and body.type in ("list", "pipeline", "negated_command") and body.named_children:
        body = body.named_children[-1]
    return body if body and body.type == "command" else None


def redirection_in(statement: "Node", source: bytes, outer: Redirection | None = None) -> Redirection:
    found, pending = outer or Redirection(), statement.named_children[::-1]
    while pending:
        node = pending.pop()
        if node.type == "file_redirect":
            destinations = node.children_by_field_name("destination")
            found.more_words += destinations[1:]
            found.reads_a_program |= any(each.type == "process_substitution" for each in destinations[:1])
            is_descriptor = any(each.type == "number" for each in destinations[:1])  # as in 2>&1
            if any(child.type in _WRITES and not (child.type == ">&" and is_descriptor) for child in node.children):
                found.targets += words_of(destinations[:1], source)
        elif node.type == "herestring_redirect":
            found.input = "".join(word.value for word in words_of(node.named_children[-1:], source))
        elif node.type == "heredoc_redirect":
            found.input = _here_document(node, source)
            if not any(
                set(syntax.text_of(each)) & set("'\"\\") for each in node.children if each.type == "heredoc_start"
            ):
                found.scripts += _IN_BACKTICKS.findall(found.input)
            found.more_words += node.children_by_field_name("argument")
            pending += node.children_by_field_name("redirect")[::-1]
    return found


def _here_document(redirect: "Node", source: bytes) -> str:
    """The grammar leaves the indentation of the first line out of the body."""
    body = next((child for child in redirect.children if child.type == "heredoc_body"), None)
    if body is None:
        return ""
    return source[source.rfind(b"\n", 0, body.start_byte) + 1 : body.end_byte].decode(errors="replace")

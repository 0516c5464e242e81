"""A page of titled blocks, laid out as plain text or as Markdown. Captured text is made harmless here."""

import re
from collections.abc import Iterable, Sequence

import attrs

from mitmcodex.protocol.text import one_line, printable, size_text

_MARGIN = len("+   | ")


@attrs.frozen
class Block:
    title: str
    body: str = ""
    mark: str = ""
    """One character for the margin: + is new, - removed, ~ changed, ! withheld."""

    def clipped(self, lines: int, characters: int) -> "Block":
        """Both ends of the body, since a failure comes last, and a note of how much is left out between them."""
        body = self.body.rstrip()
        if len(body) <= characters and body.count("\n") <= lines:
            return self
        head = "\n".join(body[: characters // 2].split("\n")[: lines // 2])
        tail = "\n".join(body[len(head) :][-(characters // 2) :].split("\n")[-(lines - lines // 2) :])
        left_out = len(body[len(head) : len(body) - len(tail)].encode(errors="replace"))
        return attrs.evolve(self, body=f"{head.rstrip()}\n[... {size_text(left_out)} more]\n{tail.lstrip('\n')}")

    def wrapped(self, width: int | None) -> "Block":
        """With its body broken to fit `width` columns, margin included."""
        if width is None:
            return self
        room = max(20, width - _MARGIN)
        pieces = re.compile(rf".{{1,{room}}}(?: |$)|.{{{room}}}").findall
        lines = _lines(printable(self.body).expandtabs(4))
        return attrs.evolve(self, body="\n".join(piece for line in lines for piece in pieces(line) or [""]))

    @property
    def height(self) -> int:
        return 1 + len(_lines(self.body))


@attrs.frozen
class Section:
    title: str
    blocks: Sequence[Block] = ()


def as_text(page: Iterable[Section], width: int | None = None) -> str:
    return "\n\n".join(f"== {_title(part.title)} ==\n{blocks_text(part.blocks, width)}".rstrip() for part in page)


def blocks_text(blocks: Iterable[Block], width: int | None = None) -> str:
    """A body is set behind a rule, so that nothing in it can pass for a title."""
    lines = []
    for block in blocks:
        body = printable(block.wrapped(width).body)
        lines.append(f"{block.mark:1} {_title(block.title)}")
        lines += [f"{block.mark:1}   | {line.expandtabs(4)}".rstrip() for line in _lines(body)]
    return "\n".join(lines)


def as_markdown(page: Iterable[Section]) -> str:
    """Everything captured is code, so a renderer makes no tag, link or image of it."""
    parts = []
    for section in page:
        parts.append(f"## {_code_span(section.title)}")
        for block in section.blocks:
            parts.append(_code_span(f"{block.mark} {block.title}"))
            if lines := _lines(printable(block.body)):
                fence = _backticks_around(block.body, at_least=3)
                parts.append("\n".join([f"{fence}text", *lines, fence]))
    return "\n\n".join(parts) + "\n"


def _lines(body: str) -> list[str]:
    return body.rstrip("\n").split("\n") if body.rstrip("\n") else []


def _title(title: str) -> str:
    return one_line(title, 1200)


def _code_span(title: str) -> str:
    text = _title(title)
    ticks = _backticks_around(text, at_least=1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _backticks_around(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall(r"`+", text))])

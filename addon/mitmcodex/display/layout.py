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
        """Shorten the body to both its ends, with a note of how much is left out. A failure often comes last."""
        body = self.body.rstrip()
        if len(body) <= characters and body.count("\n") <= lines:
            return self
        head = "\n".join(body[: characters // 2].split("\n")[: lines // 2])
        tail = "\n".join(body[len(head) :][-(characters // 2) :].split("\n")[-(lines - lines // 2) :])
        left_out = len(body[len(head) : len(body) - len(tail)].encode(errors="replace"))
        return attrs.evolve(self, body=f"{head.rstrip()}\n[... {size_text(left_out)} more]\n{tail.lstrip('\n')}")

    def lines(self, width: int | None) -> list[str]:
        """Wrap the block to `width`. The body goes behind a rule, so that nothing in it can pass for a title."""
        title, *rest = _broken(_title(self.title), width and width + 2)
        body = (piece for line in _lines(printable(self.body)) for piece in _broken(line.expandtabs(4), width))
        lines = [title, *(f"  {piece}" for piece in rest), *(f"  | {piece}" for piece in body)]
        return [f"{self.mark:1} {line}".rstrip() for line in lines]


@attrs.frozen
class Section:
    title: str
    blocks: Sequence[Block] = ()


def as_text(page: Iterable[Section], width: int | None = None) -> str:
    return "\n\n".join(f"== {_title(part.title)} ==\n{blocks_text(part.blocks, width)}".rstrip() for part in page)


def blocks_text(blocks: Iterable[Block], width: int | None = None) -> str:
    return "\n".join(line for block in blocks for line in block.lines(width))


def as_markdown(page: Iterable[Section]) -> str:
    """Lay a page out as Markdown. Captured text goes in code, so a viewer makes no tag, link or image of it."""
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


def _broken(line: str, width: int | None) -> list[str]:
    if width is None:
        return [line]
    room = max(20, width - _MARGIN)
    return re.findall(rf".{{1,{room}}}(?: |$)|.{{{room}}}", line) or [""]


def _title(title: str) -> str:
    return one_line(title, 1200)


def _code_span(title: str) -> str:
    text = _title(title)
    ticks = _backticks_around(text, at_least=1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _backticks_around(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall(r"`+", text))])

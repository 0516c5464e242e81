"""Read a text without its colour codes and escapes, and map what is found there back to the text's own spelling."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator

import attrs

# Each level of JSON inside JSON doubles the backslashes, so a run of them counts as one.
_ESCAPE = re.compile(
    r"\x1b\[[\d;]{0,40}[mK]|\\++(?:(?P<colour>(?:u001[bB]|x1[bB]|033|e)\[[\d;]{0,40}[mK])"
    r"""|u(?P<code>[0-9a-fA-F]{4})|(?P<sign>[nrt"'/]))?"""
)
_COLOUR = re.compile(r"(?:\x1b|(?<!\\)\\++(?:u001[bB]|x1[bB]|033|e))\[[\d;]{0,40}[mK]")
_PERCENT = re.compile(r"%(?:25){0,2}([2-7][0-9a-fA-F]|0[9aAdD])")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


@attrs.frozen(repr=False)
class Reading:
    text: str
    source: "Reading | None" = None
    _starts: list[int] = attrs.field(factory=lambda: [0])
    """Where each stretch of `text` starts: a decoded character, or a run that was copied."""
    _source_starts: list[int] = attrs.field(factory=lambda: [0])
    _source_ends: dict[int, int] = attrs.field(factory=dict)
    """For each decoded character, where its escape ends."""

    def original(self, start: int, end: int) -> tuple[int, int]:
        """Return the span in the text that was first given. It never cuts an escape in two."""
        if self.source is None:
            return start, end
        return self.source.original(self._place(start), self._source_ends.get(end - 1) or self._place(end - 1) + 1)

    def _place(self, index: int) -> int:
        stretch = bisect_right(self._starts, index) - 1
        return self._source_starts[stretch] + index - self._starts[stretch]

    def decoded(self, pattern: re.Pattern[str], decode: Callable[[re.Match[str]], str]) -> "Reading":
        """Return a reading with one character, or none, in the place of each match. It is this one if none matches."""
        pieces: list[str] = []
        starts, source_starts, source_ends, length = [0], [0], {}, 0
        for match in pattern.finditer(self.text):
            copied, character = self.text[source_starts[-1] : match.start()], decode(match)
            pieces += (copied, character)
            length += len(copied) + len(character)
            if character:
                source_ends[length - 1] = match.end()
            starts.append(length)
            source_starts.append(match.end())
        if not pieces:
            return self
        return Reading("".join(pieces) + self.text[source_starts[-1] :], self, starts, source_starts, source_ends)


def readings(text: str) -> Iterator[Reading]:
    """Yield the text as a terminal would show it, and then without URL escapes too, if it has any."""
    shown = Reading(text)
    if "\\" in text or "\x1b" in text:
        shown = shown.decoded(_ESCAPE, _unescaped)
    yield shown
    if (unquoted := shown.decoded(_PERCENT, lambda match: chr(int(match[1], 16)))) is not shown:
        yield unquoted


def uncoloured(text: str) -> Reading:
    """Read the text without its colour codes, and with every other backslash as it is."""
    return Reading(text).decoded(_COLOUR, lambda _: "")


def _unescaped(match: re.Match[str]) -> str:
    if match["colour"] or match[0][0] == "\x1b":
        return ""
    if match["code"]:
        return chr(int(match["code"], 16))
    return _CONTROLS.get(match["sign"], match["sign"] or "\\")

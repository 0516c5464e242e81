"""Tell from a file's bytes whether it may hold a text, in any case and however JSON has escaped it."""

import re
from collections.abc import Iterator
from pathlib import Path

import attrs

from mitmcodex.captures import sources
from mitmcodex.captures.recording.lines import MAX_LINE

_BLOCK = 80 * 1024
"""Small enough to stay in the processor's cache between passes, and to need no fresh pages from the system."""
_NEVER_ESCAPED = re.compile(r"[a-zA-Z0-9!#$%()*+,.:;=?@\[\]^_{|}~-]+")
_COLOUR = re.compile(rb"\\u001b\[[0-9;]*[a-z]")
_SHORT_ESCAPES = {"\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t", "/": "/", '"': '"', "\\": "\\"}
_BETWEEN_WORDS = rb'\\*", ?\\*"'
"""A command that is a list of words reads with spaces."""
_MOST_MARKS, _SHORTEST_ANCHOR, _LONGEST_ESCAPE = 6, 3, 20


def blocks_of(path: Path) -> Iterator[bytes]:
    """Yield a capture's bytes, unpacked, in blocks of whole lines. Raises `OSError` and `Unreadable`."""
    with sources.opened(path) as file:
        while block := file.read(_BLOCK):
            yield block + file.readline(MAX_LINE)


@attrs.frozen
class Sieve:
    """Lets through all bytes that hold the text, and few others."""

    _marks: list[set[bytes]]
    """One spelling of each must be there. Looking for plain bytes is many times as quick as any pattern."""
    _pattern: re.Pattern[bytes]
    _anchor: bytes
    """The longest part that has one spelling. The pattern is tried only around it."""
    _reach: tuple[int, int]
    """The most bytes that the text can take before the anchor's start, and from there on."""

    @classmethod
    def of(cls, text: str) -> "Sieve":
        anchor, *runs = sorted(_NEVER_ESCAPED.findall(text), key=len, reverse=True) or [""]
        marks = [{run.lower().encode()} for run in [anchor, *runs[:_MOST_MARKS]]]
        foreign = [char for char in dict.fromkeys(text) if not char.isascii()]
        marks += [_plain(char) | {each[-5:] for each in _escaped(char)} for char in foreign[:_MOST_MARKS]]
        reach = _most_bytes(text[: text.index(anchor)]), _most_bytes(text[text.index(anchor) :])
        return cls(marks, re.compile(b"".join(map(_pattern_of, text))), anchor.lower().encode(), reach)

    def passes(self, data: bytes) -> bool:
        data = data.lower()
        return self._is_in(data) or (b"u001b[" in data and self._is_in(_COLOUR.sub(b"", data)))

    def _is_in(self, data: bytes) -> bool:
        if not all(any(spelling in data for spelling in mark) for mark in self._marks):
            return False
        if len(self._anchor) < _SHORTEST_ANCHOR:
            return bool(self._pattern.search(data))
        (before, after), at = self._reach, -1
        while (at := data.find(self._anchor, at + 1)) >= 0:
            if self._pattern.search(data, max(0, at - before), at + after):
                return True
        return False


def _most_bytes(text: str) -> int:
    return sum(1 if _NEVER_ESCAPED.fullmatch(char) else _LONGEST_ESCAPE for char in text)


def _cases(char: str) -> set[str]:
    cases = {char, char.lower(), char.upper(), char.title(), char.upper().lower()}
    return {each for each in cases if len(each) == 1} | ({"ς"} if char in "σΣ" else set())


def _plain(char: str) -> set[bytes]:
    return {each.encode(errors="surrogatepass").lower() for each in _cases(char)}


def _escaped(char: str) -> set[bytes]:
    """Return the character as `u00e9`, or as two of those, without the backslashes."""
    units = (each.encode("utf-16-be", errors="surrogatepass").hex(" ", 2) for each in _cases(char))
    return {f"u{each.replace(' ', ' u')}".encode() for each in units}


def _pattern_of(char: str) -> bytes:
    """A call's arguments are JSON inside JSON, so an escape may have any number of backslashes."""
    if _NEVER_ESCAPED.fullmatch(char):
        return re.escape(char.lower().encode())
    spellings = [*map(re.escape, _plain(char)), *(rb"\\+" + each.replace(b" ", rb"\\+") for each in _escaped(char))]
    if char in _SHORT_ESCAPES:
        spellings.append(rb"\\{1,7}" + re.escape(_SHORT_ESCAPES[char].encode()))
    return b"(?:%b)" % b"|".join(spellings + [_BETWEEN_WORDS] * (char == " "))

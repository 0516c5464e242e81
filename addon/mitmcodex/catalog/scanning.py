"""Tell from a file's bytes whether it may hold a text, in any case and however JSON has escaped it."""

import re
from collections.abc import Iterator
from pathlib import Path

import attrs

from mitmcodex.captures import sources
from mitmcodex.captures.recording.lines import MAX_LINE
from mitmcodex.protocol.limits import MB

_BLOCK = MB // 4
"""Small enough to stay in the processor's cache from one pass to the next."""
_NEVER_ESCAPED = re.compile(r"[a-zA-Z0-9!#$%()*+,.:;=?@\[\]^_{|}~-]+")
_COLOUR = re.compile(rb"\\u001b\[[0-9;]*[a-z]")
_SHORT_ESCAPES = {"\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t", "/": "/", '"': '"', "\\": "\\"}
_BETWEEN_WORDS = rb'\\*", ?\\*"'
"""A command that is a list of words reads with spaces."""
_MOST_MARKS = 6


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
    _pattern: re.Pattern[bytes] | None

    @classmethod
    def of(cls, text: str) -> "Sieve":
        runs = sorted(_NEVER_ESCAPED.findall(text), key=len, reverse=True)
        marks = [{run.lower().encode()} for run in runs[:_MOST_MARKS]]
        foreign = [char for char in dict.fromkeys(text) if not char.isascii()]
        marks += [_plain(char) | {each[-5:] for each in _escaped(char)} for char in foreign[:_MOST_MARKS]]
        return cls(marks, None if runs == [text] else re.compile(b"".join(map(_pattern_of, text))))

    def passes(self, data: bytes) -> bool:
        data = data.lower()
        if b"\\u001b" in data:
            data += _COLOUR.sub(b"", data)
        if not all(any(spelling in data for spelling in mark) for mark in self._marks):
            return False
        return self._pattern is None or bool(self._pattern.search(data))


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

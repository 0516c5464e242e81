"""Walk a file of tnetstrings, which is what mitmproxy saves, without loading it.

A value is `LENGTH:PAYLOAD` and a type tag. mitmproxy's own reader loads a whole flow, and believes any length.
"""

import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import attrs
from mitmproxy.io import tnetstring

_LENGTH = re.compile(rb"(\d{1,12}):").match
_DICT = b"}"


class Cut(ValueError):
    """A value claims more bytes than there are."""


@attrs.frozen
class Span:
    """Where a value's payload is. The file's whole content is a span too, a list with no tag."""

    file: BinaryIO
    start: int
    end: int

    def load(self) -> Any:
        self.file.seek(self.start)
        data = memoryview(self.file.read(self.end - self.start + 1))
        return tnetstring.parse(data[-1], data[:-1])

    def children(self) -> Iterator["Span"]:
        position = self.start
        while position < self.end:
            self.file.seek(position)
            head = self.file.read(min(14, self.end - position))
            if not (length := _LENGTH(head)):
                raise Cut if head.isdigit() and len(head) < 13 else ValueError("a value has no length")
            start = position + length.end()
            position = start + int(length[1]) + 1
            if position > self.end:
                raise Cut
            yield Span(self.file, start, position - 1)

    def members(self) -> dict[str, "Span"]:
        if not self.is_dict:
            raise ValueError("a value is not a dictionary")
        parts = self.children()
        return {key.name(): value for key, value in zip(parts, parts, strict=True)}

    def name(self) -> str:
        if self.end - self.start > 100 or not isinstance(name := self.load(), str):
            raise ValueError("a key is not a name")
        return name

    @property
    def is_dict(self) -> bool:
        self.file.seek(self.end)
        return self.file.read(1) == _DICT

"""Text on its way in from a user's file, and on its way out to a terminal."""

import codecs
import io
import json
import os
import re
import sys
from typing import BinaryIO, cast

# Control characters, line separators, direction overrides and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_CONTROL_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


def decode_saved(data: bytes) -> str:
    """Read a text file as editors and shells save it. Raises `UnicodeDecodeError`."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read().lstrip("\ufeff")


def set_up_output(*streams: object) -> None:
    """Make standard streams write any text. On Windows a pipe or a file gets UTF-8, and not a code page."""
    encoding = "utf-8" if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING") else None
    for stream in streams:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="backslashreplace")  # a GBK terminal has no emoji


def as_utf8(file: BinaryIO) -> BinaryIO | None:
    """Return a UTF-8 view of a file that was saved as UTF-16, as PowerShell does. Return None for any other file."""
    is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    file.seek(0)
    return cast(BinaryIO, codecs.EncodedFile(file, "utf-8", "utf-16")) if is_utf16 else None


def without_bom(line: bytes) -> bytes:
    """Drop an editor's byte order mark from a line that stays bytes. `cat` leaves one wherever it joins two files."""
    return line.removeprefix(codecs.BOM_UTF8)


def printable(text: str) -> str:
    """Spell out whatever a terminal would act on or could not encode. Newlines and tabs stay."""
    return text if text.isprintable() else _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def without_colours(text: str) -> str:
    """Drop the escape sequences with which a program colours its output or moves the cursor."""
    return _CONTROL_SEQUENCE.sub("", text)


def one_line(text: str, width: int = 300) -> str:
    line = printable(" ".join(text[: width * 4].split()))
    return line if len(line) <= width else line[: width - 3] + "..."


def size_text(count: int) -> str:
    for unit, size in (("GB", 1024**3), ("MB", 1024**2), ("kB", 1024)):
        if count >= size:
            return f"{count / size:.1f} {unit}".replace(".0 ", " ")
    return f"{count} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

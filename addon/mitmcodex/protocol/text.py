"""Text on its way in from a user's file, and on its way out to a terminal."""

import io
import json
import re

# Control characters, line separators, direction overrides and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def decode_saved(data: bytes) -> str:
    """Read a text file as editors and shells save it. Raises `UnicodeDecodeError`."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read().lstrip("\ufeff")


def printable(text: str) -> str:
    """Spell out whatever a terminal would act on or could not encode. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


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

"""The line in which a cassette keeps how it is matched. This is a stored format, with a version of its own."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from mitmcodex.captures import sources
from mitmcodex.captures.metadata import Unreadable
from mitmcodex.captures.record import CaptureError
from mitmcodex.playback.matching import Matcher
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.text import one_line, printable, without_bom

VERSION = 1
NAME = "matching"
_IS_LINE = re.compile(rb'\s*\{.*"value"\s*:\s*"matching(?:\.\d+)?"').match


class _Stored(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    version: int
    ignore: list[str] = []
    outputs: Literal["status", "text"] = "status"
    strict: bool = False


def encoded(matcher: Matcher) -> bytes:
    outputs: Literal["status", "text"] = "text" if matcher.outputs == "text" else "status"
    return msgspec.json.encode(_Stored(VERSION, [each.pattern for each in matcher.ignored], outputs, matcher.strict))


def stored_in(path: Path) -> Matcher | None:
    """Read a capture's settings. A file that cannot be opened has none. Raises `CaptureError` for a bad line."""
    try:
        if not path.is_file() or sources.format_of(path) != "recording":
            return None
        with sources.opened(path) as file:
            return among(file, path.name)
    except (OSError, Unreadable):  # whoever reads its turns says so
        return None


def among(lines: Iterable[bytes], name: str) -> Matcher | None:
    """Read the settings in the last line that has any."""
    found = None
    for number, line in enumerate(lines, 1):
        if NAME.encode() in line and not line.startswith((b'{"item"', b'{"turn"')) and _IS_LINE(without_bom(line)):
            if not (fields := jsontext.peek(without_bom(line))):  # the reader of the turns names a line that is no JSON
                continue
            try:
                found = _decoded(fields.get("is"))
            except (ValueError, msgspec.ValidationError, re.error) as error:
                reason = f"its matching settings cannot be used: {one_line(str(error), 200)}"
                raise CaptureError(printable(f"{name}, line {number}: {reason}.")) from None
    return found


def combined(stored: Matcher | None, from_options: Matcher) -> Matcher:
    """Add the options to a cassette's own settings. `outputs=status` also lifts its strictness."""
    if stored is None:
        return from_options
    strict = from_options.strict or (stored.strict and from_options.outputs != "status")
    ignored = tuple(dict.fromkeys(stored.ignored + from_options.ignored))
    return Matcher(strict, ignored, from_options.outputs or stored.outputs)


def _decoded(value: object) -> Matcher:
    version = jsontext.as_object(value).get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(f"a newer mitmcodex wrote them (version {version}). Upgrade mitmcodex")
    stored = msgspec.convert(value, _Stored)
    return Matcher(stored.strict, tuple(map(re.compile, stored.ignore)), stored.outputs)

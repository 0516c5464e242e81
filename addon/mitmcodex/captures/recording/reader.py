"""Read a recording. Memory follows one turn of each recent thread, and a body is joined only on demand."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

import msgspec

from mitmcodex.captures.damage import Damage, is_cut_short
from mitmcodex.captures.metadata import Unreadable
from mitmcodex.captures.record import CapturedTurn, Detail
from mitmcodex.captures.recording import lines
from mitmcodex.captures.recording.lines import BadLine
from mitmcodex.captures.recording.section import Section
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.text import one_line, size_text, without_bom

_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_STARTS_AS_RECORDING = re.compile(rb'\s*\{[^\n]*?"(mitmcodex|item|turn)"\s*:').match
_GOES_ON_AS_RECORDING = re.compile(rb'"mitmcodex"\s*:\s*"recording"|\n\{"(item|value|turn)":"').search
_MISTAKES = (ValueError, msgspec.MsgspecError, RecursionError, OverflowError)


def is_recording(head: bytes) -> bool:
    """Whether a file starts as a recording. One without its header counts, so that the error can say so."""
    return bool(_STARTS_AS_RECORDING(head) or _GOES_ON_AS_RECORDING(head))


def read(
    file: BinaryIO,
    progress: Callable[[int, int], None],
    damage: Damage | None = None,
    *,
    detail: Detail = "wire",
    only: Callable[[int], bool] | None = None,
) -> Iterator[CapturedTurn]:
    """Yield the turns of a recording. A bad line is skipped, and noted in `damage`."""
    size, damage = file.seek(0, os.SEEK_END), damage or Damage()
    fresh = functools.partial(Section, file, damage, detail, only)
    section: Section | None = None
    is_newer = False
    for number, offset, data in _lines(file):
        try:
            if len(data) > lines.MAX_LINE:
                raise BadLine(f"it is longer than the limit of {size_text(lines.MAX_LINE)}")
            if not (text := without_bom(data)).strip():
                continue
            if text.lstrip().startswith(b"{") and _is_header(text):
                section, is_newer = fresh(), False
            elif text.strip() == b"{":
                raise BadLine("it opens an object that goes on below. Put each on one line, as `jq -c .` does")
            elif not is_newer:
                if section is None and not damage.first:
                    damage.note(f"line {number}", f"a recording starts with the line {lines.HEADER.decode().strip()}")
                section = section or fresh()
                if turn := section.take(text, number, offset + len(data) - len(text)):
                    progress(offset + len(data), size)
                    yield turn
        except Unreadable as error:
            damage.note(f"line {number}", str(error))
            is_newer = True
        except _MISTAKES as error:
            if len(data) <= lines.MAX_LINE and is_cut_short(data):
                damage.cut = f"line {number}"
            elif not (is_newer or damage.first.startswith(f"line {number}:")):
                damage.note(f"line {number}", _explained(error))
            if data.rstrip().endswith(lines.HEADER.rstrip()):  # as `cat` joins a recording to one that was cut
                section, is_newer = fresh(), False
            elif section:
                section.last_damaged = number


def _lines(file: BinaryIO) -> Iterator[tuple[int, int, bytes]]:
    """Yield each line with its number and its offset. Of one that is too long, only the start is yielded."""
    offset = 0
    for number in itertools.count(1):
        file.seek(offset)
        data = rest = file.readline(lines.MAX_LINE + 1)
        if not data:
            return
        while len(rest) > lines.MAX_LINE and not rest.endswith(b"\n"):
            rest = file.readline(lines.MAX_LINE + 1)
        start, offset = offset, file.tell()
        yield number, start, data


def _is_header(text: bytes) -> bool:
    """Whether a line is a header. Only its version is read, since a later one may change any other key."""
    if len(text) > 4096 or b'"mitmcodex"' not in text or "mitmcodex" not in _MEMBERS.decode(text):
        return False
    lines.check_version(jsontext.peek(text))
    return True


def _explained(error: Exception) -> str:
    if isinstance(error, BadLine):
        return str(error)
    if isinstance(error, UnicodeError):
        return "it is not UTF-8. Save the file as UTF-8"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if isinstance(error, msgspec.ValidationError | jsontext.Malformed | OverflowError):
        return f"a value is not what belongs there ({one_line(str(error), 200)})"
    return f"it is not one whole JSON object ({one_line(str(error), 200)})"

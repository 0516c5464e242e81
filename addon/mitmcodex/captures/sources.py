"""Read a capture, whatever its format and however it is packed.

A file is known by its first bytes, never by its name. Readers seek, so a pipe or a compressed file is first copied to
a temporary file.
"""

import codecs
import contextlib
import functools
import gzip
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import IO, BinaryIO, Literal, cast

from mitmcodex.captures.damage import Damage
from mitmcodex.captures.metadata import Unreadable
from mitmcodex.captures.record import CapturedTurn, CaptureError, Detail
from mitmcodex.captures.recording import reader
from mitmcodex.captures.rollouts import files as rollouts
from mitmcodex.captures.rollouts.bookmarks import BookmarkHolder
from mitmcodex.captures.selection import Selection
from mitmcodex.protocol.compression import zstd
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.text import as_utf8, printable, size_text, without_bom

type Format = Literal["flows", "recording", "rollout"]
type Progress = Callable[[int, int], None]
"""Gets the bytes that have been read, and the file's size."""
type Warn = Callable[[str], None]
type TurnSource = Callable[[BinaryIO, Progress, Damage], Iterator[CapturedTurn]]
"""Yields turns and sibling calls in the file's order. Raises `Unreadable` if it cannot read on."""

is_flow_file = re.compile(rb"\d{1,12}:\d{1,2}:[a-z_]+;").match
_HEAD = 4096
_BUFFER = 64 * 1024
_FIRST_LINES = 3
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_BAD_PACKING = (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError, UnicodeError)
_MOST_PACKED = 200
_ALWAYS_UNPACKED = 256 * MB
_SAVE_ONE = "Save one with `mitmcodex run --record FILE` or `mitmdump -w FILE`"
_OTHER_FORMATS = {
    re.compile(rb"\Z"): "it is empty. A turn is saved when it ends; check that Codex goes through the proxy",
    re.compile(rb"\x1f\x8b|\x28\xb5\x2f\xfd|PK\x03\x04"): "it is an archive, or compressed twice. Unpack it first",
    re.compile(rb"\s*[{\[]"): f"it is JSON or HAR, not a flow file or a recording. {_SAVE_ONE}",
    re.compile(b""): f"it is not a flow file or a recording. {_SAVE_ONE}",
}


class NoTurns(CaptureError):
    """The file is sound, and nothing has happened in it yet."""


class SystemFailed(CaptureError):
    """The fault is not in the file's bytes, so another try may go better."""


def read(
    path: Path,
    flows: TurnSource,
    progress: Progress = lambda done, size: None,
    *,
    detail: Detail = "wire",
    warn: Warn = lambda message: None,
    only: Callable[[int], bool] | None = None,
    holder: BookmarkHolder | None = None,
) -> Generator[CapturedTurn]:
    """Yield the turns of a capture. Raises `CaptureError` after what could be read, and for a file with no turn.

    `flows` reads flow files, and is passed in as it needs mitmproxy. What `detail` does not need may be left out.
    A folder stands for the rollouts in it. `warn` is told of an end that is cut short, which is no error, and of the
    damage so far if the caller stops early. `only` chooses a recording's turns by their offsets, and `holder` says
    where to start in a rollout.
    """
    if isinstance(path, Selection):
        yield from path.read(functools.partial(read, flows=flows, detail=detail, warn=warn), progress)
        return
    if path.is_dir():
        yield from _read_folder(path, flows, progress, warn)
        return
    sources: dict[Format, TurnSource] = {
        "flows": flows,
        "recording": functools.partial(reader.read, detail=detail, only=only),
        "rollout": functools.partial(rollouts.read, path=path, opened=opened, holder=holder),
    }
    turns, damage, reason, failure = 0, Damage(), "", CaptureError
    try:
        with opened(path) as file:
            for record in sources[found := _format(file)](file, progress, damage):
                turns += record.meta.kind == "turn"
                yield record
    except GeneratorExit:
        if damage.first:
            warn(printable(f"{path} is damaged in {damage.faults}."))
        raise
    except OSError as error:
        reason, failure = error.strerror or str(error), SystemFailed
    except Unreadable as error:
        reason = str(error)
    if reason := ", and ".join(filter(None, [damage.faults, reason])):
        raise failure(printable(f"Cannot read {path}: {reason}.{damage.salvage(turns)}"))
    cut = f"it is cut short, or still being written, in {damage.cut}" if damage.cut else ""
    if not turns:
        advice = "The model has not answered yet" if found == "rollout" else "Check that Codex goes through the proxy"
        raise NoTurns(printable(f"Cannot read {path}: {cut or f'it has no turn. {advice}'}."))
    if cut:
        warn(printable(f"{path}: {cut}. All before that was read."))


def _read_folder(folder: Path, flows: TurnSource, progress: Progress, warn: Warn) -> Iterator[CapturedTurn]:
    """Yield the turns of each rollout under a folder. One damaged file does not hide the others."""
    problems, has_turns = [], False
    for path in rollouts.under(folder):
        try:
            with contextlib.suppress(NoTurns):
                for record in read(path, flows, progress, warn=warn):
                    has_turns = True
                    yield record
        except CaptureError as error:
            problems.append(error)
    if problems:
        raise CaptureError("\n".join(map(str, problems)))
    if not has_turns:
        raise NoTurns(printable(f"Cannot read {folder}: it is a directory, and has no rollout of Codex's with a turn."))


def format_of(path: Path) -> Format | None:
    """Return the format of a capture, or None for any other file. A pipe is not read."""
    with contextlib.suppress(OSError, Unreadable, *_BAD_PACKING):
        if path.is_file():
            with path.open("rb") as file:
                return _format(_decoder(file) or file)
    return None


def head_of(path: Path, *, unpacks: bool) -> bytes:
    """The file's first bytes, or none if they cannot be unpacked. Raises `OSError`."""
    with path.open("rb") as file, contextlib.suppress(*_BAD_PACKING):
        return without_bom(((_decoder(file) if unpacks else None) or file).read(_HEAD))
    return b""


def first_lines(path: Path) -> bytes:
    """The file's first few lines, or none if they cannot be unpacked. Raises `OSError`."""
    with path.open("rb") as file, contextlib.suppress(*_BAD_PACKING):
        plain = _decoder(file) or file
        return b"".join([plain.readline(MB) for _ in range(_FIRST_LINES)])
    return b""


def _temporary_file(stack: contextlib.ExitStack) -> BinaryIO:
    file: IO[bytes] = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 - the stack closes it
    return cast(BinaryIO, file)  # on Windows it is a wrapper


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Open a capture as plain, seekable bytes. Of a damaged compressed file, the block gets what could be unpacked."""
    with contextlib.ExitStack() as stack:
        file: BinaryIO = stack.enter_context(path.open("rb", _BUFFER))
        if not file.seekable():
            copy = _temporary_file(stack)
            shutil.copyfileobj(file, copy)
            file = copy
        limit, damage = max(_ALWAYS_UNPACKED, _MOST_PACKED * file.seek(0, os.SEEK_END)), None
        if packed := _decoder(file):
            file = _temporary_file(stack)
            damage = _unpack(stack.enter_context(packed), file, limit)
        file.seek(0)
        try:
            yield file
        except Unreadable:
            if not damage:
                raise
        if damage:
            raise Unreadable(damage)


def _decoder(file: BinaryIO) -> BinaryIO | None:
    file.seek(0)
    magic = file.read(4)
    file.seek(0)
    if magic.startswith(_GZIP):
        return cast(BinaryIO, gzip.GzipFile(fileobj=file))
    if magic == _ZSTD:
        return cast(BinaryIO, zstd.ZstdFile(file))
    return as_utf8(file)


def _unpack(packed: BinaryIO, plain: BinaryIO, limit: int) -> str | None:
    """Copy `packed` into `plain`. Returns what is wrong with it, if only a part could be unpacked."""
    read_some = packed.read if isinstance(packed, codecs.StreamRecoder) else packed.read1  # type: ignore[attr-defined]
    try:
        while chunk := read_some(MB):
            if plain.write(chunk) and plain.tell() > limit:
                raise Unreadable(f"it unpacks to more than the limit of {size_text(limit)}. Unpack it first")
    except _BAD_PACKING:
        return "it is compressed or encoded, and cut short or damaged"
    return None


def _format(file: BinaryIO) -> Format:
    head = without_bom(file.read(_HEAD))
    if is_flow_file(head):
        return "flows"
    if rollouts.is_rollout(head):
        return "rollout"
    if reader.is_recording(head):
        return "recording"
    file.seek(0)
    for _ in range(_FIRST_LINES):  # the first may be damaged
        if rollouts.is_rollout(file.readline(MB)[:_HEAD]):
            return "rollout"
    raise Unreadable(next(reason for start, reason in _OTHER_FORMATS.items() if start.match(head)))

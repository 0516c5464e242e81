"""A recording that grows while the proxy runs.

A turn's lines go out in one write. If that fails they are taken back, and if the process dies in the middle, the next
writer takes back the half line. Either way a new header follows, after which no line leans on an earlier one.
"""

import contextlib
import io
import mmap
import os
from pathlib import Path
from typing import cast

from mitmcodex.captures import saving
from mitmcodex.captures.metadata import Unreadable
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.recording import lines
from mitmcodex.captures.recording.writer import RecordingWriter
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.text import without_bom


class RecordingFile:
    """A recording that is open for writing. It is emptied only at the first turn, so a failed start costs nothing."""

    def __init__(self, path: Path, *, append: bool) -> None:
        """Raises `OSError`, or `Unreadable` for a file that cannot be appended to."""
        self.path, self._must_empty = path, not append
        self._is_ours = not os.path.lexists(path)
        self._writer: RecordingWriter | None = None
        if path.exists() and not path.is_file():
            raise OSError("it is not a plain file")
        buffered = saving.streaming(path, saving.RECORDING, append=append, empties=False)
        self._file = cast(io.BufferedRandom, buffered).detach()
        try:
            if append:
                self._check_version()
        except BaseException:
            self._file.close()
            raise

    @property
    def status(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def write(self, turn: CapturedTurn) -> None:
        """Append a turn. Raises `OSError` or `TooLarge`, and then the file is as it was."""
        writer, self._writer = self._writer, None
        if writer is None:
            writer = RecordingWriter()
            self._begin()
        data, written = memoryview(writer.encode(turn)), 0
        try:
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError:
            with contextlib.suppress(OSError):
                self._file.truncate(self.status.st_size - written)
            raise
        self._writer = writer

    def close(self) -> None:
        is_unused = self._is_ours and not self.status.st_size
        self._file.close()
        if is_unused:
            with contextlib.suppress(OSError):
                self.path.unlink()

    def _check_version(self) -> None:
        self._file.seek(0)
        first = without_bom(self._file.read(4096)).lstrip().partition(b"\n")[0]
        if "mitmcodex" in (header := jsontext.peek(first)):
            try:
                lines.check_version(header)
            except lines.BadLine as error:
                raise Unreadable(str(error)) from None

    def _begin(self) -> None:
        if self._must_empty:
            self._file.truncate(0)
            self._must_empty = False
        if self.status.st_size:
            with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                start = content.rfind(b"\n") + 1
                unfinished = content[start:]
            if jsontext.peek(without_bom(unfinished)):  # an editor left off the last line break
                self._file.write(b"\n")
            elif unfinished:
                self._file.truncate(start)

"""The output of a proxy that `mitmcodex run` has started: its log file, and its last lines for an error message."""

import collections
import contextlib
import os
import re
import threading
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import BinaryIO

import click

from mitmcodex.accounts import store
from mitmcodex.captures import saving
from mitmcodex.protocol.text import printable

_KEPT_LOGS = 20
_SHOWN_LINES = 25
_ROUTINE = re.compile(r"client (dis)?connect$|Loading script|listening at|config\.toml:$|_base_url = ")


class RunLog:
    """Writes the proxy's log, and keeps its last lines in memory, so that a full disk does not hide a failure."""

    def __init__(self, chosen: Path | None) -> None:
        """`chosen` is the file that the user named. Without one, the log goes to the state folder if it can."""
        self.failure = ""
        """Why the file lacks lines, if it does."""
        self._path, self._is_chosen = chosen, chosen is not None
        self._file: BinaryIO | None = None
        self._is_paused = False
        self._tail: collections.deque[str] = collections.deque(maxlen=_SHOWN_LINES)
        try:
            self._path = chosen or _new_path()
            self._file = saving.streaming(self._path, saving.LOG)
            self._write(b"mitmcodex log\n")
        except OSError as error:
            self._note(error)
            if chosen:
                raise click.ClickException(f"{self.failure} Name another file with --log.") from None

    def follow(self, output: Iterable[bytes]) -> None:
        """Read the proxy's output on a thread, until it ends."""
        self._reader = threading.Thread(target=self._read, args=(output,), daemon=True)
        self._reader.start()

    def keep_no_text(self) -> None:
        """Write no more to a file that the user did not ask for, since any later line may quote a conversation."""
        if not self._is_chosen:
            self._is_paused = True
            self._write(b"codex_history is off, so the log of the turns is not kept. `run --log FILE` keeps it.\n")

    def close(self) -> None:
        self._reader.join(5)  # a program that a plugin started may still hold the pipe
        if self._file:
            with contextlib.suppress(OSError):  # `failure` has the reason already
                self._file.close()

    def last_words(self, shown_already: Collection[str]) -> str:
        """The end of the output, for an error message."""
        said = tuple(line for text in shown_already for line in text.splitlines() if line.strip())
        is_whole = self._file and not (self.failure or self._is_paused)
        lines = [printable(line) for line in self._tail if not line.endswith(said)]
        return "\n  ".join([f"Its log, {self._path}, ends:" if is_whole else "Its output ends:", *lines]) * bool(lines)

    def _read(self, output: Iterable[bytes]) -> None:
        for line in output:
            if not _ROUTINE.search(text := line.decode(errors="replace").rstrip()):
                self._tail.append(text)
            if not self._is_paused:
                self._write(line)

    def _write(self, line: bytes) -> None:
        try:
            if self._file and not self._file.closed:
                self._file.write(line)
                self._file.flush()
        except OSError as error:
            self._note(error)

    def _note(self, error: OSError) -> None:
        place = self._path or error.filename
        self.failure = printable(f"Cannot write the proxy's log at {place}: {error.strerror or error}.")


def _new_path() -> Path:
    folder = store.default_path().with_name("logs")
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(exist_ok=True)
    for old in sorted(folder.glob("run-*.log"))[: 1 - _KEPT_LOGS]:
        with contextlib.suppress(OSError):  # on Windows, another run may have it open
            old.unlink()
    return folder / f"run-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"

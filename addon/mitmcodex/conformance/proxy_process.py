"""Start the proxy under test, wait until it listens, and stop it with every process that it started."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Self

import psutil
from yarl import URL

from mitmcodex.protocol.text import printable, without_colours

_START_SECONDS = 60
_STOP_SECONDS = 5


class StartFailure(Exception):
    """The command gave no proxy to test. The message says why."""


class ProxyProcess:
    """A command that serves at `url`, for a `with` block. Its output is kept for error messages."""

    def __init__(self, command: Sequence[str], url: URL) -> None:
        self._command, self._address = command, (url.host or "", url.port or 80)
        self._where = f"{url.host_subcomponent}:{url.port}"
        self._family: set[psutil.Process] = set()

    def __enter__(self) -> Self:
        if self._is_listening():
            raise StartFailure(f"Something already listens at {self._where}. Stop it, or leave out the command.")
        with contextlib.ExitStack() as cleanup:
            self._output = cleanup.enter_context(tempfile.TemporaryFile("a+b"))
            try:
                self._process = subprocess.Popen(
                    self._command,
                    stdin=subprocess.DEVNULL,
                    stdout=self._output,
                    stderr=self._output,
                    start_new_session=True,
                )
            except OSError as error:
                raise StartFailure(f"Cannot run {self._command[0]}: {error.strerror}.") from None
            cleanup.callback(self._stop)
            self._family.add(psutil.Process(self._process.pid))
            self._wait_until_listening()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def has_ended(self) -> bool:
        """Whether the command has failed, or has left nothing running. A script may leave the proxy behind it."""
        status = self._process.poll()
        return status is not None and (status != 0 or not (self._signal_group(0) or self._living()))

    def describe(self) -> str:
        """Say how the command is doing, with the end of its output."""
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 2000))
        tail = printable(without_colours(self._output.read().decode(errors="replace")).replace("\r\n", "\n")).strip()
        state = f"exited with status {self._process.returncode}" if self.has_ended else "is running"
        return f"The proxy's command {state}. " + (f"Its output ends:\n{tail}" if tail else "It printed nothing.")

    def _wait_until_listening(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_listening():
            if self.has_ended:
                raise StartFailure(f"Nothing listens at {self._where}. {self.describe()}")
            if time.monotonic() > deadline:
                raise StartFailure(f"Nothing listens at {self._where} after {_START_SECONDS} s. {self.describe()}")
            self._living()
            time.sleep(0.1)
        self._living()

    def _is_listening(self) -> bool:
        with contextlib.suppress(OSError), socket.create_connection(self._address, timeout=2):
            return True
        return False

    def _living(self) -> list[psutil.Process]:
        """Return the command's processes. They are remembered, since one may leave the group and lose its parent."""
        living = []
        for process in list(self._family):
            with contextlib.suppress(psutil.Error):
                self._family.update(process.children(recursive=True))
        for process in self._family:
            with contextlib.suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    living.append(process)
        return living

    def _signal_group(self, number: int) -> bool:
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, number)
                return True
        return False

    def _stop(self) -> None:
        try:
            living = self._living()
            self._signal_group(signal.SIGTERM)
            for process in living:
                with contextlib.suppress(psutil.Error, OSError):
                    if sys.platform == "win32" or os.getpgid(process.pid) != self._process.pid:
                        process.terminate()
            deadline = time.monotonic() + _STOP_SECONDS
            while self._living() and time.monotonic() < deadline:
                time.sleep(0.05)
        finally:  # a second Ctrl-C only cuts the wait short
            for process in self._living():
                with contextlib.suppress(psutil.Error):
                    process.kill()
            if sys.platform != "win32":
                self._signal_group(signal.SIGKILL)
            self._process.wait()

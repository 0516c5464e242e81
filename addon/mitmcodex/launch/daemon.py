"""The server that Codex's terminal UI leaves running. It makes the requests, with its first environment."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import psutil

from mitmcodex.protocol.jsontext import peek

STOP = "Run `codex app-server daemon stop`"


def environment(codex_home: Path) -> Mapping[str, str] | None:
    """Return the variables of Codex's daemon, or None if none is running."""
    with contextlib.suppress(psutil.Error):
        if process := _process(codex_home, "daemon.pid"):
            return process.environ()
    return None


def kill(codex_home: Path) -> None:
    """Kill the daemon of a home that is about to be deleted. Codex's `daemon stop` leaves the updater running."""
    for name in ("daemon-updater.pid", "daemon.pid"):
        with contextlib.suppress(psutil.Error):
            if process := _process(codex_home, name):
                for member in (*process.children(recursive=True), process):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()


def _process(codex_home: Path, pid_file: str) -> psutil.Process | None:
    """Return the daemon that a pid file names. The file outlives a crash, so the id may be another program's."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, OverflowError):
        process = psutil.Process(int(peek((codex_home / "app-server-daemon" / pid_file).read_bytes())["pid"]))
        if "app-server" in process.cmdline():
            return process
    return None

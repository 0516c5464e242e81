"""How a command talks to the keeper: one request and one report, on loopback.

The port and a key are in a private file, so only this user can ask.
"""

import contextlib
import hmac
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import msgspec

from mitmcodex.channel import HOST
from mitmcodex.channel.events import Activity, Notice
from mitmcodex.service import files
from mitmcodex.service.notices import Told

type Request = Literal["status", "stop"]

TIMEOUT = 5.0
_LARGEST_REPORT = 2**24


class Report(msgspec.Struct, frozen=True):
    state: Literal["starting", "ready", "failed", "stopping"]
    pid: int | None = None
    """The proxy's."""
    failure: str = ""
    restarts: int = 0
    notices: list[Notice] = []
    """Those of the proxy's start."""
    told: list[Told] = []
    needs_token: bool = False
    activity: Activity | None = None
    """None unless the proxy itself has just answered."""


class Address(msgspec.Struct, frozen=True):
    pid: int
    port: int
    key: str


def address() -> Address | None:
    """Return where the keeper listens. One that was killed leaves its address behind."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(_path().read_bytes(), type=Address)
    return None


def ask(request: Request) -> Report | None:
    """Return the keeper's report, or None if no keeper answers."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        if keeper := address():
            with (
                socket.create_connection((HOST, keeper.port), TIMEOUT) as connection,
                connection.makefile("rb") as reply,
            ):
                connection.sendall(f"{keeper.key} {request}\n".encode())
                return msgspec.json.decode(reply.read(_LARGEST_REPORT), type=Report)
    return None


def forget() -> None:
    _path().unlink(missing_ok=True)


@contextlib.contextmanager
def answering(answer: Callable[[str], Report]) -> Iterator[None]:
    """Answer each request on a thread of its own, until the process ends."""
    server, key = socket.create_server((HOST, 0)), os.urandom(16).hex()

    def serve(connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as lines, contextlib.suppress(OSError):
            connection.settimeout(TIMEOUT)
            offered, _, request = lines.readline(100).strip().partition(b" ")
            if hmac.compare_digest(offered, key.encode()):
                connection.sendall(msgspec.json.encode(answer(request.decode(errors="replace"))))

    def accept() -> None:
        while True:
            try:
                threading.Thread(target=serve, args=(server.accept()[0],), daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads, for now
                time.sleep(1)

    threading.Thread(target=accept, daemon=True).start()
    files.write(_path(), msgspec.json.encode(Address(os.getpid(), server.getsockname()[1], key)))
    try:
        yield
    finally:
        forget()


def _path() -> Path:
    return files.folder() / "keeper.json"

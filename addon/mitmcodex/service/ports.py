"""Find the service's two ports."""

import contextlib
import itertools
import os
import socket
import time
import zlib

from mitmcodex.channel import HOST
from mitmcodex.service import ServiceError, files

_PORTS = range(20000, 30000, 2)
"""Below those that systems hand to outgoing connections."""
_RELEASE_SECONDS = 3


def are_free(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_server((HOST, port)), socket.create_server((HOST, port + 1)):
        return True
    return False


def come_free(port: int) -> bool:
    """Whether the ports are free now or in a moment. A proxy whose keeper was killed takes that long to end."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while not (is_free := are_free(port)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return is_free


def choose() -> int:
    """Return the first of two free ports. A state folder tends to get the same, so an open Codex finds it again."""
    start = zlib.crc32(os.fsencode(files.folder())) % len(_PORTS)
    for port in itertools.chain(_PORTS[start:], _PORTS[:start]):
        if are_free(port):
            return port
    raise ServiceError(f"Cannot listen on {HOST}, at any port from {_PORTS.start} to {_PORTS.stop}.")

"""The proxy's end of the channel. A process has one at most, and without one an event goes nowhere."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable
from functools import cache

import msgspec

from mitmcodex.channel import HOST, VARIABLE
from mitmcodex.channel.events import Activity, Event

_connection: socket.socket | None = None
_writing = threading.Lock()
_answer: Callable[[], object] | None = None


def connect(stop: Callable[[], object]) -> None:
    """Open the channel that the environment names, if any. `stop` is called from a thread when the starter asks."""
    global _connection
    if not (address := os.environ.pop(VARIABLE, "")):  # a program that a plugin starts must not inherit it
        return
    port, _, key = address.partition(":")
    with contextlib.suppress(OSError):  # the starter has gone already, which `_wait_for_stop` sees
        _connection = socket.create_connection((HOST, int(port)))
        _connection.sendall(f"{key}\n".encode())
    threading.Thread(target=_wait_for_stop, args=(stop,), daemon=True).start()


def on_question(answer: Callable[[], object]) -> None:
    """Have `answer` called, from a thread, whenever the starter asks for an `Activity`."""
    global _answer
    _answer = answer


def send(event: Event) -> None:
    if _connection:
        with _writing, contextlib.suppress(OSError):  # the starter has gone, and the proxy is stopping
            _connection.sendall(msgspec.json.encode(event) + b"\n")


@cache
def send_once(event: Event) -> None:
    """Send an event unless an equal one has been sent this way."""
    send(event)


def _wait_for_stop(stop: Callable[[], object]) -> None:
    with contextlib.suppress(RuntimeError):  # the event loop has closed by itself
        with contextlib.suppress(OSError):
            while _connection and _connection.recv(1024):
                if _answer:
                    _answer()
                else:  # an answer also tells the starter that it has every earlier event
                    send(Activity([]))
        stop()

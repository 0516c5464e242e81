"""The starter's end of the channel."""

import contextlib
import hmac
import socket
import subprocess
import threading
import time
import uuid
from collections.abc import Callable

import msgspec

from mitmcodex.channel import HOST, VARIABLE
from mitmcodex.channel.events import Activity, Draining, Event, Notice

_KEPT_NOTICES = 100

_GREETING_TIMEOUT = 5


class Receiver:
    """Collects the events of one proxy, on a thread of its own. `on_event` runs on that thread."""

    def __init__(self, on_event: Callable[[Event], None] = lambda event: None) -> None:
        self.events: list[Event] = []
        self._on_event, self._key = on_event, uuid.uuid4().hex
        self._server = socket.create_server((HOST, 0))
        self._connection: socket.socket | None = None
        self._is_closed = False
        self._arrived = threading.Event()
        self._activity: Activity | None = None
        self._answered = threading.Condition()
        self._thread = threading.Thread(target=self._receive, daemon=True)
        self._thread.start()

    @property
    def variables(self) -> dict[str, str]:
        """What to add to the proxy's environment."""
        return {VARIABLE: f"{self._server.getsockname()[1]}:{self._key}"}

    def wait_for[T](self, kind: type[T], proxy: subprocess.Popen[bytes], timeout: float) -> T | None:
        """Return the first event of this kind, or None if the proxy ends or the time runs out first."""
        deadline = time.monotonic() + timeout
        while proxy.poll() is None and time.monotonic() < deadline:
            self._arrived.clear()
            if found := [event for event in self.events if isinstance(event, kind)]:
                return found[0]
            self._arrived.wait(0.05)
        return None

    def ask(self, timeout: float) -> Activity | None:
        """Return what the proxy is doing, or None if it does not say in time. Any thread may call it."""
        with self._answered, contextlib.suppress(OSError):  # it has ended, or is being stopped
            if self._connection:
                self._connection.sendall(b"?")
                return self._activity if self._answered.wait(timeout) else None
        return None

    def stop(self, proxy: subprocess.Popen[bytes], patience: float) -> int:
        """Have the proxy finish its turns and files, read its last events, and return its exit status."""
        if self._connection:
            with contextlib.suppress(OSError):  # it has ended by itself
                self._connection.shutdown(socket.SHUT_WR)
        else:  # it has not loaded the addon, so it has nothing to finish
            proxy.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            proxy.wait(patience)
        status = wait_or_kill(proxy, sum(event.seconds for event in self.events if isinstance(event, Draining)))
        if not self._is_closed:
            self._is_closed = True
            with self._server, socket.create_connection(self._server.getsockname()):  # ends a waiting `accept`
                self._thread.join(_GREETING_TIMEOUT)
        return status

    def _receive(self) -> None:
        decoder = msgspec.json.Decoder(Event)
        while not (self._connection or self._is_closed):
            connection, _ = self._server.accept()
            with connection, connection.makefile("rb") as lines, contextlib.suppress(OSError, msgspec.DecodeError):
                connection.settimeout(_GREETING_TIMEOUT)
                if not self._is_closed and hmac.compare_digest(lines.readline(100), f"{self._key}\n".encode()):
                    connection.settimeout(None)
                    self._connection = connection
                    for line in lines:
                        with contextlib.suppress(msgspec.ValidationError):  # from a proxy that was upgraded since
                            self._take(decoder.decode(line))

    def _take(self, event: Event) -> None:
        if isinstance(event, Activity):
            with self._answered:
                self._activity = event
                self._answered.notify_all()
        else:
            self._on_event(event)
            notices = [each for each in self.events if isinstance(each, Notice)]
            if len(notices) >= _KEPT_NOTICES:  # the service listens for weeks
                self.events = [each for each in self.events if each is not notices[0]]
            self.events.append(event)
            self._arrived.set()


def wait_or_kill(process: subprocess.Popen[bytes], patience: float) -> int:
    """Return the exit status of a process, which is killed if it takes longer than `patience` seconds to end."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        return process.wait(timeout=patience)
    process.kill()
    return process.wait()

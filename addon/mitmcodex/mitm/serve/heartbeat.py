"""Keep a client waiting while the backend, a plugin or the user takes a long time."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

import attrs


@attrs.define
class Heartbeat:
    """Codex gives up after five minutes without an event. WebSocket pings do not count."""

    beat: Callable[[], Coroutine[Any, Any, object]]
    interval: float = 0.0
    _last_sound: float = attrs.field(factory=time.monotonic)
    _timer: asyncio.TimerHandle | None = None
    _beating: asyncio.Task[object] | None = None

    @property
    def silence(self) -> float:
        return time.monotonic() - self._last_sound

    def start(self, interval: float) -> None:
        self.interval = interval
        self.heard()
        self._tick()

    def heard(self) -> None:
        """The client has just been sent something."""
        self._last_sound = time.monotonic()

    def stop(self) -> None:
        for pending in (self._timer, self._beating):
            if pending:
                pending.cancel()
        self._timer = self._beating = None

    def _tick(self) -> None:
        wait = self.interval - self.silence
        if wait < 0.01:
            wait = self.interval
            if self._beating is None or self._beating.done():
                self._beating = asyncio.create_task(self.beat())
        self._timer = asyncio.get_running_loop().call_later(wait, self._tick)

"""Keep a client waiting while the backend, a plugin or the user takes a long time."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import attrs


@attrs.define
class Heartbeat:
    """Sends keepalive events, since Codex gives up after five minutes without one. Pings do not count."""

    beat: Callable[[], Awaitable[object]]
    _last_sound: float = attrs.field(factory=time.monotonic)
    _task: asyncio.Task[None] | None = None
    _interval: float = 0.0
    _is_paused: bool = False

    @property
    def silence(self) -> float:
        return time.monotonic() - self._last_sound

    def start(self, interval: float) -> None:
        self.heard()
        self._is_paused = False
        if not self._task or self._task.done() or interval != self._interval:
            self.stop()
            self._interval, self._task = interval, asyncio.create_task(self._run(interval))

    def pause(self) -> None:
        """Send nothing until the next `start`. If that comes soon, the same task serves it."""
        self._is_paused = True

    def heard(self) -> None:
        """Restart the wait, because the client has just been sent something."""
        self._last_sound = time.monotonic()

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
            self._task = None  # its traceback would make a cycle

    async def _run(self, interval: float) -> None:
        while True:
            await asyncio.sleep(interval - self.silence)
            if self._is_paused:
                return
            if self.silence >= interval:
                await self.beat()
                self.heard()

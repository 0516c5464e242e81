"""Let the running turns finish before the proxy stops, whoever asks it to."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import attrs
from mitmproxy import ctx

from mitmcodex.channel import sender
from mitmcodex.channel.events import Draining
from mitmcodex.mitm.ui.log import say
from mitmcodex.protocol.text import counted

_POLL = 0.05


@attrs.define(eq=False)
class InFlight:
    """Counts the requests that are being served. An `async with` block is one, until its client has the ending."""

    count: int = 0
    is_closed: bool = False

    async def __aenter__(self) -> None:
        if self.is_closed:
            # Nothing is sent or billed, and the client asks again once the proxy has hung up. A refusal would
            # use up Codex's retries within seconds.
            await asyncio.Future()
        self.count += 1

    async def __aexit__(self, *_: object) -> None:
        self.count -= 1


@attrs.define(eq=False)
class Drain:
    """Takes the place of mitmproxy's `shutdown`, which Ctrl-C, SIGTERM, the console and other addons call."""

    _in_flight: InFlight
    _held: Callable[[], int]
    """How many turns wait for the user, and so would never finish."""
    name: str = "codex-drain"
    _exit: Callable[[], None] | None = None
    _task: asyncio.Task[None] | None = None

    def load(self, loader: object) -> None:
        if self._exit is None:  # else the script is reloading
            self._exit = ctx.master.shutdown
            vars(ctx.master)["shutdown"] = self._shut_down
            sender.connect(stop=lambda: ctx.master.event_loop.call_soon_threadsafe(self._begin))

    def _shut_down(self) -> None:
        """Stop in order, or at once if that has been asked for before. Any thread may call it."""
        assert self._exit
        ctx.master.event_loop.call_soon_threadsafe(self._exit if self._in_flight.is_closed else self._begin)

    def _begin(self) -> None:
        if not self._in_flight.is_closed:
            self._in_flight.is_closed = True
            self._task = asyncio.create_task(self._exit_when_idle())

    async def _exit_when_idle(self) -> None:
        assert self._exit
        with contextlib.ExitStack() as stack:
            stack.callback(self._exit)
            if self._running() > 0 and (seconds := ctx.options.codex_drain) > 0:
                sender.send(Draining(seconds))
                say(f"Waiting up to {seconds} s for {counted(self._running(), 'running turn')}. Ctrl-C stops at once.")
                deadline = time.monotonic() + seconds
                while self._running() > 0 and time.monotonic() < deadline:  # noqa: ASYNC110 - no event tells of a hold
                    await asyncio.sleep(_POLL)

    def _running(self) -> int:
        return self._in_flight.count - self._held()

"""Run a plugin's code so that a turn can walk away from it, and whatever it raises is a `PluginError`.

A plain hook gets a thread, which is left behind if it hangs. A coroutine gets a task, which is cancelled, and dropped
if it swallows that.
"""

import asyncio
import concurrent.futures
import string
import threading
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any

import attrs

from mitmcodex.plugins.api import PluginError
from mitmcodex.protocol.text import one_line

MAX_STUCK_THREADS = 16
_WORD_CHARACTERS = string.ascii_letters + string.digits + string.punctuation
_GRACE = 1.0
"""Seconds that a cancelled coroutine has to tidy up."""

type _Outcome = tuple[object, BaseException | None]
"""A future cannot carry every exception: StopIteration for one, and SystemExit would stop the loop."""


@attrs.define
class Threads:
    """Runs each plain hook in a daemon thread. In an executor, a hook that hangs would block the exit."""

    _stuck: set[threading.Thread] = attrs.field(factory=set)

    async def run(self, method: Callable[..., object], arguments: tuple[object, ...]) -> object:
        self._stuck = set(filter(threading.Thread.is_alive, self._stuck))
        if len(self._stuck) >= MAX_STUCK_THREADS:
            raise PluginError(f"{MAX_STUCK_THREADS} earlier calls have still not returned")
        outcome: concurrent.futures.Future[_Outcome] = concurrent.futures.Future()

        def run() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result((method(*arguments), None))
                except BaseException as error:
                    outcome.set_result((None, error))

        thread = threading.Thread(target=run, name="plugin", daemon=True)
        thread.start()
        try:
            return _unwrapped(await asyncio.wrap_future(outcome))
        except asyncio.CancelledError:
            self._stuck.add(thread)
            raise


async def in_task(work: Awaitable[object]) -> object:
    loop, is_dropped = asyncio.get_running_loop(), asyncio.Event()

    async def run() -> _Outcome:
        try:
            return await _until(is_dropped, work), None
        except BaseException as error:
            return None, error

    def drop() -> None:
        is_dropped.set()
        task.cancel()

    task = asyncio.Task(run(), loop=loop, eager_start=True)
    try:
        if not task.done():
            await asyncio.wait([task])
    except asyncio.CancelledError:
        task.cancel()
        loop.call_later(_GRACE, drop)
        raise
    return _unwrapped(task.result())


@types.coroutine
def _until(is_dropped: asyncio.Event, work: Awaitable[object]) -> Generator[Any, None, object]:
    """Await `work`, but stop passing cancellations to it once it is dropped, so it cannot block the exit."""
    steps = work.__await__()
    cancellation: BaseException | None = None
    while True:
        try:
            waiting_for = steps.throw(cancellation) if cancellation else next(steps)
        except StopIteration as done:
            return done.value
        try:
            cancellation = yield waiting_for
        except BaseException as error:
            if is_dropped.is_set():
                raise
            cancellation = error


def _unwrapped(outcome: _Outcome) -> object:
    result, error = outcome
    if error:
        raise failure_of(error) from error
    return result


def failure_of(error: BaseException) -> PluginError:
    """Put whatever a plugin raised into words. Of a crash, an audit trail without text gets only the type."""
    return PluginError(describe(error), rule=error.rule if isinstance(error, PluginError) else type(error).__name__)


def shortened(text: str, width: int = 300) -> str:
    """Fit a text on one line without cutting a word, since a guard would not know half of a secret."""
    line = one_line(text, width)
    return line.rstrip(_WORD_CHARACTERS) + "..." if len(line) == width and line.endswith("...") else line


def describe(error: BaseException) -> str:
    """Describe an error by the start of its text only, since the rest may quote the conversation."""
    text = shortened(str(error), 300 if isinstance(error, PluginError) else 120)
    return text if isinstance(error, PluginError) else f"{type(error).__name__}: {text}".removesuffix(": ")

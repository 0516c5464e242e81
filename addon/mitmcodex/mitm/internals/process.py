"""All that mitmcodex changes for the whole process. docs/architecture.md says what each gains."""

import asyncio
import gc
import io
import logging
import signal
import sys
from collections.abc import Callable


def before_imports() -> None:
    # httpx imports its command line, and with it rich and pygments, unless that fails.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # so that a pipe gets each line of the log at once


def once_loaded() -> None:
    sys.setswitchinterval(0.001)  # how long a busy thread keeps the loop waiting, after each of its system calls
    gc.freeze()  # a full collection would walk all of mitmproxy's modules again


def on_hangup(shut_down: Callable[[], None]) -> None:
    """Shut down in order on the first SIGHUP. By default it kills at once, and would lose refreshed tokens."""

    def once(*_: object) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        shut_down()

    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # as it is not under nohup
        signal.signal(signal.SIGHUP, once)


def at_exit() -> None:
    """Silence the traceback that early releases of Python 3.12 print for each connection that is still open."""
    logging.getLogger("asyncio").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
    )

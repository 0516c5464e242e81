"""All that mitmcodex changes for the whole process. docs/architecture.md says what each gains."""

import asyncio
import contextlib
import gc
import io
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable

from mitmcodex.protocol.text import set_up_output

_CONSOLE_ENDINGS = (2, 5, 6)  # the console closes, the user logs off, Windows shuts down
_LAST_SECONDS_FOR_TURNS = 1.0
_console_handlers: list[object] = []
"""Keeps alive the callbacks that Windows holds."""


def before_imports() -> None:
    # httpx imports its command line, and with it rich and pygments, unless that fails.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    set_up_output(sys.stdout, sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # so that a pipe gets each line of the log at once


def once_loaded() -> None:
    sys.setswitchinterval(0.001)  # how long a busy thread keeps the loop waiting, after each of its system calls
    gc.freeze()  # a full collection would walk all of mitmproxy's modules again


def on_hangup(shut_down: Callable[[], None]) -> None:
    """Shut down in order when the terminal goes. By default that kills at once, and would lose files and tokens."""
    if sys.platform == "win32":
        import ctypes

        def on_console_event(event: int) -> bool:
            if event in _CONSOLE_ENDINGS:
                # Windows ends the process when this returns, or else after 5 s.
                shut_down()
                time.sleep(_LAST_SECONDS_FOR_TURNS)
                with contextlib.suppress(RuntimeError):  # the event loop has closed already
                    shut_down()  # asked twice, the proxy stops waiting for its turns, and saves
                threading.Event().wait()
            return False

        _console_handlers.append(handler := ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)(on_console_event))
        ctypes.windll.kernel32.SetConsoleCtrlHandler(handler, True)
    elif signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # as it is not under nohup

        def once(*_: object) -> None:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            shut_down()

        signal.signal(signal.SIGHUP, once)


def at_exit() -> None:
    """Silence the traceback that early releases of Python 3.12 print for each connection that is still open."""
    logging.getLogger("asyncio").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
    )

"""The process that a service manager starts: `python -m THIS_MODULE STATE_FOLDER`.

It starts the proxy, starts it again when it ends, writes its log and answers the commands. So the service behaves the
same under every manager, and under none.
"""

import contextlib
import logging
import math
import os
import queue
import signal
import sys
import time
from collections.abc import Callable
from logging.handlers import RotatingFileHandler

from filelock import Timeout
from msgspec.structs import replace

from mitmcodex.channel.events import Notice
from mitmcodex.service import ServiceError, config_lines, control, files, locks, notices, ports, settings
from mitmcodex.service.control import Report
from mitmcodex.service.proxy import PATIENCE, ServiceProxy
from mitmcodex.service.settings import Settings

LOG_BYTES = 2 * 2**20
_STEADY_SECONDS = 30
"""A proxy that has lived this long is started again at once. It is also the longest pause."""

log = logging.getLogger("mitmcodex.keeper")


class Keeper:
    def __init__(self) -> None:
        self._proxy: ServiceProxy | None = None
        self._failure = ""
        self._restarts = 0
        self._told = notices.load()
        self._is_stopping = False
        self._changes: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe in a signal handler

    def run(self) -> None:
        pause, wanted = 0.0, None
        while not self._is_stopping:
            started = time.monotonic()
            try:
                if (wanted := settings.load() or _if_still_used(wanted)) is None:
                    return
                files.make_folders()
                self._keep(wanted := on_free_ports(wanted))
            except (ServiceError, OSError) as error:
                self._failure = str(error)
                log.error(self._failure.partition("\n")[0])
            pause = 0 if time.monotonic() - started > _STEADY_SECONDS else min(pause * 2 or 0.25, _STEADY_SECONDS)
            self._wait(lambda: False, pause)
            self._restarts += 1

    def stop(self) -> None:
        self._is_stopping = True
        self._wake()

    def answer(self, request: str) -> Report:
        if request == "stop":
            self.stop()
        proxy = self._proxy
        if self._is_stopping:
            return Report("stopping")
        if not (proxy and proxy.ready):
            return Report("failed" if self._failure else "starting", failure=self._failure, restarts=self._restarts)
        return Report(
            "ready",
            pid=proxy.process.pid,
            restarts=self._restarts,
            notices=proxy.notices,
            told=self._told,
            needs_token=proxy.ready.needs_token,
            activity=proxy.channel.ask(control.TIMEOUT - 2),
        )

    def _keep(self, wanted: Settings) -> None:
        """Run one proxy until it ends or the keeper is stopped. Raises `ServiceError` if it does not start."""
        log.info(f"Starting the proxy on port {wanted.port}.")
        proxy = self._proxy = ServiceProxy(wanted, log.info, self._wake, self._tell)
        try:
            self._wait(lambda: proxy.ready is not None or proxy.process.returncode is not None, PATIENCE)
            if proxy.ready:
                self._failure = ""
                self._wait(lambda: proxy.process.returncode is not None)
        finally:
            self._proxy = None
            log.info(f"The proxy ended with status {proxy.stop()}.")
        if not (proxy.ready or self._is_stopping):
            raise ServiceError(f"The proxy did not start.{proxy.last_words()}")

    def _tell(self, notice: Notice) -> None:
        self._told = notices.add(self._told, notices.Told(notice, time.time(), is_parting=self._is_stopping))

    def _wake(self) -> None:
        self._changes.put(None)

    def _wait(self, is_done: Callable[[], bool], seconds: float = math.inf) -> None:
        """Wait in steps of a second, since a signal that another thread catches does not wake this one."""
        deadline = time.monotonic() + seconds
        while not (self._is_stopping or is_done()) and (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                self._changes.get(timeout=min(left, 1))


def _if_still_used(last: Settings | None) -> Settings | None:
    """Return the last settings while Codex points at them. Their file goes when the state folder is deleted."""
    return last if last and config_lines.ours(config_lines.read(last.config), last.port) else None


def on_free_ports(wanted: Settings) -> Settings:
    """Move the service if another program has its ports, as after a reboot. Codex would hand that one its login."""
    if wanted.option("listen_port") or ports.come_free(wanted.port):
        return wanted
    try:
        with locks.switching(0):
            moved, text = replace(wanted, port=ports.choose()), config_lines.read(wanted.config)
            if config_lines.ours(text, wanted.port):
                config_lines.write(wanted.config, config_lines.moved(text, wanted.port, moved.port))
            settings.save(moved)
    except Timeout:
        raise ServiceError(f"Another program has port {wanted.port} or the next.") from None
    log.warning(f"Another program has port {wanted.port} or the next, so the proxy and Codex move to {moved.port}.")
    return moved


def open_log() -> logging.Handler:
    """Send the keeper's log to a file of bounded size. One older file is kept beside it."""
    logging.raiseExceptions = False  # a full disk must not stop the proxy
    handler = RotatingFileHandler(files.log_path(), "a", LOG_BYTES, backupCount=1, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    return handler


def main(state_folder: str) -> None:
    os.environ["MITMCODEX_HOME"] = state_folder
    os.umask(0o077)
    files.make_folders()
    keeper = Keeper()
    for number in (signal.SIGTERM, signal.SIGINT):  # as a service manager stops it
        signal.signal(number, lambda *_: keeper.stop())
    with contextlib.suppress(Timeout), locks.keeping(2), control.answering(keeper.answer):  # else one is running
        open_log()
        keeper.run()


if __name__ == "__main__":
    main(sys.argv[1])

"""Stop the keeper and its proxy, also when they are frozen or their files have been deleted."""

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from mitmcodex.accounts.home import state_folder
from mitmcodex.service import ServiceError, control, locks
from mitmcodex.service.managers.base import KEEPER, STOP_SECONDS

type Tell = Callable[[str], None]
"""Gets a line of progress."""

_SILENCE = 10
"""A keeper that holds its lock and says nothing for so many seconds is killed."""
_POLL = 0.1


def stop(tell: Tell) -> None:
    """Have the keeper stop, and wait until it has. It gives the proxy a bounded time. Raises `ServiceError`."""
    started = heard = time.monotonic()
    has_told = False
    if not locks.is_keeper_alive():  # its lock may have been deleted
        _end(keepers(), psutil.Process.terminate, tell)
    while locks.is_keeper_alive():
        if control.ask("stop"):
            heard = time.monotonic()
        elif time.monotonic() - heard > _SILENCE:
            if not (frozen := keepers()):
                raise ServiceError(f"The service does not answer. End the process {KEEPER}, and try again.")
            _end(frozen, psutil.Process.kill, tell)
            heard = time.monotonic()
        if not has_told and time.monotonic() - started > 2:
            has_told = True
            tell("Waiting for the running turns to finish ...")
        time.sleep(_POLL)
    control.forget()


def keepers() -> list[psutil.Process]:
    """Find the keepers of this state folder by their command line, which needs none of its files."""
    found, folder = [], state_folder().resolve()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            if words[-3:-1] == ["-m", KEEPER] and Path(words[-1]).resolve() == folder:
                found.append(process)
    return found


def _end(found: Sequence[psutil.Process], signal: Callable[[psutil.Process], None], tell: Tell) -> None:
    """Signal each keeper, and wait for it and its proxy. A proxy whose keeper has gone finishes its turns and ends."""
    family = []
    for keeper in found:
        with contextlib.suppress(psutil.Error):
            children = keeper.children()
            signal(keeper)
            family += [keeper, *children]
    for process in family:
        with contextlib.suppress(psutil.Error):
            if process.status() == psutil.STATUS_STOPPED:
                process.resume()
    if family:
        tell("The service does not answer, so its processes are being ended ...")
    deadline = time.monotonic() + STOP_SECONDS
    while any(map(_runs, family)) and time.monotonic() < deadline:
        time.sleep(_POLL)
    for process in filter(_runs, family):
        with contextlib.suppress(psutil.Error):
            process.kill()


def _runs(process: psutil.Process) -> bool:
    """In a container, nobody may reap a process that has ended."""
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False

"""The two locks of the service. Each ends with the process that holds it."""

import contextlib

from filelock import BaseFileLock, FileLock, Timeout

from mitmcodex.service import files


def switching(timeout: float) -> BaseFileLock:
    """Return the lock of whoever changes the settings or Codex's config."""
    return FileLock(files.folder() / "switching.lock", timeout=timeout)


def keeping(timeout: float) -> BaseFileLock:
    """Return the lock that the keeper holds while it runs."""
    return FileLock(files.folder() / "keeper.lock", timeout=timeout)


def is_keeper_alive() -> bool:
    with contextlib.suppress(Timeout), keeping(0):
        return False
    return True

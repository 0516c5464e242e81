"""Where the service keeps its files, and how it writes them and Codex's config."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

from mitmcodex.accounts.home import state_folder


def folder() -> Path:
    return state_folder() / "service"


def log_path() -> Path:
    return state_folder() / "logs" / "service.log"


def make_folders() -> None:
    for path in (state_folder(), folder(), log_path().parent):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)


def write(path: Path, content: bytes) -> None:
    """Replace a file's content, and keep its links, owner and mode. A new file is private. Raises `OSError`."""
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    before = target.stat() if target.exists() else None
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
    if before and (before.st_nlink > 1 or not os.access(target.parent, os.W_OK)):
        _overwrite(target, content)
        return
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if before:
            shutil.copymode(target, draft)
        try:
            if before and sys.platform != "win32":
                os.chown(draft, before.st_uid, before.st_gid)
            draft.replace(target)
        except OSError:  # it is another user's, is mounted into a container, or is open on Windows
            _overwrite(target, content)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _overwrite(path: Path, content: bytes) -> None:
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()

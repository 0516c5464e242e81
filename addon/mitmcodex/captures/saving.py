"""Replace a file whole, or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """The file keeps its mode: `mode` is for a new one. Raises `OSError`."""
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        with path.open("wb") as file:
            yield file
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        exists = target.exists()
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600 if exists else mode)) as file:
            yield file
        if exists:
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)

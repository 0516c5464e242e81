"""How commands write files."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mitmcodex.cli.reading import Unreadable
from mitmcodex.protocol.text import printable


@contextlib.contextmanager
def saving(path: Path) -> Iterator[BinaryIO]:
    """The file gets its whole new content, or keeps its old one."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            with path.open("wb") as file:
                yield file
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
        try:
            with draft.open("wb") as file:
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Unreadable(printable(f"Cannot write {path}: {error.strerror or error}.")) from None

"""The files that the catalog is about, as they are on the disk now."""

import contextlib
import os
import stat
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from mitmcodex.captures import history, sources
from mitmcodex.captures.rollouts import files as rollouts
from mitmcodex.launch.home import codex_home
from mitmcodex.protocol.text import printable

type Stamp = tuple[int, ...]
"""Changes whenever its file does."""


class Listed(msgspec.Struct, frozen=True, gc=False):
    path: str
    name: str
    """What a command would call it: its id in the history, or else its path."""
    size: int = 0
    changed_at: float = float("inf")
    stamp: Stamp = ()
    argument: Path | None = None
    """What the user typed, if that names just this capture."""

    @property
    def source(self) -> Path:
        return self.argument or Path(self.path)

    @property
    def is_in_history(self) -> bool:
        return history.is_session(os.path.basename(self.path))  # noqa: PTH119 - a Path takes ten times as long

    @property
    def threadless_id(self) -> str:
        """Requests that name no thread are one conversation in each of the history's files. This is its id."""
        return f"no-thread-{zlib.crc32(self.name.encode()):08x}" if self.is_in_history else ""

    @classmethod
    def of(cls, path: str, name: str, argument: Path | None = None) -> "Listed":
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):  # noqa: PTH116
                stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
                return cls(path, printable(name), status.st_size, status.st_mtime, stamp, argument)
        return cls(path, printable(name), argument=argument)


def own_files() -> list[Listed]:
    """List the history and all of Codex's rollouts."""
    recordings = [Listed.of(str(each.path), each.id) for each in history.sessions(history.history_folder())]
    return recordings + list(_rollouts(*(codex_home() / tree for tree in rollouts.TREES)))


def named_files(arguments: Sequence[Path]) -> list[Listed]:
    """List the captures that the arguments name. An empty folder stands for itself, so that its reader says so."""
    ids = {str(session.path): session.id for session in history.sessions(history.history_folder())}
    found: dict[str, Listed] = {}
    for argument in arguments:
        inside = list(_captures_in(argument, ids)) if argument.is_dir() else []
        for each in inside or [Listed.of(str(argument.absolute()), ids.get(str(argument), str(argument)), argument)]:
            found.setdefault(each.path, each)
    return list(found.values())


def _captures_in(folder: Path, ids: dict[str, str]) -> Iterator[Listed]:
    yield from _rollouts(folder)
    for path in sorted(folder.iterdir()):
        if not rollouts.is_named_so(path.name) and sources.format_of(path):
            yield Listed.of(str(path.absolute()), ids.get(str(path), str(path)))


def _rollouts(*folders: Path) -> Iterator[Listed]:
    for folder in folders:
        typed, whole = str(folder), str(folder.absolute())
        for path in rollouts.named_under(folder):
            if (listed := Listed.of(whole + path.removeprefix(typed), path)).size:
                yield listed

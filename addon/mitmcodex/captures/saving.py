"""Open every file that a user names as an output.

`check` decides what may be written over. `replacing` then writes a file whole, and `streaming` one that grows.
"""

import contextlib
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import attrs

from mitmcodex.captures import history, sources
from mitmcodex.captures.locking import try_lock
from mitmcodex.captures.recording import lines
from mitmcodex.captures.rollouts import files as rollouts
from mitmcodex.captures.selection import Selection

PRIVATE = 0o600
EXPORT_MARK = b"<!-- Exported by mitmcodex -->\n"
_IN_USE = "another mitmcodex is writing to it"
_REPLACE_ATTEMPTS, _REPLACE_PAUSE = 10, 0.1


class Refused(OSError):
    """The file must stay as it is. The message says why, as the end of a sentence about the file."""


@attrs.frozen
class Kind:
    """What an output is, and how to know an earlier one by its first bytes."""

    name: str
    starts: Callable[[bytes], object]


def _kind(name: str, start: bytes) -> Kind:
    return Kind(name, re.compile(rb"\s*(%b)" % start, re.DOTALL).match)


_HEADED = _kind("a recording", rb'\{[^\n]*"mitmcodex"\s*:\s*"recording"')
RECORDING = Kind(_HEADED.name, lambda head: _HEADED.starts(head) or lines.HEADER.startswith(head))
FLOWS = Kind("a flow file", sources.is_flow_file)
REPORT = _kind("a report", rb"<!doctype html>.*<title>mitmcodex report</title>")
BASELINE = _kind("a baseline", rb'(<{7}[^\n]*\s*)?\{.*"mitmcodex_baseline"')
JUNIT = _kind("a JUnit file of `mitmcodex replay`", rb'<\?xml[^>]*>\s*<testsuites name="mitmcodex replay"')
EXPORT = _kind("an export of mitmcodex's", re.escape(EXPORT_MARK.strip()))
HAR = _kind("a HAR file of mitmproxy's", rb'\x78\xda|\{\s*"log":.{0,100}"name": "mitmproxy"')
LOG = _kind("a proxy's log", rb"\[\d\d:\d\d:\d\d\.\d{3}\] |mitmcodex log\b")


def check(path: Path, kind: Kind, others: Iterable[Path] = (), *, append: bool = False) -> None:
    """Raise `Refused` unless `path` is new, empty, a device, or an earlier output of this kind.

    `others` are the files that the same command reads or writes. No link to one of them is written either.
    """
    if _is_device(path):
        return
    if any(is_same(path, other) for other in others):
        raise Refused("the same command also reads or writes that file. Give another name")
    if not path.exists():
        return
    target, head = path.resolve(), sources.head_of(path, unpacks=not append)
    if history.is_session(target.name) or history.is_session(path.name):
        raise Refused("it is a part of the history. Give another name")
    if rollouts.is_rollout(head) or (target.match(rollouts.NAMES) and not head):
        raise Refused("it is one of Codex's rollouts. Give another name")
    is_blank = not head.strip() and path.stat().st_size == len(head)
    if not (is_blank or (head and kind.starts(head))):
        raise Refused(f"it is not {kind.name}, and stays as it is. Give another name, or delete it first")
    with path.open("rb") as file:
        if not try_lock(file.fileno()):
            raise Refused(_IN_USE)


@contextlib.contextmanager
def replacing(path: Path, kind: Kind, others: Iterable[Path] = (), *, private: bool) -> Iterator[BinaryIO]:
    """Give the file its whole new content, or leave it its old one. Raises `OSError`.

    A private file gets mode 0600. Any other keeps the mode that it had. If the file cannot be replaced, the new content
    stays beside it, and the error says where.
    """
    check(path, kind, others)
    if _is_device(path):
        with path.open("wb") as file:
            yield file
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
    try:
        exists = target.exists()
        mode = PRIVATE if private or exists else 0o666
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave neither the old content nor the new
        if exists and not private:
            shutil.copymode(target, draft)
        _move_into_place(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def streaming(
    path: Path, kind: Kind, others: Iterable[Path] = (), *, append: bool = False, empties: bool = True
) -> BinaryIO:
    """Open a private file that grows in place, and keep other writers out of it. Raises `OSError`.

    Without `empties`, the caller empties the file once it has something to write.
    """
    check(path, kind, others, append=append)
    if _is_device(path):
        return path.open("wb")
    if path.exists() and path.stat().st_nlink > 1:
        raise Refused("it is a hard link, so another file would change with it. Give another name")
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as on_error:
        file = on_error.enter_context(open(path, "a+b", opener=lambda name, flags: os.open(name, flags, PRIVATE)))
        is_shared = append and kind is FLOWS  # no flow leans on another, so several proxies may add to one file
        if not (is_shared or try_lock(file.fileno())):
            raise Refused(_IN_USE)
        if stat.S_IMODE(path.stat().st_mode) != PRIVATE:
            with contextlib.suppress(OSError):  # someone else's file, or a disk without modes
                path.chmod(PRIVATE)
        if empties and not append:
            file.truncate(0)
            file.seek(0)
        on_error.pop_all()
    return file


def is_same(one: Path, other: Path) -> bool:
    """Whether two paths lead to one file, which need not exist yet."""
    with contextlib.suppress(OSError):
        return os.path.realpath(one) == os.path.realpath(other) or one.samefile(other)
    return False


def is_private(path: Path) -> bool:
    """Whether only its owner may read the file."""
    return isinstance(path, Selection) or (path.is_file() and not path.stat().st_mode & 0o044)


def _move_into_place(draft: Path, target: Path) -> None:
    """Replace the target. Windows refuses while any program has it open, which a virus scanner does for a moment."""
    for _ in range(_REPLACE_ATTEMPTS):
        try:
            draft.replace(target)
            return
        except PermissionError:
            time.sleep(_REPLACE_PAUSE)
    kept = draft.rename(target.with_stem(f"{target.stem}.new-{os.urandom(2).hex()}"))
    raise Refused(f"another program has it open, or it is protected. The new content is in {kept}")


def _is_device(path: Path) -> bool:
    """A terminal, a pipe or the like holds nothing to lose. Opening a folder fails by itself."""
    try:
        return not stat.S_ISREG(path.stat().st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False

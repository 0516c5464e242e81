"""The catalog on the disk: typed values in SQLite, each under the files that it was made from.

Any failure reads as a value that is not there, and what cannot be written stays in memory.
"""

import contextlib
import functools
import os
import sqlite3
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from mitmcodex.captures.saving import PRIVATE
from mitmcodex.protocol.compression import zstd

_SET_UP = """
PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, checksum INTEGER, value BLOB);
"""
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_SECONDS_BETWEEN_SAVES = 0.5
_SECONDS_TO_WAIT = 2.0
"""For another program's lock, and only once."""
_SMALLEST_PACKED = 8192
_PACKED = b"\x28\xb5\x2f\xfd"
_decoder: Callable[[Any], Any] = functools.cache(msgspec.json.Decoder)


def key_of(name: str, paths: Sequence[str]) -> bytes:
    return "\0".join([name.replace("\0", ""), *paths]).encode(errors="surrogatepass")


def fingerprint(*folders: Path) -> int:
    """Return a number that changes when any of the modules in these folders does."""
    entries = (entry for folder in folders for entry in os.scandir(folder) if entry.name.endswith(".py"))
    return zlib.crc32(repr(sorted((each.name, each.stat().st_size, each.stat().st_mtime) for each in entries)).encode())


class Store:
    def __init__(self, path: Path | None, *, saves: bool = True) -> None:
        """Without a path, all stays in memory. Without `saves`, the file is only read, and never waited for."""
        self._path, self._wait = path, _SECONDS_TO_WAIT if saves else 0.0
        self._unsaved: dict[bytes, tuple[int, bytes] | None] = {}
        """None marks a value to delete."""
        self._packer = zstd.ZstdCompressor(1)
        self._saved_at = time.monotonic()
        self._can_save = self._may_replace = saves
        self._database: sqlite3.Connection | None = None
        self._keys: dict[str, list[bytes]] | None = None
        self._open()

    @property
    def is_on_disk(self) -> bool:
        return self._path is not None

    def get[T](self, key: bytes, proof: object, kind: type[T]) -> T | None:
        """Return a value if it was put with an equal `proof`, which names all else that it depends on."""
        found = self._unsaved.get(key)
        if self._database and key not in self._unsaved:
            try:
                found = self._database.execute("SELECT checksum, value FROM entries WHERE key = ?", [key]).fetchone()
            except sqlite3.Error as error:
                self._failed(error)
        if not (found and isinstance(data := found[1], bytes) and found[0] == _checksum(key, proof, data)):
            return None
        try:
            value: T = _decoder(kind).decode(zstd.decompress(data) if data.startswith(_PACKED) else data)
        except msgspec.DecodeError:  # a capture may have a number that JSON lacks
            return None
        return value

    def put(self, key: bytes, proof: object, value: object) -> None:
        try:
            data = msgspec.json.encode(value)
        except UnicodeEncodeError:  # a lone surrogate
            return
        data = self._packer.compress(data, zstd.ZstdCompressor.FLUSH_FRAME) if len(data) >= _SMALLEST_PACKED else data
        self._unsaved[key] = _checksum(key, proof, data), data

    def paths(self) -> list[str]:
        """Return the files that the saved values came from."""
        return list(self._by_path())

    def forget(self, path: str) -> None:
        """Delete all that was saved from a file before this store was opened."""
        for key in self._by_path().pop(path, ()):
            self._unsaved[key] = None

    def save_now_and_then(self) -> None:
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._save()

    def close(self) -> None:
        self._save()
        self._shut()

    def _by_path(self) -> dict[str, list[bytes]]:
        if self._keys is None:
            self._keys = defaultdict(list)
            with self._guarded():
                for (key,) in self._database.execute("SELECT key FROM entries") if self._database else ():
                    for path in _paths_in(key):
                        self._keys[path].append(key)
        return self._keys

    def _save(self) -> None:
        if self._database and self._can_save and self._unsaved:
            gone = [(key,) for key, found in self._unsaved.items() if found is None]
            new = [(key, *found) for key, found in self._unsaved.items() if found]
            with self._guarded():
                with self._database as database:
                    database.executemany("DELETE FROM entries WHERE key = ?", gone)
                    database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", new)
                self._unsaved.clear()
        self._saved_at = time.monotonic()

    def _open(self) -> None:
        if self._path:
            with self._guarded():
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    self._path.touch(PRIVATE, exist_ok=False)
                if self._path.stat().st_mode & 0o077:
                    self._path.chmod(PRIVATE)
                self._database = sqlite3.connect(self._path, timeout=self._wait)
                self._database.executescript(_SET_UP)

    def _shut(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, UnicodeError) as error:
            self._failed(error)

    def _failed(self, error: Exception) -> None:
        """Start afresh after damage, once. After any other failure, such as a lock or a full disk, only read."""
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        if isinstance(error, OSError) or code not in _DAMAGED:
            self._can_save = False
            if self._database:
                self._database.execute("PRAGMA busy_timeout = 0")
            return
        self._shut()
        if self._may_replace:
            self._may_replace = False
            with contextlib.suppress(OSError):
                for suffix in ("-wal", "-shm", ""):
                    Path(f"{self._path}{suffix}").unlink(missing_ok=True)
                self._open()


def _paths_in(key: Any) -> list[str]:
    if not isinstance(key, bytes):
        raise sqlite3.DatabaseError("a key is damaged")
    return key.decode(errors="surrogatepass").split("\0")[1:]


def _checksum(key: bytes, proof: object, data: bytes) -> int:
    """The proof has 32 bits of its own, so that a stale value and a damaged one are each caught."""
    return (zlib.crc32(key + ascii(proof).encode()) << 32 | zlib.crc32(data)) - 2**63

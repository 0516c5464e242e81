"""The most that the history may take on disk. It is stored in the history's folder, and so holds for every proxy."""

from pathlib import Path
from typing import Annotated

import msgspec

from mitmcodex.captures import saving
from mitmcodex.captures.history import sessions
from mitmcodex.captures.metadata import Unreadable
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.text import decode_saved

VERSION = 1
DEFAULT = 1024 * MB
_NAME = "cap.json"
_KIND = saving.Kind("the history's cap", lambda head: True)


class _Stored(msgspec.Struct):
    version: Annotated[int, msgspec.Meta(ge=VERSION, le=VERSION)]
    bytes: Annotated[int, msgspec.Meta(gt=0)]


def stored(folder: Path) -> int | None:
    """Return the stored cap, or None if there is none yet. Raises `Unreadable`."""
    try:
        return msgspec.json.decode(decode_saved((folder / _NAME).read_bytes()), type=_Stored).bytes
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, msgspec.DecodeError):
        raise Unreadable(f"its {_NAME} is damaged, or from a newer mitmcodex. Set codex_history to a size") from None


def first(folder: Path) -> int:
    """Choose the cap for a history that has none stored. It covers all that is there, so that nothing is deleted."""
    return DEFAULT + sum(session.size for session in sessions(folder))


def store(folder: Path, cap: int) -> None:
    """Raises `OSError`."""
    with saving.replacing(folder / _NAME, _KIND, private=True) as file:
        file.write(msgspec.json.encode(_Stored(VERSION, cap)) + b"\n")

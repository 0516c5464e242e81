"""The folder of recordings that `run` and `serve` keep by themselves. Each proxy writes its own."""

import contextlib
import re
from pathlib import Path

import attrs

from mitmcodex.captures.record import CaptureError
from mitmcodex.protocol.text import printable

WANTED = "MITMCODEX_KEEPS_HISTORY"
"""`run` and `serve` set this variable for their proxy. A bare mitmdump writes nothing unasked."""
KEEPS, CANNOT_WRITE = "mitmcodex keeps every conversation in ", "mitmcodex cannot write "
"""How the notices about the history start."""
CASSETTE = "mitmcodex cassette: "
"""How the line starts that says what a record mode has saved."""
RECORDS_AGAIN = "MITMCODEX_RECORD_COMMAND"
"""`run` and pytest tell their proxy the command that a miss should print, with `{mode}` in it."""
LAST = "last"

_NAME = re.compile(r"\d{8}-\d{6}-([0-9a-f]{8})\.jsonl").fullmatch
_ID = re.compile(r"[0-9a-f]{4,8}").fullmatch
_RESENT = b'"resent":true'
_HOW_TO = "`mitmcodex run` and `mitmcodex serve` keep one, unless codex_history is off"


@attrs.frozen
class Session:
    path: Path
    id: str
    size: int
    changed_at: float


def history_folder() -> Path:
    from mitmcodex.accounts.store import default_path  # slow to import, and most commands get a path

    return default_path().with_name("history")


def is_session(path: Path) -> bool:
    """Whether the file is named as a recording of the history is, in whichever folder."""
    return bool(_NAME(path.name))


def sessions(folder: Path) -> list[Session]:
    """List the history's recordings, the newest last. Files that we did not name are not ours to list or delete."""
    found = []
    for path in folder.glob("*.jsonl"):
        with contextlib.suppress(OSError):  # another proxy has just deleted it
            if (name := _NAME(path.name)) and (status := path.stat()).st_size:
                found.append(Session(path, name[1], status.st_size, status.st_mtime))
    return sorted(found, key=lambda session: (session.changed_at, session.path))


def find(name: str) -> Path | None:
    """Find the recording that `last` or the start of an id stands for. None for a path, or if a file has that name."""
    if not (name == LAST or _ID(name)) or Path(name).is_file():
        return None
    folder = history_folder()
    found = [session for session in sessions(folder) if name == LAST or session.id.startswith(name)]
    if not found and name == LAST:
        raise CaptureError(printable(f"There is no recording in {folder}. {_HOW_TO}."))
    if not found:
        raise CaptureError(
            f"Cannot read {name}: no file, and nothing in the history, has that name. See `mitmcodex sessions`."
        )
    if found[1:] and name != LAST:
        raise CaptureError(f"Several ids start with {name}: {', '.join(each.id for each in found)}. Give more.")
    return next((session for session in reversed(found) if not _has_only_resends(session.path)), found[-1]).path


def _has_only_resends(path: Path) -> bool:
    """Whether `resend` wrote the recording. `last` must still name the one that was asked about."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        turns = (line for line in file if line.startswith(b'{"turn"'))
        return _RESENT in next(turns, b"") and all(_RESENT in line for line in turns)
    return False


def located(name: str | Path) -> Path:
    """Return the capture that a path, `last` or an id in the history names. Raises `CaptureError`."""
    return find(str(name)) or Path(name).expanduser()

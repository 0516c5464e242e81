"""The folder of recordings that `run` and `serve` keep by themselves. Each proxy writes its own."""

import contextlib
import os
import re
from pathlib import Path

import attrs

from mitmcodex.accounts.home import state_folder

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
_MAY_BE_ID = re.compile(r"[\w:@+-]{1,300}").fullmatch
HOW_TO = "`mitmcodex run` and `mitmcodex serve` keep one, unless codex_history is off"


@attrs.frozen
class Session:
    path: Path
    id: str
    size: int
    changed_at: float


def history_folder() -> Path:
    return state_folder() / "history"


def is_session(name: str) -> bool:
    """Whether the file is named as a recording of the history is, in whichever folder."""
    return bool(_NAME(name))


def sessions(folder: Path) -> list[Session]:
    """List the history's recordings, the newest last. Files that we did not name are not ours to list or delete."""
    found = []
    for path in folder.glob("*.jsonl"):
        with contextlib.suppress(OSError):  # another proxy has just deleted it
            if (name := _NAME(path.name)) and (status := path.stat()).st_size:
                found.append(Session(path, name[1], status.st_size, status.st_mtime))
    return sorted(found, key=lambda session: (session.changed_at, session.path))


def may_be_id(name: str) -> bool:
    """Whether an argument may be `last` or an id. A file or a folder of that name comes first."""
    return bool(_MAY_BE_ID(name)) and not (os.path.isfile(name) if name == LAST else os.path.exists(name))  # noqa: PTH110, PTH113

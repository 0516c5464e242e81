"""The files that the proxy's options name."""

from pathlib import Path

from mitmcodex.accounts.store import default_path
from mitmcodex.captures import history


def history_folder() -> Path:
    return history.folder_in(default_path().parent)


def located(given: str | Path) -> Path:
    """A path, `last`, or a session's id. Raises `CaptureError`."""
    return history.find(str(given), history_folder) or Path(given).expanduser()

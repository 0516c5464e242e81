"""The files that the proxy's options name."""

from pathlib import Path

from mitmcodex.accounts.store import default_path
from mitmcodex.captures import history


def history_folder() -> Path:
    return default_path().with_name("history")


def located(name: str | Path) -> Path:
    """Return the capture that a path, `last` or an id in the history names. Raises `CaptureError`."""
    return history.find(str(name), history_folder) or Path(name).expanduser()

"""The files that the proxy's options name."""

import contextlib
from pathlib import Path

from mitmproxy import ctx

from mitmcodex.accounts.store import default_path
from mitmcodex.captures import history
from mitmcodex.captures.record import CaptureError


def history_folder() -> Path:
    return history.folder_in(default_path().parent)


def files_in_use() -> dict[str, Path]:
    """The captures that the proxy reads or writes, by the option that names each."""
    options = ctx.options
    names = {
        "codex_record": (options.codex_record or "").removeprefix("+"),
        "codex_replay": options.codex_replay,
        "-r": options.rfile,
        "-w": (options.save_stream_file or getattr(options, "tether_write", "")).removeprefix("+"),
        **{f"-C {name}": name for name in options.client_replay},
        **{f"-S {name}": name for name in options.server_replay},
    }
    files = {}
    for option, name in names.items():
        with contextlib.suppress(RuntimeError, CaptureError):  # no such user or session
            if name:
                files[option] = Path(name).expanduser() if option in ("codex_record", "-w") else located(name)
    return files


def located(given: str | Path) -> Path:
    """A path, `last`, or a session's id. Raises `CaptureError`."""
    return history.find(str(given), history_folder) or Path(given).expanduser()

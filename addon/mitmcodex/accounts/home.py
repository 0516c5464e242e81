"""Where mitmcodex keeps its state: the account store, the history and the logs."""

import os
from pathlib import Path

import platformdirs


def default_state_folder() -> Path:
    return Path(platformdirs.user_data_dir("mitmcodex", appauthor=False))


def state_folder() -> Path:
    return Path(os.environ.get("MITMCODEX_HOME") or default_state_folder()).expanduser().absolute()

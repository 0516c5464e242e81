"""mitmdump as `run` and `doctor --live` start it, with the user's config.yaml kept from doing harm.

mitmproxy lets that file replace `--set`, and empties its `save_stream_file` on reading it, before any flag or script.
"""

import io
import sys
from collections.abc import Buffer, Callable
from typing import Any

from mitmproxy import optmanager
from mitmproxy.tools.main import mitmdump

_parse: Callable[[str], dict[str, Any]] = optmanager.parse


def _parse_config(text: str) -> dict[str, Any]:
    config = _parse(text)
    if capture := config.pop("save_stream_file", None):
        config["tether_write"] = capture  # the tether opens it once the proxy has started
    # With `rfile`, mitmdump would exit once it has read the file.
    unwanted = {"rfile", *(word.split("=")[1] for word in sys.argv if word.startswith("--set="))}
    return {name: value for name, value in config.items() if name not in unwanted}


class _Output(io.FileIO):
    """The pipe to `run`. mitmproxy would exit at once, with its files unfinished, when a killed `run` stops reading."""

    def write(self, data: Buffer, /) -> int:
        try:
            return super().write(data)
        except OSError:
            return memoryview(data).nbytes


if __name__ == "__main__":
    pipe = io.BufferedWriter(_Output(sys.stdout.fileno(), "w", closefd=False))
    sys.stdout = sys.stderr = io.TextIOWrapper(pipe, "utf-8", "backslashreplace", line_buffering=True)
    optmanager.parse, sys.argv[0] = _parse_config, "mitmdump"
    sys.exit(mitmdump())

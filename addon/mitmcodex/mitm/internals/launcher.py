"""Start mitmproxy for `serve`, `run` and `doctor --live`: `python -m THIS_MODULE TOOL ARGUMENTS`.

It does what a script loads too late for: `--set` wins over config.yaml, the listener is on loopback from the start, and
the file of `-w` is left alone until the proxy has started.
"""

import io
import sys
from collections.abc import Buffer
from pathlib import Path

from mitmproxy import optmanager
from mitmproxy.tools import main

from mitmcodex.channel import HOST
from mitmcodex.launch import set_options
from mitmcodex.launch.tools import PATH, TETHER
from mitmcodex.mitm.internals import config, saved_flows


def _load_config(opts: optmanager.OptManager, *paths: Path | str) -> None:
    config.load(opts, set_options.on_command_line())
    opts.update(listen_host=opts.listen_host or HOST)


class _Output(io.FileIO):
    """The pipe to `run`. mitmproxy would exit at once, with its files unfinished, when a killed `run` stops reading."""

    def write(self, data: Buffer, /) -> int:
        try:
            return super().write(data)
        except OSError:
            return memoryview(data).nbytes


if __name__ == "__main__":
    del sys.argv[0]
    after_addon = sys.argv.index(str(PATH)) + 1
    sys.argv[after_addon:after_addon] = set_options.take_over()
    if str(TETHER) in sys.argv:
        pipe = io.BufferedWriter(_Output(sys.stdout.fileno(), "w", closefd=False))
        sys.stdout = sys.stderr = io.TextIOWrapper(pipe, "utf-8", "backslashreplace", line_buffering=True)
    optmanager.load_paths = _load_config
    saved_flows.postpone()
    sys.exit(getattr(main, sys.argv[0])())

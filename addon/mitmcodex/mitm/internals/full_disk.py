"""What happens when `-w` cannot write.

mitmproxy exits rather than let traffic pass unrecorded, and Codex would then wait for ever for its proxy.
So the turn fails with the reason instead, and the next one works if there is room again.
"""

import contextlib
import os
import sys
from pathlib import Path

from mitmproxy import ctx, flow
from mitmproxy.addons.save import Save

from mitmcodex.mitm.flows import kind_of
from mitmcodex.mitm.internals.builtin import is_exiting

_MESSAGE = "the capture (-w) cannot be written, and lacks this turn. Free some disk space, or restart without -w."


class FullDisk:
    name = "codex-full-disk"

    def running(self) -> None:
        save = ctx.master.addons.get("save")
        save.save_flow = lambda saved: _save_flow(save, saved)

    def done(self) -> None:
        """mitmproxy saves the open flows on its way out, and would meet the same error with a traceback."""
        if is_exiting():
            save = ctx.master.addons.get("save")
            for open_flow in list(save.active_flows):
                _save_flow(save, open_flow)


def _save_flow(save: Save, saved: flow.Flow) -> None:
    stream, path = save.stream, save.current_path
    whole = stream.fo.tell() if stream and stream.fo.seekable() else None
    try:
        Save.save_flow(save, saved)
    except SystemExit:
        if not (stream and path and stream is save.stream and whole is not None):  # a pipe, or a new file
            raise
        print(file=sys.stderr)  # ends the line in which mitmproxy names the cause
        with contextlib.suppress(OSError):
            stream.fo.close()
        stream.fo = Path(path).open("ab")  # noqa: SIM115 - mitmproxy closes it
        with contextlib.suppress(OSError):
            stream.fo.truncate(whole)  # half a flow would hide all that follow it
        stream.fo.seek(0, os.SEEK_END)
        save.active_flows.discard(saved)
        if kind_of(saved) == "turn":
            saved.error = saved.error or flow.Error(_MESSAGE)

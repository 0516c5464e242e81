"""What happens when `-w` cannot write, or could not finish.

mitmproxy exits rather than let traffic pass unrecorded, and Codex would then wait for ever for its proxy.
So the turn fails with the reason instead, and the next one works if there is room again.
Half a flow would hide all that follow it, so one that a killed proxy left is moved aside before any is added.
"""

import contextlib
import logging
import os
import shutil
import sys
from pathlib import Path

from mitmproxy import ctx, flow
from mitmproxy.addons.save import Save

from mitmcodex.mitm.flows import flow_kind
from mitmcodex.mitm.internals.builtin import is_exiting
from mitmcodex.mitm.internals.flow_format import whole_length
from mitmcodex.protocol.text import printable

logger = logging.getLogger(__name__)

_MESSAGE = "the capture (-w) cannot be written, and lacks this turn. Free some disk space, or restart without -w."


class FullDisk:
    name = "codex-full-disk"
    _mended: object = None

    def running(self) -> None:
        save = ctx.master.addons.get("save")
        save.save_flow = lambda saved: self._save(save, saved)
        self._mend(save)

    def _save(self, save: Save, saved: flow.Flow) -> None:
        self._mend(save)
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
                stream.fo.truncate(whole)
            stream.fo.seek(0, os.SEEK_END)
            save.active_flows.discard(saved)
            if flow_kind(saved) == "turn":
                saved.error = saved.error or flow.Error(_MESSAGE)

    def _mend(self, save: Save) -> None:
        if save.stream is not self._mended:
            self._mended = save.stream
            if save.stream and save.current_path and Path(save.current_path).is_file():
                with contextlib.suppress(OSError):  # then writing to it fails too, and says why
                    _move_cut_flow(Path(save.current_path))
                    save.stream.fo.seek(0, os.SEEK_END)

    def done(self) -> None:
        """Save the open flows at exit, before mitmproxy tries it and meets a full disk with a traceback."""
        if is_exiting():
            save = ctx.master.addons.get("save")
            for open_flow in list(save.active_flows):
                self._save(save, open_flow)


def _move_cut_flow(path: Path) -> None:
    """Move a half-written last flow to FILE.cut. It may hold all that there is of a turn."""
    with path.open("r+b") as file:
        if (whole := whole_length(file)) < file.seek(0, os.SEEK_END):
            aside = Path(f"{path}.cut")
            with open(aside, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as rest:
                file.seek(whole)
                shutil.copyfileobj(file, rest)
            file.truncate(whole)
            logger.warning(printable(f"mitmcodex: {path} ended in a flow that was cut short. That is now in {aside}."))

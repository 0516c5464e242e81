"""What happens when `-w` cannot write.

mitmproxy exits rather than let traffic pass unrecorded, and Codex would then wait for ever for its proxy.
So the turn fails with the reason instead, and the next one works if there is room again.
"""

import contextlib
import sys

import attrs
from mitmproxy import ctx, flow
from mitmproxy.addons.save import Save

from mitmcodex.mitm.flows import kind_of

_MESSAGE = "the capture (-w) cannot be written, and may now be cut. Free some disk space, or restart without -w."


@attrs.define(eq=False)
class FullDisk:
    name: str = "codex-full-disk"

    def running(self) -> None:
        save = ctx.master.addons.get("save")
        save.save_flow = lambda saved: _save_flow(save, saved)

    def done(self) -> None:
        """mitmproxy would meet the same error again on its way out, with a traceback."""
        save = ctx.master.addons.get("save")
        if save.stream and ctx.master.should_exit.is_set():
            try:
                save.stream.fo.flush()
            except OSError:
                with contextlib.suppress(OSError):
                    save.stream.fo.close()
                save.stream = None


def _save_flow(save: Save, saved: flow.Flow) -> None:
    try:
        Save.save_flow(save, saved)
    except SystemExit:
        if kind_of(saved) is None:
            raise
        print(file=sys.stderr)  # ends the line in which mitmproxy names the cause
        save.active_flows.discard(saved)
        if kind_of(saved) == "turn":
            saved.error = saved.error or flow.Error(_MESSAGE)

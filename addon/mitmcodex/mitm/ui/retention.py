"""Bound the memory of mitmproxy and mitmweb. Each turn holds its whole history, so the sum grows quadratically."""

from collections import deque

import attrs
from mitmproxy import ctx, http
from mitmproxy.addonmanager import Loader
from mitmproxy.addons.view import View
from mitmproxy.exceptions import OptionsError

from mitmcodex.captures import metadata
from mitmcodex.mitm import options
from mitmcodex.mitm.serve.turn_flows import kind_of
from mitmcodex.mitm.ui.log import say

_FLOW_OVERHEAD = 16 * 1024
"""About what a flow's objects, headers and metadata take beside its bodies."""


@attrs.define(eq=False)
class Retention:
    name: str = "codex-retention"
    _limit: int | None = None
    _finished: deque[tuple[str, int]] = attrs.field(factory=deque)
    """Flow ids and sizes, oldest first."""
    _total: int = 0
    _overdue: list[str] = attrs.field(factory=list)
    """Old enough to go, but marked or in use. These do not count against the limit."""
    _has_explained: bool = False

    def load(self, loader: Loader) -> None:
        text = "How much of Codex's finished flows mitmproxy and mitmweb keep: a size, or all. Marked flows stay."
        loader.add_option("codex_keep", str, "128m", text)

    def configure(self, updated: set[str]) -> None:
        if "codex_keep" in updated:
            with options.explained(updated):
                try:
                    self._limit = None if ctx.options.codex_keep.strip() == "all" else options.size("codex_keep")
                except OptionsError as error:
                    raise OptionsError(f"{error} Or give all, to keep everything.") from None
                if (view := ctx.master.addons.get("view")) is not None:
                    self._evict(view)

    def response(self, flow: http.HTTPFlow) -> None:
        if flow.websocket is None:
            self.websocket_end(flow)

    error = response

    def websocket_end(self, flow: http.HTTPFlow) -> None:
        """A flow from a file is not live, and a replayed one has been counted or was loaded."""
        view = ctx.master.addons.get("view")
        if view is not None and flow.live and not flow.is_replay and kind_of(flow) in ("turn", "sibling", "socket"):
            size = _size_of(flow)
            self._finished.append((flow.id, size))
            self._total += size
            self._evict(view)

    def _evict(self, view: View) -> None:
        while self._limit is not None and self._total > self._limit and len(self._finished) > 1:
            flow_id, size = self._finished.popleft()
            self._total -= size
            self._overdue.append(flow_id)
        if self._limit is not None:
            self._overdue = [flow_id for flow_id in self._overdue if not self._remove(view, flow_id)]

    def _remove(self, view: View, flow_id: str) -> bool:
        flow = view.get_by_id(flow_id)
        if flow is None:
            return True
        is_being_read = ctx.master.addons.get("consoleaddon") and flow is view.focus.flow
        if flow.marked or flow.live or flow.intercepted or is_being_read:
            return False
        ctx.master.commands.call("view.flows.remove", [flow])
        if not self._has_explained:
            self._has_explained = True
            say(f"mitmcodex now drops its oldest flows (codex_keep={ctx.options.codex_keep}). Mark one to keep it.")
        return True


def _size_of(flow: http.HTTPFlow) -> int:
    bodies = [
        flow.request.raw_content,
        flow.response and flow.response.raw_content,
        flow.metadata[metadata.KEY].get("frame"),
    ]
    bodies += [message.content for message in flow.websocket.messages] if flow.websocket else []
    return _FLOW_OVERHEAD + sum(len(body) for body in bodies if body)

"""Bound the memory of mitmproxy and mitmweb. Each turn holds its whole history, so the sum grows quadratically."""

import asyncio
import logging
import math
from collections import deque

import attrs
from mitmproxy import ctx, http

from mitmcodex.captures import metadata
from mitmcodex.mitm.flows import flow_kind, has_own_comment
from mitmcodex.mitm.internals import builtin
from mitmcodex.mitm.ui.log import say

_FLOW_OVERHEAD = 16 * 1024
"""About what a flow's objects, headers and metadata take beside its bodies."""
SETTLING = 15.0
"""mitmweb sets an option at each keystroke, so there a lower limit waits for this many seconds without another."""


@attrs.define(eq=False)
class Retention:
    name: str = "codex-retention"
    _limit: int | None = None
    _finished: deque[tuple[str, int]] = attrs.field(factory=deque)
    """Flow ids and sizes, oldest first."""
    _total: int = 0
    _overdue: list[str] = attrs.field(factory=list)
    """Old enough to go, but marked, commented on or in use. These do not count against the limit."""
    _has_explained: bool = False
    _lowering: asyncio.TimerHandle | None = None

    def limit_to(self, limit: int | None) -> None:
        if self._lowering:
            self._lowering.cancel()
        if limit is not None and limit < (self._limit or math.inf) and self._finished and builtin.is_mitmweb():
            self._lowering = asyncio.get_running_loop().call_later(SETTLING, self._lower_to, limit)
        else:
            self._limit = limit
            self._evict()

    def _lower_to(self, limit: int) -> None:
        if limit < 1024:  # the unit has yet to be typed
            say(f"mitmcodex ignores codex_keep={ctx.options.codex_keep}. Add a unit: k, m or g.", logging.WARNING)
        else:
            self._limit = limit
            self._evict()

    def response(self, flow: http.HTTPFlow) -> None:
        if flow.websocket is None:
            self.websocket_end(flow)

    error = response

    def websocket_end(self, flow: http.HTTPFlow) -> None:
        """Count a finished flow against the limit, unless it is from a file or has been counted before."""
        is_new = flow.live and (not flow.is_replay or flow_kind(flow) == "turn")
        if is_new and flow_kind(flow) in ("turn", "sibling", "socket") and not builtin.is_mitmdump():
            size = _size_of(flow)
            self._finished.append((flow.id, size))
            self._total += size
            self._evict()

    def _evict(self) -> None:
        while self._limit is not None and self._total > self._limit and len(self._finished) > 1:
            flow_id, size = self._finished.popleft()
            self._total -= size
            self._overdue.append(flow_id)
        if self._limit is not None:
            self._overdue = [flow_id for flow_id in self._overdue if not self._remove(flow_id)]

    def _remove(self, flow_id: str) -> bool:
        flow = builtin.listed_flow(flow_id)
        if flow is None:
            return True
        if flow.marked or has_own_comment(flow) or flow.live or flow.intercepted or flow is builtin.console_focus():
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

"""Follow the window of each thread through a stream of turns."""

import contextlib
from collections.abc import Callable

import attrs

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.conversation.token_estimates import TokenEstimator
from mitmcodex.display.diff_page import can_be_previous
from mitmcodex.display.listing import thread_of
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.request import Request

_HELD = 48 * MB
_PART_OVERHEAD = 400


@attrs.define
class Windows:
    """Past a cap, the threads that have been idle longest are forgotten, and their next turn is estimated afresh."""

    on_forget: Callable[[str], None] = lambda thread: None
    _held: dict[str, tuple[TokenEstimator, int]] = attrs.field(factory=dict)
    _size: int = 0

    def get(self, thread: str) -> TokenEstimator | None:
        return self._held[thread][0] if thread in self._held else None

    def take(self, turn: CapturedTurn) -> tuple[TokenEstimator, int]:
        """The turn's window, and how many of its first parts the thread's last one had."""
        meta = turn.meta
        thread = thread_of(meta)
        known, is_continued = self.get(thread), can_be_previous(turn)
        if known is None or not is_continued:
            start = known or self.get(meta.parent_thread) if meta.parent_thread or known else None
            known = start.copy() if start else TokenEstimator()
        kept = known.take(_request_of(turn), meta.usage, may_lack_tools=turn.from_rollout)
        if is_continued:
            self._hold(thread, known, turn.body_size + _PART_OVERHEAD * len(known.parts))
        return known, kept

    def _hold(self, thread: str, window: TokenEstimator, size: int) -> None:
        self._size += size - self._held.pop(thread, (None, 0))[1]
        while self._held and self._size > _HELD:
            oldest = next(iter(self._held))
            self._size -= self._held.pop(oldest)[1]
            self.on_forget(oldest)
        self._held[thread] = window, size


def _request_of(turn: CapturedTurn) -> Request:
    """Without the checks of `turn.request`, which take as long as all the rest."""
    body = turn.split_body
    with contextlib.suppress(jsontext.Malformed):
        if body.items:
            return Request(fields=jsontext.members(body.head + body.tail), items=body.items)
    return turn.request

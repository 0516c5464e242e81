"""Follow the window of each thread through a stream of turns."""

import contextlib
import functools

from cachetools import LRUCache

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.conversation.token_estimates import TokenEstimator
from mitmcodex.display.diff_page import can_be_previous
from mitmcodex.display.listing import thread_of
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.request import Request

_HELD = 48 * MB
_PART_OVERHEAD = 400


class Windows(LRUCache[str, tuple[TokenEstimator, int]]):
    """Each thread's window and its bytes. Past a cap the idlest thread is forgotten, and later estimated afresh."""

    def __init__(self) -> None:
        super().__init__(_HELD, getsizeof=lambda held: min(held[1], _HELD))

    def window(self, thread: str) -> TokenEstimator | None:
        return self[thread][0] if thread in self else None

    def take(self, turn: CapturedTurn, request: Request | None = None) -> tuple[TokenEstimator, int]:
        """Size a turn. Return its window, and how many of its first parts the thread's last window had."""
        meta = turn.meta
        thread = thread_of(meta)
        known, is_continued = self.window(thread), can_be_previous(turn)
        if known is None or not is_continued:
            start = known or self.window(meta.parent_thread) if meta.parent_thread or known else None
            known = start.copy() if start else TokenEstimator()
        kept = known.take(
            request or request_of(turn), meta.usage, may_lack_tools=turn.from_rollout, searched=has_searched(turn)
        )
        if is_continued:
            self.pop(thread, None)  # or making room for its new size could forget this very thread
            self[thread] = known, turn.body_size + _PART_OVERHEAD * len(known.parts)
        return known, kept


def has_searched(turn: CapturedTurn) -> bool:
    return any(item.type == "web_search_call" for item in turn.output)


@functools.lru_cache(4)  # a rollout's turns share theirs
def _fields_in(head: bytes, tail: bytes) -> dict[str, bytes]:
    return jsontext.members(head + tail)


def request_of(turn: CapturedTurn) -> Request:
    """Return the request without the checks of `turn.request`, which take as long as all the rest."""
    body = turn.split_body
    with contextlib.suppress(jsontext.Malformed):
        if body.items:
            return Request(headers=turn.headers, fields=_fields_in(body.head, body.tail), items=body.items)
    return turn.request

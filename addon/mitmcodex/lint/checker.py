"""Follow each thread from request to request, and find where its history goes wrong.

For each thread it keeps an index of the ids in the history, and likenesses of the last request's ends and of its
answer, so memory does not grow with the items' size. The next request is checked within itself by the index, and
against those likenesses for a lost answer or a lost past. A fault is reported where it first shows.
"""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise

import attrs
from cachetools import LRUCache

from mitmcodex.conversation.sameness import Likeness
from mitmcodex.conversation.turn import ANSWERED, Outcome, Turn
from mitmcodex.lint.faults import Fault, IdIndex, Mark, doubled
from mitmcodex.protocol import errors, jsontext
from mitmcodex.protocol.headers import WINDOW_ID
from mitmcodex.protocol.items import ABORTED, CODEX_CALLS, COMPACTIONS, Item, Items
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.request import Request

MAX_THREADS = 256
MAX_IDS = 100_000
"""For all threads together. A thread that was forgotten costs one pass over its history when it comes back."""

_RECENT = 8
_MIN_RECONNECTS = 3
_IDLE_SECONDS = 300


@attrs.frozen(kw_only=True)
class _Last:
    """The thread's previous request."""

    count: int
    question: Likeness | None
    """Its last item."""
    opening: Likeness | None
    """Its first item."""
    answer_count: int
    answer: list[tuple[Mark, Likeness]]
    """The items of its answer that the next request must hold."""
    socket: str | None
    window: str
    turn_id: str
    prewarm: bool
    outcome: Outcome
    started_at: float


@attrs.define(repr=False)
class _Thread:
    last: _Last | None = None
    index: IdIndex = attrs.field(factory=IdIndex)
    rewritten: IdIndex = attrs.field(factory=IdIndex)
    reported: set[tuple[str, str]] = attrs.field(factory=set)
    reconnected: deque[bool] = attrs.field(factory=lambda: deque(maxlen=_RECENT))
    """For each recent request that was answered, whether it took a new socket for no good reason."""
    is_reconnecting: bool = False
    turns: int = 0

    @property
    def weight(self) -> int:
        return len(self.index) + len(self.rewritten) + len(self.reported) + len(self.last.answer if self.last else ())

    def check(self, turn: Turn) -> list[Fault]:
        self.turns += 1
        found = [*self._reconnects(turn), *self._history(turn)]
        if turn.complete and turn.sent.items is not turn.request.items:
            for fault in self.rewritten.replace(turn.sent.items) + self.rewritten.unanswered():
                found.append(fault._replace(message=f"{fault.message} An edit or a plugin's rewrite left it so."))
        if len(self.reported) > MAX_IDS:
            self.reported.clear()
        fresh = []
        for fault in found:
            if (key := (fault.kind, fault.subject)) not in self.reported:
                self.reported.add(key)
                fresh.append(fault)
        return fresh

    def _history(self, turn: Turn) -> list[Fault]:
        last, items = self.last, turn.request.items
        follows = last and turn.incremental and last.socket == turn.socket and last.outcome in ANSWERED
        if not turn.complete:
            if last and turn.outcome in ANSWERED:
                self.last = None  # the history has moved on unseen
            return list(self._unknown_parent(turn))
        faults = self.index.replace(items)
        is_next = last and (follows or not turn.incremental) and last.started_at <= turn.started_at
        if last and is_next and not (last.prewarm or turn.prewarm):
            faults = [*self._continuity(last, turn), *faults]
        opening = last.opening if last and follows else None  # it may be large, and has not changed
        answer = turn.reply.items if turn.outcome in ANSWERED else []
        self.last = _Last(
            count=self.index.count,
            question=Likeness.of(items[-1]) if items else None,
            opening=opening or (Likeness.of(items[0]) if items else None),
            answer_count=len(answer),
            answer=[(Mark.of(item), Likeness.of(item)) for item in answer if _must_return(item)],
            socket=turn.socket,
            window=turn.request.headers.get(WINDOW_ID, ""),
            turn_id=turn.request.turn_id[:200],
            prewarm=turn.prewarm,
            outcome=turn.outcome,
            started_at=turn.started_at,
        )
        return faults if turn.prewarm else faults + self.index.unanswered()

    def _unknown_parent(self, turn: Turn) -> Iterator[Fault]:
        parent = jsontext.as_text(turn.request.get("previous_response_id"))
        if turn.socket and turn.failure and turn.failure.code == errors.UNKNOWN_PARENT:
            yield self._lost_history("A delta continues a response that its socket does not hold.")
        elif parent and turn.request.get("store") is False:
            yield self._lost_history("A delta was POSTed, but with store off the backend has no history for it.")

    def _continuity(self, last: _Last, turn: Turn) -> Iterator[Fault]:
        """Find a lost answer or history between two requests. A compaction or a rewind is no fault."""
        items = turn.request.items
        if not (last.question and last.opening and items) or turn.request.headers.get(WINDOW_ID, "") != last.window:
            return
        if len(items) >= last.count and last.question.fits(items[last.count - 1]):
            added = items[last.count :]
            if not any(_cuts_in(item, last.turn_id) for item in added):
                yield from _lost_answers(last.answer, added, self.turns)
            yield from _echoes([Mark.of(item) for item in added])
        elif _names_its_thread(turn.request) and not _has_a_past(items, last):
            yield self._lost_history(f"The request has none of the {last.count + last.answer_count} items before it.")

    def _lost_history(self, message: str) -> Fault:
        return Fault("lost-history", str(self.turns), message)

    def _reconnects(self, turn: Turn) -> Iterator[Fault]:
        last, items = self.last, turn.request.items
        if turn.prewarm or not turn.socket or not last or last.prewarm:  # a prewarm is a client that starts
            return
        if turn.socket != last.socket:
            is_retry = last.outcome == "failed" and last.question and items and last.question.fits(items[-1])
            was_idle = turn.started_at - last.started_at > _IDLE_SECONDS
            was_well = last.outcome in ANSWERED and not was_idle and not (items and _cuts_in(items[-1], last.turn_id))
            self.is_reconnecting = bool(last.socket and (is_retry or was_well))
        if turn.outcome in ANSWERED:
            self.reconnected.append(self.is_reconnecting)
            count, of = sum(self.reconnected), len(self.reconnected)
            if count >= max(_MIN_RECONNECTS, of * 3 / 4):
                yield Fault("reconnects", "", f"The client had to reconnect for {count} of its last {of} requests.")
        self.is_reconnecting = False


class Checker:
    """Checks each turn, as it ends, against the earlier turns of its thread."""

    def __init__(self) -> None:
        self._threads: LRUCache[str, _Thread] = LRUCache(
            MAX_IDS, lambda thread: min(max(thread.weight, MAX_IDS // MAX_THREADS), MAX_IDS)
        )

    def check(self, turn: Turn) -> list[Fault]:
        request = turn.request
        name = (request.headers.get("thread-id") or _thread_in_body(request) or request.session)[:200] or turn.socket
        thread = self._threads.pop(name or "", None) or _Thread()
        faults = thread.check(turn)
        if name:
            self._threads[name] = thread
        return faults


def _must_return(item: Item) -> bool:
    """Whether a client has to send this item back. It may leave out reasoning, and what it has no type for."""
    if item.type != "message":
        return item.type in CODEX_CALLS and bool(item.call_id)
    return b'"refusal"' not in item.raw and (len(item.raw) >= MB or bool(item.text.strip()))


def _thread_in_body(request: Request) -> str:
    """Read the thread's id from the body, since some proxies drop Codex's headers."""
    return jsontext.as_text(request.client_metadata.get("thread_id"))


def _names_its_thread(request: Request) -> bool:
    """Whether the request has a real thread id. Unrelated conversations may share a cache key."""
    return bool(_thread_in_body(request)) or not {"thread-id", "session-id", "session_id"}.isdisjoint(request.headers)


def _has_a_past(items: Items, last: _Last) -> bool:
    if items[0].role in ("developer", "system"):  # it starts where a conversation starts
        return True
    known = [likeness for likeness in (last.opening, last.question) if likeness]
    return any(item.type in COMPACTIONS or any(likeness.fits(item) for likeness in known) for item in items)


def _cuts_in(item: Item, turn_id: str) -> bool:
    """Whether the item made Codex stop reading an answer: a subagent's message, Esc or steering."""
    if item.role != "user":
        return item.type == "agent_message" or item.type in COMPACTIONS
    return ABORTED.encode() in item.raw or (bool(turn_id) and b'"%b"' % turn_id.encode(errors="replace") in item.raw)


def _lost_answers(answer: list[tuple[Mark, Likeness]], added: Items, serial: int) -> Iterator[Fault]:
    missing = [mark for mark, likeness in answer if not any(map(likeness.fits, added))]
    if missing and not all(item.is_from_model for item in added):  # with nothing new, the client is asking again
        yield Fault("lost-answer", str(serial), f"The last answer is missing: {', '.join(map(str, missing[:5]))}.")


def _echoes(added: list[Mark]) -> Iterator[Fault]:
    """Find a message that stands twice running among the new items."""
    for before, mark in pairwise(added):
        if mark == before and mark.type == "message":
            yield doubled(mark)

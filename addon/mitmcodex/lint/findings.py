"""The history checks, run on captured turns."""

from collections.abc import Iterable, Iterator

import attrs

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.conversation.turn import Turn
from mitmcodex.lint.checker import FINISHED, Checker, Step
from mitmcodex.lint.faults import Kind
from mitmcodex.protocol.items import Items
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.request import Request

_MAX_HISTORIES = 32 * MB
_ITEM_OVERHEAD = 300


@attrs.frozen
class Finding:
    n: int
    """The row, as `mitmcodex turns` counts them."""
    thread: str
    turn: int
    """Its number in its thread."""
    kind: Kind
    message: str

    def __str__(self) -> str:
        return f"row {self.n} (turn {self.turn} of thread {self.thread or '-'}): {self.kind}: {self.message}"


def lint(turns: Iterable[CapturedTurn]) -> Iterator[Finding]:
    """Each fault, once, at the turn where it first shows. Sibling calls are passed over."""
    checker, clients = Checker(), _Clients()
    for row, turn in enumerate((turn for turn in turns if turn.meta.kind == "turn"), start=1):
        for fault in (Checker() if turn.resent else checker).check(_step(turn, clients.request_of(turn))):
            yield Finding(row, turn.meta.thread, turn.meta.number, fault.kind, fault.message)


@attrs.define
class _Clients:
    """A flow holds what went out. Where that was changed on purpose, this rebuilds what the client meant."""

    _histories: dict[str, tuple[Items, int]] = attrs.field(factory=dict)
    """For recent sockets, the items that the next delta continues, and about how many bytes they take."""
    _size: int = 0

    def request_of(self, turn: CapturedTurn) -> Request | None:
        """None if the whole of it is not known."""
        meta = turn.meta
        request = self._rebuild(turn) if meta.complete else None
        if meta.socket and meta.outcome in FINISHED:
            self._forget(meta.socket)
            if request and _is_answer_known(turn):
                items = (*request.items, *turn.reply.items)
                size = sum(len(item.raw) + _ITEM_OVERHEAD for item in items) + _ITEM_OVERHEAD
                while self._histories and self._size + size > _MAX_HISTORIES:
                    self._forget(next(iter(self._histories)))
                self._histories[meta.socket] = items, size
                self._size += size
        return request

    def _rebuild(self, turn: CapturedTurn) -> Request | None:
        meta = turn.meta
        if not (meta.edited or any(verdict.action == "rewrite" for verdict in meta.verdicts)):
            return turn.request
        own = Turn.posted(turn.request.route, turn.headers, turn.frame).request
        if not meta.incremental:
            return own
        history = self._histories.get(meta.socket or "")
        return attrs.evolve(own, items=history[0] + own.items) if history else None

    def _forget(self, socket: str) -> None:
        self._size -= self._histories.pop(socket, ((), 0))[1]


def _is_answer_known(turn: CapturedTurn) -> bool:
    """The flow has the backend's items, and an addon may have kept any one of them from the client."""
    return turn.meta.delivered_items == len(turn.reply.items)


def _step(turn: CapturedTurn, meant: Request | None) -> Step:
    meta = turn.meta
    return Step(
        request=meant or turn.request,
        form="whole" if meant else "unknown",
        rewritten=None if meant is turn.request else turn.request.items,
        socket=meta.socket,
        incremental=meta.incremental,
        prewarm=meta.prewarm,
        outcome=meta.outcome if _is_answer_known(turn) else "incomplete",
        error_code=meta.error_code,
        answer=turn.reply.items,
        started_at=turn.started_at,
    )

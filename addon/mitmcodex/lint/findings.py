"""The history checks, run on captured turns."""

from collections.abc import Iterable, Iterator

import attrs

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.transcripts import Transcripts
from mitmcodex.conversation.turn import Turn
from mitmcodex.lint.checker import Checker
from mitmcodex.lint.faults import Kind
from mitmcodex.protocol.limits import MB

_MAX_HISTORIES = 32 * MB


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
    checker, transcripts = Checker(), Transcripts(_MAX_HISTORIES)
    for row, turn in enumerate((turn for turn in turns if turn.meta.kind == "turn"), start=1):
        for fault in (Checker() if turn.resent else checker).check(_as_meant(turn, transcripts)):
            yield Finding(row, turn.meta.thread, turn.meta.number, fault.kind, fault.message)


def _as_meant(captured: CapturedTurn, transcripts: Transcripts) -> Turn:
    """A flow holds what went out. Where that was changed on purpose, the client's own request is rebuilt."""
    meta, request, complete = captured.meta, captured.request, captured.meta.complete
    if complete and (meta.edited or any(verdict.action == "rewrite" for verdict in meta.verdicts)):
        own = transcripts.begin(captured)
        request, complete = own.request, own.complete
    if meta.delivered_items != len(captured.reply.items):  # an addon kept back an item, and it is not known which
        captured = attrs.evolve(captured, meta=attrs.evolve(meta, outcome="incomplete"))
    return attrs.evolve(transcripts.end(captured, request, complete), sent=captured.request)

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
    """The turn's number in its capture."""
    thread: str
    turn: int
    """Its thread's own count."""
    kind: Kind
    message: str

    def __str__(self) -> str:
        return f"#{self.n}, turn {self.turn} of thread {self.thread or '-'}: {self.kind}: {self.message}"


def lint(turns: Iterable[CapturedTurn]) -> Iterator[Finding]:
    """Yield each fault once, at the turn where it first shows. Sibling calls are passed over."""
    checker, transcripts = Checker(), Transcripts(_MAX_HISTORIES)
    for number, turn in enumerate((turn for turn in turns if turn.meta.kind == "turn"), start=1):
        for fault in (Checker() if turn.resent else checker).check(_as_meant(turn, transcripts)):
            yield Finding(number, turn.meta.thread, turn.meta.number, fault.kind, fault.message)


def _as_meant(captured: CapturedTurn, transcripts: Transcripts) -> Turn:
    """Return the turn with the client's own request, rebuilt if a plugin or an edit changed what went out."""
    meta, request, complete = captured.meta, captured.request, captured.meta.complete
    if complete and (meta.edited or any(verdict.action == "rewrite" for verdict in meta.verdicts)):
        own = transcripts.begin(captured)
        request, complete = own.request, own.complete
    if meta.delivered_items != len(captured.reply.items):  # an addon kept back an item, and it is not known which
        captured = attrs.evolve(captured, meta=attrs.evolve(meta, outcome="incomplete"))
    return attrs.evolve(transcripts.end(captured, request, complete), sent=captured.request)

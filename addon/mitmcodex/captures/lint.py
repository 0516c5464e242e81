"""The history checks, run on captured turns."""

from collections.abc import Iterable, Iterator
from typing import Literal

import attrs

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.conversation.checks import Checker, Step
from mitmcodex.conversation.faults import Kind
from mitmcodex.conversation.turn import Turn


@attrs.frozen
class Finding:
    position: int
    """Counts the file's turns from 1, prewarms included, as `mitmcodex turns` does."""
    thread: str
    number: int
    """The turn's number in its thread."""
    kind: Kind
    message: str

    def __str__(self) -> str:
        return f"turn {self.position} (thread {self.thread or '-'}, #{self.number}): {self.kind}: {self.message}"


def lint(turns: Iterable[CapturedTurn]) -> Iterator[Finding]:
    """Each fault, once, at the turn where it first shows. Sibling calls are passed over."""
    checker = Checker()
    for position, turn in enumerate((turn for turn in turns if turn.facts.kind == "turn"), start=1):
        for fault in (Checker() if turn.resent else checker).check(_step(turn)):
            yield Finding(position, turn.facts.thread, turn.facts.number, fault.kind, fault.message)


def _step(turn: CapturedTurn) -> Step:
    """A flow holds what went out. Where that was changed on purpose, the client's own frame is judged too."""
    facts, request, rewritten = turn.facts, turn.request, None
    form: Literal["whole", "delta", "unknown"] = "whole" if facts.complete else "unknown"
    was_rewritten = any(verdict.action == "rewrite" and verdict.phase == "request" for verdict in facts.verdicts)
    if facts.complete and (facts.edited or was_rewritten):
        request, rewritten = Turn.posted(request.route, request.headers, turn.frame).request, request.items
        form = "delta" if facts.incremental else "whole"
    is_answer_known = facts.delivered_items == len(turn.reply.items)  # an addon may have dropped any one of them
    return Step(
        request=request,
        form=form,
        rewritten=rewritten,
        socket=facts.socket,
        incremental=facts.incremental,
        prewarm=facts.prewarm,
        outcome=facts.outcome if is_answer_known else "incomplete",
        error_code=facts.error_code,
        answer=turn.reply.items,
        started_at=turn.started_at,
    )

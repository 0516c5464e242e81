"""Judge a capture's replay against the capture itself, a baseline, or the history checks."""

import time
from collections.abc import AsyncIterator, Iterable

import attrs

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.transcripts import Transcripts
from mitmcodex.conversation.editing import texts_in
from mitmcodex.conversation.redaction import WITHHELD
from mitmcodex.conversation.reply import AssembledReply, item_in
from mitmcodex.conversation.turn import Turn
from mitmcodex.lint.checker import Checker
from mitmcodex.plugins.chain import Chain
from mitmcodex.protocol import events
from mitmcodex.protocol.text import one_line
from mitmcodex.replay.baseline import Baseline
from mitmcodex.replay.comparing import Result, ending_changes, notable, request_changes, request_diff
from mitmcodex.replay.replayer import replay_turn
from mitmcodex.replay.savings import Reckoning, Savings
from mitmcodex.replay.steadying import Steadying

_MAX_NOTES = 20


@attrs.frozen
class Case:
    """The judgement on one turn."""

    name: str
    findings: list[str]
    diff: str = ""
    """Only for the first request that differs."""
    seconds: float = 0.0


@attrs.define
class Replay:
    plugins: Chain
    baseline: Baseline | None = None
    update: Baseline | None = None
    """Collects this run's results."""
    savings: Savings = attrs.field(factory=Savings)
    turns: int = attrs.field(default=0, init=False)
    """Without prewarms and sibling calls."""
    unproven: int = attrs.field(default=0, init=False)
    """Turns whose own upstream request is not in the capture, and that the history checks judged."""
    unanswered: int = attrs.field(default=0, init=False)
    """Turns that match as failures, and so show little: a capture made with an expired login has only these."""
    _checker: Checker = attrs.field(factory=Checker, init=False)
    _reported: set[str] = attrs.field(factory=set, init=False)
    _has_diffed: bool = attrs.field(default=False, init=False)

    async def cases(self, capture: Iterable[CapturedTurn]) -> AsyncIterator[Case]:
        transcripts, steadying, count, number = Transcripts(), Steadying(), 0, 0
        accepted = self.baseline.results() if self.baseline is not None else None
        reckoning = Reckoning(self.savings)
        for captured in capture:
            if captured.meta.kind == "sibling" and not captured.request.route.carries_text:
                continue
            number += captured.meta.kind == "turn"
            started, count = time.perf_counter(), count + 1
            turn = await replay_turn(captured, transcripts, self.plugins)
            result = self._result(captured, turn)
            if captured.meta.kind == "turn" and not captured.meta.prewarm:
                self.turns += 1
                self.unanswered += captured.meta.outcome in ("failed", "cancelled")
                if any(slot.may_rewrite for slot in self.plugins.slots):
                    reckoning.take(captured, turn)
            steady = result
            if self.update is not None or (self.baseline is not None and self.baseline.is_steady):
                original = _as_captured(captured, turn).request
                request = steadying.request(result.request, original, tuple(turn.reply.items), self.turns)
                steady = attrs.evolve(result, request=request)
            if self.update is not None:
                thread = steadying.thread(captured.meta.thread)
                self.update.add(_baseline_name(captured, thread), thread, steady)
            if accepted is None:
                findings, diff = self._compare(_as_captured(captured, turn), result)
                findings += self._history_faults(captured, turn)
            elif expected := next(accepted, None):
                findings, diff = self._compare(expected, steady)
            else:
                findings, diff = ["the baseline does not have this turn"], ""
            yield Case(_case_name(captured, number), findings, diff, time.perf_counter() - started)
        if self.baseline is not None and count < len(self.baseline):
            yield Case("the end", [f"the capture has fewer turns than its baseline: {count} of {len(self.baseline)}"])

    def _result(self, captured: CapturedTurn, turn: Turn) -> Result:
        """Return a replayed turn's result, with loaded guards' old verdicts on text that the capture lacks."""
        meta, request, verdicts = captured.meta, turn.sent, notable(turn.verdicts)
        loaded = {slot.name for slot in self.plugins.slots if slot.enforces}.intersection(meta.withheld)
        repeated = {(verdict.plugin, verdict.phase, verdict.action) for verdict in verdicts}
        standing = tuple(
            verdict
            for verdict in notable(meta.verdicts)
            if verdict.plugin in loaded and verdict.phase == "request"
            if (verdict.plugin, verdict.phase, verdict.action) not in repeated
        )
        if any(verdict.action != "rewrite" for verdict in standing):
            return _as_captured(captured, turn)
        # An item that a guard removed is kept without its text.
        if loaded and _holds_the_request(captured) and len(request.items) > len(captured.request.items):
            sent = set(captured.request.items)
            items = tuple(item for item in request.items if item in sent or set(texts_in(item)) - {""} != {WITHHELD})
            request = attrs.evolve(request, items=items)
        return Result(request, turn.outcome, standing + verdicts, turn.failure.message if turn.failure else "")

    def _compare(self, expected: Result, result: Result) -> tuple[list[str], str]:
        """Return a turn's findings and diff. A change that stays in the history is named only the first time."""
        changes, diff = request_changes(expected.request, result.request), ""
        if changes and not self._has_diffed:
            names = ("captured" if self.baseline is None else "baseline", "replayed")
            diff, self._has_diffed = request_diff(expected.request, result.request, names), True
        fresh = [change for change in changes if change not in self._reported]
        self._reported.update(fresh)
        if len(fresh) > _MAX_NOTES:
            fresh[_MAX_NOTES:] = [f"and {len(fresh) - _MAX_NOTES} more changes"]
        return ending_changes(expected, result) + fresh, diff

    def _history_faults(self, captured: CapturedTurn, turn: Turn) -> list[str]:
        if captured.meta.kind != "turn" or _holds_the_request(captured):
            return []
        self.unproven += not captured.meta.prewarm
        # The answer comes straight from the events, so that a fault in how we assemble one cannot hide itself.
        streamed = [item for event in captured.events if event.type == events.ITEM_DONE and (item := item_in(event))]
        seen = attrs.evolve(
            turn, outcome=captured.meta.outcome, reply=AssembledReply(items=streamed or turn.reply.items)
        )
        return [f"{fault.kind}: {fault.message}" for fault in self._checker.check(seen) if fault.kind != "reconnects"]


def _case_name(captured: CapturedTurn, number: int) -> str:
    meta = captured.meta
    what = "prewarm" if meta.prewarm else f"turn {meta.number}"
    what = f"#{number}, {what}" if meta.kind == "turn" else captured.request.route.name
    return one_line(f"{what} of thread {meta.thread or '-'}")


def _baseline_name(captured: CapturedTurn, thread: str) -> str:
    """Name a turn without its number, which changes when threads end their turns in another order."""
    meta = captured.meta
    what = captured.request.route.name if meta.kind == "sibling" else f"turn {meta.number}"
    return one_line(f"thread {thread or '-'}, {'prewarm' if meta.prewarm else what}")


def _holds_the_request(captured: CapturedTurn) -> bool:
    """Whether the capture has an upstream request that a replay can be expected to make again."""
    meta = captured.meta
    return not (captured.rebuilt or meta.edited or (meta.error_code == "request_too_large" and not meta.complete))


def _as_captured(captured: CapturedTurn, turn: Turn) -> Result:
    meta = captured.meta
    if not _holds_the_request(captured):
        request = turn.sent if meta.edited else turn.request  # which still shows what a plugin now rewrites
    elif captured.body == turn.sent.body:  # the usual case, and it needs no parsing
        request = attrs.evolve(turn.sent, headers=captured.headers)
    else:
        request = Turn.posted(turn.sent.route, captured.headers, captured.body).sent
    # We answer prewarms ourselves, and an addon's kill of that answer cannot be made again.
    outcome = turn.outcome if meta.prewarm and (captured.rebuilt or meta.response_id) else meta.outcome
    return Result(request, outcome, notable(meta.verdicts))

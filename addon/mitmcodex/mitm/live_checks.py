"""Warn of history faults as the turns go by."""

import logging

import attrs

from mitmcodex.conversation.turn import Turn
from mitmcodex.lint.checker import Checker, Step
from mitmcodex.mitm.services import Services
from mitmcodex.mitm.ui.log import say
from mitmcodex.protocol.text import one_line

_MAX_WARNINGS = 5
"""For one turn. A history that was cut in two can have thousands of faults."""


@attrs.define(eq=False)
class LiveChecks:
    services: Services
    name: str = "codex-live-checks"
    _checker: Checker = attrs.field(factory=Checker)

    def __attrs_post_init__(self) -> None:
        self.services.observers.append(self._check)

    def _check(self, turn: Turn) -> None:
        if not turn.request.route.is_turn:
            return
        faults = self._checker.check(Step.of(turn))
        lines = [f"{fault.kind}: {fault.message}" for fault in faults[:_MAX_WARNINGS]]
        if len(faults) > _MAX_WARNINGS:
            lines.append(f"{len(faults) - _MAX_WARNINGS} more. `mitmcodex lint` lists them all, from a capture.")
        for line in lines:
            say(f"History fault in thread {one_line(turn.request.thread) or '-'}: {line}", logging.WARNING)

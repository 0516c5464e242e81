"""The flow of a turn that nobody can look at, as in plain mitmdump: no UI, no other script, no `-w`.

Such a flow needs no hooks and no facts until its end, and never a comment or the text of a whole stream. The log and
the recordings get the same as from any other.
"""

import asyncio

import attrs

from mitmcodex.captures import metadata
from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.conversation.turn import Turn
from mitmcodex.display.news import News
from mitmcodex.mitm.internals import builtin, hooks
from mitmcodex.mitm.serve.turn_flows import TurnFlow
from mitmcodex.protocol.items import first_unanswered

_RUNNING = TurnMetadata(kind="turn").dump()
_NO_NEWS = News()


def flow_class(turn: Turn) -> type[TurnFlow]:
    return UnseenFlow if turn.request.route.is_turn and not hooks.listeners.has_audience() else TurnFlow


@attrs.define(eq=False)
class UnseenFlow(TurnFlow):
    _is_bare: bool = True
    """False once the flow has a whole record."""

    async def ended(self) -> None:
        if self.turn.outcome == "completed" and not hooks.listeners.has_audience():
            await self.finish(b"")  # a recording takes the events from the turn
        else:
            await super().ended()

    def record(self) -> TurnMetadata:
        """Give our own addons the facts as they are, since nothing will save them from the flow."""
        if self.turn.outcome == "denied" or hooks.listeners.has_audience():  # a script may have loaded meanwhile
            self._is_bare = False
            return super().record()
        known, self._is_bare = self._facts(), True
        self.flow.metadata[metadata.KEY] = attrs.asdict(known, recurse=False)
        return known

    def _record_progress(self) -> None:
        self.flow.metadata[metadata.KEY] = dict(_RUNNING)

    async def _tell_progress(self, hook: str, *, may_pause: bool = True) -> None:
        if hook == "request":
            asyncio.get_running_loop().call_soon(self._work_ahead)

    async def _report(self, hook: str, known: TurnMetadata) -> None:
        if not self._is_bare:
            await super()._report(hook, known)
        elif self._has_outputs():
            self.register.log(self.flow, known, self._news_of(known, self.turn.kept.sent.items))
        else:
            self.register.log(self.flow, known, _NO_NEWS)

    def _work_ahead(self) -> None:
        """Count the turn, name its thread and read its actions while the backend thinks, and nobody waits for us."""
        if self.turn.outcome == "running":
            number, thread = self._number(), self._thread(kept := self.turn.kept)
            if self._has_outputs():
                self._news_of(TurnMetadata.of(kept, number, thread=thread), kept.sent.items)

    def _has_outputs(self) -> bool:
        """Whether the log would tell of actions. It never tells of a prompt."""
        items = self.turn.kept.sent.items
        return any(item.is_tool_output for item in items[first_unanswered(items) :]) and bool(
            builtin.dump_output(self.flow)
        )

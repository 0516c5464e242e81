"""Run the configured plugins over a turn: the pipeline's `Screening`.

The request passes through them in order, each seeing the rewrites before it. If any judges tool calls, the response is
held from its first call until all are judged. A plugin that breaks or runs late denies, unless it only observes.
"""

import contextlib
import logging
import traceback
import uuid
from collections.abc import AsyncIterator
from pathlib import Path

import attrs
from cachetools import LRUCache

from mitmcodex.channel import sender
from mitmcodex.channel.events import Notice
from mitmcodex.conversation.turn import ANSWERED, Action, Phase, Turn, Verdict
from mitmcodex.plugins import reporting, views
from mitmcodex.plugins.api import Deny, PluginError, Rewrite, Skip
from mitmcodex.plugins.concealing import Concealment
from mitmcodex.plugins.holding import Hold, calls_in
from mitmcodex.plugins.isolation import describe, in_task, shortened
from mitmcodex.plugins.prompts import Place, PromptBook
from mitmcodex.plugins.slot import Slot, combined, encoded_fields, replacement_of
from mitmcodex.plugins.way_back import way_back
from mitmcodex.plugins.wording import fixed_words
from mitmcodex.protocol import errors, events, routes
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.headers import ROUTING_HINT
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.text import one_line

logger = logging.getLogger(__name__)

_ACTIONS: dict[type, Action] = {type(None): "allow", Rewrite: "rewrite", Deny: "deny", Skip: "skip"}
_THREADS = 4096
_PARTIAL = "it needs the whole conversation, and this request holds only a part"
_SEND_ALL = "Send the whole input, without previous_response_id or conversation."
_UNSEEN_CALLS = "it judges tool calls, and cannot read those of chat completions"


@attrs.define(eq=False, repr=False)
class _Memory:
    """What a chain keeps from one turn to the next."""

    passed: LRUCache[str, int] = attrs.field(factory=lambda: LRUCache(_THREADS))
    """For each thread, the hash of the last item that the plugins let through."""
    prompts: PromptBook = attrs.field(factory=PromptBook)
    warned: LRUCache[tuple[str, str], bool] = attrs.field(factory=lambda: LRUCache(_THREADS))
    """The plugins and prompts whose observed denial the user has been told of."""


class ChainScreening:
    def __init__(self, turn: Turn, slots: tuple[Slot, ...], memory: _Memory, concealment: Concealment | None) -> None:
        self.turn, self.slots, self._memory, self._concealment = turn, slots, memory, concealment
        self._id, self._place = (uuid.uuid4().hex, memory.prompts.place(turn)) if slots else ("", Place())
        self._rulings: list[views.Ruling] = []
        self.holds_events = any(slot.enforces for slot in self._using("on_tool_call"))
        # As the plugins left it. An addon may edit `turn.sent` later, and even give it credentials for a detour.
        self._screened, self._new_from = turn.sent, turn.new_from
        self._hold = Hold()
        self._denial: errors.Denied | None = None
        self._reported = False

    async def request(self) -> None:
        for slot in self.slots:
            if slot.needs_history and not self.turn.complete:
                could_be_whole = self.turn.request.route.name in (routes.RESPONSES, routes.COMPACT)
                self._decide(slot, "request", Deny(_PARTIAL) if could_be_whole else Skip(_PARTIAL), _SEND_ALL)
            elif slot.hooks & {"on_item", "on_request"}:
                await self._screen_request(slot)
            if "on_tool_call" in slot.hooks and self._may_call_unseen():
                self._decide(slot, "request", Deny(_UNSEEN_CALLS), "Use the Responses API.")
        if self.slots and not self.turn.resent and (request := self.turn.request).route.is_turn and request.items:
            self._memory.passed[request.thread] = hash(request.items[-1].raw)
        if self._concealment:
            await self._concealment.study_request(self.turn, is_passed=not self.turn.prewarm)

    async def conceal(self) -> None:
        if self._concealment:
            await self._concealment.study_request(self.turn, is_passed=False)
            await self._concealment.study_reply(self.turn)
        if self.turn.request.route.is_turn or self.turn.outcome == "denied":
            await self._audit()

    async def events(self, batch: list[Event]) -> list[Event]:
        passing, terminal = self._hold.take(batch), self.turn.reply.terminal
        if terminal is None or terminal.type in (events.FAILED, events.ERROR):
            return passing
        try:
            await self._judge_calls()
        except errors.Denied as denial:
            self._denial = denial.with_traceback(None)  # it waits, so that what came before the calls still passes
            return passing
        return passing + self._hold.release()

    async def response(self) -> None:
        if not self.holds_events:
            await self._judge_calls()
        if not self._denial:
            await self.ended()
        if self._denial:
            raise self._denial

    async def ended(self) -> None:
        turn, readers = self.turn, self._using("on_response")
        self._memory.prompts.note_reply(turn, self._place)
        if self._reported or not readers:
            return
        self._reported = True
        response = reporting.response_of(turn, self._rulings)
        for slot in readers:
            try:
                async with self._attempt(slot, "response"), slot.guarded():
                    await slot.call("on_response", self._view(self._screened, self._new_from), response)
            except errors.Denied as denial:  # the others still hear of the turn
                self._denial, response = denial.with_traceback(None), attrs.evolve(response, outcome="denied")

    async def _audit(self) -> None:
        if not (auditors := self._using("on_audit")):
            return
        request, new_from, response = await reporting.as_guarded(self.turn, self._rulings, self._concealment)
        view = self._view(request, new_from)
        for slot in auditors:
            try:
                async with self._attempt(slot, "response"), slot.guarded():
                    await slot.call("on_audit", view, response)
            except errors.Denied as denial:
                if self.turn.outcome in ANSWERED:
                    self.turn.fail(denial)

    async def _screen_request(self, slot: Slot) -> None:
        results: list[Deny | Rewrite | Skip | None] = []
        async with self._attempt(slot, "request"):
            async with slot.guarded():
                sent, new_from = self._screened, self._new_from
                for hook in sorted(slot.hooks & {"on_item", "on_request"}):
                    view = self._view(sent, new_from)
                    if hook == "on_item":
                        results.append(combined(await slot.item_results(view)))
                    else:
                        results.append(await slot.call(hook, view))
                    if isinstance(results[-1], Deny):
                        break
                    if isinstance(results[-1], Rewrite):
                        before, (sent, new_from) = sent, _rewritten(sent, new_from, results[-1])
                        if self._concealment and slot.enforces:
                            self._concealment.learn(slot, hook, before, results[-1])
            if self._concealment:
                self._concealment.screened_by.add(slot)
            if slot.enforces and sent is not self._screened:
                self.turn.rewrite(sent)
                self._screened, self._new_from = sent, new_from
            for result in filter(None, results) if any(results) else [None]:
                self._decide(slot, "request", result)

    async def _judge_calls(self) -> None:
        if not (judges := self._using("on_tool_call")):
            return
        view = self._view(self._screened, self._new_from)
        for call in calls_in(self.turn.reply):
            for slot in judges:
                async with self._attempt(slot, "tool_call", call.call_id):
                    async with slot.guarded():
                        result = await slot.call("on_tool_call", view, call)
                    advice = "No tool call of this response was run. To carry on, tell Codex what to do instead."
                    self._decide(slot, "tool_call", result, advice, call)

    @contextlib.asynccontextmanager
    async def _attempt(self, slot: Slot, phase: Phase, call_id: str = "") -> AsyncIterator[None]:
        """Turn a plugin's failure into an error verdict and, if it enforces, a denial."""
        try:
            yield
        except PluginError as error:
            reason = describe(error)
            rule = one_line(error.rule or fixed_words(type(slot.plugin), str(error)))
            self._note(Verdict(slot.name, phase, "error", reason, slot.enforces), rule, call_id)
            logger.warning(f"mitmcodex: the plugin {slot.name} failed{_where(error.__cause__)}: {reason}")
            advice = 'Try again, or mend the plugin, or give it mode = "observe".'
            self._deny(slot, "failed, so this turn was denied", reason, advice)

    def _may_call_unseen(self) -> bool:
        route, field = self._screened.route, self._screened.get
        return route.is_under("codex/chat") and bool(field("tools") or field("functions"))

    def _using(self, hook: str) -> list[Slot]:
        return [slot for slot in self.slots if hook in slot.hooks and (self.turn.complete or not slot.needs_history)]

    def _view(self, request: Request, new_from: int) -> views.TurnView:
        return views.TurnView(request, new_from, self.turn.incremental, self.turn.complete, self._id, self._place)

    def _decide(
        self,
        slot: Slot,
        phase: Phase,
        result: Deny | Rewrite | Skip | None,
        advice: str = "",
        call: views.ToolCall | None = None,
    ) -> None:
        """Record a plugin's verdict, and act on a denial. Without `advice`, that tells the user how to go back."""
        tool, call_id = (call.name, call.call_id) if call else ("", "")
        reason = shortened(": ".join(filter(None, [tool, result.reason if result else ""])))
        rule = _rule_of(slot, result) if result and (not slot.enforces or self._using("on_audit")) else ""
        self._note(Verdict(slot.name, phase, _ACTIONS[type(result)], reason, slot.enforces), rule, call_id)
        if isinstance(result, Deny):
            deed = f"denied a call to {one_line(tool, 60)}" if phase == "tool_call" else "denied this request"
            advice = one_line(result.advice) or advice or way_back(self.turn.request, self._memory.passed)
            self._deny(slot, deed, result.reason, advice)
            self._warn_once(slot, rule)

    def _note(self, verdict: Verdict, rule: str, call_id: str) -> None:
        self.turn.note_verdict(verdict)
        self._rulings.append(views.Ruling(**attrs.asdict(verdict), rule=rule, call_id=call_id))

    def _warn_once(self, slot: Slot, rule: str) -> None:
        """Warn of a prompt's first denial that is only observed. The guards have yet to run, so it quotes nothing."""
        if (key := (slot.name, self._place.prompt)) not in self._memory.warned:
            self._memory.warned[key] = True
            text = f"the plugin {slot.name} only observes, and would have denied a turn: {rule or 'see its verdict'}."
            logger.warning(f"mitmcodex: {text}")
            sender.send(Notice(text, is_warning=True, topic=f"observed by {slot.name}"))

    def _deny(self, slot: Slot, deed: str, reason: str, advice: str) -> None:
        if slot.enforces:
            why = shortened(reason).rstrip(".") or "it gave no reason"
            raise errors.Denied(f"mitmcodex: the plugin {slot.name} {deed}: {why}. {advice}")


@attrs.frozen
class Chain:
    slots: tuple[Slot, ...] = ()
    _memory: _Memory = attrs.field(factory=_Memory, eq=False)

    @property
    def enforces(self) -> bool:
        """Whether any plugin may stop or change a request or a tool call."""
        return any(slot.enforces and slot.hooks - {"on_response", "on_audit"} for slot in self.slots)

    @property
    def guards(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.is_guard]

    def screen(self, turn: Turn) -> ChainScreening:
        slots, concealment = self.slots if turn.request.route.carries_text else (), None
        if slots and (guards := self.guards):
            turn.cover_with(concealment := Concealment(guards, self._memory.passed.get(turn.request.thread)))
        return ChainScreening(turn, () if turn.prewarm else slots, self._memory, concealment)

    async def aclose(self) -> None:
        for slot in self.slots:
            try:
                async with slot.guarded():
                    await in_task(slot.plugin.aclose())
            except PluginError as error:
                logger.warning(f"mitmcodex: the plugin {slot.name} failed to close: {error}")


def _rule_of(slot: Slot, result: Deny | Rewrite | Skip) -> str:
    if result.reason in (_PARTIAL, _UNSEEN_CALLS):
        return result.reason
    named = "" if isinstance(result, Skip) else result.rule
    return one_line(named or fixed_words(type(slot.plugin), result.reason))


def _rewritten(request: Request, new_from: int, rewrite: Rewrite) -> tuple[Request, int]:
    """Apply a rewrite, and return the changed request and where its new items start."""
    if request.opaque is not None or "input" in rewrite.fields:
        raise PluginError("a Rewrite cannot change an upload, and changes `input` only through `items`")
    fields = {name: value for name, value in {**request.fields, **encoded_fields(rewrite)}.items() if value is not None}
    if rewrite.fields.keys() & {"model", "service_tier"}:
        request = request.without_header(ROUTING_HINT)  # it names the old ones, and is made again on the way out
    items, shift = list(request.items), 0
    replaced = {range(len(items))[index]: new for index, new in rewrite.items.items()}
    for index, new in sorted(replaced.items(), reverse=True):
        replacement = items[index : index + 1] = replacement_of(new)
        shift += len(replacement) - 1 if index < new_from else 0
    return attrs.evolve(request, fields=fields, items=tuple(items)), new_from + shift


def _where(cause: BaseException | None) -> str:
    """Name the line that raised. A whole traceback would print the error's text, which may be the conversation."""
    frames = traceback.extract_tb(cause.__traceback__) if cause and not isinstance(cause, PluginError) else []
    return f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""

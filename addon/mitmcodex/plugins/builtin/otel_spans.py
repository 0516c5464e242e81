"""Turn ended turns into spans, named as OpenTelemetry's conventions for generative AI name them.

Each thread that works for a prompt has an `invoke_agent` span, and a subagent's lies in its parent's. In it are a
`chat` span for each turn, and an `execute_tool` span for each action. The proxy does not see an action run, so that
span lasts from the response that asked for it to the request that reports its end.
"""

import json
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence

import attrs
from cachetools import LRUCache
from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, Span, SpanKind, StatusCode, Tracer, set_span_in_context

from mitmcodex.plugins import Action, Price, Response, Ruling, Turn
from mitmcodex.plugins.builtin import audit_facts
from mitmcodex.plugins.builtin.audit_facts import Facts, name, text

_OPEN_AGENTS = 256
_OPEN_CALLS = 64  # for each agent
_REMEMBERED_PARENTS = 4096
_TURNS_ROUTE = "codex/responses"


@attrs.define
class _Call:
    asked_at: float
    verdicts: Sequence[Ruling]
    open_actions: list[Facts]


@attrs.define
class _Agent:
    prompt: str
    span: Span
    shared: Facts
    """The attributes that each of its spans has."""
    last_at: float
    calls: dict[str, _Call] = attrs.field(factory=dict)


@attrs.define(eq=False, repr=False)
class Traces:
    _tracer: Tracer
    _with_text: bool
    _prices: Mapping[str, Price] | None
    _agents: OrderedDict[str, _Agent] = attrs.field(factory=OrderedDict)
    """The open span of each thread, the idlest first."""
    _parents: LRUCache[tuple[str, str], Context] = attrs.field(factory=lambda: LRUCache(_REMEMBERED_PARENTS))
    """By prompt and thread, the latest agent's span. By a prompt and "", its root."""

    def take(self, turn: Turn, response: Response) -> None:
        if turn.route != _TURNS_ROUTE:
            self._chat(turn, response, self._parent(turn, turn.thread), _shared(turn))
            return
        key = turn.thread if "thread-id" in turn.headers else turn.prompt  # other clients may share a cache key
        if agent := self._agents.get(key):
            self._end_actions(agent, turn, response.started_at)
            if agent.prompt != turn.prompt:
                self._end_agent(key)
        agent = self._agents.get(key) or self._start_agent(key, turn, response.started_at)
        self._agents.move_to_end(key)
        agent.last_at = response.started_at + response.seconds
        self._chat(turn, response, set_span_in_context(agent.span, Context()), agent.shared)
        self._start_calls(agent, response)
        if _is_last(turn, response):
            _mark_error(agent.span, audit_facts.error_of(response))
            self._end_agent(key)
        while len(self._agents) > _OPEN_AGENTS:
            self._end_agent(next(iter(self._agents)))

    def close(self) -> None:
        for key in list(self._agents):
            self._end_agent(key)

    def _parent(self, turn: Turn, thread: str) -> Context:
        return self._parents.get((turn.prompt, thread)) or self._parents.get((turn.prompt, "")) or Context()

    def _start_agent(self, key: str, turn: Turn, at: float) -> _Agent:
        shared, kind = _shared(turn), audit_facts.thread_kind(turn)
        agent_name = kind if kind not in ("", "user") else "subagent" if turn.parent_thread else "codex"
        attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent_name, **shared}
        parent = self._parent(turn, turn.parent_thread)
        span = self._tracer.start_span(f"invoke_agent {agent_name}", parent, attributes=attributes, start_time=_ns(at))
        context = set_span_in_context(NonRecordingSpan(span.get_span_context()), Context())
        self._parents.setdefault((turn.prompt, ""), context)
        self._parents[turn.prompt, turn.thread] = context
        agent = self._agents[key] = _Agent(turn.prompt, span, shared, at)
        return agent

    def _end_agent(self, key: str) -> None:
        agent = self._agents.pop(key)
        for call_id in list(agent.calls):
            self._give_up(agent, call_id)
        agent.span.end(_ns(agent.last_at))

    def _chat(self, turn: Turn, response: Response, parent: Context, shared: Facts) -> None:
        operation = "chat" if turn.route == _TURNS_ROUTE else name(turn.route)
        attributes = {"gen_ai.operation.name": operation, **shared, **_turn_attributes(turn, response, self._prices)}
        if self._with_text:
            attributes |= _texts(turn, response)
        title, started = f"{operation} {name(turn.model)}".strip(), response.started_at
        span = self._tracer.start_span(title, parent, SpanKind.CLIENT, _given(attributes), start_time=_ns(started))
        for attempt in response.attempts:
            span.add_event("mitmcodex.attempt", _prefixed("attempt", audit_facts.of_attempt(attempt)), _ns(started))
        self._add_verdicts(span, response.verdicts, started)
        description = text(response.error_message) if self._with_text else _denied_by(response.verdicts)
        _mark_error(span, audit_facts.error_of(response), description)
        span.end(_ns(started + response.seconds))

    def _start_calls(self, agent: _Agent, response: Response) -> None:
        denied = audit_facts.of_denied_calls(response, self._with_text)
        for call in response.tool_calls:
            call_id = name(call.call_id)
            verdicts = [verdict for verdict in response.verdicts if verdict.call_id == call.call_id]
            asked = [self._facts(action) | {"call_id": call_id} for action in call.actions]
            opened = _Call(agent.last_at, verdicts, asked)
            for facts in (facts for facts in denied if facts["call_id"] == call_id):
                self._tool(agent, opened, facts, agent.last_at)
            if asked and not denied:
                agent.calls[call_id] = opened
        while len(agent.calls) > max(_OPEN_CALLS, len(response.tool_calls)):
            self._give_up(agent, next(iter(agent.calls)))

    def _end_actions(self, agent: _Agent, turn: Turn, at: float) -> None:
        """End the spans of the actions that a request reports on. A request that is sent again finds none open."""
        reported: dict[str, list[Action]] = {name(item.call_id): [] for item in turn.new_items if item.is_tool_output}
        for action in turn.reported_actions if agent.calls else ():
            reported.setdefault(name(action.call_id), []).append(action)
        for call_id, actions in reported.items():
            if call := agent.calls.get(call_id):
                agent.last_at = max(agent.last_at, at)
                self._settle(agent, call, actions)
                if not any(facts["status"] == "running" for facts in call.open_actions):
                    self._give_up(agent, call_id)

    def _settle(self, agent: _Agent, call: _Call, actions: Iterable[Action]) -> None:
        """Give each action the place of the open one that it is: the one with its source, or else one of its tool."""
        running = []
        for action in actions:
            facts = self._facts(action)
            alike = [each for each in call.open_actions if each["tool"] == facts["tool"]]
            if same := [each for each in alike if each["source"] == facts["source"]] or alike:
                call.open_actions.remove(same[0])
            if action.status == "running":
                running.append(facts)
            else:
                self._tool(agent, call, facts, agent.last_at)
        call.open_actions += running

    def _give_up(self, agent: _Agent, call_id: str) -> None:
        """End the spans of a call's actions whose end no request has told."""
        call = agent.calls.pop(call_id)
        for facts in call.open_actions:
            self._tool(agent, call, facts, agent.last_at)

    def _facts(self, action: Action) -> Facts:
        output = {"output": text(action.output)} if self._with_text else {}
        return audit_facts.of_action(action, self._with_text) | output | {"source": hash(action.source)}

    def _tool(self, agent: _Agent, call: _Call, facts: Facts, until: float) -> None:
        arguments = {key: facts[key] for key in ("text", "folder", "files") if facts.get(key)}
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": facts["tool"],
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": facts["call_id"],
            "gen_ai.tool.call.arguments": _json(arguments),
            "gen_ai.tool.call.result": facts.get("output"),
            "process.exit.code": facts["exit_code"],
            "mitmcodex.action.kind": facts["kind"],
            "mitmcodex.action.status": facts["status"],
            **agent.shared,
        }
        parent, title = set_span_in_context(agent.span, Context()), f"execute_tool {facts['tool']}"
        span = self._tracer.start_span(title, parent, attributes=_given(attributes), start_time=_ns(call.asked_at))
        self._add_verdicts(span, call.verdicts, call.asked_at)
        _mark_error(span, facts["status"] if facts["status"] in ("failed", "denied") else "", _denied_by(call.verdicts))
        span.end(_ns(max(until, call.asked_at)))

    def _add_verdicts(self, span: Span, verdicts: Sequence[Ruling], at: float) -> None:
        """Add an event for each verdict. One denial is also in attributes, which more viewers can search."""
        all_facts = [audit_facts.of_verdict(verdict, self._with_text) for verdict in verdicts]
        for facts in all_facts:
            span.add_event("mitmcodex.verdict", _prefixed("verdict", facts), _ns(at))
        denials = [facts for facts in all_facts if facts["action"] in ("deny", "error")]
        if denials:
            span.set_attributes(_prefixed("denial", max(denials, key=lambda facts: facts["enforced"])))


def _shared(turn: Turn) -> Facts:
    return _given(
        {
            "gen_ai.provider.name": "openai",
            "gen_ai.conversation.id": name(turn.session or turn.thread),
            "mitmcodex.prompt": turn.prompt,
            "mitmcodex.thread": name(turn.thread),
            "mitmcodex.parent_thread": name(turn.parent_thread),
            "mitmcodex.project": name(turn.project),
            "mitmcodex.folder": name(turn.folder),
        }
    )


def _turn_attributes(turn: Turn, response: Response, prices: Mapping[str, Price] | None) -> Facts:
    attributes = {
        "gen_ai.request.model": name(turn.model),
        "gen_ai.request.stream": True,
        "gen_ai.response.id": name(response.id),
        "gen_ai.response.model": name(response.model),
        "gen_ai.response.time_to_first_chunk": response.first_output,
        "mitmcodex.outcome": response.outcome,
        "mitmcodex.account": response.account,
        "mitmcodex.attempts": len(response.attempts),
        "mitmcodex.cost": response.cost(prices),
    }
    if usage := response.usage:
        attributes |= {
            "gen_ai.usage.input_tokens": usage.input,
            "gen_ai.usage.cache_read.input_tokens": usage.cached,
            "gen_ai.usage.cache_write.input_tokens": usage.cache_write or None,
            "gen_ai.usage.output_tokens": usage.output,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning,
        }
    return attributes


def _texts(turn: Turn, response: Response) -> Facts:
    """Return what the user has just typed and what the model has said. The history is in the earlier spans."""
    typed = [_message("user", each.text) for each in turn.messages if each.is_new and each.is_typed][-3:]
    reason = "tool_call" if response.tool_calls else "stop" if response.outcome == "completed" else "error"
    answer = [_message("assistant", response.text) | {"finish_reason": reason}] if response.text else []
    return {"gen_ai.input.messages": _json(typed), "gen_ai.output.messages": _json(answer)}


def _message(role: str, content: str) -> Facts:
    return {"role": role, "parts": [{"type": "text", "content": text(content)}]}


def _is_last(turn: Turn, response: Response) -> bool:
    """Whether the thread now waits for a message. After a failure or a steer, more is likely to come."""
    if response.outcome == "completed":
        return not response.tool_calls and turn.metadata.get("request_kind") != "compaction"
    return response.outcome in ("denied", "cancelled")


def _denied_by(verdicts: Sequence[Ruling]) -> str:
    """Name the plugin and rule of an enforced denial. Viewers show this beside the error."""
    denials = (verdict for verdict in verdicts if verdict.enforced and verdict.action in ("deny", "error"))
    return next((f"{verdict.plugin}: {verdict.rule}".removesuffix(": ") for verdict in denials), "")


def _mark_error(span: Span, kind: str, description: str = "") -> None:
    if kind:
        span.set_attribute("error.type", kind)
        span.set_status(StatusCode.ERROR, description or None)


def _prefixed(prefix: str, facts: Facts) -> Facts:
    return _given({f"mitmcodex.{prefix}.{key}": value for key, value in facts.items()})


def _given(attributes: Facts) -> Facts:
    return {key: value for key, value in attributes.items() if value is not None and value != ""}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if value else ""


def _ns(seconds: float) -> int:
    return int(seconds * 1e9)

"""Put a rollout's lines together as turns.

A rollout lists items, and does not say where a request ended. Here a response is a run of the model's items, and its
request is the history before that run. Its counts follow it in a `token_usage_record`. Older versions have only
`token_count` events, which repeat, and which come before the items or after the tools' outputs. So a response stays
open until the next one starts.
"""

import re
from collections.abc import Iterator
from typing import Any

import attrs

from mitmcodex.actions import executions
from mitmcodex.captures.bodies import SplitBody, size_of
from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import CapturedTurn, QuotaUsed
from mitmcodex.captures.recording.lines import LOST
from mitmcodex.captures.rollouts.lines import RolloutLine
from mitmcodex.captures.threads import Thread
from mitmcodex.conversation.reply import Usage
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.headers import TURN_METADATA
from mitmcodex.protocol.items import COMPACTIONS, Item, Items, first_unanswered, is_typed
from mitmcodex.protocol.jsontext import as_list, as_object, as_text
from mitmcodex.protocol.quota import GENERAL, Window, number
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route
from mitmcodex.protocol.text import one_line

_COUNTS = ("input_tokens", "cached_input_tokens", "output_tokens", "reasoning_output_tokens")
_IS_EXECUTION = re.compile(rb'"type":\s*"(%b)"' % "|".join(executions.KINDS).encode()).search
_NOT_SENT = frozenset({"ghost_snapshot"})
_ABORTABLE = frozenset({"function_call", "custom_tool_call"})
_COPYING_SECONDS, _BETWEEN_COPIED_LINES = 1.0, 0.1
"""A fork's file may start with a copy of its parent's lines, with new times and no mark where they end.

The copy is taken to last that long, and then until the first pause, since no model answers as fast as Codex copies.
"""


@attrs.define(repr=False)
class _Response:
    items: Items
    size: int
    model: str
    started_at: float
    is_own: bool
    """False for a copy of the parent thread's."""
    output: list[Item] = attrs.field(factory=list)
    takes_output: bool = True
    id: str = ""
    usage: Usage | None = None
    quota: QuotaUsed = attrs.field(factory=dict)
    ended_at: float = 0.0
    aborted: bool = False
    executions: list[bytes] = attrs.field(factory=list)
    later_outputs: list[Item] = attrs.field(factory=list)


@attrs.define(repr=False)
class TurnBuilder:
    complete: bool = True
    """False while the history lacks its start, which is in a file that is gone."""
    _session: dict[str, Any] | None = None
    _thread: Thread = attrs.field(factory=Thread)
    _number: int = 0
    _model: str = ""
    _history: list[Item] = attrs.field(factory=list)
    _size: int = 0
    _stand_ins: dict[str, Item] = attrs.field(factory=dict)
    """For each call that lacks its output, the one that Codex makes up for a request and does not write down."""
    _open: _Response | None = None
    _ready: CapturedTurn | None = None
    _line: RolloutLine = attrs.field(factory=RolloutLine)
    _asked: RolloutLine = attrs.field(factory=RolloutLine)
    """The last line before the next request."""
    _copied_until: float = 0.0
    _has_records: bool = False
    _total: object = None
    _has_lost: bool = False

    def take(self, line: RolloutLine) -> CapturedTurn | None:
        """Take in a line, and return the turn that it shows to be over, if any. An unknown type changes nothing."""
        self._line, self._ready, payload = line, None, bytes(line.payload)
        if self._copied_until and line.at < self._copied_until:
            self._copied_until = max(self._copied_until, line.at + _BETWEEN_COPIED_LINES)
        match line.type:
            case "response_item":
                self._item(Item(payload))
            case "session_meta":
                self._start(jsontext.peek(payload))
            case "turn_context":
                self._model = as_text(jsontext.peek(payload).get("model")) or self._model
            case "token_usage_record":
                self._record(jsontext.peek(payload))
            case "compacted":
                self._compacted(jsontext.peek(payload))
            case "event_msg" if self._open and _IS_EXECUTION(payload, 0, 300):
                self._open.executions.append(payload)
            case "event_msg" if b'"item_completed"' not in payload[:40]:  # those repeat each item
                self._event(jsontext.peek(payload))
        return self._ready

    def end(self) -> CapturedTurn | None:
        self._ready = None
        self._close()
        return self._ready

    def lose_item(self) -> None:
        """A damaged line may have held one. The requests from here on are marked, until a compaction replaces it."""
        self._history.append(LOST)
        self._size += len(LOST.raw)
        self._has_lost = True

    def next_file(self) -> None:
        """Go on to the file that continues this one, and keep the history."""
        self._close()
        self._session, self._copied_until = None, 0.0

    def _start(self, session: dict[str, Any]) -> None:
        if self._session is None:
            self._session, self._asked = session, self._line
            if (thread := one_line(as_text(session.get("id")))) != self._thread.id:
                self._thread, self._number = Thread(thread), 0
            starts_copy = bool(session.get("forked_from_id")) and not session.get("history_base")
        else:
            starts_copy = session.get("id") != self._session.get("id") and not self._number
        if starts_copy and self._line.at:
            self._copied_until = self._line.at + _COPYING_SECONDS

    def _item(self, item: Item) -> None:
        if not item.type or item.type in _NOT_SENT:
            return
        if item.is_from_model:
            response = self._open if self._open and self._open.takes_output else self._begin()
            response.output.append(item)
        else:
            self._asked = self._line
            if self._open:
                self._open.takes_output = False
        if item.type in _ABORTABLE:
            aborted = {"type": f"{item.type}_output", "call_id": item.call_id, "output": "aborted"}
            self._stand_ins[item.call_id] = Item.of(aborted)
        elif item.is_tool_output:
            self._stand_ins.pop(item.call_id, None)
            if self._open:
                self._open.later_outputs.append(item)
        self._history.append(item)
        self._size += len(item.raw)

    def _record(self, record: dict[str, Any]) -> None:
        self._has_records = True
        response = self._count(as_object(record.get("usage")))
        response.takes_output = False
        response.id = as_text(record.get("response_id"))
        if response.output:  # a change of model first compacts with the old one, though the record names the new
            response.model = as_text(record.get("model")) or response.model
        if thread := record.get("thread_id"):
            response.is_own = thread == self._thread.id

    def _count(self, usage: dict[str, Any]) -> _Response:
        response = self._open if self._open and not (self._open.usage or self._open.aborted) else self._begin()
        response.usage = Usage(*(int(number(usage.get(key)) or 0) for key in _COUNTS))
        response.takes_output &= not response.output
        response.ended_at = self._line.at
        return response

    def _event(self, event: dict[str, Any]) -> None:
        match event.get("type"):
            case "token_count":
                self._token_count(as_object(event.get("info")), _quota(as_object(event.get("rate_limits"))))
            case "task_started":
                self._asked = self._line
            case "turn_aborted" if self._open:
                self._open.aborted, self._open.takes_output = True, False
            case "thread_rolled_back":
                prompts = [place for place, item in enumerate(self._history) if is_typed(item)]
                if undone := prompts[::-1][: int(number(event.get("num_turns")) or 0)]:
                    self._replace(self._history[: undone[-1]])

    def _token_count(self, info: dict[str, Any], quota: QuotaUsed) -> None:
        total, last = info.get("total_token_usage"), as_object(info.get("last_token_usage"))
        is_repeat, self._total = total in (None, self._total), total or self._total
        if not (self._has_records or is_repeat) and last.get("input_tokens"):
            self._count(last)
        # A repeat may have the quota of the next request's start, which can be days later.
        if self._open and not (is_repeat and (self._open.quota or self._open.aborted)):
            self._open.quota = self._open.quota | quota

    def _compacted(self, compacted: dict[str, Any]) -> None:
        if listed := as_list(compacted.get("replacement_history")):
            history, self.complete = list(map(Item.of, listed)), True
        else:  # older versions keep the prompts, and add a summary
            history = [item for item in self._history if item.role in ("developer", "user")]
            history.append(Item.of({"type": "compaction", "content": as_text(compacted.get("message"))}))
        if self._open and not self._open.output:
            self._open.output += [item for item in history if item.type in COMPACTIONS][-1:]
        self._replace(history)

    def _replace(self, history: list[Item]) -> None:
        self._history, self._size = history, size_of(tuple(history))
        if self._open:
            self._open.takes_output = False

    def _begin(self) -> _Response:
        self._close()
        own_from = number((self._session or {}).get("subagent_history_start_ordinal"))
        is_own = self._line.ordinal >= own_from if own_from else self._line.at >= self._copied_until
        at = self._asked.at or self._session_start()
        items = tuple(self._with_stand_ins() if self._stand_ins else self._history)
        self._open = _Response(items, size_of(items) if self._stand_ins else self._size, self._model, at, is_own)
        return self._open

    def _with_stand_ins(self) -> Iterator[Item]:
        for item in self._history:
            yield item
            if item.call_id in self._stand_ins:
                yield self._stand_ins[item.call_id]

    def _session_start(self) -> float:
        return RolloutLine(timestamp=as_text((self._session or {}).get("timestamp"))).at

    def _close(self) -> None:
        response, self._open = self._open, None
        # Without counts it is still streaming, or it broke off. Only the oldest versions never wrote any.
        if response and response.is_own and (response.usage or response.aborted or not self._is_counted()):
            self._number += 1
            self._ready = self._turn(response)

    def _is_counted(self) -> bool:
        return self._has_records or self._total is not None or self._line.ordinal > 0

    def _turn(self, response: _Response) -> CapturedTurn:
        items, session = response.items, self._session or {}
        if not self._thread.name:
            self._thread = _thread_of(self._thread.id, session, items)
        meta = TurnMetadata(
            kind="turn",
            number=self._number,
            thread=self._thread.id,
            model=one_line(response.model),
            target=Route().target,
            complete=self.complete and not (self._has_lost and any(item is LOST for item in items)),
            items=len(items),
            new_items=len(items) - first_unanswered(items),
            outcome="interrupted" if response.aborted and not response.usage else "completed",
            response_id=one_line(response.id),
            delivered_items=len(response.output),
            usage=response.usage,
            seconds=max(0.0, response.ended_at - response.started_at) if response.id else None,
        ).in_thread(self._thread)
        fields = {"model": response.model}
        prompt = as_text(as_object(session.get("base_instructions")).get("text"))
        if prompt and not any(b'"model.base_instructions"' in item.raw for item in items[:2]):
            fields["instructions"] = prompt
        head = jsontext.dumps(fields)[:-1] + b',"input":['
        return CapturedTurn(
            meta=meta,
            started_at=response.started_at,
            method="POST",
            body=SplitBody(head, items, b"]}", b",", response.size),
            status=200,
            response_body=tuple(response.output),
            noted_quota=response.quota,
            from_rollout=True,
            executions=tuple(response.executions),
            later_outputs=tuple(response.later_outputs),
        )


def _thread_of(thread: str, session: dict[str, Any], items: Items) -> Thread:
    """Describe a rollout's thread as the proxy would, from what the request's metadata would have said."""
    role = as_object(session.get("source")).get("subagent")
    spawn = as_object(as_object(role).get("thread_spawn"))
    facts = {
        "thread_source": session.get("thread_source"),
        "parent_thread_id": session.get("parent_thread_id") or spawn.get("parent_thread_id"),
        "forked_from_thread_id": session.get("forked_from_id"),
        "agent_name": session.get("agent_path"),
        "subagent_kind": as_text(role) or as_object(role).get("other"),
    }
    return Thread.of(Request(headers={"thread-id": thread, TURN_METADATA: jsontext.dumps(facts).decode()}, items=items))


def _quota(limits: dict[str, Any]) -> QuotaUsed:
    windows = {}
    for window in map(as_object, (limits.get("primary"), limits.get("secondary"))):
        if (used := number(window.get("used_percent"))) is not None:
            windows[Window(used, int(number(window.get("window_minutes")) or 0)).label] = used
    return {one_line(as_text(limits.get("limit_id"))) or GENERAL: windows} if windows else {}

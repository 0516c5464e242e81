"""Put a rollout's lines together as turns.

A rollout lists items, and does not say where a request ended. Here a response is a run of the model's items, and its
request is the history before that run. Its counts follow it in a `token_usage_record`. Older versions have only
`token_count` events, which repeat, and which come before the items or after the tools' outputs. So a response stays
open until the next one starts.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any, Literal

import attrs

from mitmcodex.actions import executions
from mitmcodex.captures.bodies import SplitBody, size_of
from mitmcodex.captures.guard_notes import GuardedText
from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.readings import Readings
from mitmcodex.captures.record import CapturedTurn, Origin
from mitmcodex.captures.recording.lines import LOST
from mitmcodex.captures.rollouts import context
from mitmcodex.captures.rollouts.bookmarks import Bookmark, Counts
from mitmcodex.captures.rollouts.context import Settings, Surroundings
from mitmcodex.captures.rollouts.copies import CopyClues, parent_in
from mitmcodex.captures.rollouts.lines import RolloutLine, seconds_in
from mitmcodex.captures.threads import Thread
from mitmcodex.conversation.reply import Usage
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import COMPACTIONS, Item, Items, first_unanswered, is_typed
from mitmcodex.protocol.jsontext import as_list, as_object, as_text
from mitmcodex.protocol.quota import number
from mitmcodex.protocol.routes import Route
from mitmcodex.protocol.text import one_line

_COUNTS = (
    "input_tokens",
    "cached_input_tokens",
    "output_tokens",
    "reasoning_output_tokens",
    "cache_write_input_tokens",
)
_IS_EXECUTION = re.compile(rb'"type":\s*"(%b)"' % "|".join(executions.KINDS).encode()).search
_KIND = re.compile(rb'\{"type": ?"(\w+)"').match
_TELLING = frozenset(
    {b"token_count", b"thread_settings_applied", b"task_started", b"turn_aborted", b"thread_rolled_back"}
)
_ENDING = frozenset({b"item_completed", *(kind.encode() for kind in executions.KINDS)})
_MANY = 10**9
_TARGET = Route().target
_NOT_SENT = frozenset({"ghost_snapshot"})
_ABORTABLE = frozenset({"function_call", "custom_tool_call"})


@attrs.define(repr=False)
class _Response:
    items: Items
    size: int
    settings: Settings
    started_at: float
    origin: Origin | Literal["copy"]
    prompt: Items
    """The last one before it, unless that is the parent thread's."""
    quota: dict[str, Readings]
    output: list[Item] = attrs.field(factory=list)
    takes_output: bool = True
    id: str = ""
    usage: Usage | None = None
    ended_at: float = 0.0
    aborted: bool = False
    executions: list[bytes] = attrs.field(factory=list)
    later_outputs: list[Item] = attrs.field(factory=list)


@attrs.define(repr=False)
class TurnBuilder:
    complete: bool = True
    """False while the history lacks its start, which is in a file that is gone."""
    bases: tuple[str, ...] = ()
    _session: dict[str, Any] | None = None
    _thread: Thread = attrs.field(factory=Thread)
    _number: int = 0
    _settings: Settings = attrs.field(factory=Settings)
    _sent: Settings = attrs.field(factory=Settings)
    """Those of the last request."""
    _updates_effort: bool = False
    """Whether an item tells the model of a new effort, so that the request's field stays as it was."""
    _prompt: Items = ()
    _quota: dict[str, Readings] = attrs.field(factory=dict)
    """What was read as the next request began."""
    _plan: str = ""
    _history: list[Item] = attrs.field(factory=list)
    _size: int = 0
    _unanswered: dict[str, str] = attrs.field(factory=dict)
    """The type of each call that lacks its output. Codex makes one up for a request, and does not write it down."""
    _open: _Response | None = None
    _ready: CapturedTurn | None = None
    _line: RolloutLine = attrs.field(factory=RolloutLine)
    _asked: RolloutLine = attrs.field(factory=RolloutLine)
    """The last line before the next request."""
    _clues: CopyClues = attrs.field(factory=CopyClues)
    _recorded: dict[Counts, None] = attrs.field(factory=dict)
    """Those of each `token_usage_record`, which a `token_count` then repeats."""
    _totals: dict[Counts, None] = attrs.field(factory=dict)
    """Each running total. Where two Codexes have the thread open, each repeats its own."""
    _total: Counts | None = None
    _has_lost: bool = False
    _context: bytes = b""
    _info: bytes = b""
    """The last `turn_context` and the last counts, which most lines of those kinds only repeat."""
    _surroundings: tuple[object, Surroundings] | None = None
    _turns: int = 0
    """Of this file."""
    _bookmark: Bookmark | None = None
    _guarded: GuardedText = attrs.field(factory=GuardedText)
    """Codex keeps what guards took out of its requests. No turn gets that text."""

    @property
    def bookmark(self) -> Bookmark | None:
        """The last place from which `resume` gives the same turns, but for their history."""
        if self._bookmark:
            self._bookmark.recorded = list(self._recorded)[: self._bookmark.record_count]
            self._bookmark.totals = list(self._totals)[: self._bookmark.total_count]
        return self._bookmark

    def resume(self, session: RolloutLine, mark: Bookmark) -> None:
        self.take(session)
        self.complete = self._clues.may_copy = False
        self._bookmark, self._turns, self._thread, self._number = mark, mark.turns, mark.thread, mark.number
        self._settings, self._plan, self._quota, self._total = mark.settings, mark.plan, dict(mark.quota), mark.total
        self._asked, self._recorded = RolloutLine(timestamp=mark.asked_at), dict.fromkeys(mark.recorded)
        self._totals = dict.fromkeys(mark.totals)

    def take(self, line: RolloutLine) -> CapturedTurn | None:
        """Take in a line, and return the turn that it shows to be over, if any. An unknown type changes nothing."""
        self._line, self._ready, payload = line, None, bytes(line.payload)
        if self._clues.may_copy:
            self._clues.take_line(line)
        match line.type:
            case "response_item":
                self._item(self._guarded.item(Item(payload)))
            case "event_msg":
                self._event(payload)
            case "turn_context" if payload != self._context:
                written = self._guarded.values(jsontext.peek(payload))
                self._context, self._settings = payload, self._settings.with_context(written)
                self._clues.take_prompt(written.get("turn_id"))
            case "token_usage_record":
                self._record(jsontext.peek(payload))
            case "session_meta":
                self._context = b""
                self._start(jsontext.peek(payload))
            case "compacted":
                self._compacted(jsontext.peek(payload))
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
        self._session, self._prompt, self._turns, self._bookmark = None, (), 0, None

    def _start(self, session: dict[str, Any]) -> None:
        for guarded in (as_text(session.get("id")), parent_in(session)):
            self._guarded.add_thread(guarded)
        if self._session is None:
            session = self._guarded.values(session)
            self._session, self._asked, self._surroundings = session, self._line, None
            if (thread := one_line(as_text(session.get("id")))) != self._thread.id:
                self._thread, self._number = Thread(thread), 0
            self._clues = CopyClues.of(session, self._line.at)
            self._settings = self._settings._replace(folder=as_text(session.get("cwd")))
        elif session.get("id") != self._session.get("id") and not (self._number or self._open):
            self._clues.take_other_start(as_text(session.get("id")))

    def _item(self, item: Item) -> None:
        if not (kind := item.type) or kind in _NOT_SENT:
            return
        if item.is_from_model:
            response = self._open if self._open and self._open.takes_output else self._begin()
            response.output.append(item)
            if kind in _ABORTABLE:
                self._unanswered[item.call_id] = kind
        else:
            self._asked = self._line
            self._updates_effort |= kind == "configuration_update"
            if self._clues.parent and is_typed(item):
                self._prompt = (item,)
            if self._open:
                self._open.takes_output = False
            if item.is_tool_output:
                self._unanswered.pop(item.call_id, None)
                if self._open:
                    self._open.later_outputs.append(item)
        self._history.append(item)
        self._size += len(item.raw)

    def _record(self, record: dict[str, Any]) -> None:
        usage, response = _usage(record.get("usage")), self._open
        if not (response and response.usage == usage and not response.id):
            if usage.input and (usage.input, usage.output) in self._recorded and not self._uncounted():
                return
            response = self._count(usage)
        self._recorded[usage.input, usage.output] = None
        response.takes_output = False
        response.id = as_text(record.get("response_id"))
        # A change of model first compacts with the old one, though the record names the new.
        if response.output and (model := as_text(record.get("model"))):
            response.settings = response.settings._replace(model=model)
        if thread := record.get("thread_id"):
            response.origin = "own" if thread == self._thread.id else "copy"

    def _uncounted(self) -> _Response | None:
        """Return the open response, if it still waits for its counts."""
        return self._open if self._open and not (self._open.usage or self._open.aborted) else None

    def _count(self, usage: Usage) -> _Response:
        response = self._uncounted() or self._begin()
        response.usage = usage
        response.takes_output &= not response.output
        response.ended_at = self._line.at
        return response

    def _event(self, payload: bytes) -> None:
        """Most events only repeat an item. Codex writes the type first, so they need no decoding."""
        kind = found[1] if (found := _KIND(payload)) else b""
        if kind == b"token_count":
            self._token_count(payload)
        elif self._open and (not kind or kind in _ENDING) and _IS_EXECUTION(payload, 0, 300):
            self._open.executions.append(payload)
        elif not kind or kind in _TELLING:
            self._other_event(payload)

    def _other_event(self, payload: bytes) -> None:
        self._context, event = b"", jsontext.peek(payload)
        match event.get("type"):
            case "token_count":
                self._token_count(payload)
            case "thread_settings_applied":
                self._settings = self._settings.with_applied(as_object(event.get("thread_settings")))
            case "task_started":
                self._asked = self._line
                self._clues.take_prompt(event.get("turn_id"))
            case "turn_aborted" if self._open:
                self._open.aborted, self._open.takes_output = True, False
            case "thread_rolled_back":
                prompts = [place for place, item in enumerate(self._history) if is_typed(item)]
                if undone := prompts[::-1][: int(number(event.get("num_turns")) or 0)]:
                    self._replace(self._history[: undone[-1]])

    def _token_count(self, payload: bytes) -> None:
        encoded, limits = context.token_count_in(payload)
        is_repeat, self._info = encoded == self._info or not self._take_counts(jsontext.peek(encoded)), encoded
        response = self._open
        quota, plan = context.limits_in(limits, self._line)
        self._plan = plan or self._plan
        if response and not (is_repeat and (response.usage or response.aborted)):
            response.quota |= quota
            return
        self._quota |= quota  # a repeat may come as the next request starts, which can be days later
        if response and response.usage and quota.keys() - response.quota.keys() and self._asked.at <= response.ended_at:
            response.quota = quota | response.quota

    def _take_counts(self, info: dict[str, Any]) -> bool:
        """Count the response that a `token_count` tells of. Returns False if it only repeats an earlier one."""
        if not (written := info.get("total_token_usage")):
            return False
        total, before, waiting = _counts(written), self._total, self._uncounted()
        last = _usage(info.get("last_token_usage"))
        is_inherited = before is None and self._clues.parent and total != (last.input, last.output)
        is_repeat = total == before or (not waiting and (total in self._totals or is_inherited))
        self._total, self._totals[total] = total, None
        # An older version, which writes no records, may have resumed the thread.
        if not is_repeat and last.input and (waiting or (last.input, last.output) not in self._recorded):
            self._count(last)
        return not is_repeat

    def _compacted(self, compacted: dict[str, Any]) -> None:
        if listed := as_list(compacted.get("replacement_history")):
            history, self.complete = [self._guarded.item(Item.of(each)) for each in listed], True
        else:  # older versions keep the prompts, and add a summary
            history = [item for item in self._history if item.role in ("developer", "user")]
            summary = self._guarded.values(as_text(compacted.get("message")))
            history.append(Item.of({"type": "compaction", "content": summary}))
        if self._open and not self._open.output:
            self._open.output += [item for item in history if item.type in COMPACTIONS][-1:]
        self._replace(history)

    def _replace(self, history: list[Item]) -> None:
        self._history, self._size = history, size_of(tuple(history))
        self._updates_effort = any(item.type == "configuration_update" for item in history)
        if self._open:
            self._open.takes_output = False

    def _begin(self) -> _Response:
        self._close()
        line = self._line
        if line.offset and line.type == "response_item" and self._thread.name and self._clues.is_settled:
            place = line.offset, line.number, self._turns, self._thread, self._number
            told = self._settings, self._plan, dict(self._quota), self._asked.timestamp, self._total
            self._bookmark = Bookmark(*place, *told, len(self._recorded), len(self._totals))
        if self._updates_effort and self._sent.model == self._settings.model:
            self._context, self._settings = b"", self._settings._replace(effort=self._sent.effort)
        self._sent, origin = self._settings, self._clues.origin(self._line)
        at = self._asked.at or self._session_start()
        items = tuple(self._with_stand_ins() if self._unanswered else self._history)
        size = size_of(items) if self._unanswered else self._size
        self._open, self._quota = _Response(items, size, self._sent, at, origin, self._prompt, self._quota), {}
        return self._open

    def _with_stand_ins(self) -> Iterator[Item]:
        for item in self._history:
            yield item
            if item.call_id in self._unanswered:
                yield _stand_in(self._unanswered[item.call_id], item.call_id)

    def _session_start(self) -> float:
        return seconds_in(as_text((self._session or {}).get("timestamp")))

    def _close(self) -> None:
        response, self._open = self._open, None
        if response is None:
            return
        if response.origin == "copy":
            self._prompt = () if self._prompt is response.prompt else self._prompt
        # Without counts it is still streaming, or it broke off. Only the oldest versions never wrote any.
        elif response.usage or response.aborted or not self._is_counted():
            self._number, self._turns = self._number + 1, self._turns + 1
            self._ready = self._turn(response, response.origin)

    def _is_counted(self) -> bool:
        return bool(self._recorded) or self._total is not None or self._line.ordinal > 0

    def _turn(self, response: _Response, origin: Origin) -> CapturedTurn:
        items, settings, session, thread = response.items, response.settings, self._session or {}, self._thread
        if not thread.name:
            parent = self._clues.parent
            thread = context.thread_of(thread.id, session, parent, response.prompt if parent else items)
            self._thread = thread if origin == "own" else self._thread
        if not self._surroundings or self._surroundings[0] != (settings, items[:2]):
            self._surroundings = (settings, items[:2]), Surroundings.of(session, settings, items[:2])
        around = self._surroundings[1]
        meta = TurnMetadata(
            kind="turn",
            number=self._number,
            thread=self._thread.id,
            thread_name=thread.name,
            thread_kind=thread.kind,
            parent_thread=thread.parent,
            model=around.model,
            tier=settings.tier,
            target=_TARGET,
            complete=self.complete and not (self._has_lost and any(item is LOST for item in items)),
            items=len(items),
            new_items=len(items) - first_unanswered(items),
            outcome="interrupted" if response.aborted and not response.usage else "completed",
            response_id=response.id and one_line(response.id),
            delivered_items=len(response.output),
            usage=response.usage,
            seconds=max(0.0, response.ended_at - response.started_at) if response.id else None,
        )
        return CapturedTurn(
            meta=meta,
            started_at=response.started_at,
            method="POST",
            body=SplitBody(around.head, items, b"]}", b",", response.size),
            status=200,
            response_body=tuple(response.output),
            noted_quota=sum(response.quota.values(), ()),
            from_rollout=True,
            origin=origin,
            folder=settings.folder,
            repository=around.repository,
            login=around.login,
            plan=self._plan,
            bases=self.bases,
            executions=self._guarded.executions(response.executions, response.later_outputs),
            later_outputs=tuple(response.later_outputs),
        )


@functools.lru_cache(64)
def _stand_in(call_type: str, call_id: str) -> Item:
    return Item.of({"type": f"{call_type}_output", "call_id": call_id, "output": "aborted"})


def _counts(written: object) -> Counts:
    counts = as_object(written)
    asked, answered = counts.get("input_tokens"), counts.get("output_tokens")
    return (asked, answered) if type(asked) is int and type(answered) is int else (int(number(asked) or 0), 0)


def _usage(written: object) -> Usage:
    counts = map(as_object(written).get, _COUNTS)
    return Usage(*[each if type(each) is int and 0 <= each < _MANY else int(number(each or 0) or 0) for each in counts])

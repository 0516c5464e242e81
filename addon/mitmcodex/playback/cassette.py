"""A run as a cassette holds it: for each turn, what it adds to its thread and what it got, and nothing that varies.

Threads end their turns in any order, so turns are collected first, and are then sorted by thread and renumbered.
Memory follows the conversation, since a turn keeps only what it adds.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import attrs

from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.recording.shorthand import STALL
from mitmcodex.captures.transcripts import Transcripts
from mitmcodex.conversation.prices import tier_of
from mitmcodex.conversation.reply import Usage, item_in
from mitmcodex.conversation.sameness import shared_start
from mitmcodex.playback.matching import Matcher, base_prompt
from mitmcodex.playback.reducing import reduced, replayed_items
from mitmcodex.playback.stable import Renumbering, spare_items
from mitmcodex.playback.subagents import agent_name
from mitmcodex.playback.varying import (
    DATES,
    IDS_OF_REQUEST,
    TODAY,
    contexts,
    days_in,
    distinct_folders,
    is_prompt,
    is_varying_header,
)
from mitmcodex.protocol import events, jsontext, routes
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.items import Item, Items
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.protocol.request import Request

_CLOCKS = ("resets_at", "resets_in_seconds")


@attrs.define(repr=False, eq=False, kw_only=True)
class Step:
    """One turn, or one call to a sibling route."""

    number: int
    """In the capture that it came from."""
    meta: TurnMetadata
    started_at: float
    shell: Request
    """The request without its items, and with the fields and headers that are kept."""
    ignored: dict[str, bytes] = attrs.field(factory=dict)
    """The fields that are not."""
    question: tuple[object, ...] = ()
    """Equal for two requests that match each other."""
    folders: tuple[str, ...] = ()
    keep: int = 0
    adds: Items = ()
    asked: Request | None = None
    """The client's whole request, if a plugin rewrote it."""
    output: Items = ()
    unfinished: Items = ()
    body: bytes | None = None
    context_tokens: int = 0
    keys: dict[str, Any] = attrs.field(factory=dict)
    """The other keys of its line."""


@attrs.define(repr=False)
class _Thread:
    steps: list[Step] = attrs.field(factory=list)
    history: Items = ()
    kept: Items = ()
    output: Items = ()
    folders: tuple[str, ...] = ()


@attrs.define(repr=False)
class Cassette:
    full: bool = False
    """Whether to keep what only a strict match compares."""
    keeps_counts: bool = False
    """Whether to keep what `usage` needs: each turn's token counts, tier and times."""
    matcher: Matcher = attrs.field(factory=Matcher)
    """The settings that it keeps."""
    _threads: dict[str, _Thread] = attrs.field(factory=lambda: defaultdict(_Thread))
    _turn_count: int = 0
    _has_models: bool = False
    _values: dict[bytes, bytes] = attrs.field(factory=dict)
    """One copy of each field, such as a tool list."""

    @classmethod
    def of(
        cls,
        capture: Iterable[CapturedTurn],
        *,
        full: bool = False,
        keeps_counts: bool = False,
        matcher: Matcher | None = None,
    ) -> Self:
        cassette, transcripts = cls(full, keeps_counts, matcher or Matcher()), Transcripts()
        for turn in capture:
            asked = transcripts.begin(turn).request if turn.meta.rewrites else turn.request
            if turn.meta.socket:
                transcripts.end(turn, asked, turn.meta.complete)
            cassette.add(turn, asked)
        return cassette

    @property
    def turns(self) -> list[Step]:
        return [step for step in self._steps() if step.meta.kind == "turn"]

    @property
    def has_calls(self) -> bool:
        """Whether it holds a call to a sibling route with text, such as a web search."""
        return any(step.meta.kind != "turn" and step.shell.route.carries_text for step in self._steps())

    def add(self, turn: CapturedTurn, asked: Request) -> None:
        meta, request = turn.meta, turn.request
        self._turn_count += meta.kind == "turn"
        if not self._wants(turn):
            return
        thread = self._threads[meta.thread]
        facts = attrs.evolve(meta, frame=None, client_headers={}, pacing=[])
        step = Step(number=self._turn_count, meta=facts, started_at=turn.started_at, shell=self._shell(request))
        if meta.kind == "turn":
            self._add_history(step, request, thread)
            step.context_tokens = _context_tokens(turn)
            thread.output = step.output = self._reduced(tuple(turn.reply.items))
        else:
            step.adds, step.folders = self._reduced_history(request), distinct_folders(request.items)
        if meta.rewrites:
            step.asked = attrs.evolve(self._shell(asked), items=self._reduced_history(asked))
        _add_ending(step, turn)
        if self.keeps_counts:
            step.keys |= _counts_of(turn)
        elif _compacts_by_itself(request):
            _keep_tokens(thread.steps)
        thread.steps.append(step)

    def renumbered(
        self, first: int = 1, taken: frozenset[str] = frozenset(), earlier: Iterable[Item] = ()
    ) -> Iterator[tuple[str, Step]]:
        """Yield each turn with its name, in the cassette's order. The arguments describe a file to add to."""
        steps = self._steps()
        items = [item for step in steps for item in step.adds]
        prompts = [TODAY.sub("", item.text) for item in items if is_prompt(item)]
        named_days = frozenset(day for day in days_in(items) if any(day in text for text in prompts))
        said = (item.text for step in steps for item in step.output if item.is_tool_call)
        used_dates = frozenset(date for text in said for date in DATES.findall(text))
        stable = Renumbering(self.full, named_days, taken, spare_items(earlier, items), used_dates)
        telling = _telling_fields(steps)
        for number, step in enumerate(steps, first):
            name = f"t{number}"
            adds, output, unfinished, asked = (
                tuple(stable.item(item, name, step.folders) for item in items)
                for items in (step.adds, step.output, step.unfinished, step.asked.items if step.asked else ())
            )
            more = {field: step.ignored.get(field, b"null") for field in telling[step.question]}
            shell = attrs.evolve(step.shell, fields={**step.shell.fields, **more})
            whole = step.asked and attrs.evolve(step.asked, fields={**step.asked.fields, **more}, items=asked)
            yield name, attrs.evolve(step, shell=shell, asked=whole, adds=adds, output=output, unfinished=unfinished)

    def _steps(self) -> list[Step]:
        return [step for thread in sorted(self._threads.values(), key=self._place) for step in thread.steps]

    def _place(self, thread: _Thread) -> tuple[float, str, float]:
        """Return a thread's sort key. Subagents start in any order, so they follow their root by name."""
        name, first = agent_name(thread.kept), thread.steps[0]
        root = first
        for _ in range(name.count("/") - 1):
            if parent := self._threads.get(root.meta.parent_thread):
                root = parent.steps[0]
        return root.started_at, name, first.started_at

    def _wants(self, turn: CapturedTurn) -> bool:
        meta, route = turn.meta, turn.request.route
        if route.name == routes.MODELS and self.full and turn.status == 200 and not self._has_models:
            self._has_models = True  # the base prompt comes from there
            return True
        if meta.kind == "turn" and (turn.request.opaque is not None or (meta.socket and not meta.complete)):
            return False
        return route.carries_text and not (meta.prewarm or turn.resent)

    def _shell(self, request: Request) -> Request:
        fields = self._settings(request)
        if request.route.is_turn and not self.full:
            schema = as_object(request.get("text")).get("format")
            fields = {"text": jsontext.dumps({"format": schema})} if schema else {}
        elif not self.full:
            fields = {name: value for name, value in fields.items() if name not in ("instructions", "tools")}
        headers = {name: value for name, value in sorted(request.headers.items()) if not is_varying_header(name)}
        usual = {name: request.fields[name] for name in ["model"] if name in request.fields}
        usual |= {"stream": b"true"} if request.route.is_turn else {}
        return attrs.evolve(request, headers=headers if self.full else {}, fields=usual | fields, items=())

    def _settings(self, request: Request) -> dict[str, bytes]:
        settings = sorted((name, value) for name, value in request.fields.items() if name not in IDS_OF_REQUEST)
        return {name: self._values.setdefault(value, value) for name, value in settings}

    def _add_history(self, step: Step, request: Request, thread: _Thread) -> None:
        goes_on = bool(thread.history) and request.items[: len(thread.history)] == thread.history
        if goes_on:
            new = self._reduced(request.items[len(thread.history) :])
            kept, folders = thread.kept + new, tuple(dict.fromkeys(thread.folders + distinct_folders(new)))
            keep = len(thread.kept) + shared_start(thread.output, new)
        else:
            kept = self._reduced_history(request)
            folders, keep = distinct_folders(kept), shared_start(thread.kept + thread.output, kept)
        step.keep = keep if folders == thread.folders else 0  # a new folder is hidden in the old items too
        step.adds, step.folders = kept[step.keep :], folders
        step.question = request.model, len(kept), *(hash(item.text) for item in kept[-3:] if not contexts(item))
        step.ignored = {name: value for name, value in self._settings(request).items() if not self.full}
        step.ignored.pop("previous_response_id", None)
        if not self.full and (prompt := base_prompt(request)):
            step.ignored["instructions"] = self._values.setdefault(encoded := jsontext.dumps(prompt), encoded)
        thread.history, thread.kept, thread.folders = request.items, kept, folders

    def _reduced(self, items: Items) -> Items:
        return tuple(filter(None, (reduced(item, full=self.full) for item in items)))

    def _reduced_history(self, request: Request) -> Items:
        kept = (reduced(item, is_first=is_first, full=self.full) for item, is_first in replayed_items(request))
        return tuple(filter(None, kept))


def _telling_fields(steps: list[Step]) -> Mapping[tuple[object, ...], list[str]]:
    """For each question, name the ignored fields that must stay because they alone tell its requests apart."""
    alike: dict[tuple[object, ...], list[dict[str, bytes]]] = defaultdict(list)
    for step in steps:
        alike[step.question].append(step.ignored)
    return {
        question: sorted(name for name in set[str]().union(*group) if len({each.get(name) for each in group}) > 1)
        for question, group in alike.items()
    }


def _add_ending(step: Step, turn: CapturedTurn) -> None:
    meta, keys = turn.meta, step.keys
    if turn.status != 200:
        keys["status"] = turn.status
    if meta.kind != "turn" or turn.status not in (200, None):
        step.body = _without_clocks(turn.response_body) if turn.status != 200 else turn.response_body
        wanted = {
            name: value for name, value in turn.response_headers.items() if name in ("content-type", "retry-after")
        }
        keys |= {"response_headers": wanted} if wanted else {}
    if meta.kind != "turn":
        return
    if meta.outcome != "completed":
        keys["outcome"] = meta.outcome
        step.unfinished = () if meta.outcome == "denied" else _unfinished(turn.events)
    if meta.error_code:
        keys |= {"error_code": meta.error_code, "error_message": meta.error_message}
    if meta.error_code == STALL and meta.seconds:
        keys["seconds"] = meta.seconds
    if withheld := sum(map(bool, map(reduced, turn.reply.items[meta.delivered_items :]))):
        keys["delivered_items"] = len(step.output) - withheld
    last = turn.reply.terminal
    if last and meta.outcome in ("failed", "incomplete"):
        keys["ending"] = _ending(last, ("status", "error", "incomplete_details"))
    elif last and turn.reply.response.get("end_turn") is False:  # Codex then asks again
        keys["ending"] = _ending(last, ("end_turn",))


def _ending(last: Event, wanted: tuple[str, ...]) -> dict[str, Any]:
    event = jsontext.peek(_without_clocks(last.data))
    if last.type == events.ERROR:
        return {key: value for key, value in event.items() if key not in ("headers", "sequence_number")}
    response = as_object(event.get("response"))
    return {"type": last.type, "response": {key: response[key] for key in wanted if response.get(key) is not None}}


def _without_clocks(body: bytes) -> bytes:
    document = jsontext.peek(body)
    found = [as_object(document.get("error")).pop(key, None) for key in _CLOCKS]
    return jsontext.dumps(document) if any(found) else body


def _unfinished(stream: list[Event]) -> Items:
    """Return the message that was streaming when the response broke off. A client may wait for it to steer."""
    item, text = None, ""
    for event in stream:
        if event.type in (events.ITEM_ADDED, events.ITEM_DONE):
            item, text = item_in(event) if event.type == events.ITEM_ADDED else None, ""
        elif event.type == "response.output_text.delta":
            text += as_text(event.json().get("delta"))
    if item is None or item.type != "message":
        return ()
    whole = Item.of(item.json() | {"content": [{"type": "output_text", "text": text}]})
    return (reduced(whole) or whole,)


def _counts_of(turn: CapturedTurn) -> dict[str, Any]:
    meta = turn.meta
    facts = {
        "at": round(turn.started_at, 3),
        "seconds": round(meta.seconds or 0, 3),
        "answered_by": meta.answered_by,
        "tier": meta.tier or tier_of(turn.request, {}),
        "usage": meta.usage and meta.usage.as_stored(),
    }
    return {key: value for key, value in facts.items() if value}


def _compacts_by_itself(request: Request) -> bool:
    if as_object(request.turn_metadata.get("compaction")).get("trigger") == "manual":
        return False
    return is_compaction(request)


def is_compaction(request: Request) -> bool:
    is_labelled = request.route.name == routes.COMPACT or request.turn_metadata.get("request_kind") == "compaction"
    return is_labelled or any(item.type == "compaction_trigger" for item in request.items[-1:])


def _context_tokens(turn: CapturedTurn) -> int:
    total, used = as_object(turn.reply.response.get("usage")).get("total_tokens"), turn.meta.usage or Usage()
    return total if isinstance(total, int) and total > 0 else used.input + used.output


def _keep_tokens(steps: list[Step]) -> None:
    """Keep the last token count, rounded up, since it is what makes Codex compact."""
    for step in reversed(steps):
        if total := step.context_tokens:
            unit = 10 ** max(0, len(str(total)) - 2)
            step.keys["context_tokens"] = -(-total // unit) * unit
            return

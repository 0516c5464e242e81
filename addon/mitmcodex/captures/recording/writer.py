"""Write a recording. A turn costs what it adds: its history is compared by the items' hashes."""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import attrs
import msgspec
from cachetools import LRUCache
from msgspec import Raw

from mitmcodex.captures import readings
from mitmcodex.captures.bodies import SplitBody, raw_of
from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.recording import deltas, lines
from mitmcodex.captures.recording.values import LARGE, Texts, ValueWriter, fits_a_line, long_strings
from mitmcodex.conversation.reply import item_in
from mitmcodex.protocol import events, jsontext
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.items import Item, Items
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route
from mitmcodex.protocol.text import size_text

_THREADS = 256
_SHARED_TEXTS = 16
_LONGEST_HELD_TEXT = 256 * 1024
_FEW = 16
"""More items than this are looked up in the history, to be written as ranges."""
_ECHO = 512
"""A larger event about the whole response repeats the request's settings, instructions and tools."""
_USUAL = TurnMetadata(kind="turn", outcome="completed", target=Route().target).dump()
_OPTIONAL_TEXTS = ("code", "message", "note", "reason")


class TooLarge(ValueError):
    """The turn is past the limits that readers enforce."""


@attrs.frozen
class _Previous:
    name: str
    hashes: "array[int]"
    """The hashes of its input items, and then of its output."""
    texts: Texts
    """The long strings of its output, which the client will send back."""


@attrs.define(repr=False)
class RecordingWriter:
    """Encodes turns as lines that refer to earlier ones. After an error, or lost lines, take a new writer."""

    _values: ValueWriter = attrs.field(factory=lambda: ValueWriter([lines.HEADER]))
    _previous: LRUCache[str, _Previous] = attrs.field(factory=lambda: LRUCache(_THREADS))
    _serials: Iterator[int] = attrs.field(factory=lambda: itertools.count(1))
    _hashed: "tuple[Items, array[int]]" = attrs.field(factory=lambda: ((), array("q")))
    """The one history that is kept alive, because the next turn most often starts with it."""

    def encode(self, turn: CapturedTurn) -> bytes:
        """The turn's line, after those of what is new in it. Raises `TooLarge`."""
        meta, name = turn.meta, f"t{next(self._serials)}"
        thread = meta.thread or meta.socket or ""
        is_history = meta.kind == "turn" and meta.complete and not turn.resent
        previous = self._previous.get(thread) if is_history else None
        line = {"turn": name, **_facts(turn)}
        hashes = self._add_request(line, turn, previous, thread)
        output, texts = self._add_response(line, turn, thread)
        if is_history:
            held = {text: path for text, path in texts.items() if len(text) < _LONGEST_HELD_TEXT}
            self._previous[thread] = _Previous(name, hashes + _hashes(output), held)
        made, self._values.lines = [*self._values.lines, msgspec.json.encode(line) + b"\n"], []
        answer = sum([len(event.data) for event in turn.events]) or len(turn.response_body)
        size = turn.body_size + len(meta.frame or b"") + answer
        if max(map(len, made)) > lines.MAX_LINE or size > lines.MAX_TURN:
            raise TooLarge(f"a turn of {size_text(size)} is past the limits of a recording")
        if max(len(hashes), len(turn.events)) > lines.MAX_PARTS:
            raise TooLarge(f"a turn has more than {lines.MAX_PARTS:,} items or events")
        return b"".join(made)

    def _add_request(
        self, line: dict[str, Any], turn: CapturedTurn, previous: _Previous | None, thread: str
    ) -> "array[int]":
        body = _markable(turn.split_body)
        hashes, base = self._history_hashes(body.items), previous.hashes if previous else array("q")
        keep, texts = _shared_start(hashes, base), previous.texts if previous else {}
        if not all(map(_is_readable, body.items[keep:])):
            body, hashes, keep = SplitBody(body.joined), array("q"), 0
        adds = self._listed(body.items[keep:], base, texts)
        if previous and (keep or any(isinstance(part, list) for part in adds)):
            line["extends"] = previous.name
            if keep < len(base):
                line["keep"] = keep
        line |= self._around(body, adds, ("request", thread))
        line["headers"] = self._headers(turn.headers, ("headers", thread))
        if turn.meta.client_headers != turn.headers:
            line["client_headers"] = self._headers(turn.meta.client_headers, ("client", thread))
        if turn.meta.frame is not None:
            frame = _markable(_split_frame(turn.meta.frame, body.items[len(hashes) - turn.meta.new_items :]))
            start = len(hashes) - len(frame.items)
            is_tail = frame.items and start >= 0 and body.items[start:] == frame.items
            own = [[start, len(hashes)]] if is_tail else self._listed(frame.items, hashes, texts)
            line["frame"] = self._around(frame, own, ("frame", thread))
        return hashes

    def _history_hashes(self, items: Items) -> "array[int]":
        before, hashes = self._hashed
        is_longer = items[: len(before)] == before
        self._hashed = items, hashes + _hashes(items[len(before) :]) if is_longer else _hashes(items)
        return self._hashed[1]

    def _around(self, body: SplitBody, adds: Sequence[object], role: tuple[str, str]) -> dict[str, object]:
        template = body.head + lines.ITEMS + body.tail if body.items else body.head
        keys: dict[str, object] = {"adds": adds} if adds else {}
        if body.separator != b",":
            keys["separator"] = body.separator.decode()
        return keys | {"request": Raw(self._values.document(template, role))}

    def _listed(self, items: Items, base: "array[int]", texts: Texts) -> list[str | list[int]]:
        places = {digest: place for place, digest in enumerate(base)} if len(items) > _FEW else {}
        parts: list[str | list[int]] = []
        for item in items:
            digest, last = hash(item.raw), parts[-1] if parts else None
            if isinstance(last, list) and last[1] < len(base) and base[last[1]] == digest:
                last[1] += 1
            elif digest in places:
                parts.append([places[digest], places[digest] + 1])
            else:
                parts.append(self._values.name(item.raw, "item", texts))
        return parts

    def _add_response(self, line: dict[str, Any], turn: CapturedTurn, thread: str) -> tuple[Items, Texts]:
        if turn.status != 200:
            line["status"] = turn.status
        line["response_headers"] = self._headers(turn.response_headers, ("response", thread))
        if not turn.is_streamed:
            line["body"] = Raw(self._values.document(turn.response_body, ("body", turn.meta.target)))
            return (), {}
        done = [event for event in turn.events if event.type == events.ITEM_DONE]
        output = {event.data: item for event in done if (item := item_in(event)) and _is_readable(item)}
        names = {item.raw: self._values.name(item.raw, "item") for item in output.values()}
        large = [raw for raw in names if len(raw) > 2 * LARGE and fits_a_line(raw)]
        found = [pair for raw in large for pair in long_strings(raw, names[raw])]
        texts = dict(sorted(found, key=lambda pair: -len(pair[0]))[:_SHARED_TEXTS]) if found else {}
        written = []
        for kind, group in itertools.groupby(turn.events, attrgetter("type")):
            run = list(group)
            if run[1:] and kind.endswith(".delta") and (packed := deltas.pack(run, texts)):
                written.append(packed)
                continue
            for event in run:
                if item := output.get(event.data):
                    written.append(self._values.inline(event.data, {item.raw: names[item.raw]}))
                elif len(event.data) > _ECHO and b'"response":{' in event.data:
                    written.append(self._values.document(event.data, (kind, thread), texts))
                else:
                    written.append(self._values.inline(event.data, texts))
        if output:
            line["output"] = [names[item.raw] for item in output.values()]
        line["events"] = Raw(jsontext.join_elements(written))
        return tuple(output.values()), texts

    def _headers(self, headers: Headers, role: tuple[str, str]) -> Raw:
        return Raw(self._values.document(jsontext.dumps(headers), role))


def _facts(turn: CapturedTurn) -> dict[str, Any]:
    """Return the facts that open a turn's line, which are all that totals need."""
    known = attrs.asdict(turn.meta, recurse=False)
    del known["frame"], known["client_headers"]
    facts: dict[str, Any] = {"at": turn.started_at}
    facts |= {key: value for key, value in known.items() if value != _USUAL.get(key) or key in lines.ALWAYS_WRITTEN}
    if turn.meta.usage:
        facts["usage"] = turn.meta.usage.as_stored()
    for key in ("attempts", "verdicts"):
        if key in facts:
            listed = msgspec.to_builtins(known[key])
            facts[key] = [{k: v for k, v in each.items() if v or k not in _OPTIONAL_TEXTS} for each in listed]
    used, resets = readings.apart(turn.quota)
    optional = {
        "account": turn.meta.account,
        "quota": used,
        "quota_resets": resets,
        "method": turn.method != "POST" and turn.method,
        "url": turn.url,
        "rebuilt": turn.rebuilt,
        "resent": turn.resent,
    }
    return facts | {key: value for key, value in optional.items() if value}


def _split_frame(frame: bytes, new: Items) -> SplitBody:
    """Split a frame around its items. One that holds just the new items, as most do, is not parsed."""
    head, found, tail = frame.partition(b'"input":[%b]' % b",".join(map(raw_of, new)))
    if new and found:
        return SplitBody(head + b'"input":[', new, b"]" + tail)
    try:
        return SplitBody.of(Request.parse(Route(), {}, frame), frame)
    except jsontext.Malformed:
        return SplitBody(frame)


def _markable(body: SplitBody) -> SplitBody:
    """Return the body unsplit if it contains the mark that stands for its items."""
    return SplitBody(body.joined) if body.items and lines.ITEMS in body.head + body.tail else body


def _is_readable(item: Item) -> bool:
    """Whether an item is shallow enough for a line of its own. A deeper one stays inside its body or its event."""
    try:
        jsontext.check_depth(item.raw)
    except jsontext.TooDeep:
        return False
    return True


def _hashes(items: Sequence[Item]) -> "array[int]":
    return array("q", list(map(hash, map(raw_of, items))))


def _shared_start(ours: "array[int]", theirs: "array[int]") -> int:
    """Count the leading hashes that two histories share. It looks from the end, where two turns differ."""
    count = min(len(ours), len(theirs))
    start = max(0, count - _FEW)
    if ours[:start] != theirs[:start]:
        start = 0
    return next((index for index in range(start, count) if ours[index] != theirs[index]), count)

"""The turns of one recording, line by line. A file may hold several recordings, each after its own header."""

import difflib
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, BinaryIO

import attrs
import msgspec

from mitmcodex.captures import readings
from mitmcodex.captures.bodies import SplitBody
from mitmcodex.captures.damage import Damage
from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import CapturedTurn, Detail
from mitmcodex.captures.recording import lines, shorthand
from mitmcodex.captures.recording.deltas import Run
from mitmcodex.captures.recording.histories import Histories, History
from mitmcodex.captures.recording.lines import BadLine, Line
from mitmcodex.captures.recording.names import Names, quoted, too_large
from mitmcodex.protocol import events, jsontext, sse
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.items import Items, first_unanswered
from mitmcodex.protocol.routes import Route
from mitmcodex.protocol.text import printable

_LINE = msgspec.json.Decoder(Line)
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_BY_WINDOW = msgspec.json.Decoder(dict[str, dict[str, float]])
_RUN = msgspec.json.Decoder(Run)
_FACTS = frozenset(attrs.fields_dict(TurnMetadata)) - {"version", "frame", "client_headers"}
_KEYS = _FACTS | {field.encode_name for field in msgspec.structs.fields(Line)} | {"account"}
_GUESSES = {"input": "adds", "prompt": "adds", "answer": "output", "response": "output", "error": "fault"}
_TEXT_FACTS = ("thread", "model", "target", "error_code", "error_message", "response_id")
_NAMING_FACTS = ("thread_name", "thread_kind", "parent_thread", "answered_by", "tier")


@attrs.define(repr=False)
class Section:
    """The lines from one header to the next."""

    file: BinaryIO
    damage: Damage
    detail: Detail
    only: Callable[[int], bool] | None = None
    """Tells by a line's offset whether its turn is wanted. Sibling calls always are."""
    histories: Histories = attrs.Factory(lambda self: Histories(Names(self.file)), takes_self=True)
    last_damaged: int = 0
    """The number of the last line that was skipped."""
    _counts: Counter[str] = attrs.field(factory=Counter)

    @property
    def names(self) -> Names:
        return self.histories.names

    def take(self, text: bytes, number: int, offset: int) -> CapturedTurn | None:
        if self.detail == "facts" and text.startswith((b'{"item"', b'{"value"')):
            return None
        if not text.isascii():
            text.decode()
        line = _LINE.decode(text)
        named = [name for name in (line.turn, line.item, line.value) if name is not None]
        if len(named) != 1:
            raise BadLine('it needs one of the keys "item", "value" and "turn", with its name')
        if line.turn is None and not (line.json or line.quoted) and line.text is None and line.base64 is None:
            raise BadLine('it needs the key "is", with its JSON')
        if self.names.is_before(str(named[0]), self.last_damaged):  # so the damaged line was a header
            self.histories = Histories(self.names.after(self.last_damaged))
        had_missing = self.histories.first_missing
        is_wanted = line.turn is not None and (not self.only or self.only(offset) or b'"kind":"sibling"' in text)
        turn = self._turn(line, text, offset) if is_wanted else None
        self.names.define(str(named[0]), number, offset, len(text))  # last, so that no turn extends itself
        if (missing := self.histories.first_missing) and not (had_missing or self.last_damaged):
            self.damage.note(f"line {number}", str(missing))
        return turn

    def _turn(self, line: Line, text: bytes, offset: int) -> CapturedTurn:
        if not 0 <= line.at < lines.LATEST_TIME or not (line.status is None or 0 <= line.status < 1000):
            raise BadLine('its "at" or its "status" is out of range')
        facts = shorthand.apply_fault(line) | _facts_in(text)
        shorthand.take_context_from_usage(line, facts)
        turn_with = functools.partial(
            CapturedTurn, detail=self.detail, started_at=line.at, method=line.method, status=line.status, offset=offset
        )
        if self.detail == "facts":
            return turn_with(meta=self._metadata(facts, line, (), ()))
        asked, output = self.histories.take(line)
        found, usual = self.histories.found, jsontext.dumps({"model": facts.get("model", ""), "stream": True})
        template = found(self.names.document, line.request) if line.request else usual
        if self.histories.first_missing and (template is None or (asked + output).is_partial):
            asked = self._partial(asked, facts)
        body = _split(usual if template is None else template, asked, line.separator)
        headers = self._headers(line.headers)
        if not line.headers and (thread := jsontext.as_text(facts.get("thread"))):
            headers["thread-id"] = thread
        quota = self._quota(line)
        if self.detail == "items":
            meta = self._metadata(facts, line, asked.items, output.items)
            return turn_with(
                meta=meta, headers=headers, body=body, response_body=output.items, noted_quota=quota, resent=line.resent
            )
        frame = None
        if line.frame and (around := found(self.names.document, line.frame.request)) is not None:
            frame = _split(around, self.histories.listed(line.frame.adds, asked), line.frame.separator)
        room = lines.MAX_TURN - body.size - (frame.size if frame else 0)
        if room < 0:
            raise too_large()
        facts["client_headers"] = self._headers(line.client_headers) if line.client_headers else headers
        facts["frame"] = frame and frame.joined
        meta = self._metadata(facts, line, asked.items, output.items)
        response = found(lambda line: self._response(line, meta, output.items, room), line)
        if response is None:  # the finished items and the facts tell the rest
            response = b"" if line.body else shorthand.stream(line, meta, output.items)
        usual_headers = sse.HEADERS if isinstance(response, list) else {}
        return turn_with(
            meta=meta,
            url=line.url,
            headers=headers,
            body=body,
            response_headers=self._headers(line.response_headers) if line.response_headers else usual_headers,
            response_body=response,
            noted_quota=quota or None,
            rebuilt=line.rebuilt,
            resent=line.resent,
        )

    def _partial(self, asked: History, facts: dict[str, Any]) -> History:
        """Mark a turn that has lost a part of its request or of its answer."""
        facts["complete"] = False
        self.damage.partial_turns += facts.get("kind", "turn") == "turn"
        return asked if asked.is_partial else asked + History((lines.LOST,))

    def _metadata(self, facts: dict[str, Any], line: Line, items: Items, output: Items) -> TurnMetadata:
        """Build a turn's facts, and work out those that a line written by hand leaves out."""
        usual = {
            "kind": "turn",
            "target": Route().target,
            "outcome": "failed" if line.status != 200 and not line.request else "completed",
            "items": len(items),
            "new_items": 0 if "new_items" in facts else len(items) - first_unanswered(items),
            "delivered_items": len(output),
        }
        for key in _TEXT_FACTS + _NAMING_FACTS:
            if isinstance(facts.get(key), str):
                facts[key] = printable(facts[key])
        meta = msgspec.convert(usual | facts, TurnMetadata, builtin_types=(bytes,))
        if meta.kind not in ("turn", "sibling"):
            raise BadLine('its "kind" is neither "turn" nor "sibling"')
        if "number" in facts or meta.prewarm or meta.kind != "turn":
            return meta
        self._counts[meta.thread] += 1
        return attrs.evolve(meta, number=self._counts[meta.thread])

    def _headers(self, written: msgspec.Raw) -> dict[str, str]:
        document = self.histories.found(self.names.document, written) if written else None
        return {} if document is None else msgspec.convert(jsontext.loads(document), dict[str, str])

    def _quota(self, line: Line) -> readings.Readings:
        """Return a turn's quota. An older recording has the reset times only in the response, so that is read."""
        if not line.quota:
            return ()
        used, resets = _BY_WINDOW.decode(line.quota), _BY_WINDOW.decode(line.quota_resets or b"{}")
        if not line.quota_resets:
            parts = (part for part in map(bytes, line.events or ()) if events.RATE_LIMITS.encode() in part)
            stream = (Event.parse(self.histories.found(self.names.document, part) or b"{}") for part in parts)
            if found := readings.in_response(self._headers(line.response_headers), stream):
                return found
        return readings.joined(used, resets)

    def _response(self, line: Line, meta: TurnMetadata, output: Items, room: int) -> list[Event] | bytes:
        if line.body:
            return self.names.document(line.body)
        if line.status != 200:
            return b""
        if line.events is msgspec.UNSET:
            begun = self.histories.listed(line.unfinished, History()).items
            unfinished = tuple(shorthand.filled_in(item, f"{line.turn}_0") for item in begun)
            ending = self.names.document(line.ending) if line.ending else b""
            return shorthand.stream(line, meta, output, unfinished, ending)
        stream = []
        for part in map(bytes, line.events):
            is_run = part.startswith(b"{") and b'"deltas"' in part and "deltas" in _MEMBERS.decode(part)
            for data in _RUN.decode(self.names.expand(part)).events() if is_run else [self.names.document(part)]:
                stream.append(Event.parse(data))
                if (room := room - len(data)) < 0 or len(stream) > lines.MAX_PARTS:
                    raise too_large()
        return stream


def _facts_in(text: bytes) -> dict[str, Any]:
    """Return the facts on a turn's line. An unknown key may be a later release's, or a typo in a line by hand."""
    members = _MEMBERS.decode(text)
    for key in () if members.keys() >= lines.ALWAYS_WRITTEN else members.keys() - _KEYS:
        near = [known for known in _KEYS if abs(len(known) - len(key)) <= 2]
        for meant in [_GUESSES[key]] if key in _GUESSES else difflib.get_close_matches(key, near, 1, 0.75):
            raise BadLine(f'it has the key {quoted(key)}. Write "{meant}"')
    return {key: msgspec.json.decode(value) for key, value in members.items() if key in _FACTS}


def _split(template: bytes, asked: History, separator: str) -> SplitBody:
    if not asked.items:
        return SplitBody(template)
    if separator.strip(" \t\r\n") != ",":
        raise BadLine('its "separator" is not a comma')
    if lines.ITEMS not in template:
        template = jsontext.join_members(jsontext.members(template) | {"input": b"[%b]" % lines.ITEMS})
    head, _, tail = template.partition(lines.ITEMS)
    return SplitBody(head, asked.items, tail, separator.encode(), asked.size)

"""Lines in, turns out. Memory follows one turn of each recent thread, and a body is joined only on demand."""

import codecs
import difflib
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import attrs
import msgspec

from mitmcodex.captures.bodies import SplitBody
from mitmcodex.captures.metadata import TurnMetadata, Unreadable
from mitmcodex.captures.record import CapturedTurn, QuotaUsed
from mitmcodex.captures.recording import lines, shorthand
from mitmcodex.captures.recording.deltas import Run
from mitmcodex.captures.recording.histories import Histories, History
from mitmcodex.captures.recording.lines import BadLine, Line
from mitmcodex.captures.recording.names import Names, quoted, too_large
from mitmcodex.protocol import jsontext, sse
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.items import Items, first_unanswered
from mitmcodex.protocol.routes import Route
from mitmcodex.protocol.text import one_line, printable, size_text

_LINE = msgspec.json.Decoder(Line)
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_RUN = msgspec.json.Decoder(Run)
_FACTS = frozenset(attrs.fields_dict(TurnMetadata)) - {"version", "frame", "client_headers"}
_KEYS = _FACTS | {field.encode_name for field in msgspec.structs.fields(Line)} | {"account"}
_GUESSES = {"input": "adds", "prompt": "adds", "answer": "output", "response": "output", "error": "fault"}
_TEXT_FACTS = ("thread", "model", "target", "error_code", "error_message", "response_id")
_NAMING_FACTS = ("thread_name", "thread_kind", "parent_thread", "answered_by")
_STARTS_AS_RECORDING = re.compile(rb'(\xef\xbb\xbf|\s)*\{[^\n]*?"(mitmcodex|item|turn)"\s*:').match
_HAS_HEADER = re.compile(rb'"mitmcodex"\s*:\s*"recording"').search
_LATEST_TIME = 2**35
_MISTAKES = (ValueError, msgspec.MsgspecError, RecursionError, OverflowError)


def is_recording(head: bytes) -> bool:
    """True also for one that lacks its header or has something before it, so that the error can say so."""
    return bool(_STARTS_AS_RECORDING(head) or _HAS_HEADER(head))


def read(
    file: BinaryIO, progress: Callable[[int, int], None], *, contents: bool = True, wire: bool = True
) -> Iterator[CapturedTurn]:
    """Raises `Unreadable` at the first bad line. `sources.read` says what the flags leave out."""
    size, offset, section = file.seek(0, os.SEEK_END), 0, None
    for number in itertools.count(1):
        file.seek(offset)
        if not (data := file.readline(lines.MAX_LINE + 1)):
            return
        offset += len(data)
        try:
            if len(data) > lines.MAX_LINE:
                raise BadLine(f"it is longer than the limit of {size_text(lines.MAX_LINE)}")
            if not (text := data.removeprefix(codecs.BOM_UTF8)).strip():
                continue
            if text.lstrip().startswith(b"{") and _is_header(text):
                section = _Section(Histories(Names(file)), contents, wire)
            elif text.strip() == b"{":
                raise BadLine("it opens an object that goes on below. Put each on one line, as `jq -c .` does")
            elif section is None:
                raise BadLine(f"a recording starts with the line {lines.HEADER.decode().strip()}")
            elif turn := section.take(text, number, offset - len(text)):
                progress(offset, size)
                yield turn
        except _MISTAKES as error:
            raise Unreadable(f"line {number}: {_explained(error, data)}") from None


def _is_header(text: bytes) -> bool:
    """It is read by itself, since a later version may give any other key another meaning."""
    if len(text) > 4096 or b'"mitmcodex"' not in text or "mitmcodex" not in _MEMBERS.decode(text):
        return False
    lines.check_version(jsontext.peek(text))
    return True


def _explained(error: Exception, data: bytes) -> str:
    if isinstance(error, BadLine):
        return str(error)
    if isinstance(error, UnicodeError):
        return "it is not UTF-8. Save the file as UTF-8"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if isinstance(error, msgspec.ValidationError | jsontext.Malformed | OverflowError):
        return f"a value is not what belongs there ({one_line(str(error), 200)})"
    if not data.endswith(b"\n") and "truncated" in str(error):
        return "it is cut short, or still being written"
    return f"it is not one whole JSON object ({one_line(str(error), 200)})"


@attrs.define(repr=False)
class _Section:
    """The lines from one header to the next."""

    histories: Histories
    contents: bool
    wire: bool
    _counts: Counter[str] = attrs.field(factory=Counter)

    @property
    def names(self) -> Names:
        return self.histories.names

    def take(self, text: bytes, number: int, offset: int) -> CapturedTurn | None:
        if not self.contents and text.startswith((b'{"item"', b'{"value"')):
            return None
        if not text.isascii():
            text.decode()
        line = _LINE.decode(text)
        named = [name for name in (line.turn, line.item, line.value) if name is not None]
        if len(named) != 1:
            raise BadLine('it needs one of the keys "item", "value" and "turn", with its name')
        if line.turn is None and not (line.json or line.quoted) and line.text is None and line.base64 is None:
            raise BadLine('it needs the key "is", with its JSON')
        turn = None if line.turn is None else self._turn(line, text)
        self.names.define(str(named[0]), number, offset, len(text))  # last, so that no turn extends itself
        return turn

    def _turn(self, line: Line, text: bytes) -> CapturedTurn:
        if not 0 <= line.at < _LATEST_TIME or not (line.status is None or 0 <= line.status < 1000):
            raise BadLine('its "at" or its "status" is out of range')
        facts = shorthand.apply_fault(line) | _facts_in(text)
        if not self.contents:
            meta = self._metadata(facts, line, (), ())
            return CapturedTurn(meta=meta, started_at=line.at, method=line.method, status=line.status)
        given, output = self.histories.take(line)
        usual = jsontext.dumps({"model": facts.get("model", ""), "stream": True})
        body = _split(self.names.document(line.request) if line.request else usual, given, line.separator)
        if not self.wire:
            return CapturedTurn(
                meta=self._metadata(facts, line, given.items, output.items),
                started_at=line.at,
                method=line.method,
                body=body,
                status=line.status,
                response_body=output.items,
                noted_quota=msgspec.json.decode(line.quota, type=QuotaUsed) if line.quota else {},
                resent=line.resent,
            )
        frame = None
        if line.frame:
            own = self.histories.listed(line.frame.adds, given)
            frame = _split(self.names.document(line.frame.request), own, line.frame.separator)
        room = lines.MAX_TURN - body.size - (frame.size if frame else 0)
        if room < 0:
            raise too_large()
        headers = self._headers(line.headers)
        if not line.headers and (thread := jsontext.as_text(facts.get("thread"))):
            headers["thread-id"] = thread
        facts["client_headers"] = self._headers(line.client_headers) if line.client_headers else headers
        facts["frame"] = frame and frame.joined
        meta = self._metadata(facts, line, given.items, output.items)
        response = self.names.document(line.body) if line.body else self._events(line, meta, output.items, room)
        usual_headers = sse.HEADERS if isinstance(response, list) else {}
        return CapturedTurn(
            meta=meta,
            started_at=line.at,
            method=line.method,
            url=line.url,
            headers=headers,
            body=body,
            status=line.status,
            response_headers=self._headers(line.response_headers) if line.response_headers else usual_headers,
            response_body=response,
            rebuilt=line.rebuilt,
            resent=line.resent,
        )

    def _metadata(self, facts: dict[str, Any], line: Line, items: Items, output: Items) -> TurnMetadata:
        """What a line written by hand leaves out is worked out."""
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

    def _headers(self, given: msgspec.Raw) -> dict[str, str]:
        return msgspec.convert(jsontext.loads(self.names.document(given)), dict[str, str]) if given else {}

    def _events(self, line: Line, meta: TurnMetadata, output: Items, room: int) -> list[Event] | bytes:
        if line.status != 200:
            return b""
        if line.events is msgspec.UNSET:
            begun = self.histories.listed(line.unfinished, History()).items
            unfinished = tuple(shorthand.filled_in(item, f"{line.turn}_0") for item in begun)
            ending = self.names.document(line.ending) if line.ending else b""
            return shorthand.stream(meta.response_id or f"resp_{line.turn}", meta, output, unfinished, ending)
        stream = []
        for part in map(bytes, line.events):
            is_run = part.startswith(b"{") and b'"deltas"' in part and "deltas" in _MEMBERS.decode(part)
            for data in _RUN.decode(self.names.expand(part)).events() if is_run else [self.names.document(part)]:
                stream.append(Event.parse(data))
                if (room := room - len(data)) < 0 or len(stream) > lines.MAX_PARTS:
                    raise too_large()
        return stream


def _facts_in(text: bytes) -> dict[str, Any]:
    """A key that is new to us may be a later release's. One that is nearly ours is a slip of the hand."""
    members = _MEMBERS.decode(text)
    for key in members.keys() - _KEYS:
        for meant in [_GUESSES[key]] if key in _GUESSES else difflib.get_close_matches(key[:40], _KEYS, 1, 0.75):
            raise BadLine(f'it has the key {quoted(key)}. Write "{meant}"')
    return {key: msgspec.json.decode(value) for key, value in members.items() if key in _FACTS}


def _split(template: bytes, given: History, separator: str) -> SplitBody:
    if not given.items:
        return SplitBody(template)
    if separator.strip(" \t\r\n") != ",":
        raise BadLine('its "separator" is not a comma')
    if lines.ITEMS not in template:
        template = jsontext.join_members(jsontext.members(template) | {"input": b"[%b]" % lines.ITEMS})
    head, _, tail = template.partition(lines.ITEMS)
    return SplitBody(head, given.items, tail, separator.encode(), given.size)

"""Server-sent events. Only CR and LF end a line: U+2028 and U+0085 are text."""

import codecs
import re
from collections.abc import Iterable

from mitmcodex.protocol import errors
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.limits import Limits

HEADERS = {"content-type": "text/event-stream"}
_DATA = (b"data:", codecs.BOM_UTF8 + b"data:")
_PLAIN_EVENT = re.compile(rb'(?:event: [\w.]+\n)?data: (\{"type":"([\w.]+)"[ -~]{0,1000}+)\n\n').match


class Decoder:
    """Turns the chunks of a stream, which may be split anywhere, into whole events."""

    def __init__(self, max_event: int = Limits().event) -> None:
        self._max_event = max_event
        self._unfinished_line = bytearray()
        self._data: list[bytes] = []
        self._data_size = 0
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[Event]:
        found, end = [], 0
        if not (self._unfinished_line or self._data or self._after_cr) and len(chunk) <= self._max_event:
            while match := _PLAIN_EVENT(chunk, end):  # how nearly every token arrives
                found.append(Event(match[2].decode(), match[1]))
                end = match.end()
        if not (chunk := chunk[end:]):
            return found
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = chunk.split(b"\n")
        if lines and self._unfinished_line:
            lines[0] = b"".join((self._unfinished_line, lines[0]))
            self._unfinished_line.clear()
        self._unfinished_line += rest
        found += self._read(lines)
        if self._data_size + len(self._unfinished_line) > self._max_event:
            raise self._too_large()
        return found

    def close(self) -> list[Event]:
        """Return the last event of a stream that lacks its final blank line. Half an event is dropped."""
        return [event for event in self.feed(b"\n\n" if not self._after_cr else b"\r") if event.json()]

    def _read(self, lines: list[bytes]) -> list[Event]:
        found = []
        for line in lines:
            if line.startswith(_DATA):
                self._data.append(line.partition(b":")[2].removeprefix(b" "))
                self._data_size += len(line)
            elif not line and self._data:
                if self._data_size > self._max_event:
                    raise self._too_large()
                data = b"\n".join(self._data)
                self._data, self._data_size = [], 0
                if data and data != b"[DONE]":
                    found.append(Event.parse(valid_utf8(data)))
        return found

    def _too_large(self) -> errors.Failure:
        return errors.too_large("an event from the backend", self._max_event, "codex_max_event")


def decode(stream: bytes) -> list[Event]:
    decoder = Decoder(max_event=len(stream) + 1)
    return decoder.feed(stream) + decoder.close()


def encode(events: Iterable[Event]) -> bytes:
    return b"".join([_encode(event) for event in events])


def _encode(event: Event) -> bytes:
    data = event.data.replace(b"\r", b"").replace(b"\n", b"\ndata: ")
    if event.type and event.type.isprintable():
        return b"event: %b\ndata: %b\n\n" % (event.type.encode(), data)
    return b"data: %b\n\n" % data


def valid_utf8(data: bytes) -> bytes:
    """Replace bytes that are not UTF-8, since a text frame with one would cost the client its socket."""
    return data if data.isascii() else data.decode(errors="replace").encode()

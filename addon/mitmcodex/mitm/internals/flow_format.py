"""Walk a file of tnetstrings, which is what mitmproxy saves, without loading it.

A value is `LENGTH:PAYLOAD` and a type tag. mitmproxy's own reader loads a whole flow, and believes any length.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import attrs
from mitmproxy import flow as flows
from mitmproxy import http
from mitmproxy.io import compat, tnetstring
from mitmproxy.websocket import WebSocketMessage

from mitmcodex.captures import metadata

_LENGTH = re.compile(rb"(\d{1,12}):").match
_FLOW_START = re.compile(rb"(\d{3,12}):(?=\d{1,2}:[a-z_]+;)").finditer
_WINDOW = 2**20
_DICT = b"}"
# The parts of a flow that can be of any size. They stay in the file until it is known that they are wanted.
_BULK = {"request": "content", "response": "content", "websocket": "messages"}


class Cut(ValueError):
    """A value claims more bytes than there are."""


@attrs.frozen
class Span:
    """Where a value's payload is. The file's whole content is a span too, a list with no tag."""

    file: BinaryIO
    start: int
    end: int

    def load(self) -> Any:
        self.file.seek(self.start)
        data = memoryview(self.file.read(self.end - self.start + 1))
        return tnetstring.parse(data[-1], data[:-1])

    def children(self) -> Iterator["Span"]:
        position = self.start
        while position < self.end:
            self.file.seek(position)
            head = self.file.read(min(14, self.end - position))
            if not (length := _LENGTH(head)):
                raise Cut if head.isdigit() and len(head) < 13 else ValueError("a value has no length")
            start = position + length.end()
            position = start + int(length[1]) + 1
            if position > self.end:
                raise Cut
            yield Span(self.file, start, position - 1)

    def members(self) -> dict[str, "Span"]:
        if not self.is_dict:
            raise ValueError("a value is not a dictionary")
        parts = self.children()
        return {key.name(): value for key, value in zip(parts, parts, strict=True)}

    def name(self) -> str:
        if self.end - self.start > 100 or not isinstance(name := self.load(), str):
            raise ValueError("a key is not a name")
        return name

    @property
    def is_dict(self) -> bool:
        self.file.seek(self.end)
        return self.file.read(1) == _DICT


def next_flow(file: BinaryIO, position: int) -> int | None:
    """Return where the first whole flow after `position` starts, so that reading can go on after damage."""
    size = file.seek(0, os.SEEK_END)
    for offset in range(position, size, _WINDOW):
        file.seek(offset)
        for match in _FLOW_START(file.read(_WINDOW + 64)):
            for start in range(offset + match.start(), offset + match.end(1)):  # the damage may end in digits
                with contextlib.suppress(ValueError, TypeError):
                    if {"type", "version", "client_conn"} <= next(Span(file, start, size).children()).members().keys():
                        return start
    return None


def is_framed(file: BinaryIO) -> bool:
    """Whether each flow ends where its length says."""
    try:
        return all(span.is_dict for span in Span(file, 0, file.seek(0, os.SEEK_END)).children())
    except ValueError:
        return False


def whole_length(file: BinaryIO, position: int = 0) -> int:
    """Return the length of a flow file without its last flow if that is cut, and else its size."""
    whole = Span(file, position, file.seek(0, os.SEEK_END))
    try:
        for span in whole.children():
            if not span.is_dict:
                break
            position = span.end + 1
    except Cut:
        return position if next_flow(file, position + 1) is None else whole.end
    except ValueError:  # other damage, or no flow file
        pass
    return whole.end


def without_bulk(members: dict[str, Span]) -> tuple[http.HTTPFlow, dict[str, Span]]:
    state: dict[str | bytes, object] = {}
    bulk = {}
    for name, span in members.items():
        if name in _BULK and span.is_dict:
            parts = span.members()
            bulk[name] = parts.pop(_BULK[name])
            empty: object = [] if name == "websocket" else None
            state[name] = {key: part.load() for key, part in parts.items()} | {_BULK[name]: empty}
        else:
            state[name] = None if name == "backup" else span.load()
    flow = flows.Flow.from_state(compat.migrate_flow(state))
    assert isinstance(flow, http.HTTPFlow)
    if (backup := members.get("backup")) and backup.is_dict:
        bulk["backup"] = backup
    return flow, bulk


def with_bodies(flow: http.HTTPFlow, bulk: dict[str, Span]) -> http.HTTPFlow:
    """Load a flow's bodies. A turn that was edited after it had ended gets the request that was really sent."""
    if "backup" in bulk and flow.metadata.get(metadata.KEY, {}).get("outcome", "running") != "running":
        flow.request = http.Request.from_state(bulk["backup"].members()["request"].load())
    else:
        flow.request.raw_content = bulk["request"].load()
    if flow.response:
        flow.response.raw_content = bulk["response"].load()
    return flow


def message_in(span: Span) -> WebSocketMessage:
    message: WebSocketMessage = WebSocketMessage.from_state(span.load())
    return message


def request_before_edit(flow: flows.Flow) -> http.Request | None:
    """Return the request that mitmproxy's Revert would bring back, if that differs from the flow's."""
    backup: Any = flow._backup
    if not (backup and isinstance(flow, http.HTTPFlow)):
        return None
    before: http.Request = http.Request.from_state(dict(backup["request"]))
    return None if before.data == flow.request.data else before


def forget_backup(flow: flows.Flow) -> None:
    """Drop the copy from before an edit, which mitmproxy would save with the flow."""
    flow._backup = None

"""What the writer and the reader agree on: the kinds of line, references, and the limits. This is a stored format."""

import re
from typing import Any

import msgspec
from msgspec import UNSET, Raw, UnsetType

from mitmcodex.captures.metadata import Unreadable
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.limits import MB

VERSION = 1
HEADER = b'{"mitmcodex":"recording","version":%d}\n' % VERSION
SUFFIX = ".jsonl"

MAX_LINE = 256 * MB
MAX_TURN = 512 * MB
"""What one turn may expand to: its request, its frame and its response together."""
MAX_PARTS = 1_000_000
"""Of a turn's items, and of its events."""
MAX_NESTING = 8
"""Of references to values that hold references."""
LATEST_TIME = 2**35

ALWAYS_WRITTEN = frozenset({"number", "items", "new_items", "delivered_items"})
"""The facts that the proxy writes even when they are zero, since a reader works out those that are absent."""

REFERENCE = re.compile(rb'\{\s*"\$"\s*:\s*"([^"\\]*)"\s*\}')
ITEMS = b'{"$":"..."}'
"""Stands where a request's items go."""
ORDER = "$order"
"""Among the changes to an object: the old places of its members, in their new order."""
ABSENT = Raw()
LOST = Item.of({"type": "mitmcodex_lost", "note": "A damaged line held this part of the turn."})
"""Stands in a turn's request for whatever the turn has lost, so that it never passes for a whole one."""


class BadLine(ValueError):
    """The message says what is wrong, as a sentence about the line."""


class Missing(BadLine):
    """A line uses a name that no earlier line has."""


class BadItem(BadLine):
    """An item that a turn cannot use. It may stand on a line of its own."""

    def __init__(self, item: bytes, message: str) -> None:
        super().__init__(message)
        self.item = item


class Frame(msgspec.Struct):
    request: Raw
    adds: list[Raw] = []
    separator: str = ","


class Line(msgspec.Struct):
    """Any line, without the facts of a turn, which are those of `TurnMetadata`."""

    mitmcodex: str | None = None
    item: str | None = None
    value: str | None = None
    turn: str | int | None = None

    json: Raw = msgspec.field(default=ABSENT, name="is")
    text: str | None = None
    base64: bytes | None = None
    quoted: Raw = ABSENT

    at: float = 0.0
    method: str = "POST"
    url: str = ""
    rebuilt: bool = False
    resent: bool = False
    extends: str | int | None = None
    keep: int | None = None
    items: int = 0
    """The length of the history, by which a lost one is padded."""
    adds: list[Raw] = []
    output: list[Raw] = []
    request: Raw = ABSENT
    separator: str = ","
    headers: Raw = ABSENT
    client_headers: Raw = ABSENT
    frame: Frame | None = None
    status: int | None = 200
    response_headers: Raw = ABSENT
    events: list[Raw] | UnsetType = UNSET
    body: Raw = ABSENT
    unfinished: list[Raw] = []
    ending: Raw = ABSENT
    fault: str | None = None
    quota: Raw = ABSENT
    context_tokens: int = 0
    """How full the context is said to be after the turn, which makes Codex compact. They were not spent."""
    quota_resets: Raw = ABSENT


def reference(name: str) -> bytes:
    return b'{"$":"%b"}' % name.encode()


def in_quotes(data: bytes) -> bytes:
    return b'"%b"' % data.replace(b"\\", b"\\\\").replace(b'"', b'\\"')


def check_version(header: dict[str, Any]) -> None:
    version = header.get("version")
    if type(version) is not int or version < 1:
        raise BadLine(f"it needs a version, as in {HEADER.decode().strip()}")
    if version > VERSION:
        raise Unreadable(f"it was written by a newer mitmcodex (recording format {version}). Upgrade mitmcodex")

"""Where to read on in a rollout that has grown. A bookmark holds no item, so the turns after it lack their history."""

import attrs
import msgspec

from mitmcodex.captures.readings import Readings
from mitmcodex.captures.rollouts.context import Settings
from mitmcodex.captures.threads import Thread

type Counts = tuple[int, int]
"""Input and output tokens."""


class Bookmark(msgspec.Struct, array_like=True, gc=False):
    """What the reader knew at a line where a response began."""

    offset: int
    line: int
    turns: int
    """How many the file has before it."""
    thread: Thread
    number: int
    settings: Settings
    plan: str
    quota: dict[str, Readings]
    asked_at: str
    total: Counts | None
    record_count: int
    total_count: int
    recorded: list[Counts] = []
    totals: list[Counts] = []


@attrs.define
class BookmarkHolder:
    """A reader starts at the bookmark if there is one, and at the file's end puts the latest here."""

    bookmark: Bookmark | None = None

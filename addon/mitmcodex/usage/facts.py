"""What one file says about each of its turns, as small plain values. None depends on another file or on a price."""

from typing import NamedTuple

import msgspec

from mitmcodex.captures.readings import Readings
from mitmcodex.captures.record import Origin
from mitmcodex.captures.threads import Thread
from mitmcodex.conversation.caching import CacheSettings
from mitmcodex.conversation.reply import Usage

OWN_LOGIN, UNKNOWN = "(client's own)", "(unknown)"


class Piece(NamedTuple):
    """A part of a request."""

    group: str
    name: str
    """The command, the tool or the block. Empty for other groups."""
    family: str
    """The name that like commands share. Empty for other groups."""
    tokens: int
    measured: bool


class Context(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A whole request, as a change to the last one of its thread in the file."""

    kept: int
    """How many of that one's first pieces it has too."""
    added: tuple[Piece, ...]
    is_continued: bool
    """Whether a later turn can follow on from it. If not, `added` has every piece."""
    settings: CacheSettings
    preamble: int
    """A digest of the tools and instructions."""
    summary: int
    """A digest of the last compaction's summary, or 0."""
    items: int
    last_item: int
    """A digest."""
    broke_at: int = 0
    """The first item that was changed or taken out, counted from 1, or 0."""
    opening: tuple[int, ...] | None = None
    """With no request before it in the file, a digest of each item, to compare with another file's `last_item`."""
    has_new_prompt: bool = False
    searched: bool = False
    """Whether the backend searched the web for it."""


class TurnFacts(msgspec.Struct, array_like=True, kw_only=True, gc=False):
    number: int
    """The turn's number in its capture."""
    offset: int
    turn: int
    """Its thread's own count."""
    at: float
    seconds: float
    thread: str
    """Its thread's id, or else its socket's."""
    described: Thread
    title: str
    """For a title request, the title that it got."""
    folder: str
    project: str
    response_id: str
    from_rollout: bool
    origin: Origin
    prewarm: bool
    resent: bool
    model: str
    priced_as: str
    """The model that answered."""
    tier: str
    usage: Usage | None
    account: str
    login: str
    plan: str
    quota: Readings
    has_moved: bool
    rewritten_by: tuple[str, ...]
    edited: bool
    mark: tuple[int, int] | None
    """For a whole turn with no counts, its items' count and the last one's digest, to find its copy in a fork."""
    changed: tuple[str, ...] = ()
    """The files that its calls changed. That shows only later, so `Learner` leaves it to the catalog."""
    context: Context | None
    """None unless the turn holds a whole conversation, and its parts were sized."""

    @property
    def is_replayed(self) -> bool:
        """Whether Codex noted a turn that `codex_replay` answered, which it tells by counts of zero."""
        return self.from_rollout and self.usage is not None and not (self.usage.input or self.usage.output)

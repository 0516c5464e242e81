"""The two things that differ from one use of the pipeline to the next: who asked, and who is watching."""

from mitmcodex.conversation.turn import Turn
from mitmcodex.protocol.events import Event
from mitmcodex.upstream.base import Upstream


class Client:
    """Gets the response: a socket or an HTTP response. This one takes everything and does nothing, as in a replay."""

    async def begin(self, turn: Turn) -> None:
        """Output is about to start, and `turn.reply.headers` is set."""

    async def send(self, batch: list[Event]) -> list[Event]:
        """Return the events as the client got them: an addon may have changed or dropped some."""
        return batch

    async def end(self, turn: Turn) -> None:
        """Send the one ending: `turn.failure` if there is one, or else the reply's terminal event."""


class Watcher:
    """Follows a turn. In mitmproxy it is the turn's flow; this one does nothing."""

    async def started(self, turn: Turn) -> None:
        """The request is rebuilt, and no plugin has seen it."""

    async def review(self, turn: Turn) -> Upstream | None:
        """The plugins are done. It may replace `turn.sent`, or name another upstream, which gets no credentials."""
        return None

    async def answering(self, turn: Turn) -> None:
        """Output is about to start."""

    async def ended(self, turn: Turn) -> None:
        """The outcome is known, and the client does not have it yet."""

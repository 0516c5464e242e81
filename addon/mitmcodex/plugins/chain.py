"""Run the configured plugins over a turn."""

import attrs

from mitmcodex.conversation.turn import Turn
from mitmcodex.protocol.events import Event


@attrs.define
class Screening:
    """The plugins' work on one turn. Each step appends to `turn.verdicts`, and raises `errors.Denied` to deny."""

    turn: Turn
    holds_events: bool = False
    """Whether `events` must see the stream. While False, streaming costs nothing."""

    async def request(self) -> None:
        """May replace `turn.sent`. Called for every route, siblings included, but not for prewarms."""

    async def events(self, batch: list[Event]) -> list[Event]:
        """Return the events that may reach the client now.

        The terminal event is never among them. Once it has come, `turn.reply.terminal` is set and this is the
        last call.
        """
        return batch

    async def response(self) -> None:
        """The response has ended, and the client does not have its terminal event yet."""


@attrs.frozen
class Chain:
    def screen(self, turn: Turn) -> Screening:
        return Screening(turn)

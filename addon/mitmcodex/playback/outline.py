"""What a replay depends on, and scrubbing therefore must not change."""

from collections.abc import Iterable

import attrs

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.playback.cassette import Cassette


@attrs.frozen
class Outline:
    turns: list[tuple[str, list[str]]]
    """Each turn's outcome, and the types of its output items."""

    @classmethod
    def of(cls, capture: Iterable[CapturedTurn]) -> "Outline":
        turns = (turn for turn in capture if turn.meta.kind == "turn")
        return cls([(turn.meta.outcome, [item.type for item in turn.reply.items]) for turn in turns])

    @classmethod
    def of_cassette(cls, cassette: Cassette) -> "Outline":
        return cls([(step.meta.outcome, [item.type for item in step.output]) for step in cassette.turns])

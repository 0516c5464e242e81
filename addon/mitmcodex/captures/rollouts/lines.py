"""One line of a rollout, in the shape of any Codex version."""

from datetime import datetime

import msgspec

from mitmcodex.captures.recording.lines import LATEST_TIME
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.jsontext import as_text


class RolloutLine(msgspec.Struct, gc=False):
    type: str = ""
    timestamp: str = ""
    ordinal: int = 0
    payload: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    offset: int = 0
    number: int = 0
    """Its place in the file, which the reader fills in for a line that is as Codex writes them."""

    @property
    def at(self) -> float:
        return seconds_in(self.timestamp)


def seconds_in(timestamp: str) -> float:
    """Return a written time in Unix seconds, or 0."""
    try:
        seconds = datetime.fromisoformat(timestamp).timestamp()
    except (ValueError, OverflowError):
        return 0.0
    return seconds if 0 <= seconds < LATEST_TIME else 0.0


_LINE = msgspec.json.Decoder(RolloutLine)
decode_usual = _LINE.decode
"""It raises for a line that `decoded` may still read, and leaves a bare one without a payload."""


def decoded(text: bytes) -> RolloutLine | None:
    """Decode a line, or return None if it is no JSON object."""
    try:
        line = _LINE.decode(text)
    except (ValueError, msgspec.DecodeError, RecursionError):  # a lone surrogate, or a key with a new meaning
        if not (data := jsontext.peek(text)):
            return None
        payload = msgspec.Raw(jsontext.members(text).get("payload", b"{}"))
        line = RolloutLine(as_text(data.get("type")), as_text(data.get("timestamp")), payload=payload)
    if not line.payload and (line.type or line.timestamp):  # the first versions wrote payloads bare
        return RolloutLine("response_item" if line.type else "session_meta", line.timestamp, payload=msgspec.Raw(text))
    return line

"""`mitmcodex doctor`. Each module checks one area, and returns its findings as notes."""

from typing import Literal

import attrs

from mitmcodex.protocol.text import printable


@attrs.frozen
class Note:
    level: Literal["ok", "warning", "problem"]
    """A problem keeps Codex from working through the proxy. A warning may be what the user intends."""
    text: str = attrs.field(converter=printable)
    """The cause, and then the way out."""

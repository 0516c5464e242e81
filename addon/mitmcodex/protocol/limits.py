"""How much a client or a backend can make the proxy hold."""

import attrs

MB = 1024 * 1024


@attrs.frozen
class Limits:
    body: int = 128 * MB
    """A frame, a decompressed body or a rebuilt history."""
    event: int = 64 * MB
    transcripts: int = 1024 * MB
    """The histories of all open sockets together."""

    @property
    def reply(self) -> int:
        """The limit on all events of a response, whose items arrive several times: in deltas, then whole."""
        return 4 * self.event

"""What Codex reads from a socket's handshake, which we answer before any backend is asked."""

import contextlib
from pathlib import Path

import attrs

from mitmcodex.protocol.headers import REASONING_INCLUDED, Headers


@attrs.define
class HandshakeMemory:
    """Keeps the backend's last `x-reasoning-included`. Without it Codex counts old reasoning twice."""

    marker: Path
    _is_included: bool | None = None

    def headers(self) -> dict[str, str]:
        if self._is_included is None:
            with contextlib.suppress(OSError):
                self._is_included = self.marker.exists()
        return {REASONING_INCLUDED: "true"} if self._is_included else {}

    def learn(self, response: Headers) -> None:
        if (is_included := REASONING_INCLUDED in response) == bool(self.headers()):
            return
        self._is_included = is_included
        with contextlib.suppress(OSError):  # the next proxy then learns it anew
            self.marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.marker.touch(mode=0o600) if is_included else self.marker.unlink()

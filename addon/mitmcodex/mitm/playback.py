"""Answer from a recording: the codex_replay option."""

import attrs

from mitmcodex.mitm.services import Services


@attrs.define(eq=False)
class Playback:
    services: Services
    name: str = "codex-playback"

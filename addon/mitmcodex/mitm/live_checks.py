"""Warn of history faults as the turns go by."""

import attrs

from mitmcodex.mitm.services import Services


@attrs.define(eq=False)
class LiveChecks:
    services: Services
    name: str = "codex-live-checks"

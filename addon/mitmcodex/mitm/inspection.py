"""Content views, commands, and the bound on what the UIs keep."""

import attrs

from mitmcodex.mitm.services import Services


@attrs.define(eq=False)
class Inspection:
    services: Services
    name: str = "codex-inspection"

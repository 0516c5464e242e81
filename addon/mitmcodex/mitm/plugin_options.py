"""The options that choose and configure plugins."""

import attrs

from mitmcodex.mitm.services import Services


@attrs.define(eq=False)
class PluginOptions:
    services: Services
    name: str = "codex-plugin-options"

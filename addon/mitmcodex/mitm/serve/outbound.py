"""Where turns go, as the options stood when this was made. A running turn keeps the one that it started with."""

import attrs

from mitmcodex.accounts.pool import OwnLogin
from mitmcodex.mitm.options import Settings
from mitmcodex.pipeline.interfaces import Detour
from mitmcodex.pipeline.steps import Pipeline
from mitmcodex.protocol import errors
from mitmcodex.upstream.https import Https
from mitmcodex.upstream.relay import Relay


@attrs.frozen
class Outbound:
    pipeline: Pipeline
    settings: Settings
    https: Https | None
    """None in playback, when nothing is dialled."""

    def over(self, relay: Relay | None) -> Pipeline:
        return attrs.evolve(self.pipeline, upstream=relay) if relay and self.https else self.pipeline

    def detour(self, url: str) -> Detour:
        """To a URL that is none of the configured upstreams."""
        if self.https is None:
            raise errors.stop("the request was sent elsewhere, and with codex_replay nothing is dialled.")
        return Detour(attrs.evolve(self.https, url=url), OwnLogin())

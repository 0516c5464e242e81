"""Where turns go, as the options stood when this was made. A running turn keeps the one that it started with."""

from typing import Literal

import attrs
import httpx

from mitmcodex.accounts.pool import OwnLogin, Pool
from mitmcodex.conversation.turn import Turn
from mitmcodex.mitm.options import Settings
from mitmcodex.pipeline.answer import Answer, Download
from mitmcodex.pipeline.interfaces import Detour
from mitmcodex.pipeline.steps import Pipeline
from mitmcodex.plugins.chain import Chain
from mitmcodex.protocol import errors
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Backends, Route
from mitmcodex.protocol.workspaces import origin_of
from mitmcodex.upstream.https import Https
from mitmcodex.upstream.relay import Relay


@attrs.frozen
class Outbound:
    pipeline: Pipeline
    settings: Settings
    https: Https | None
    """None in playback, when nothing is dialled."""

    @property
    def has_guards(self) -> bool:
        return isinstance(plugins := self.pipeline.plugins, Chain) and bool(plugins.guards)

    def over(self, relay: Relay) -> Pipeline:
        if self.https and self.settings.websockets == "relay":
            return attrs.evolve(self.pipeline, upstream=relay.beside(self.https))
        relay.hang_up()
        return self.pipeline

    def towards(self, origin: str, route: Route, is_pooled: bool) -> "Outbound":
        """Return a copy that sends the client's own login to `origin`. No login of the pool goes there."""
        configured, written = self.settings.backends, origin + ("/v1" if route.on_api_path else "/backend-api/codex")
        backends = Backends(
            *(url if origin_of(url) == origin else written for url in (configured.chatgpt, configured.api))
        )
        return self.diverted(backends, is_pooled)

    def diverted(
        self, backends: Backends, is_pooled: bool, transport: httpx.AsyncBaseTransport | None = None
    ) -> "Outbound":
        """Send the client's own login to `backends`. If the pool serves, its logins go to the configured upstreams."""
        if self.https is None:
            return self
        own = attrs.evolve(self.https, backends=backends, transport=transport or self.https.transport)
        settings, payer = attrs.evolve(self.settings, backends=backends), self.pipeline.payer
        if not is_pooled:
            payer = payer.elsewhere() if isinstance(payer, Pool) else payer
            return Outbound(attrs.evolve(self.pipeline, upstream=own, payer=payer), settings, own)
        # A relay knows one backend.
        mode: Literal["bridge", "decline"] = "decline" if settings.websockets == "decline" else "bridge"
        pipeline = attrs.evolve(self.pipeline, upstream=_ByLogin(own=own, pooled=self.https))
        return Outbound(pipeline, attrs.evolve(settings, websockets=mode), self.https)

    def refuse_own_login(self, request: Request) -> None:
        """Raise `Failure` if `--account` or a folder binding rules out the client's own login for this request."""
        if isinstance(self.pipeline.payer, Pool):
            self.pipeline.payer.refuse_own_login(Turn(request))

    def detour(self, url: str) -> Detour:
        """Return a way to a URL that is no configured upstream, with the client's own login. Raises `Failure`."""
        if self.https is None:
            raise errors.stop("the request was sent elsewhere, and with codex_replay nothing is dialled.")
        return Detour(attrs.evolve(self.https, url=url), OwnLogin())


@attrs.frozen
class _ByLogin:
    own: Https
    pooled: Https

    async def respond(self, request: Request, credentials: Credentials) -> Answer:
        return await (self.pooled if credentials.account else self.own).respond(request, credentials)

    async def fetch(self, request: Request, credentials: Credentials) -> Download:
        return await (self.pooled if credentials.account else self.own).fetch(request, credentials)

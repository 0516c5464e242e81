"""An upstream that is one ready-made HTTP response, as another addon may give."""

import attrs

from mitmcodex.protocol.answer import Answer, Download
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.limits import Limits
from mitmcodex.protocol.request import Request
from mitmcodex.upstream.https import answer_from


@attrs.frozen
class Canned:
    status: int
    headers: Headers
    body: bytes

    async def respond(self, request: Request, credentials: Credentials) -> Answer:
        return await answer_from(await self.fetch(request, credentials), credentials, Limits())

    async def fetch(self, request: Request, credentials: Credentials) -> Download:
        return Download.of(self.status, self.headers, self.body)

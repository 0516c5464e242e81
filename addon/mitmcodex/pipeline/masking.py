"""Mask a request's credentials in what comes back, whatever its status or transport.

The pipeline wraps its upstream in `Masked`, so this happens before the pool, a plugin, a flow or the client sees a
response. Only the model's own output is left alone: that is the conversation, and changing it would change what Codex
does.
"""

import contextlib
import re
from collections.abc import AsyncGenerator, Iterator

import attrs

from mitmcodex.pipeline.answer import Answer, Download
from mitmcodex.pipeline.interfaces import Upstream
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.credentials import MASK, Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.request import Request

_OUTPUT = (".delta", ".done", ".added")
_BETWEEN_TOKENS = (b" ", b"\n", b'"', b">")
_ENOUGH_TO_KNOW = 12
"""How much of a secret's start marks it in a message that was cut short."""


@attrs.frozen
class Masked:
    upstream: Upstream
    own: Credentials = attrs.field(factory=Credentials)
    """The client's login. Where the client wrote it outside its headers, it was hidden, and is put back here."""

    async def respond(self, request: Request, credentials: Credentials) -> Answer:
        """Start a response and wait for its first output, so that a refusal inside a 200 is raised like any other."""
        request, credentials = self._for_the_wire(request, credentials)
        with _masking_failures(credentials):
            answer = await (await self.upstream.respond(request, credentials)).until_output()
        answer.headers = _headers(answer.headers, credentials)
        answer.edit = lambda batch: _events(batch, credentials)
        return answer

    async def fetch(self, request: Request, credentials: Credentials) -> Download:
        request, credentials = self._for_the_wire(request, credentials)
        with _masking_failures(credentials):
            download = await self.upstream.fetch(request, credentials)
        return Download(download.status, _headers(download.headers, credentials), _body(download.chunks, credentials))

    def _for_the_wire(self, request: Request, credentials: Credentials) -> tuple[Request, Credentials]:
        restore, metadata = self.own.restore, request.opaque or request.fields.get("client_metadata", b"")
        outside = "\n".join([request.route.target, *request.headers.values()]).encode(errors="replace")
        if restore(outside) == outside and restore(metadata) == metadata:
            return request, credentials

        def restored(text: str) -> str:
            return restore(text.encode(errors="surrogateescape")).decode(errors="surrogateescape")

        request = attrs.evolve(
            request,
            route=attrs.evolve(request.route, target=restored(request.route.target)),
            headers={name: restored(value) for name, value in request.headers.items()},
            fields={name: restore(raw) if name == "client_metadata" else raw for name, raw in request.fields.items()},
            opaque=request.opaque and restore(request.opaque),
        )
        return request, attrs.evolve(credentials, quoted=tuple(self.own.secrets))


@contextlib.contextmanager
def _masking_failures(credentials: Credentials) -> Iterator[None]:
    def masked(text: str, key: str) -> str:
        data = credentials.mask(text.encode(errors="surrogatepass"))
        for secret in credentials.secrets:
            data = re.sub(re.escape(secret[:_ENOUGH_TO_KNOW]) + rb"[\w.~+/=-]*", MASK, data)
        return data.decode(errors="surrogatepass")

    try:
        yield
    except Failure as failure:
        failure.error, failure.headers = jsontext.map_strings([failure.error, failure.headers], masked)
        failure.stream, failure.args = _events(list(failure.stream), credentials), (failure.message,)
        raise


def _headers(headers: Headers, credentials: Credentials) -> Headers:
    values = "\n".join(headers.values()).encode(errors="replace")
    if credentials.mask(values) == values:
        return headers
    return {name: credentials.mask(value.encode(errors="replace")).decode() for name, value in headers.items()}


def _events(batch: list[Event], credentials: Credentials) -> list[Event]:
    return [e if e.type.endswith(_OUTPUT) else Event(e.type, credentials.mask(e.data)) for e in batch]


async def _body(chunks: AsyncGenerator[bytes], credentials: Credentials) -> AsyncGenerator[bytes]:
    """Mask a streamed body. A chunk may end inside a secret, so its last word waits for the next."""
    longest, held = max(map(len, credentials.secrets), default=0), b""
    async with contextlib.aclosing(chunks):
        async for chunk in chunks:
            data = credentials.mask(held + chunk)
            end = max(len(data) - longest, *(data.rfind(mark) + 1 for mark in _BETWEEN_TOKENS))
            held = data[end:]
            if end:
                yield data[:end]
    if held:
        yield held

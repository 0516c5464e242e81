"""What an upstream gives back."""

import contextlib
from collections.abc import AsyncGenerator, Sequence

import attrs

from mitmcodex.protocol import errors, events, sse
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.limits import MB

_MAX_OPENING_EVENTS = 1000


@attrs.define
class Answer:
    """A response that is still arriving. Events come in batches, one for each read from the network."""

    headers: Headers
    batches: AsyncGenerator[list[Event]]
    opening: list[Event] = attrs.field(factory=list)
    """What `until_output` has read and nobody has taken yet."""

    @classmethod
    def of(cls, stream: Sequence[Event], headers: Headers | None = None) -> "Answer":
        return cls(headers or {}, _once(list(stream)))

    async def until_output(self) -> "Answer":
        """Read up to the first output. A refusal before it is raised, while a retry can still go unseen."""
        if self.opening:
            return self
        try:
            async for batch in self.batches:
                for index, event in enumerate(batch):
                    if event.type in (events.FAILED, events.ERROR):
                        refusal = errors.from_event(event, before=self.opening)
                        refusal.headers = {**errors.explaining(self.headers), **refusal.headers}
                        raise refusal
                    if event.type not in events.OPENING or len(self.opening) > _MAX_OPENING_EVENTS:
                        self.opening += batch[index:]
                        return self
                    self.opening.append(event)
            raise errors.bad_gateway("the backend's stream ended before any output.")
        except BaseException:
            await self.aclose()
            raise

    async def read(self) -> list[Event]:
        """The next events, or none at the end of the stream."""
        if self.opening:
            batch, self.opening = self.opening, []
            return batch
        return await anext(self.batches, [])

    async def aclose(self) -> None:
        await self.batches.aclose()


@attrs.frozen
class Download:
    """An HTTP response, as a sibling route gives it."""

    status: int
    headers: Headers
    chunks: AsyncGenerator[bytes]

    @classmethod
    def of(cls, status: int, headers: Headers, body: bytes) -> "Download":
        return cls(status, headers, _once(body))

    async def read(self, limit: int) -> bytes:
        """The body, cut off soon after `limit` bytes."""
        body = bytearray()
        async with contextlib.aclosing(self.chunks):
            async for chunk in self.chunks:
                body += chunk
                if len(body) > limit:
                    break
        return bytes(body)

    async def raise_unless_stream(self) -> None:
        if not 200 <= self.status < 300 or self.headers.get("content-type", "").startswith("text/html"):
            raise errors.from_response(self.status, self.headers, await self.read(MB))


@attrs.frozen
class Canned:
    """An upstream that is one ready-made HTTP response, as another addon may give."""

    status: int
    headers: Headers
    body: bytes

    async def respond(self, request: object, credentials: object) -> Answer:
        await (await self.fetch(request, credentials)).raise_unless_stream()
        return Answer.of(sse.decode(self.body), self.headers)

    async def fetch(self, request: object, credentials: object) -> Download:
        return Download.of(self.status, self.headers, self.body)


async def _once[T](value: T) -> AsyncGenerator[T]:
    yield value

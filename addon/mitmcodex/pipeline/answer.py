"""What an upstream gives back."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence

import attrs

from mitmcodex.protocol import errors, events, sse
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.limits import MB

MAX_HOLD = 2.0
"""Seconds. Until the client has `response.created`, it cannot steer."""
_MAX_OPENING_EVENTS = 1000


@attrs.define
class Answer:
    """A response that is still arriving. Events come in batches, one for each read from the network."""

    headers: Headers
    batches: AsyncGenerator[list[Event]]
    opening: list[Event] = attrs.field(factory=list)
    """What `until_output` has read and nobody has taken yet."""
    edit: Callable[[list[Event]], list[Event]] = list
    """What `read` does to each batch."""
    _reading: asyncio.Future[list[Event]] | None = None
    """A read that outlasted the hold. Cancelling it would end the stream."""

    @classmethod
    def of(cls, stream: Sequence[Event], headers: Headers | None = None) -> "Answer":
        return cls(headers or {}, _once(list(stream)))

    async def until_output(self) -> "Answer":
        """Hold the opening events. A refusal among them is raised, while a retry can still go unseen.

        The hold ends with the first output, with a notice for the user, or `MAX_HOLD` after the response was created.
        """
        if self.opening:
            return self
        loop, deadline = asyncio.get_running_loop(), None
        try:
            while batch := await self._next(deadline and deadline - loop.time()):
                for index, event in enumerate(batch):
                    if refusal := _refusal_in(event, self.opening):
                        refusal.headers = {**errors.explaining(self.headers), **refusal.headers}
                        raise refusal
                    if event.type not in events.OPENING or event.is_notice or len(self.opening) > _MAX_OPENING_EVENTS:
                        self.opening += batch[index:]
                        return self
                    self.opening.append(event)
                    if event.type == events.CREATED:
                        deadline = deadline or loop.time() + MAX_HOLD
            if self._reading:
                return self
            raise errors.bad_gateway("the backend's stream ended before any output.")
        except BaseException:
            await self.aclose()
            raise

    async def read(self) -> list[Event]:
        """Return the next events, or an empty list at the end of the stream."""
        if self.opening:
            batch, self.opening = self.opening, []
        elif self._reading:
            batch, self._reading = await self._reading, None
        else:
            batch = await anext(self.batches, [])
        return self.edit(batch)

    async def aclose(self) -> None:
        if reading := self._reading:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)
        await self.batches.aclose()

    async def _next(self, patience: float | None) -> list[Event]:
        """Read a batch. It is empty at the end of the stream, or after `patience` seconds, with `_reading` then set."""
        if patience is None:
            return await anext(self.batches, [])
        reading = self._reading = asyncio.create_task(self._next(None))
        if reading.done() or (await asyncio.wait([reading], timeout=patience))[0]:
            self._reading = None
            return reading.result()
        return []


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
        """Read the body, and stop soon after `limit` bytes."""
        body = bytearray()
        async with contextlib.aclosing(self.chunks):
            async for chunk in self.chunks:
                body += chunk
                if len(body) > limit:
                    break
        return bytes(body)

    async def failure(self) -> errors.Failure:
        """Read the response as the backend's refusal."""
        return errors.from_response(self.status, self.headers, await self.read(MB))

    async def event_stream(self) -> AsyncGenerator[bytes]:
        """Return the body as a stream of events, or raise the failure that came in its place."""
        kind = self.headers.get("content-type", "")
        if not 200 <= self.status < 300 or kind.startswith("text/html"):
            raise await self.failure()
        if not kind.startswith("application/json"):
            return self.chunks
        first = await anext(self.chunks, b"")  # Codex reads events under this label too
        if first.lstrip().startswith(b"{"):
            raise errors.from_response(self.status, self.headers, first + await self.read(MB))
        return _starting_with(first, self.chunks)


@attrs.frozen
class Canned:
    """An upstream that is one ready-made HTTP response, as another addon may give."""

    status: int
    headers: Headers
    body: bytes

    async def respond(self, request: object, credentials: object) -> Answer:
        await (await self.fetch(request, credentials)).event_stream()
        return Answer.of(sse.decode(self.body), self.headers)

    async def fetch(self, request: object, credentials: object) -> Download:
        return Download.of(self.status, self.headers, self.body)


def _refusal_in(event: Event, before: list[Event]) -> errors.Failure | None:
    if event.type in (events.FAILED, events.ERROR) or (not event.type and event.json().get("error")):
        return errors.from_event(event, before)
    return errors.limit_in(event, before)


async def _once[T](value: T) -> AsyncGenerator[T]:
    yield value


async def _starting_with(first: bytes, rest: AsyncGenerator[bytes]) -> AsyncGenerator[bytes]:
    async with contextlib.aclosing(rest):
        yield first
        async for chunk in rest:
            yield chunk

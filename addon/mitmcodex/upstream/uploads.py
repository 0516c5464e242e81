"""Compress a turn's body as Codex does: one zstd frame, at level 3.

A megabyte takes longer to compress than the rest of a turn takes altogether, and all but its end went out last turn.
So a long thread keeps its frame open. Each turn adds its new items to that, and ends a copy of it with a block that
is stored as it is, which the compressor need not know of. `client_metadata` changes every turn, so it goes in that
block, at the end of the body, where Codex has it too.
"""

import asyncio
from collections.abc import Callable

import attrs
from cachetools import TTLCache

from mitmcodex.protocol import jsontext
from mitmcodex.protocol.compression import zstd
from mitmcodex.protocol.items import Items
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.request import Request

_LEVEL = 3
_LONG = 128 * 1024
"""Less than this is compressed in under a millisecond: on the event loop, and from its start."""
_MAX_BLOCK = 128 * 1024
_COMPRESSOR_SIZE = 4 * MB
_KEPT_SIZE, _KEPT_SECONDS = 48 * MB, 600
_CHANGING = "client_metadata"


@attrs.define
class _OpenFrame:
    """An unfinished zstd frame, whose `blocks` hold `head` and then `items`, compressed."""

    head: bytes
    items: Items = ()
    size: int = 0
    blocks: bytes = b""
    compressor: zstd.ZstdCompressor = attrs.field(factory=lambda: zstd.ZstdCompressor(_LEVEL))

    async def extend_to(self, items: Items) -> None:
        if new := [item.raw for item in items[len(self.items) :]]:
            data = (b"," if self.items else self.head) + b",".join(new)
            self.blocks += await _run(lambda plain: self.compressor.compress(plain, self.compressor.FLUSH_BLOCK), data)
            self.items, self.size = items, self.size + len(data)


@attrs.frozen
class Uploads:
    _frames: TTLCache[str, _OpenFrame] = attrs.field(
        factory=lambda: TTLCache(_KEPT_SIZE, _KEPT_SECONDS, getsizeof=lambda frame: frame.size + _COMPRESSOR_SIZE)
    )
    _short: zstd.ZstdCompressor = attrs.field(factory=lambda: zstd.ZstdCompressor(_LEVEL))

    async def compress(self, request: Request) -> bytes:
        body, items = request.body, request.items
        if len(body) < _LONG:
            return self._short.compress(body, self._short.FLUSH_FRAME)
        fields = dict(request.fields)
        metadata = fields.pop(_CHANGING, None)
        tail = b'],"%b":%b}' % (_CHANGING.encode(), metadata) if metadata else b"]}"
        # A body that the client wrote in another order stays as it is.
        if not (items and body.endswith(items[-1].raw + b"]}")) or len(tail) > _MAX_BLOCK:
            return await _run(lambda plain: zstd.compress(plain, _LEVEL), body)
        head = jsontext.join_members({**fields, "input": b"["})[:-1]
        frame = self._frames.pop(request.thread, None)  # out of the cache, no other turn can use it meanwhile
        if not (frame and frame.head == head and items[: len(frame.items)] == frame.items):
            frame = _OpenFrame(head)
        await frame.extend_to(items)
        if self._frames.getsizeof(frame) <= self._frames.maxsize:
            self._frames[request.thread] = frame
        return b"".join((frame.blocks, _last_raw_block_header(len(tail)), tail))


async def _run(compress: Callable[[bytes], bytes], data: bytes) -> bytes:
    return compress(data) if len(data) < _LONG else await asyncio.to_thread(compress, data)


def _last_raw_block_header(size: int) -> bytes:
    """Build a block header by RFC 8878, 3.1.1.2: the size, two zero bits for raw, and a one for the last."""
    return (size << 3 | 1).to_bytes(3, "little")

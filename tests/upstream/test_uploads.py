"""A body that is compressed bit by bit is still one plain zstd frame of the same JSON."""

import asyncio
import json
from pathlib import Path

import attrs
from hypothesis import given, settings
from hypothesis import strategies as st

from mitmcodex.protocol.compression import zstd
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route
from mitmcodex.upstream.uploads import Uploads

SOURCE = [Item.message("user", path.read_text("utf-8")) for path in sorted(Path(asyncio.__file__).parent.glob("*.py"))]
START = Request(headers={"thread-id": "t"}, items=tuple(SOURCE[:12])).with_fields(model="m")


def unpack(packed):
    reader = zstd.ZstdDecompressor()
    plain = reader.decompress(packed)
    assert reader.eof and not reader.unused_data
    return plain


CHANGES = {
    "add": lambda r, n: attrs.evolve(r, items=(*r.items, *SOURCE[n : n + 2])),
    "repeat": lambda r, n: r,
    "rewind": lambda r, n: attrs.evolve(r, items=r.items[:-1]),
    "edit": lambda r, n: attrs.evolve(r, items=(SOURCE[n], *r.items[1:])),
    "model": lambda r, n: r.with_fields(model=f"m{n}"),
    "metadata": lambda r, n: r.with_fields(client_metadata={"turn": "é" * n * 10_000}),
}


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(list(CHANGES)), st.integers(0, 9)), max_size=8))
def test_whatever_changes_between_turns(plan):
    async def run():
        uploads, request = Uploads(), START
        for change, number in [("repeat", 0), *plan]:
            request = CHANGES[change](request, number)
            both = await asyncio.gather(uploads.compress(request), uploads.compress(request))
            assert [json.loads(unpack(packed)) for packed in both] == [json.loads(request.body)] * 2

    asyncio.run(run())


async def test_a_growing_thread_keeps_its_start_and_stays_small():
    uploads, last = Uploads(), b""
    for count in range(12, len(SOURCE)):
        request = attrs.evolve(START, items=tuple(SOURCE[:count])).with_fields(client_metadata={"turn": count})
        packed = await uploads.compress(request)
        assert packed.startswith(last[:-50])
        assert len(packed) < 1.05 * len(zstd.compress(request.body, 3))
        last = packed


async def test_a_body_in_the_clients_own_order_keeps_its_bytes():
    body = b'{"client_metadata": {}, "input": [%b], "model": "m"}' % b", ".join(item.raw for item in SOURCE)
    assert unpack(await Uploads().compress(Request.parse(Route(), {}, body).encoded_as(body))) == body

"""Captured turns with their private parts replaced. A turn costs what it adds to its thread's history."""

from collections.abc import Iterable, Iterator

import attrs
from cachetools import LRUCache

from mitmcodex.captures.bodies import SplitBody, size_of
from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.items import Item, Items
from mitmcodex.secrets.scrubber import Scrubber

_THREADS = 8
_GAP = b"\t\r\t\r\n\r\t"
"""Holds the place of the items. It is white space to JSON, and no encoder writes it."""


@attrs.define
class ScrubCounts:
    written: int = 0
    left_out: int = 0
    """Flows that are not Codex's. Nothing is known about where their secrets are."""
    emptied: int = 0
    """Bodies that could not be decompressed, and so not be searched."""


def study(turns: Iterable[CapturedTurn], scrubber: Scrubber) -> None:
    latest: LRUCache[str, Items] = LRUCache(_THREADS)
    for turn in turns:
        body, meta = turn.split_body, turn.meta
        new = body.items[_known(body.items, latest.get(meta.thread, ())) :]
        latest[meta.thread] = body.items
        for headers in (turn.headers, meta.client_headers, turn.response_headers):
            for name, value in headers.items():
                scrubber.study_header(name, value)
        facts = jsontext.dumps([turn.url, turn.folder, turn.repository, attrs.evolve(meta, frame=None).dump()])
        for data in (body.head, body.tail, *(item.raw for item in new), meta.frame or b"", facts):
            scrubber.study(data)
        for data in (turn.response_body, *turn.executions, *(item.raw for item in turn.later_outputs)):
            scrubber.study(data)


def scrubbed(turns: Iterable[CapturedTurn], scrubber: Scrubber) -> Iterator[CapturedTurn]:
    """Yield each turn with its private parts replaced. The scrubber must have studied them all first."""
    latest: LRUCache[str, tuple[Items, SplitBody]] = LRUCache(_THREADS)
    for turn in turns:
        meta, private = turn.meta, turn.split_body
        body = _body(private, *latest.get(meta.thread, ((), SplitBody(b""))), scrubber)
        latest[meta.thread] = private.items, body
        clean = TurnMetadata.load(scrubber.values(unnamed(meta).dump()))
        yield attrs.evolve(
            turn,
            meta=attrs.evolve(clean, client_headers=_headers(meta.client_headers, scrubber)),
            url=scrubber.text(turn.url),
            folder=scrubber.text(turn.folder),
            repository=scrubber.text(turn.repository),
            headers=_headers(turn.headers, scrubber),
            body=body,
            response_headers=_headers(turn.response_headers, scrubber),
            response_body=list(scrubber.stream(turn.events)) if turn.events else scrubber.document(turn.response_body),
            executions=tuple(map(scrubber.document, turn.executions)),
            later_outputs=tuple(Item(scrubber.document(item.raw)) for item in turn.later_outputs),
        )


def unnamed(meta: TurnMetadata) -> TurnMetadata:
    """Drop the thread's name, which is a clipped prompt and may hold half a secret. Readers work it out again."""
    return attrs.evolve(meta, thread_name="", titled=False)


def _body(private: SplitBody, before: Items, clean_before: SplitBody, scrubber: Scrubber) -> SplitBody:
    if not private.items:
        return SplitBody(scrubber.document(private.head))
    head, _, tail = scrubber.document(private.head + _GAP + private.tail).partition(_GAP)
    known = _known(private.items, before)
    new = tuple(Item(scrubber.document(item.raw)) for item in private.items[known:])
    kept, size = (clean_before.items, clean_before.items_size) if known else ((), 0)
    return SplitBody(head, kept + new, tail, private.separator, size + size_of(new))


def _known(items: Items, before: Items) -> int:
    return len(before) if items[: len(before)] == before else 0


def _headers(headers: Headers, scrubber: Scrubber) -> dict[str, str]:
    encoded = {name: scrubber.header(name.encode(), value.encode(errors="replace")) for name, value in headers.items()}
    return {name: value.decode(errors="replace") for name, value in encoded.items()}

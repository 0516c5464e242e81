"""Requests as a baseline holds them, so that it stays the same when its capture is recorded again.

A value that changes from run to run gives way to a mark only where it is what the capture has. One that a plugin or
the proxy has changed stays, and so is a finding.
"""

from collections.abc import Callable, Mapping

import attrs

from mitmcodex.playback.stable import Renumbering
from mitmcodex.playback.varying import IDS_OF_REQUEST, distinct_folders, is_varying_header
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import PASSTHROUGH, Item, Items
from mitmcodex.protocol.request import Request

_MARK = "(as captured)"
_VARYING_FIELDS = IDS_OF_REQUEST - {"stream", "store"} | {"previous_response_id"}
_VARYING_KEYS = ("encrypted_content", "encrypted_function_args", PASSTHROUGH)


@attrs.define(repr=False)
class Steadying:
    """Gives requests their marks and stand-ins. It must get them in the capture's order."""

    _renumbering: Renumbering = attrs.field(factory=lambda: Renumbering(False, frozenset()))
    _items: dict[Item, Item] = attrs.field(factory=dict)
    _threads: dict[str, str] = attrs.field(factory=dict)

    def thread(self, thread: str) -> str:
        return thread and self._threads.setdefault(thread, f"thread-{len(self._threads) + 1}")

    def request(self, sent: Request, captured: Request, output: Items, number: int) -> Request:
        if fresh := [item for item in sent.items if item not in self._items]:
            folders = distinct_folders(captured.items)
            unseen = [item.json() for item in captured.items if item not in self._items]
            known = [data[key] for data in unseen for key in _VARYING_KEYS if key in data]
            for item in fresh:
                self._items[item] = self._renumbering.item(_without(item, known), f"t{number}", folders)
        for item in output:  # so that an id is named for the turn that gave it, as in a cassette
            self._renumbering.item(_without(item, list(item.json().values())), f"t{number}", ())
        return attrs.evolve(
            sent,
            headers=_marked(sent.headers, captured.headers, is_varying_header, _MARK),
            fields=_marked(sent.fields, captured.fields, _VARYING_FIELDS.__contains__, jsontext.dumps(_MARK)),
            items=tuple(self._items[item] for item in sent.items),
        )


def _marked[T](
    sent: Mapping[str, T], captured: Mapping[str, T], varies: Callable[[str], object], mark: T
) -> dict[str, T]:
    return {name: mark if varies(name) and captured.get(name) == value else value for name, value in sent.items()}


def _without(item: Item, known: list[object]) -> Item:
    """Replace the varying keys whose values are `known` with one mark, so that a sealed item is renumbered too."""
    data = item.json()
    if not (keys := [key for key in _VARYING_KEYS if data.get(key) and data[key] in known]):
        return item
    return Item.of({key: value for key, value in data.items() if key not in keys} | {_MARK: keys})

"""Change the text of a response whose deltas may have split any word."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

from mitmcodex.protocol import jsontext
from mitmcodex.protocol.events import Event

_PLACE = ("item_id", "output_index", "content_index", "summary_index")
_NAMES = frozenset({"type", "id", "item_id", "call_id", "encrypted_content"})


def reword(stream: Sequence[Event], change: Callable[[str, bool], str]) -> list[Event]:
    """Apply `change(text, is_code)` to each whole text in a stream. Code is a call's arguments or script."""

    def changed(text: str, key: str) -> str:
        return text if key in _NAMES else change(text, key in ("arguments", "input"))

    def whole(event: Event) -> Event:
        after = jsontext.map_strings(before := event.json(), changed)
        return event if after == before else Event(event.type, jsontext.dumps(after))

    joined = reword_deltas(stream, lambda text, kind: change(text, "_call_" in kind))
    return [event if event.is_delta else whole(event) for event in joined]


def reword_deltas(stream: Sequence[Event], change: Callable[[str, str], str]) -> list[Event]:
    """Apply `change(text, event_type)` to each run of deltas as one text. The number of events stays."""
    runs: dict[str, dict[int, str]] = defaultdict(dict)
    for index, event in enumerate(stream):
        if event.is_delta and isinstance((fields := event.json()).get("delta"), str):
            runs[repr([event.type, *map(fields.get, _PLACE)])][index] = fields["delta"]
    result = list(stream)
    for run in runs.values():
        before = "".join(run.values())
        if (after := change(before, stream[next(iter(run))].type)) != before:
            for index, piece in zip(run, _split_like(after, list(run.values())), strict=True):
                result[index] = Event(stream[index].type, jsontext.dumps(stream[index].json() | {"delta": piece}))
    return result


def _split_like(text: str, pieces: list[str]) -> Iterator[str]:
    for start, end in pairwise([0, *accumulate(map(len, pieces[:-1])), None]):
        yield text[start:end]

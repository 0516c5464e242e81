"""Change the text of a response whose deltas may have split any word."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

from mitmcodex.protocol import jsontext
from mitmcodex.protocol.events import Event

type Change = Callable[[str], str]

_PLACE = ("item_id", "output_index", "content_index", "summary_index")
_NAMES = frozenset({"type", "id", "item_id", "call_id", "encrypted_content"})


def reword(stream: Sequence[Event], change: Callable[[str, bool], str]) -> list[Event]:
    """`change(text, is_code)` gets each whole text. In a call's arguments or script, paths are escaped."""

    def walk(value: object, key: str = "") -> object:
        if isinstance(value, dict):
            return {name: walk(member, name) for name, member in value.items()}
        if isinstance(value, list):
            return [walk(element, key) for element in value]
        return change(value, key in ("arguments", "input")) if isinstance(value, str) and key not in _NAMES else value

    def whole(event: Event) -> Event:
        before = event.json()
        return event if (after := walk(before)) == before else Event(event.type, jsontext.dumps(after))

    joined = reword_deltas(stream, lambda kind: lambda text: change(text, "_call_" in kind))
    return [event if event.is_delta else whole(event) for event in joined]


def reword_deltas(stream: Sequence[Event], change_for: Callable[[str], Change]) -> list[Event]:
    """Change each run of deltas as one text, given its event type. The number of events stays."""
    runs: dict[str, dict[int, str]] = defaultdict(dict)
    for index, event in enumerate(stream):
        if event.is_delta and isinstance((fields := event.json()).get("delta"), str):
            runs[repr([event.type, *map(fields.get, _PLACE)])][index] = fields["delta"]
    result = list(stream)
    for run in runs.values():
        before = "".join(run.values())
        if (after := change_for(stream[next(iter(run))].type)(before)) != before:
            for index, piece in zip(run, _split_like(after, list(run.values())), strict=True):
                result[index] = Event(stream[index].type, jsontext.dumps(stream[index].json() | {"delta": piece}))
    return result


def _split_like(text: str, pieces: list[str]) -> Iterator[str]:
    for start, end in pairwise([0, *accumulate(map(len, pieces[:-1])), None]):
        yield text[start:end]

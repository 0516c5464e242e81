"""A run of delta events as one event and the places where its text was cut."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

import msgspec

from mitmcodex.captures.recording.lines import BadLine
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.events import Event

_EVENTS = msgspec.json.Decoder(list[dict[str, Any]])
_ENCODER = msgspec.json.Encoder()


class Run(msgspec.Struct, omit_defaults=True):
    deltas: dict[str, Any]
    """The first event, with the whole text as its `delta`."""
    cuts: list[int] = []
    """The length of each piece but the last, which takes the rest."""
    counting: list[str] = []
    """Members that go up by one."""
    each: dict[str, list[Any]] = {}
    """Other members that vary."""

    def events(self) -> Iterator[bytes]:
        first, text = self.deltas, self.deltas.get("delta")
        if not isinstance(text, str) or min(self.cuts, default=0) < 0:
            raise BadLine("its deltas need a text, and cuts that are not negative")
        if any(len(values) != len(self.cuts) + 1 for values in self.each.values()):
            raise BadLine("its deltas need one value in each list of `each` for every piece")
        if any(type(first.get(key)) is not int for key in self.counting):
            raise BadLine("its deltas count a member that is not a number")
        event = dict(first)
        for index, (start, end) in enumerate(pairwise([0, *accumulate(self.cuts), None])):
            event["delta"] = text[start:end]
            for key in self.counting:
                event[key] = first[key] + index
            for key, values in self.each.items():
                event[key] = values[index]
            yield _ENCODER.encode(event)


def pack(run: Sequence[Event], texts: Mapping[bytes, str]) -> bytes | None:
    """Encode a run of deltas, or return None if they would not come back byte for byte.

    `texts` names the strings that are written already.
    """
    originals = [event.data for event in run]
    listed = jsontext.join_elements(originals)
    try:
        decoded = _EVENTS.decode(listed)
        first = decoded[0]
        pieces = [event["delta"] for event in decoded]
        packed = Run(first | {"delta": "".join(pieces)}, list(map(len, pieces[:-1])))
        for key, value in first.items():
            if key != "delta" and (values := list(map(itemgetter(key), decoded))).count(value) != len(values):
                if type(value) is int and values == list(range(value, value + len(values))):
                    packed.counting.append(key)
                else:
                    packed.each[key] = values
        if b'"$"' in listed or list(packed.events()) != originals:
            return None
        if name := texts and texts.get(_ENCODER.encode(packed.deltas["delta"])):
            packed.deltas["delta"] = {"$": name}
        jsontext.check_depth(encoded := _ENCODER.encode(packed))
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.MsgspecError):
        return None
    return encoded

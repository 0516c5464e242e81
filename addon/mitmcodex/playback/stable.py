"""Give a cassette's ids, folders and clocks stand-ins that are the same in every run."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import attrs

from mitmcodex.actions.outputs import SESSION_LIST
from mitmcodex.playback.varying import (
    HANDLE,
    TODAY,
    handle_in,
    is_context,
    is_prompt,
    without_folders,
    without_run_values,
)
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.request import Request

_FOLDER = "/recorded/folder{}"
_is_renumbered = re.compile(r"[a-z]+_t\d+(_\d+)?").fullmatch
_IDS = ("id", "call_id")
_VERBATIM = ("type", *_IDS, "encrypted_content", "encrypted_function_args", "image_url")


@attrs.define(repr=False)
class Renumbering:
    """Gives items their stand-ins. It must get them in the cassette's order."""

    full: bool
    named_days: frozenset[str]
    """Those that a prompt mentions. Matching must know if one was the day of the run."""
    taken: frozenset[str] = frozenset()
    """The ids in the cassette that is being added to. They stay as they are."""
    spare: dict[bytes, list[Item]] = attrs.field(factory=dict)
    """From `spare_items`. An item that the model gives again takes the ids of one, and so needs no line of its own."""
    used_dates: frozenset[str] = frozenset()
    """Those that a call names. They stay in outputs, where they may be part of a path that the model took up."""
    _ids: dict[str, str] = attrs.field(factory=dict)
    _issued: set[str] = attrs.field(factory=set)
    _handles: dict[str, str] = attrs.field(factory=dict)
    _handle_count: int = 0

    def item(self, item: Item, turn: str, folders: tuple[str, ...]) -> Item:
        if not (data := item.json()):
            return item
        asks = is_prompt(item)

        def stable(text: str, key: str) -> str:
            if key in _VERBATIM:
                return text
            text = without_folders(text, () if self.full else folders, _FOLDER)
            if item.type == "message" and is_context(text):
                return TODAY.sub(lambda day: day[0] if self.full or day[1] in self.named_days else "", text)
            if item.role == "developer" and text.startswith(SESSION_LIST):
                return re.sub(r"\d+", lambda session: self._stand_in(session[0]), text)
            if asks or item.is_from_model:
                return HANDLE.sub(lambda match: self._spoken(match, asks), text)
            return without_run_values(text, handle=self._returned, timing=_no_timing, date=self._date, strict=self.full)

        data = jsontext.map_strings(data, stable)
        own_ids = {key: data[key] for key in _IDS if isinstance(data.get(key), str)}
        if item.is_sealed:  # ciphertext is bound to its item's id
            return Item.of(data | {key: self._ids.setdefault(each, each) for key, each in own_ids.items()})
        is_new = self.spare and not any(each in self._ids or each in self.taken for each in own_ids.values())
        if is_new and (twins := self.spare.get(_without_ids(data))):
            twin = twins.pop(0).json()
            self._ids |= {each: twin[key] for key, each in own_ids.items()}
        return Item.of(data | {key: self._id(each, key, turn) for key, each in own_ids.items()})

    def _id(self, own_id: str, key: str, turn: str) -> str:
        if own_id not in self._ids and own_id not in self.taken:
            prefix = re.match(r"[a-z]+(?=_)", own_id)
            stem = f"{'call' if key == 'call_id' else prefix[0] if prefix else 'id'}_{turn}"
            self._ids[own_id] = unused(stem, "_", self._issued)
        return self._ids.get(own_id, own_id)

    def _spoken(self, match: re.Match[str], asks: bool) -> str:
        """Keep a handle that the user or the model came up with, and renumber one that a tool gave earlier."""
        handle = handle_in(match)
        stand_in = self._handles.setdefault(handle, handle)
        return match[0] if asks else (match["lead"] or "") + stand_in

    def _returned(self, match: re.Match[str]) -> str:
        return (match["lead"] or "") + self._stand_in(handle_in(match))

    def _stand_in(self, handle: str) -> str:
        if handle not in self._handles:
            self._handle_count += 1
            count = self._handle_count
            self._handles[handle] = str(1000 + count) if handle.isdigit() else f"00000000-0000-0000-0000-{count:012}"
        return self._handles[handle]

    def _date(self, match: re.Match[str]) -> str:
        return match[0] if match[0] in self.used_dates else _no_date(match)


def spare_items(earlier: Iterable[Item], in_use: Iterable[Item]) -> dict[bytes, list[Item]]:
    """Index the model's items in an existing cassette by content, if the new turns do not use their ids."""
    used, spare = {each for item in in_use for each in (item.id, item.call_id)}, defaultdict(list)
    for item in earlier:
        ids = {item.id, item.call_id} - {""}
        if item.is_from_model and ids and all(map(_is_renumbered, ids)) and used.isdisjoint(ids):
            spare[_without_ids(item.json())].append(item)
            used |= ids
    return spare


def _without_ids(data: dict[str, Any]) -> bytes:
    return jsontext.dumps(data | {key: "" for key in _IDS if isinstance(data.get(key), str)})


def unused(stem: str, joint: str, taken: set[str]) -> str:
    """Return the stem, or the stem with the first free number, and add that name to `taken`."""
    name, number = stem, 1
    while name in taken:
        name = f"{stem}{joint}{(number := number + 1)}"
    taken.add(name)
    return name


def _no_timing(match: re.Match[str]) -> str:
    return match[1] + ('"0"' if match[0].endswith('"') else "0s" if re.search(r"\.\d+s\.?$", match[0]) else "0")


def _no_date(match: re.Match[str]) -> str:
    if match[0][0].isdigit():
        return "2000-01-01" if len(match[0]) == len("2000-01-01") else "2000-01-01T00:00:00Z"
    return "Jan 1 00:00" if match[0].count(":") == 1 else "Sat Jan 1 00:00:00 2000"


def without_replayed_reasoning(request: Request) -> Request:
    """Drop reasoning that came from a cassette. The backend would refuse its made-up id."""
    is_stored = request.get("store") is not False
    items = tuple(
        item
        for item in request.items
        if item.type != "reasoning" or item.is_sealed or (is_stored and not _is_renumbered(item.id))
    )
    return request if len(items) == len(request.items) else attrs.evolve(request, items=items)

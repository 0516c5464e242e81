"""An item without what changes from run to run. Only what matching ignores may go, or the cassette would miss.

`reduced` needs nothing but the item. A `Renumbering` then gives ids, folders and clocks their stand-ins, which depend
on the order of the whole cassette.
"""

import html
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import attrs

from mitmcodex.playback.folders import hidden
from mitmcodex.playback.matching import CWD, DATES, HANDLE, TIMINGS, TODAY, contexts, text_of
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import ENVIRONMENT, PASSTHROUGH, Item, Items, Source, parts_of
from mitmcodex.protocol.jsontext import as_list, as_object
from mitmcodex.protocol.request import Request

FOLDER = "/recorded/folder"
_is_renumbered = re.compile(r"[a-z]+_t\d+(_\d+)?").fullmatch
is_varying_header = re.compile("[-_]id$|state|metadata|trace|baggage|length|retry").search

_FIRST_KEYS = {key: place for place, key in enumerate(("type", "role", "name"))}
_LABELS = {Source.TYPED: "user.text", Source.BUILT_IN: "model.base_instructions"}
_IDS = ("id", "call_id")
_VERBATIM = ("type", *_IDS, "encrypted_content", "encrypted_function_args", "image_url")


def reduced(item: Item, *, is_first: bool = False, full: bool = False) -> Item | None:
    """The model's item comes out the same whether the backend or Codex wrote it. None if nothing of it counts."""
    data = {key: value for key, value in item.json().items() if value is not None and key != PASSTHROUGH}
    if not data:
        return item
    if item.type == "reasoning":
        data = {key: data[key] for key in ("type", "id", "content") if data.get(key)} | {
            "summary": data.get("summary", [])
        }
        return Item.of(_in_order(data)) if item.text else None
    if not full and item.type in ("additional_tools", "configuration_update"):
        return None
    if not full and item.type == "tool_search_output":
        data["tools"] = []
    if not (item.is_from_model or item.type == "item_reference"):
        data.pop("id", None)
    if item.type == "message" and not item.is_from_model and not _reduce_message(item, data, is_first, full):
        return None
    return Item.of(_in_order(data))


def _reduce_message(item: Item, data: dict[str, Any], is_first: bool, full: bool) -> bool:
    """Codex's labels stay only where the parts would be taken for something else without them."""
    given = as_list(as_object(item.json().get(PASSTHROUGH)).get("content_item_kinds"))
    kept = []
    for index, (source, part) in enumerate(parts_of(item, is_first=is_first)):
        label = given[index] if given[index:] and given[index] != "unknown" else None
        label = label or _LABELS.get(source, "developer_instructions")
        if full or source is not Source.BUILT_IN:
            kept.append((source, label, part))
        elif (text := text_of(part)).lstrip().startswith(ENVIRONMENT) and CWD.search(text):
            facts = "".join(match[0] for pattern in (CWD, TODAY) for match in pattern.finditer(text))
            brief = f"{ENVIRONMENT}{facts}</environment_context>"
            kept.append((source, label, as_object(part) | {"text": brief} if isinstance(part, dict) else brief))
    if not kept:
        return False
    sources, labels, parts = map(list, zip(*kept, strict=True))
    data["content"] = parts if isinstance(data.get("content"), list) else parts[0]
    if any([source for source, _ in parts_of(Item.of(data), is_first=first)] != sources for first in (True, False)):
        data[PASSTHROUGH] = {"content_item_kinds": labels}
    return True


def _in_order(value: Any) -> Any:
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: (_FIRST_KEYS.get(key, len(_FIRST_KEYS)), key))
        return {key: _in_order(value[key]) for key in keys}
    return list(map(_in_order, value)) if isinstance(value, list) else value


def folders_in(items: Items) -> tuple[str, ...]:
    texts = (text for item in items if b"<cwd>" in item.raw for text in contexts(item))
    return tuple(dict.fromkeys(folder for text in texts for folder in CWD.findall(text)))


def is_prompt(item: Item) -> bool:
    return item.type == "message" and any(source in (Source.TYPED, Source.CONFIGURED) for source, _ in parts_of(item))


@attrs.define(repr=False)
class Renumbering:
    """Give it the items in the cassette's order."""

    full: bool
    named_days: frozenset[str]
    """Those that a prompt mentions. Matching must know if one was the day of the run."""
    taken: frozenset[str] = frozenset()
    """The ids in the cassette that is being added to. They stay as they are."""
    spare: dict[bytes, list[Item]] = attrs.field(factory=dict)
    """From `spare_items`. An item that the model gives again takes the ids of one, and so needs no line of its own."""
    _ids: dict[str, str] = attrs.field(factory=dict)
    _given: set[str] = attrs.field(factory=set)
    _handles: dict[str, str] = attrs.field(factory=dict)
    _handle_count: int = 0

    def item(self, item: Item, turn: str, folders: tuple[str, ...]) -> Item:
        if not (data := item.json()):
            return item
        marks = {
            spelt: f"{FOLDER}{number if number > 1 else ''}"
            for number, folder in enumerate(() if self.full else folders, 1)
            for spelt in (folder, html.unescape(folder))
        }
        asks = is_prompt(item)

        def stable(text: str, key: str) -> str:
            if key in _VERBATIM:
                return text
            text = hidden(text, marks)
            if item.type == "message" and text.lstrip().startswith(ENVIRONMENT):
                return TODAY.sub(lambda day: day[0] if self.full or day[1] in self.named_days else "", text)
            if asks or item.is_from_model:
                return HANDLE.sub(lambda match: self._spoken(match, asks), text)
            text = TIMINGS.sub(_no_timing, HANDLE.sub(self._returned, text))
            return text if self.full else DATES.sub(_no_date, text)

        data = jsontext.map_strings(data, stable)
        given = {key: data[key] for key in _IDS if isinstance(data.get(key), str)}
        if item.is_sealed:  # ciphertext is bound to its item's id
            return Item.of(data | {key: self._ids.setdefault(each, each) for key, each in given.items()})
        is_new = self.spare and not any(each in self._ids or each in self.taken for each in given.values())
        if is_new and (twins := self.spare.get(_without_ids(data))):
            twin = twins.pop(0).json()
            self._ids |= {each: twin[key] for key, each in given.items()}
        return Item.of(data | {key: self._id(each, key, turn) for key, each in given.items()})

    def _id(self, given: str, key: str, turn: str) -> str:
        if given not in self._ids and given not in self.taken:
            prefix = re.match(r"[a-z]+(?=_)", given)
            stem = f"{'call' if key == 'call_id' else prefix[0] if prefix else 'id'}_{turn}"
            self._ids[given] = unused(stem, "_", self._given)
        return self._ids.get(given, given)

    def _spoken(self, match: re.Match[str], asks: bool) -> str:
        """An id that the user or the model came up with is part of what they said."""
        handle = match["number"] or match[0]
        stand_in = self._handles.setdefault(handle, handle)
        return match[0] if asks else (match["lead"] or "") + stand_in

    def _returned(self, match: re.Match[str]) -> str:
        if (handle := match["number"] or match[0]) not in self._handles:
            self._handle_count += 1
            count = self._handle_count
            self._handles[handle] = str(1000 + count) if match["number"] else f"00000000-0000-0000-0000-{count:012}"
        return (match["lead"] or "") + self._handles[handle]


def spare_items(earlier: Iterable[Item], in_use: Iterable[Item]) -> dict[bytes, list[Item]]:
    """The model's items in the cassette that is being added to, by content, if the new turns lack their ids."""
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
    """The stem, or the stem with the first free number. It is taken from then on."""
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
    """A cassette keeps only the summary of reasoning, under an id that the backend never gave, and would refuse."""
    is_stored = request.get("store") is not False
    items = tuple(
        item
        for item in request.items
        if item.type != "reasoning" or item.is_sealed or (is_stored and not _is_renumbered(item.id))
    )
    return request if len(items) == len(request.items) else attrs.evolve(request, items=items)

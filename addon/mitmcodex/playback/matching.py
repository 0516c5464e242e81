"""What makes two requests the same conversation, and what may differ from run to run.

A request becomes a `MatchKey`: a line for each setting and item that counts, with folders, ids, timings and dates
replaced by marks. Equal keys match. What was replaced is kept in order, so a `Translation` can pair it up again.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import attrs

from mitmcodex.playback.reducing import reduced, replayed_items
from mitmcodex.playback.varying import (
    CELL,
    DATES,
    HANDLE,
    IDS_OF_REQUEST,
    LONGEST_YIELD,
    PROMPT_SOURCES,
    days_in,
    distinct_folders,
    handle_in,
    without_folders,
    without_run_values,
)
from mitmcodex.protocol.items import PASSTHROUGH, Item, Source, parts_of
from mitmcodex.protocol.jsontext import as_list, as_object, as_text
from mitmcodex.protocol.request import Request
from mitmcodex.secrets.restoring import originals

_IDS_OF_ITEM = frozenset({"id", "call_id", "status", PASSTHROUGH})
OUTPUT = "tool output: "


@attrs.frozen
class MatchKey:
    """A request as it is compared, and the values that were taken out to make it so."""

    entries: tuple[str, ...]
    folders: tuple[str, ...] = ()
    handles: tuple[str, ...] = ()
    days: tuple[str, ...] = ()

    @property
    def prompts(self) -> list[str]:
        return [entry for entry in self.entries if entry.startswith(("user: ", "developer: ", "system: "))]


@attrs.frozen(cache_hash=True)
class Matcher:
    strict: bool = False
    ignored: tuple[re.Pattern[str], ...] = ()
    outputs: str | None = None
    """`status` or `text`. None leaves it to the cassette, and else is `status`."""

    @property
    def compares_text(self) -> bool:
        return self.strict or self.outputs == "text"

    def key(self, request: Request, days: tuple[str, ...] = ()) -> MatchKey:
        """Make a request's key. `days`, if set, stands in for the dates that the request was made on."""
        folders, days = distinct_folders(request.items), days or days_in(request.items)
        entries, handles = list(self._settings(request)), list[str]()
        for item, is_first in replayed_items(request):
            entry, found = _read(self, item, is_first, folders, days)
            entries += entry
            handles += found
        return MatchKey(tuple(entries), folders, tuple(handles), days)

    def entries_of(self, item: Item, key: MatchKey) -> tuple[str, ...]:
        """Return the entries that an item would have in the request with this key."""
        return _read(self, item, False, key.folders, key.days)[0]

    @lru_cache(maxsize=8192)  # noqa: B019 - a matcher is small, and lives as long as its cassette
    def steady_output(self, text: str, folders: tuple[str, ...]) -> str:
        """Return a tool's output with marks for all that may differ without being drift."""
        return _without_values(self.ignoring(without_folders(text, folders, "<folder{}>")), strict=False)

    def _settings(self, request: Request) -> Iterator[str]:
        if request.opaque:
            yield f"body: {_digest(request.opaque.decode('latin-1'))}"
        names = sorted(request.fields.keys() - IDS_OF_REQUEST)
        if not self.strict:
            names = [] if request.route.is_turn else [n for n in names if n not in ("model", "instructions", "tools")]
            if schema := as_object(request.get("text")).get("format"):
                yield self.ignoring(f"output format: {_spelled(schema)}")
        for name in names:
            yield self.ignoring(f"{name}: {_spelled(request.get(name))}")

    def ignoring(self, text: str) -> str:
        for pattern in self.ignored:
            text = pattern.sub(lambda match: "<ignored>" if match[0] else "", text)
        return text


def base_prompt(request: Request) -> str:
    """Return the opening developer message, if it stands for `instructions`."""
    first = next((item for item in request.items[:2] if item.type != "additional_tools"), None)
    if (
        first is None
        or first.role != "developer"
        or request.fields.get("instructions", b"null") not in (b"null", b'""')
    ):
        return ""
    return "".join(_text_of(part) for source, part in parts_of(first, is_first=True) if source is Source.BUILT_IN)


def background(request: Request) -> set[tuple[str, str]]:
    """Return the settings and base prompt as pairs of words, to measure how near two requests are."""
    fields = {name: request.get(name) for name in request.fields.keys() - IDS_OF_REQUEST}
    fields["instructions"] = fields.get("instructions") or base_prompt(request)
    return {pair for name, value in fields.items() if value for pair in pairwise([name, *_spelled(value).split()])}


def without_open_outputs(recorded: Sequence[str], live: Sequence[str]) -> Sequence[str]:
    """Drop the live outputs of calls that have none in the cassette, so that any output matches."""
    spare = sum(entry.startswith("call ") - entry.startswith(OUTPUT) for entry in recorded)
    if spare <= 0:
        return live
    kept: list[str] = []
    for entry in live:
        if spare and entry.startswith(OUTPUT) and originals(recorded[len(kept) : len(kept) + 1], [entry]) is None:
            spare -= 1
        else:
            kept.append(entry)
    return kept


@lru_cache(maxsize=8192)  # every turn repeats the items before it
def _read(
    matcher: Matcher, item: Item, is_first: bool, folders: tuple[str, ...], days: tuple[str, ...]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return an item's entries, and the handles in them."""

    def hide_today(date: re.Match[str]) -> str:
        return "<date>" if date[0].startswith(days) else date[0]

    entries, handles, strict = list[str](), list[str](), matcher.strict
    kept = reduced(item, is_first=is_first, full=strict)
    for label, text, is_prompt in _contents(kept, is_first, strict) if kept else ():
        text = matcher.ignoring(without_folders(text, () if strict else folders, "<folder{}>"))
        if not is_prompt:
            handles += map(handle_in, HANDLE.finditer(text))
            text = _without_values(CELL.sub(r"\1<id>", text) if label == "call wait" else text, strict)
        elif not strict:  # a date in a prompt is part of the question, unless it is the day of the run
            text = DATES.sub(hide_today, text)
        entries.append(f"{label}: {text}")
    return tuple(entries), tuple(handles)


def _without_values(text: str, strict: bool) -> str:
    return without_run_values(text, handle=r"\g<lead><id>", timing=r"\1<varies>", date="<date>", strict=strict)


def _contents(item: Item, is_first: bool, strict: bool) -> Iterator[tuple[str, str, bool]]:
    """Yield a label and a text for each part of a reduced item that is compared, and whether it is a prompt."""
    data = item.json()
    if item.type == "message":
        for source, part in parts_of(item, is_first=is_first):
            if strict or source is not Source.BUILT_IN:
                yield item.role, _text_of(part), source in PROMPT_SOURCES
    elif item.is_tool_output and "output" in data:
        yield "tool output", "".join(map(_text_of, as_list(data["output"]) or [data["output"]])), False
    elif item.is_tool_call:
        yield f"call {item.name or item.type}", item.text.replace(LONGEST_YIELD, ""), False
    elif item.type == "tool_search_output" and not strict:
        yield "tool output", "(a list of tools)", False
    elif item.type != "reasoning":
        fields = {name: value for name, value in data.items() if name not in _IDS_OF_ITEM and name != "type"}
        yield item.type or "item", _spelled(fields) if data else item.raw.decode(errors="replace"), False


def _text_of(part: object) -> str:
    """Return a part's text. A typed part without text gives its digest, and any other its fields."""
    if isinstance(text := part if isinstance(part, str) else as_object(part).get("text"), str):
        return text
    if kind := as_text(as_object(part).get("type")):
        return f"({kind} {_digest(json.dumps(part, sort_keys=True))})"
    return _spelled(part)


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=1, sort_keys=True, ensure_ascii=False)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]

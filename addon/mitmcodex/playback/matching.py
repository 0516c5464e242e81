"""What makes two requests the same conversation, and what may differ from run to run.

A request becomes a `MatchKey`: a line for each setting and item that counts, with folders, ids, timings and dates
replaced by marks. Equal keys match. What was replaced is kept in order, so a `Translation` can pair it up again.
"""

import hashlib
import html
import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import attrs

from mitmcodex.playback.folders import hidden, moved
from mitmcodex.playback.subagents import without_spawning
from mitmcodex.protocol.items import ENVIRONMENT, PASSTHROUGH, Item, Source, parts_of
from mitmcodex.protocol.jsontext import as_list, as_object, as_text
from mitmcodex.protocol.request import Request
from mitmcodex.secrets.fakes import originals, restored

_IDS_OF_ITEM = frozenset({"id", "call_id", "status", PASSTHROUGH})
IDS_OF_REQUEST = frozenset({"id", "client_metadata", "prompt_cache_key", "safety_identifier", "stream", "store"})
_OUTPUT = "tool output: "
CWD = re.compile(r"<cwd>([^<\n]{2,})</cwd>")
TODAY = re.compile(r"<current_date>([^<\n]+)</current_date>")
# The model names these again in later calls, so a replayed call must get the live ones.
HANDLE = re.compile(
    r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|(?P<lead>session[_ ](?:id|ID)\\?\"?:? ?)(?P<number>\d+)"
)
TIMINGS = re.compile(
    r"(Wall time:? |Chunk ID: |Original token count: |Duration: |aborted by user after "
    r"|\"(?:wall_time_seconds|duration_seconds|chunk_id|original_token_count|nickname)\": ?)(?:\"[^\"]*\"|[\w.]+)"
)
DATES = re.compile(
    r"\b\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?:Z| ?[+-]\d\d:?\d\d)?)?"
    r"|\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun) [A-Z][a-z]{2} +\d+ \d\d:\d\d:\d\d(?: [A-Z+\d-]+){0,2} \d{4}"
    r"|\b(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec) +\d\d? \d\d:\d\d\b"
)


@attrs.frozen
class MatchKey:
    """A request as it is compared, and the values that were taken out to make it so."""

    entries: tuple[str, ...]
    folders: tuple[str, ...] = ()
    handles: tuple[str, ...] = ()
    days: tuple[str, ...] = ()


@attrs.frozen(cache_hash=True)
class Matcher:
    strict: bool = False
    ignored: tuple[re.Pattern[str], ...] = ()

    def key(self, request: Request, days: tuple[str, ...] = ()) -> MatchKey:
        """`days` stands in for the dates that the request was made on."""
        places = [text for item in request.items if b"<cwd>" in item.raw for text in contexts(item)]
        folders = tuple(dict.fromkeys(html.unescape(found) for text in places for found in CWD.findall(text)))
        days = days or tuple(dict.fromkeys(found for text in places for found in TODAY.findall(text)))
        entries, opening = list(self._settings(request)), not request.get("instructions")
        handles: list[str] = []
        for item in without_spawning(request.items):
            entry, found = _read(self, item, opening, folders, days)
            opening = opening and b'"additional_tools"' in item.raw and item.type == "additional_tools"
            entries += entry
            handles += found
        return MatchKey(tuple(entries), folders, tuple(handles), days)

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
    """The opening developer message, if it stands for `instructions`."""
    first = next((item for item in request.items[:2] if item.type != "additional_tools"), None)
    if (
        first is None
        or first.role != "developer"
        or request.fields.get("instructions", b"null") not in (b"null", b'""')
    ):
        return ""
    return "".join(text_of(part) for source, part in parts_of(first, is_first=True) if source is Source.BUILT_IN)


def background(request: Request) -> set[tuple[str, str]]:
    """The settings and the base prompt, as pairs of words. Two requests are nearer the fewer of them differ."""
    fields = {name: request.get(name) for name in request.fields.keys() - IDS_OF_REQUEST}
    fields["instructions"] = fields.get("instructions") or base_prompt(request)
    return {pair for name, value in fields.items() if value for pair in pairwise([name, *_spelled(value).split()])}


def without_open_outputs(recorded: Sequence[str], live: Sequence[str]) -> Sequence[str]:
    """A call that has no output in the recording takes any, so the live one is left out."""
    spare = sum(entry.startswith("call ") - entry.startswith(_OUTPUT) for entry in recorded)
    if spare <= 0:
        return live
    kept: list[str] = []
    for entry in live:
        if spare and entry.startswith(_OUTPUT) and originals(recorded[len(kept) : len(kept) + 1], [entry]) is None:
            spare -= 1
        else:
            kept.append(entry)
    return kept


@lru_cache(maxsize=8192)  # every turn repeats the items before it
def _read(
    matcher: Matcher, item: Item, opening: bool, folders: tuple[str, ...], days: tuple[str, ...]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The item's entries, and the handles in them."""

    def hide_today(date: re.Match[str]) -> str:
        return "<date>" if date[0].startswith(days) else date[0]

    entries, handles = [], []
    for label, text, is_prompt in _contents(item, opening, matcher.strict):
        if not matcher.strict:
            text = hidden(text, {folder: f"<folder{n + 1 if n else ''}>" for n, folder in enumerate(folders)})
        text = matcher.ignoring(text)
        if not is_prompt:
            handles += [match["number"] or match[0] for match in HANDLE.finditer(text)]
            text = TIMINGS.sub(r"\1<varies>", HANDLE.sub(r"\g<lead><id>", text))
        if not matcher.strict:  # a date in a prompt is part of the question, unless it is the day of the run
            text = DATES.sub(hide_today if is_prompt else "<date>", text)
        entries.append(f"{label}: {text}")
    return tuple(entries), tuple(handles)


def _contents(item: Item, opening: bool, strict: bool) -> Iterator[tuple[str, str, bool]]:
    """Labels and texts, and whether each is a prompt, in which an id or a date was written on purpose."""
    data = item.json()
    if item.type == "message":
        for source, part in parts_of(item, is_first=opening):
            if strict or source is not Source.BUILT_IN:
                yield item.role, text_of(part), source not in (Source.MODEL, Source.NOTICE)
    elif item.is_tool_output and "output" in data:
        yield "tool output", "".join(map(text_of, as_list(data["output"]) or [data["output"]])), False
    elif item.is_tool_call:
        yield f"call {item.name or item.type}", item.text, False
    elif item.type == "tool_search_output" and not strict:
        yield "tool output", "(a list of tools)", False
    elif item.type != "reasoning" and (strict or item.type not in ("additional_tools", "configuration_update")):
        fields = {name: value for name, value in data.items() if name not in _IDS_OF_ITEM and name != "type"}
        yield item.type or "item", _spelled(fields) if data else item.raw.decode(errors="replace"), False


def text_of(part: object) -> str:
    """A part that is not text is compared by its digest, unless it has fields to read, as a shell's output has."""
    if isinstance(text := part if isinstance(part, str) else as_object(part).get("text"), str):
        return text
    if kind := as_text(as_object(part).get("type")):
        return f"({kind} {_digest(json.dumps(part, sort_keys=True))})"
    return _spelled(part)


@lru_cache(maxsize=256)
def contexts(item: Item) -> list[str]:
    texts = [text_of(part) for _, part in parts_of(item)] if item.role in ("user", "developer") else ()
    return [text for text in texts if text.lstrip().startswith(ENVIRONMENT)]


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=1, sort_keys=True, ensure_ascii=False)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


@attrs.frozen
class Translation:
    """From the recorded run's folders, handles and fakes to the live run's."""

    folders: dict[str, str]
    handles: dict[str, str]
    fakes: dict[str, str]

    @classmethod
    def between(cls, recorded: MatchKey, live: MatchKey) -> "Translation":
        def changed(old: Sequence[str], new: Sequence[str]) -> dict[str, str]:
            return {before: after for before, after in zip(old, new, strict=False) if before != after}

        fakes = originals(recorded.entries, without_open_outputs(recorded.entries, live.entries)) or {}
        return cls(changed(recorded.folders, live.folders), changed(recorded.handles, live.handles), fakes)

    def __bool__(self) -> bool:
        return bool(self.folders or self.handles or self.fakes)

    def __call__(self, text: str, is_code: bool) -> str:
        text = moved(text, self.folders, is_code)
        text = restored(text, self.fakes)
        return HANDLE.sub(self._live_handle, text) if self.handles else text

    def _live_handle(self, match: re.Match[str]) -> str:
        handle = match["number"] or match[0]
        return (match["lead"] or "") + self.handles.get(handle, handle)

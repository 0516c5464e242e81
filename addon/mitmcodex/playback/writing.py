"""A cassette as lines that a person can read and edit. Each item is named for its kind and the turn that brought it."""

import re
from collections.abc import Iterator
from typing import Any

import attrs
import msgspec

from mitmcodex.captures.recording import lines
from mitmcodex.captures.recording.values import content_of
from mitmcodex.playback import settings
from mitmcodex.playback.cassette import Cassette, Step
from mitmcodex.playback.matching import Matcher
from mitmcodex.playback.stable import unused
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item, Items, is_typed
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route
from mitmcodex.protocol.text import without_bom
from mitmcodex.secrets.scrubber import Scrubber

_LINE = msgspec.json.Decoder(lines.Line)


def written(cassette: Cassette, scrubber: Scrubber, before: bytes = b"") -> Iterator[bytes]:
    """The whole file. `before` is a recording to add to: it stays as it is, and its items are not written again."""
    writer = _Writer(scrubber, _highest(rb'"thread-(\d{1,9})"', before))
    for text in before.splitlines():
        if text := without_bom(text).strip():
            writer.know(_LINE.decode(text))
    ending = b"\r\n" if b"\r\n" in before else b"\n"
    yield before + ending * (not before.endswith(b"\n")) if before else lines.HEADER
    if line := writer.settings(cassette.matcher, before):
        yield line + ending
    ids = frozenset(found.decode() for found in re.findall(rb'"([a-z]+_t\d+(?:_\d+)?)"', before))
    for name, step in cassette.renumbered(_highest(rb'["_]t(\d{1,9})["_]', before) + 1, ids, map(Item, writer.old)):
        yield from (line + ending for line in writer.lines_of(name, step))


def _highest(pattern: bytes, data: bytes) -> int:
    return max(map(int, re.findall(pattern, data)), default=0)


@attrs.define(repr=False)
class _Writer:
    scrubber: Scrubber
    earlier_threads: int
    old: dict[bytes, str] = attrs.field(factory=dict)
    _new: dict[bytes, str] = attrs.field(factory=dict)
    _twins: dict[str, str] = attrs.field(factory=dict)
    """For each name, the first one with the same content."""
    _taken: set[str] = attrs.field(factory=set)
    _threads: dict[str, str] = attrs.field(factory=dict)
    _responses: dict[bytes, bytes] = attrs.field(factory=dict)
    _histories: dict[str, tuple[str, list[str]]] = attrs.field(factory=dict)
    """Each thread's last turn, and the names of its items and its output."""
    _lines: list[bytes] = attrs.field(factory=list)
    _number: str = ""

    def know(self, line: lines.Line) -> None:
        if line.mitmcodex:
            self.old.clear()
        self._taken.add(name := str(line.item or line.value or line.turn))
        if line.json and b'"$"' not in bytes(line.json):
            self.old[bytes(line.json)] = name

    def settings(self, matcher: Matcher, before: bytes) -> bytes:
        """Return the line with the matching settings, unless the file that is added to has the same."""
        data = self.scrubber.document(settings.encoded(matcher))
        if before and data == settings.encoded(settings.among(before.splitlines(), "the cassette") or Matcher()):
            return b""
        return b'{"value":"%b","is":%b}' % (unused(settings.NAME, ".", self._taken).encode(), data)

    def lines_of(self, name: str, step: Step) -> list[bytes]:
        self._lines, self._number, meta = [], name.removeprefix("t"), step.meta
        line: dict[str, Any] = {"thread": self._thread(meta.thread), "model": meta.model}
        if step.shell.headers:
            headers = {**step.shell.headers, **({"thread-id": line["thread"]} if meta.thread else {})}
            line["headers"] = self._name("value", "headers", jsontext.dumps(headers))
        if meta.kind == "turn":
            line |= {"parent_thread": self._threads.get(meta.parent_thread)}
            line |= {"thread_kind": meta.thread_kind not in ("", "main") and meta.thread_kind}
            line |= self._turn(name, step)
        else:
            line |= self._sibling(step)
        if step.body is not None:
            line["body"] = self._name("value", "body", step.body)
        is_moot = step.asked and "frame" not in line  # all that the plugin rewrote has been left out
        notable = ("deny", "error") if is_moot else ("deny", "error", "rewrite")
        verdicts = [attrs.asdict(verdict) for verdict in meta.verdicts if verdict.action in notable]
        line |= {"edited": meta.edited, "verdicts": self.scrubber.values(verdicts)}
        line |= {"withheld": verdicts and meta.withheld}
        filled = {key: value for key, value in line.items() if value}
        return [*self._lines, jsontext.dumps({"turn": name, **filled, **self.scrubber.values(step.keys)})]

    def _turn(self, name: str, step: Step) -> dict[str, Any]:
        parent, history = self._histories.get(step.meta.thread, ("", []))
        line: dict[str, Any] = {}
        if step.keep:
            line = {"extends": parent, "keep": step.keep if step.keep < len(history) else None}
        is_longer = step.keep == len(history) and not (step.meta.parent_thread and not history)  # a subagent inherits
        line["adds"] = self._items(step.adds, repeats_prompts=is_longer)
        history[step.keep :] = line["adds"]
        if step.shell.fields.keys() - {"model", "stream"}:
            line["request"] = self._request(step.shell)
        if step.asked:
            asked = self._items(step.asked.items)
            if step.asked.fields != step.shell.fields or asked != [self._twins.get(each, each) for each in history]:
                line["frame"] = {"request": self._request(step.asked), "adds": _with_ranges(asked, history)}
        line["output"], line["unfinished"] = self._items(step.output), self._items(step.unfinished)
        self._histories[step.meta.thread] = name, history + line["output"]
        self._responses[jsontext.dumps(step.meta.response_id)] = jsontext.dumps(f"resp_{name}")
        return line

    def _sibling(self, step: Step) -> dict[str, Any]:
        route, whole = step.shell.route, attrs.evolve(step.shell, items=step.adds)
        line: dict[str, Any] = {"kind": "sibling", "method": route.method != Route().method and route.method}
        line |= {"target": self.scrubber.text(route.target.partition("?")[0])}
        line |= {"request": self._name("value", "request", whole.body)}
        if step.asked:
            line["frame"] = {"request": self._name("value", "request", step.asked.body)}
        return line

    def _thread(self, thread: str) -> str:
        return thread and self._threads.setdefault(thread, f"thread-{self.earlier_threads + len(self._threads) + 1}")

    def _request(self, shell: Request) -> str:
        fields = {
            name: self._responses.get(value, value) if name == "previous_response_id" else value
            for name, value in shell.fields.items()
        }
        return self._name("value", "request", jsontext.join_members(fields))

    def _items(self, items: Items, *, repeats_prompts: bool = False) -> list[str]:
        """Name each item. With `repeats_prompts`, a prompt typed twice gets two lines, to be edited apart."""
        return [self._name("item", _kind_of(item), item.raw, repeats_prompts and is_typed(item)) for item in items]

    def _name(self, key: str, kind: str, data: bytes, is_new: bool = False) -> str:
        data = self.scrubber.document(data)
        if name := self.old.get(data) or (not is_new and self._new.get(data)):
            return name
        name = unused(f"{kind}-{self._number}", ".", self._taken)
        self._twins[name] = self._new.setdefault(data, name)
        self._lines.append(b'{"%b":"%b",%b}' % (key.encode(), name.encode(), content_of(data)))
        return name


def _kind_of(item: Item) -> str:
    if item.is_tool_call or item.is_tool_output:
        return "call" if item.is_tool_call else "output"
    if item.type == "message":
        return "answer" if item.is_from_model else "prompt" if is_typed(item) else "context"
    return re.sub(r"\W", "", item.type, flags=re.ASCII)[:40] or "item"


def _with_ranges(names: list[str], history: list[str]) -> list[str | list[int]]:
    places, parts = {name: place for place, name in enumerate(history)}, list[str | list[int]]()
    for name in names:
        if name not in places:
            parts.append(name)
        elif parts and isinstance(parts[-1], list) and parts[-1][1] == places[name]:
            parts[-1][1] += 1
        else:
            parts.append([places[name], places[name] + 1])
    return parts

"""Find what is private in a capture, and give each such value one fake that stands for it everywhere.

It takes two passes. `study` learns values from headers, token patterns and telling names. The other methods then
replace those values wherever they stand, in any JSON escaping, along with emails and home folders.
"""

import base64
import contextlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs
from cachetools import LRUCache, cached

from mitmcodex.conversation.rewording import reword_deltas
from mitmcodex.protocol import events, headers, jsontext
from mitmcodex.protocol.events import Event
from mitmcodex.secrets.fakes import FAKE_MARK, fake_jwt, is_jwt, lookalike, marked
from mitmcodex.secrets.finding import private_values
from mitmcodex.secrets.patterns import TOKENS, masked

type Kind = Literal["secrets", "emails", "account ids", "home folders", "other texts"]

_KINDS: tuple[Kind, ...] = ("secrets", "emails", "account ids", "home folders")
_ID_HEADERS = frozenset({"chatgpt-account-id", "openai-organization", "openai-project"})
_COOKIE_HEADERS = frozenset({"cookie", "set-cookie"})
_SECRET_HEADERS = (headers.SECRETS | {"proxy-authorization"}) - _COOKIE_HEADERS
_SHORTEST = 6
"""A shorter value is replaced in its header alone. Elsewhere it is most likely just a word."""
_SHORTEST_COOKIE = 12
_FEW_VALUES = 100
"""Up to here, a search for each is quicker than a look at every place in a text."""

# In JSON inside JSON, a line starts after the "n" of an escape.
_EMAIL = re.compile(
    r"(?:(?<![\w.+%\\-])|(?<=\\[nrt])|(?<=\\)(?![nrtu]))(?!git@)"
    r"([\w.+%-]{1,64}@(?!\dx\.)(?:[A-Za-z0-9-]+\.)+[A-Za-z]{2,24})\b"
)
_NAME = r"(?:[\w@+-]|\.(?=\w)|\\u[0-9a-f]{4})+"
_HOME = re.compile(
    rf"(?:(?<![\w.])|(?<=\\[nrt])|(?<=/mnt/[a-z])|(?<=/var)|(?<=/[a-z]))\\*/(?:home|Users)\\*/({_NAME})"
    rf"|:\\+[Uu]sers\\+({_NAME}(?: {_NAME}){{1,2}}(?=\\)|{_NAME})"
)
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
_COOKIE = re.compile(r"(?<==)[^;,\s]+")
_NUMBERED = re.compile(rf"{FAKE_MARK}(\d{{1,9}})(?:@example\.com)?")
_DEEPEST = 2
"""A call's arguments are JSON in a string, and may quote more of it."""
_CACHED_BYTES = 256 * 1024**2


@attrs.define(repr=False)
class Scrubber:
    """Let it study the whole capture before it changes any part."""

    secrets: Iterable[str] = ()
    renames: Mapping[str, str] = attrs.field(factory=dict)
    _known: dict[str, Kind] = attrs.field(factory=dict, init=False)
    """Values to replace wherever they appear, whatever their form."""
    _lengths: dict[str, set[int]] = attrs.field(factory=dict, init=False)
    """Of the learnt values, by how they start. A capture may hold thousands, so no text is searched for each."""
    _given: dict[str, tuple[str, int]] = attrs.field(factory=dict, init=False)
    """Each spelling of the user's texts: the text, and how many times it was escaped."""
    _met: set[str] = attrs.field(factory=set, init=False)
    _fakes: dict[tuple[Kind, str], str] = attrs.field(factory=dict, init=False)
    _serials: "itertools.count[int]" = attrs.field(factory=itertools.count, init=False)
    _counts: Counter[Kind] = attrs.field(factory=Counter, init=False)
    _numbers: dict[Kind, set[int]] = attrs.field(factory=lambda: {"emails": set(), "home folders": set()}, init=False)
    """Those of its fakes, and of the words in the capture that look like one. A fake must stand for one thing."""
    _studied: set[int] = attrs.field(factory=set, init=False)
    _literal: Callable[[bytes], bytes] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self._literal = cached(LRUCache(_CACHED_BYTES, len))(self._scrubbed_literal)  # every turn repeats the last
        kinds: dict[str, Kind] = dict.fromkeys(self.secrets, "secrets")
        kinds |= dict.fromkeys(self.renames, "other texts")
        for text, kind in kinds.items():
            for depth, ascii_only in itertools.product(range(_DEEPEST + 1), (False, True)):
                spelt = _escaped(text, depth, ascii_only)
                self._given.setdefault(spelt, (text, depth))
                self._known.setdefault(spelt, kind)

    def unmet(self) -> list[str]:
        """The user's texts that it has found nowhere."""
        return [text for text, depth in self._given.values() if not depth and text not in self._met]

    def counts(self) -> dict[Kind, int]:
        """Of different values."""
        return dict.fromkeys(_KINDS, 0) | self._counts

    def study(self, data: bytes) -> None:
        for piece in data.split(b"},{"):  # roughly the items, most of which an earlier turn has had
            if hash(piece) not in self._studied:
                self._studied.add(hash(piece))
                text = piece.decode(errors="replace")
                self._met.update(given for spelt, (given, _) in self._given.items() if spelt in text)
                for taken in self._numbers.values():
                    taken.update(map(int, _NUMBERED.findall(text)))
                for value, kind in private_values(text):
                    self._learn(value, kind)

    def study_header(self, name: str, value: str) -> None:
        for start, end, kind in _private_parts(name, value):
            if name not in _COOKIE_HEADERS or end - start >= _SHORTEST_COOKIE:
                self._learn(value[start:end], kind)
        if name in _SECRET_HEADERS and value.lower().startswith("basic "):
            with contextlib.suppress(ValueError):
                self._learn(base64.b64decode(value[6:]).decode().partition(":")[2], "secrets")
        self.study(value.encode())

    def header(self, name: bytes, value: bytes) -> bytes:
        text = value.decode(errors="surrogateescape")
        parts = _private_parts(name.decode("latin-1").lower(), text)
        return self._replaced(text, [*parts, *self._spans(text)]).encode(errors="surrogateescape")

    def text(self, text: str) -> str:
        return self._replaced(text, self._spans(text))

    def document(self, data: bytes) -> bytes:
        """JSON is changed one string at a time, and the rest keeps its bytes. Anything else is changed as text."""
        try:
            jsontext.members(data)
        except jsontext.Malformed:
            return self.text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        return _STRING.sub(lambda match: self._literal(match[0]), data)

    def values(self, value: Any) -> Any:
        """Plain values, such as a flow's metadata."""
        if isinstance(value, dict):
            return {key: self.values(member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [self.values(element) for element in value]
        if isinstance(value, bytes):
            return self.document(value)
        return self.text(value) if isinstance(value, str) else value

    def stream(self, stream: Sequence[Event]) -> Iterator[Event]:
        """A secret may be split across deltas, so those of each response are joined first."""
        ends = [index + 1 for index, event in enumerate(stream) if event.type in events.TERMINAL]
        for start, end in itertools.pairwise([0, *ends, len(stream)]):
            for event in reword_deltas(stream[start:end], lambda kind: self._streamed_text):
                is_done = event.is_delta and isinstance(event.json().get("delta"), str)
                yield event if is_done else Event(event.type, self.document(event.data))

    def _streamed_text(self, text: str) -> str:
        """An interrupted text may stop in the middle of a secret."""
        spans = list(self._spans(text))
        for value, kind in self._known.items():
            start = text.rfind(value[:_SHORTEST_COOKIE], -len(value))
            if kind != "other texts" and start >= 0 and value.startswith(text[start:]):
                spans.append((start, len(text), kind))
        return self._replaced(text, spans)

    def _scrubbed_literal(self, raw: bytes) -> bytes:
        before = jsontext.loads(raw.decode(errors="replace").encode())
        return raw if (after := self.text(before)) == before else jsontext.dumps(after)

    def _learn(self, value: str, kind: Kind) -> None:
        if len(value) >= _SHORTEST and value not in self._known:
            self._known[value] = kind
            self._lengths.setdefault(value[:_SHORTEST], set()).add(len(value))
            if is_jwt(value):  # making its fake finds the ids in it
                self._fake(value, kind)

    def _spans(self, text: str) -> Iterator[tuple[int, int, Kind]]:
        for value, (given, _) in self._given.items():
            for match in re.finditer(re.escape(value), text):
                self._met.add(given)
                yield *match.span(), self._known[value]
        for start in self._possible_starts(text):
            for length in self._lengths.get(text[start : start + _SHORTEST], ()):
                if kind := self._known.get(value := text[start : start + length]):
                    yield start, start + len(value), kind
        yield from ((start, end, "secrets") for start, end, _ in TOKENS.spans(text))
        if "@" in text:
            yield from ((*match.span(1), "emails") for match in _EMAIL.finditer(text))
        if "home" in text or "sers" in text:
            yield from ((*match.span(match.lastindex or 0), "home folders") for match in _HOME.finditer(text))

    def _possible_starts(self, text: str) -> Iterable[int]:
        if len(self._lengths) > _FEW_VALUES:
            return range(len(text) - _SHORTEST + 1)
        heads = (re.escape(head) for head in self._lengths if head in text)
        return [match.start() for head in heads for match in re.finditer(f"(?={head})", text)]

    def _replaced(self, text: str, spans: Iterable[tuple[int, int, Kind]]) -> str:
        pieces, done = [], 0
        for start, end, kind in sorted(spans, key=lambda span: (span[0], -span[1])):
            if end > done:
                pieces += [text[done:start], self._fake(text[max(start, done) : end], kind)]
                done = end
        return "".join(pieces) + text[done:]

    def _fake(self, value: str, kind: Kind) -> str:
        text, depth = self._given.get(value, (value, 0))
        if depth:
            return _escaped(self._fake(text, kind), depth, value.isascii())
        if value not in self._given and _NUMBERED.fullmatch(value):  # it has been scrubbed before
            return value
        kind = "emails" if value not in self.renames and _EMAIL.fullmatch(value) else self._known.get(value, kind)
        if (kind, value) not in self._fakes:
            self._counts[kind] += 1
            self._fakes[kind, value] = self._invent(value, kind)
        return self._fakes[kind, value]

    def _invent(self, value: str, kind: Kind) -> str:
        """Fakes are numbered, not derived from the value, so nobody can test a guess against one."""
        if value in self.renames:
            return self.renames[value]
        if (taken := self._numbers.get(kind)) is not None:
            taken.add(number := next(n for n in itertools.count(self._counts[kind]) if n not in taken))
            return f"{FAKE_MARK}{number}{'@example.com' * (kind == 'emails')}"
        return fake_jwt(value, next(self._serials), self._fake_claim) or lookalike(value, next(self._serials))

    def _fake_claim(self, name: str, value: str) -> str:
        if name in ("id", "sub", "name") or name.endswith("_id"):
            self._learn(value, "account ids")
        return self._fake(value, "account ids")


def blurred(text: str) -> str:
    """The same for a text and for its scrubbed copy, and with no secret in it."""
    (scrubber := Scrubber()).study(text.encode(errors="replace"))
    return masked(marked(scrubber.text(text)))


def _escaped(text: str, depth: int, ascii_only: bool) -> str:
    for _ in range(depth):
        text = json.dumps(text, ensure_ascii=ascii_only)[1:-1]
    return text


def _private_parts(name: str, value: str) -> list[tuple[int, int, Kind]]:
    if name in _COOKIE_HEADERS:
        cookies = value.partition(";")[0] if name == "set-cookie" else value
        return [(*match.span(), "secrets") for match in _COOKIE.finditer(cookies)]
    if name in _SECRET_HEADERS:
        return [(value.find(" ") + 1 if name.endswith("authorization") else 0, len(value), "secrets")]
    return [(0, len(value), "account ids")] if name in _ID_HEADERS else []

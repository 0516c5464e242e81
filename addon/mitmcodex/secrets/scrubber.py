"""Find what is private in a capture, and give each such value one fake that stands for it everywhere.

It takes two passes. `study` learns values from headers, token patterns and telling names. The other methods then
replace those values wherever they stand, in any escaping, along with what each text itself shows to be private.
"""

import base64
import contextlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
from cachetools import LRUCache, cached

from mitmcodex.conversation.rewording import reword_deltas
from mitmcodex.protocol import events, headers, jsontext
from mitmcodex.protocol.events import Event
from mitmcodex.secrets.fakes import FAKE_MARK, NUMBERED_SECRET, fake_jwt, is_jwt, lookalike, numbered
from mitmcodex.secrets.finding import EMAIL, Kind, Span, decoded, emails_in, homes_in, possible_users, secrets_in
from mitmcodex.secrets.names import EVERYDAY
from mitmcodex.secrets.patterns import FORM_TOKENS, masked
from mitmcodex.secrets.readings import readings, uncoloured
from mitmcodex.secrets.restoring import ACCOUNT_ID, UUID, marked

_KINDS: tuple[Kind, ...] = ("secrets", "emails", "account ids", "home folders")
_ID_HEADERS = frozenset({"chatgpt-account-id", "openai-organization", "openai-project"})
_COOKIE_HEADERS = frozenset({"cookie", "set-cookie"})
_SECRET_HEADERS = (headers.SECRETS | {"proxy-authorization"}) - _COOKIE_HEADERS
_SHORTEST = 6
"""A shorter value is replaced in its header alone. Elsewhere it is most likely just a word."""
_LONGEST = 8192
"""A longer value is replaced only where it is found, so that the search for learnt ones takes linear time."""
_SHORTEST_COOKIE = 12
_FEW_VALUES = 100
"""Up to here, a search for each is quicker than a look at every place in a text."""

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
_COOKIE = re.compile(r"(?<==)[^;,\s]+")
_NUMBERED = re.compile(rf"{FAKE_MARK}(\d{{1,9}})(?:@example\.com)?")
_PLAIN_NAME = re.compile(r"[\w.+@ -]+|[\w.+@ -]*(?:\\u[0-9a-f]{4}[\w.+@ -]*)+")
_DEEPEST = 2
"""A call's arguments are JSON in a string, and may quote more of it."""
_CACHED_BYTES = 256 * 1024**2


@attrs.define(repr=False)
class Scrubber:
    """Replaces private values by fakes. Let it `study` the whole capture before it changes any part."""

    secrets: Iterable[str] = ()
    renames: Mapping[str, str] = attrs.field(factory=dict)
    _known: dict[str, Kind] = attrs.field(factory=dict, init=False)
    """Values to replace wherever they appear, whatever their form."""
    _lengths: dict[str, set[int]] = attrs.field(factory=dict, init=False)
    """The lengths of the learnt values, by how they start, so that no text is searched for each of thousands."""
    _user_texts: dict[str, tuple[str, int]] = attrs.field(factory=dict, init=False)
    """Each spelling of the user's texts: the text, and how many times it was escaped."""
    _met: set[str] = attrs.field(factory=set, init=False)
    _fakes: dict[tuple[Kind, str], str] = attrs.field(factory=dict, init=False)
    _serials: "itertools.count[int]" = attrs.field(factory=itertools.count, init=False)
    _taken: set[int] = attrs.field(factory=set, init=False)
    """The numbers of the words in the capture that look like a fake. A fake must stand for one thing."""
    _last: Counter[Kind] = attrs.field(factory=Counter, init=False)
    _tokens: set[str] = attrs.field(factory=set, init=False)
    """The secrets whose fakes keep their form."""
    _users: set[str] = attrs.field(factory=set, init=False)
    _studied: set[int] = attrs.field(factory=set, init=False)
    _literal: Callable[[bytes], bytes] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self._literal = cached(LRUCache(_CACHED_BYTES, len))(self._scrubbed_literal)  # every turn repeats the last
        kinds: dict[str, Kind] = dict.fromkeys(self.secrets, "secrets")
        kinds |= dict.fromkeys(self.renames, "other texts")
        for text, kind in kinds.items():
            for depth, ascii_only in itertools.product(range(_DEEPEST + 1), (False, True)):
                spelt = _escaped(text, depth, ascii_only)
                self._user_texts.setdefault(spelt, (text, depth))
                self._known.setdefault(spelt, kind)

    def unmet(self) -> list[str]:
        """Return the texts that the user asked to replace and that were found nowhere."""
        return [text for text, depth in self._user_texts.values() if not depth and text not in self._met]

    def counts(self) -> dict[Kind, int]:
        """Return how many different values of each kind were replaced."""
        return dict.fromkeys(_KINDS, 0) | Counter(kind for kind, _ in self._fakes)

    def study(self, data: bytes) -> None:
        for piece in data.split(b"},{"):  # roughly the items, most of which an earlier turn has had
            if hash(piece) not in self._studied:
                self._studied.add(hash(piece))
                text = piece.decode(errors="replace")
                self._met.update(user_text for spelt, (user_text, _) in self._user_texts.items() if spelt in text)
                self._taken.update(map(int, _NUMBERED.findall(text)))
                self._taken.update(int(number) for number, _ in NUMBERED_SECRET.findall(text))
                self._study_text(text)

    def _study_text(self, text: str) -> None:
        for start, end, _ in FORM_TOKENS.spans(text):
            self._tokens.add(text[start:end])
            self._learn(text[start:end], "secrets")
        for reading in readings(text):
            for start, end, _ in secrets_in(reading):
                self.learn_secret(reading.text[start:end])
            self._users.update(reading.text[start:end] for start, end, _ in homes_in(reading.text))
        for value in ACCOUNT_ID.findall(text):
            self._learn(value, "account ids")

    def learn_secret(self, value: str) -> None:
        """Learn a secret, in and out of base64. An everyday word is not learnt, and is replaced only where found."""
        if value.lower() in EVERYDAY or value in self._known:
            return
        data = value.encode(errors="replace")
        encoded = [base64.b64encode(each).decode() for each in (data, data + b"\n")] if len(data) >= _SHORTEST else []
        plain = decoded(value).strip()
        for spelt in (
            value,
            value.rstrip("."),
            *encoded,
            plain,
            plain.partition(":")[2] if len(plain.split()) == 1 else "",
        ):
            if spelt.lower() not in EVERYDAY:
                self._learn(spelt, "secrets")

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
        """Scrub JSON one string at a time, so that the rest keeps its bytes. Scrub anything else as text."""
        try:
            jsontext.members(data)
        except jsontext.Malformed:
            return self.text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        return _STRING.sub(lambda match: self._literal(match[0]), data)

    def values(self, value: Any) -> Any:
        """Scrub every string in nested plain values, such as a flow's metadata."""
        if isinstance(value, dict):
            return {key: self.values(member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [self.values(element) for element in value]
        if isinstance(value, bytes):
            return self.document(value)
        return self.text(value) if isinstance(value, str) else value

    def stream(self, stream: Sequence[Event]) -> Iterator[Event]:
        """Scrub events. A secret may be split across deltas, so those of each response are joined first."""
        ends = [index + 1 for index, event in enumerate(stream) if event.type in events.TERMINAL]
        for start, end in itertools.pairwise([0, *ends, len(stream)]):
            for event in reword_deltas(stream[start:end], lambda text, _: self._streamed_text(text)):
                is_done = event.is_delta and isinstance(event.json().get("delta"), str)
                yield event if is_done else Event(event.type, self.document(event.data))

    def _streamed_text(self, text: str) -> str:
        """Scrub the joined deltas of a text, and also the start of a secret at which an interrupt cut it off."""
        spans = list(self._spans(text))
        for value, kind in self._known.items():
            start = text.rfind(value[:_SHORTEST_COOKIE], -len(value))
            if kind != "other texts" and start >= 0 and value != text[start:] and value.startswith(text[start:]):
                spans.append((start, len(text), kind))
        return self._replaced(text, spans)

    def _scrubbed_literal(self, raw: bytes) -> bytes:
        before = jsontext.loads(raw.decode(errors="replace").encode())
        return raw if (after := self.text(before)) == before else jsontext.dumps(after)

    def _learn(self, value: str, kind: Kind) -> None:
        if _SHORTEST <= len(value) <= _LONGEST and value not in self._known and not NUMBERED_SECRET.search(value):
            self._known[value] = kind
            self._lengths.setdefault(value[:_SHORTEST], set()).add(len(value))
            if is_jwt(value):  # making its fake finds the ids in it
                self._fake(value, kind)

    def _spans(self, text: str) -> Iterator[Span]:
        for start, end, _ in FORM_TOKENS.spans(text):
            self._tokens.add(text[start:end])
            yield start, end, "secrets"
        decodings = list(readings(text))
        spans: list[Span] = []
        for reading in decodings:
            found = [*self._values_in(reading.text), *emails_in(reading.text), *self._users_in(reading.text)]
            found += [(start, end, "secrets") for start, end, _ in secrets_in(reading)]
            spans += [(*reading.original(start, end), kind) for start, end, kind in found]
        if decodings[0].text != text:  # a backslash may have been no escape, as in C:\Users\nina
            plain = uncoloured(text)
            found = [*self._values_in(plain.text), *homes_in(plain.text)]
            spans += [(*plain.original(start, end), kind) for start, end, kind in found]
        passwords = {end for _, end, kind in spans if kind == "secrets"}  # in a URL, the host makes one look like mail
        yield from (span for span in spans if span[2] != "emails" or text.find("@", *span[:2]) not in passwords)

    def _values_in(self, text: str) -> Iterator[Span]:
        """Find the user's texts and the learnt values. One that may be a word or a number must stand alone."""
        for value, (user_text, _) in self._user_texts.items():
            for match in re.finditer(re.escape(value), text):
                self._met.add(user_text)
                yield *match.span(), self._known[value]
        for start in self._possible_starts(text):
            for length in self._lengths.get(text[start : start + _SHORTEST], ()):
                if kind := self._known.get(value := text[start : start + length]):
                    end = start + len(value)
                    is_inside = text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()
                    if not (is_inside and length < _SHORTEST_COOKIE and (value.isalpha() or value.isdigit())):
                        yield start, end, kind

    def _users_in(self, text: str) -> Iterator[Span]:
        yield from homes_in(text)
        for start, end in possible_users(text) if self._users else ():
            if text[start:end] in self._users:
                yield start, end, "home folders"

    def _possible_starts(self, text: str) -> Iterable[int]:
        if len(self._lengths) > _FEW_VALUES:
            return range(len(text) - _SHORTEST + 1)
        heads = (re.escape(head) for head in self._lengths if head in text)
        return [match.start() for head in heads for match in re.finditer(f"(?={head})", text)]

    def _replaced(self, text: str, spans: Iterable[Span]) -> str:
        """Replace each span by its fake. Spans that overlap get one together."""
        merged: list[Span] = []
        for start, end, kind in sorted(spans, key=lambda span: (span[0], -span[1])):
            if not merged or start >= merged[-1][1]:
                merged += [(start, end, kind)] if start < end else []
            elif end > merged[-1][1]:
                merged[-1] = merged[-1][0], end, "secrets"
        pieces, done = [], 0
        for start, end, kind in merged:
            pieces += [text[done:start], self._fake(text[start:end], kind)]
            done = end
        return "".join(pieces) + text[done:]

    def _fake(self, value: str, kind: Kind) -> str:
        text, depth = self._user_texts.get(value, (value, 0))
        if depth:
            return _escaped(self._fake(text, kind), depth, value.isascii())
        if value not in self._user_texts and (_NUMBERED.fullmatch(value) or NUMBERED_SECRET.match(value)):
            return value  # it has been scrubbed before
        kind = "emails" if value not in self.renames and EMAIL.fullmatch(value) else self._known.get(value, kind)
        if (kind, value) not in self._fakes:
            self._fakes[kind, value] = self._invent(value, kind)
        return self._fakes[kind, value]

    def _invent(self, value: str, kind: Kind) -> str:
        """Make a new fake. It is numbered, not derived from the value, so nobody can test a guess against it."""
        if value in self.renames:
            return self.renames[value]
        if kind in ("emails", "home folders") and _PLAIN_NAME.fullmatch(value):
            return f"{FAKE_MARK}{self._number(kind)}{'@example.com' * (kind == 'emails')}"
        keeps_form = value in self._tokens or is_jwt(value) or UUID.fullmatch(value)
        if not (keeps_form or (kind == "account ids" and "\x1b" not in value)):
            return numbered(value, self._number("secrets"))
        return fake_jwt(value, next(self._serials), self._fake_claim) or lookalike(value, next(self._serials))

    def _number(self, kind: Kind) -> int:
        self._last[kind] = next(number for number in itertools.count(self._last[kind] + 1) if number not in self._taken)
        return self._last[kind]

    def _fake_claim(self, name: str, value: str) -> str:
        if name in ("id", "sub", "name") or name.endswith("_id"):
            self._learn(value, "account ids")
        return self._fake(value, "account ids")


def blurred(text: str) -> str:
    """Return the text with a fixed mark for each private value, so that it reads the same as its scrubbed copy."""
    (scrubber := Scrubber()).study(text.encode(errors="replace"))
    return masked(marked(scrubber.text(text)))


def _escaped(text: str, depth: int, ascii_only: bool) -> str:
    for _ in range(depth):
        text = json.dumps(text, ensure_ascii=ascii_only)[1:-1]
    return text


def _private_parts(name: str, value: str) -> list[Span]:
    if name in _COOKIE_HEADERS:
        cookies = value.partition(";")[0] if name == "set-cookie" else value
        return [(*match.span(), "secrets") for match in _COOKIE.finditer(cookies)]
    if name in _SECRET_HEADERS:
        return [(value.find(" ") + 1 if name.endswith("authorization") else 0, len(value), "secrets")]
    return [(0, len(value), "account ids")] if name in _ID_HEADERS else []

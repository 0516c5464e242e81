"""Find what a text shows to be private, however the text is escaped, coloured or encoded."""

import base64
import binascii
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal

import attrs

from mitmcodex.secrets.layouts import is_key_near_a_name
from mitmcodex.secrets.names import Claim, looks_random
from mitmcodex.secrets.patterns import TOKENS, Scanner, covered
from mitmcodex.secrets.readings import Reading, readings
from mitmcodex.secrets.spellings import named_secrets, spelled_secrets

type Kind = Literal["secrets", "emails", "account ids", "home folders", "other texts"]
type Span = tuple[int, int, Kind]

# In JSON inside JSON, a line starts after the "n" of an escape.
EMAIL = re.compile(
    r"(?:(?<![\w.+%\\-])|(?<=\\[nrt])|(?<=\\)(?![nrtu]))(?!git@)"
    r"([\w.+%-]{1,64}@(?!\dx\.)(?:[A-Za-z0-9-]+\.)+[A-Za-z]{2,24})\b"
)
_NAME = r"(?:[\w@+-]|\.(?=\w)|\\u[0-9a-f]{4})+"
_HOME = re.compile(
    rf"(?:(?<![\w.])|(?<=\\[nrt])|(?<=/mnt/[a-z])|(?<=/var)|(?<=/[a-z]))\\*/(?:home|Users)\\*/({_NAME})"
    rf"|:\\+[Uu]sers\\+({_NAME}(?: {_NAME}){{1,2}}(?=\\)|{_NAME})"
)
_TILDE = re.compile(
    r"""~(?<![^\s"'`=:(]~)([a-z_][\w.-]{0,31}+)(?=/[\w.\s"']|/\Z)"""
    r"""|(?:cd|ls) ~([a-z_][\w-]{0,31}+)"""
    # Without a path, it must not be where code would have an operator.
    r"""|~(?:(?<![^\n"]~)|(?<=[A-Z]=~)|(?<=[a-z:] ~))(?<!return ~)(?<!assert ~)(?<!yield ~)(?<!and ~)(?<!or ~)"""
    r"""(?<!if ~)(?<!else ~)(?<!not ~)([a-z][a-z\d]{2,31}+)(?=[\r\n"]|\Z|,? [a-z]|\.\s)"""
)
_USER = re.compile(r"(?:~|USER=|USERNAME=|LOGNAME=|[gu]id=\d{1,10}\(|-(?:home|Users)-)(\w[\w.]{0,31}(?<!\.))")
_LOGIN = re.compile(r"(?<![\w.-])([\w.-]{1,32}+)@\w")
_OWNERS = re.compile(r"[r-][w-][xtT-][.@+]? {1,4}\d{1,6} ([\w.-]{1,32}+) {1,32}+([\w.-]{1,32}+) ")
_BASE64 = re.compile(
    r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{20,}+"
    r"(?:(?<=[A-Za-z0-9+/]{60})\r?\n[A-Za-z0-9+/]++(?=={0,2}(?:[\r\n\"]|\Z)))*+={0,2}"
)
_SHORTEST_GENERATED = 16
_ATTRIBUTE = re.compile(r"[a-z_]+(?:\.\w+)+")
_PRINTABLE = re.compile(rb"[\t\n\r -~]+")


def secrets_in(reading: Reading) -> Iterator[tuple[int, int, str]]:
    """Yield the span of each secret in the reading, and its kind. A token's kind is its name in the table."""
    text = reading.text
    tokens = list(TOKENS.spans(text))
    yield from tokens
    starts = {start for start, _, _ in tokens if text.startswith("-----", start)}
    yield from ((start, end, "secret") for start, end in spelled_secrets(text) if start not in starts)
    for match in _BASE64.finditer(text):
        plain = decoded(match[0][:20]) and decoded(match[0])
        if any(secrets_in(Reading(plain))) if plain else is_key_near_a_name(text, match.span()):
            yield *match.span(), "secret"


@attrs.frozen(repr=False)
class GuardScanner(Scanner):
    """Finds what leak-guard takes out: the patterns through colours and escapes too, and named values that look random.

    A value that could be a word or a name from code stays, since the model would be misled without it.
    """

    def spans(self, text: str) -> Iterator[tuple[int, int, str]]:
        found = {(start, end): kind for start, end, kind in reversed(list(Scanner.spans(self, text)))}
        for reading in readings(text):
            named = (span for span in named_secrets(reading.text, Claim.KEY) if self._is_generated(reading, span))
            shown = Scanner.spans(self, reading.text) if reading.source else ()
            for start, end, kind in (*shown, *((*span, "secret-variable") for span in named)):
                found.setdefault(reading.original(start, end), kind)
        return ((*span, kind) for span, kind in found.items())

    def _is_generated(self, reading: Reading, span: tuple[int, int]) -> bool:
        value = reading.text[slice(*span)]
        is_random = len(value) >= _SHORTEST_GENERATED and looks_random(value) and not _ATTRIBUTE.fullmatch(value)
        return is_random and value not in self.allowed


def decoded(value: str) -> str:
    """Return the text that the value is the base64 of, or an empty one."""
    try:
        data = base64.b64decode(value.replace("\n", "").replace("\r", "").encode(errors="replace"), validate=True)
    except binascii.Error:
        return ""
    return data.decode() if _PRINTABLE.fullmatch(data) else ""


def emails_in(text: str) -> Iterator[Span]:
    if "@" in text:
        yield from ((*match.span(1), "emails") for match in EMAIL.finditer(text))


def homes_in(text: str) -> Iterator[Span]:
    """Yield the user's name in each home folder."""
    patterns = [_HOME] * ("home" in text or "sers" in text) + [_TILDE] * ("~" in text)
    for pattern in patterns:
        yield from ((*match.span(match.lastindex or 0), "home folders") for match in pattern.finditer(text))


def possible_users(text: str) -> Iterator[tuple[int, int]]:
    """Yield the places where a shell prints a user's name, and where code may have any other word."""
    yield from (match.span(1) for match in _USER.finditer(text))
    if "@" in text:
        yield from (match.span(1) for match in _LOGIN.finditer(text))
    yield from (match.span(group) for match in _OWNERS.finditer(text) for group in (1, 2))


@lru_cache(maxsize=256)  # every turn of a thread has its first prompt
def hidden(text: str) -> str:
    """Hide every secret in a short text that is only shown, such as a turn's summary or a thread's name."""
    spans = [(*each.original(start, end), kind) for each in readings(text) for start, end, kind in secrets_in(each)]
    return covered(text, spans, "hidden", [])

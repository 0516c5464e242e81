"""Stand-ins for secrets. A token's fake keeps its form, and any other fake is only a number."""

import base64
import random
import re
import string
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache

from mitmcodex.protocol import jsontext
from mitmcodex.protocol.credentials import jwt_parts
from mitmcodex.secrets.patterns import FORMS, TOKENS
from mitmcodex.secrets.unmarked import candidates

FAKE_MARK = "scrubbed"
"""`mitmcodex scrub` puts this word in its fakes, so that each can stand for whatever a live run has there."""

# A numbered name, or the end of a token. The plain word in a sentence stands for nothing.
_MARKED = rf"(?i:(?<![\w.+@-])(?:[\w.+@-]*{FAKE_MARK}\d|[\w.+@-]{{4,}}{FAKE_MARK})(?:[\w+@-]|\.(?=\w))*)"
_FAKE = re.compile(_MARKED)
NUMBERED_SECRET = re.compile(rf"{FAKE_MARK}-(\d{{1,9}})-(secret|words|lines)")
"""A numbered fake. Its last word says what it may stand for."""
_STANDS_FOR = {"secret": r"\S+?", "words": r"[^\n]+?", "lines": r".+?"}
_LABEL = re.compile(r"sk-(?:proj-|svcacct-|admin-)?|rt_|user-|org-|proj_|").match
_IS_HEX = re.compile(r"[0-9a-f-]+").fullmatch
_CHARACTER = re.compile(r"(-----[A-Z ]+-----|\\[nrt])|\\u[0-9a-fA-F]{4}|[^\W_]")
_LONGEST_PREFIX = 12
_SERIALS_TRIED = 1000
_LOOKAHEAD = 64
"""So many characters after a fake show where its original ends."""
_PUBLIC_CLAIMS = frozenset({"alg", "typ", "iss", "aud", "scp", "client_id", "chatgpt_plan_type", "role"})


def lookalike(secret: str, serial: int) -> str:
    """Make a fake of the same form: letters for letters, digits for digits, and the prefix that scanners know."""
    chance = random.Random(serial)
    known = next((pattern for pattern in FORMS.values() if pattern.fullmatch(secret)), None)
    label = _LABEL(secret)
    for kept in range(label.end() if label else 0, _LONGEST_PREFIX):
        fake = secret[:kept] + _scrambled(secret[kept:], chance)
        if known is None or known.fullmatch(fake):
            return fake
    return _scrambled(secret, chance)


def numbered(secret: str, number: int) -> str:
    """Return a fake that shows neither the length of the secret nor its signs, and needs no quotes anywhere."""
    extent = next(word for word, pattern in _STANDS_FOR.items() if re.fullmatch(pattern, secret, re.DOTALL))
    return f"{FAKE_MARK}-{number}-{extent}"


def is_jwt(token: str) -> bool:
    return token.count(".") == 2 and all(jwt_parts(token))


def fake_jwt(token: str, serial: int, fake_claim: Callable[[str, str], str]) -> str | None:
    """Make a JWT that still decodes, with `fake_claim(name, value)` for each claim that may say whose it is."""

    def faked(value: str, name: str) -> str:
        return fake_claim(name, value) if value and name not in _PUBLIC_CLAIMS else value

    if not is_jwt(token):
        return None
    parts = jsontext.map_strings(jwt_parts(token), faked)
    encoded = [base64.urlsafe_b64encode(jsontext.dumps(part)).decode().rstrip("=") for part in parts]
    return ".".join([*encoded, _scrambled(token.rpartition(".")[2].ljust(16, "x"), random.Random(serial))])


def originals(recorded: Sequence[str], live: Sequence[str]) -> dict[str, str] | None:
    """Map each fake in scrubbed texts to what `live` has in its place. Return None if more than the fakes differs."""
    if len(recorded) != len(live):
        return None
    found: dict[str, str] = {}
    for old, new in zip(recorded, live, strict=True):
        if old != new:
            pairs = _paired(old, new, recorded)
            if pairs is None and "[REDACTED:" in new:  # the guard may know more forms than when it was recorded
                pairs = _paired(TOKENS.redact(old, []), new, recorded)
            if pairs is None:
                return None
            for fake, original in pairs:
                if found.setdefault(fake, original) != original or ("@" in fake and "@" not in original):
                    return None
    return found


def _paired(old: str, new: str, recorded: Sequence[str]) -> list[tuple[str, str]] | None:
    """Pair each fake in `old` with what `new` has in its place. Return None if anything else differs."""
    suspects = {value for text in recorded for value in _unmarked(text) if value in old and value not in new}
    unmarked = set(filter(_is_lookalike, suspects))
    literals, fakes = _split(old, unmarked)
    if not fakes or not new.startswith(literals[0]):
        return [] if old == new else None
    pairs, done = [], len(literals[0])
    for index, (fake, literal) in enumerate(zip(fakes, literals[1:], strict=True), 1):
        if number := NUMBERED_SECRET.fullmatch(fake):
            gap = _STANDS_FOR[number[2]]
        else:
            gap = f".{{{len(fake)}}}" if fake in unmarked else r"[\w.+@%=-]+?"
        ending = r"\Z" * (index == len(fakes) and len(literal) <= _LOOKAHEAD)
        pattern = f"(?:{gap})(?={re.escape(literal[:_LOOKAHEAD])}{ending})"
        match = re.compile(pattern, re.DOTALL).match(new, done)
        if match is None or not new.startswith(literal, match.end()):
            return None
        pairs.append((fake, match[0]))
        done = match.end() + len(literal)
    return pairs if done == len(new) else None


def _split(text: str, unmarked: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the texts around the fakes, and the fakes. A numbered secret may stand inside a word."""
    if not unmarked and FAKE_MARK not in text.lower():
        return [text], []
    finder, parts, done = _finder(unmarked), [], 0
    for match in NUMBERED_SECRET.finditer(text):
        parts += [*finder.split(text[done : match.start()]), match[0]]
        done = match.end()
    parts += finder.split(text[done:])
    return parts[::2], parts[1::2]


@lru_cache(maxsize=8192)
def _unmarked(text: str) -> frozenset[str]:
    """Return the values that may be fakes with no room for the mark, as short or hexadecimal ones have none."""
    return frozenset(
        value for value in candidates(text) if not (_FAKE.fullmatch(value) or NUMBERED_SECRET.search(value))
    )


@lru_cache(maxsize=1024)
def _is_lookalike(value: str) -> bool:
    """Whether `lookalike` made the value. A fake depends only on its form and serial, so it is its own fake."""
    return any(lookalike(value, serial) == value for serial in range(_SERIALS_TRIED))


def _finder(unmarked: Collection[str]) -> re.Pattern[str]:
    """Compile a pattern whose one group matches a marked fake, or one of `unmarked`."""
    literals = map(re.escape, sorted(unmarked, key=len, reverse=True))
    return re.compile(f"({'|'.join([*literals, _MARKED])})")


def marked(text: str) -> str:
    """Put the same mark in the place of every fake."""
    return f"<{FAKE_MARK}>".join(_split(text, ())[0])


def restored(text: str, found: Mapping[str, str]) -> str:
    """Put what `originals` found in the place of each fake."""
    if not (present := [fake for fake in found if fake in text]):
        return text
    unmarked = [fake for fake in present if not (_FAKE.fullmatch(fake) or NUMBERED_SECRET.fullmatch(fake))]
    literals, fakes = _split(text, unmarked)
    return "".join(literal + found.get(fake, fake) for literal, fake in zip(literals, [*fakes, ""], strict=True))


def _scrambled(text: str, chance: random.Random) -> str:
    is_hex = _IS_HEX(text) and not text.replace("-", "").isalpha()

    def other(match: re.Match[str]) -> str:
        if match[1]:  # the frame of a private key, or an escaped line break
            return match[1]
        if match[0].isdigit():
            return chance.choice(string.digits)
        letter = chance.choice("abcdef" if is_hex else string.ascii_lowercase)
        return letter.upper() if match[0].isupper() else letter

    fake = _CHARACTER.sub(other, text)
    if is_hex or len(fake) < len(FAKE_MARK) + 4 or not re.fullmatch(r"[\w.-]+", fake):
        return fake
    return fake[: -len(FAKE_MARK)] + (FAKE_MARK.upper() if text.isupper() else FAKE_MARK)

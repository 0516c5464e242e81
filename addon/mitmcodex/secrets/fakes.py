"""Stand-ins for secrets. A fake keeps the form of its secret, and nothing else about it."""

import base64
import random
import re
import string
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache

from mitmcodex.protocol import jsontext
from mitmcodex.protocol.credentials import jwt_parts
from mitmcodex.secrets.finding import private_values
from mitmcodex.secrets.patterns import KNOWN

FAKE_MARK = "scrubbed"
"""`mitmcodex scrub` puts this word in its fakes, so that each can stand for whatever a live run has there."""

# A numbered name, or the end of a token. The plain word in a sentence stands for nothing.
_MARKED = rf"(?i:(?<![\w.+@-])(?:[\w.+@-]*{FAKE_MARK}\d|[\w.+@-]{{4,}}{FAKE_MARK})(?:[\w+@-]|\.(?=\w))*)"
_FAKE = re.compile(_MARKED)
_LABEL = re.compile(r"sk-(?:proj-|svcacct-|admin-)?|rt_|user-|org-|proj_|").match
_IS_HEX = re.compile(r"[0-9a-f-]+").fullmatch
_CHARACTER = re.compile(r"(-----[A-Z ]+-----|\\[nrt])|\\u[0-9a-fA-F]{4}|[^\W_]")
_LONGEST_PREFIX = 12
_SERIALS_TRIED = 1000
_PUBLIC_CLAIMS = frozenset({"alg", "typ", "iss", "aud", "scp", "client_id", "chatgpt_plan_type", "role"})


def lookalike(secret: str, serial: int) -> str:
    """Letters stay letters and digits stay digits. A token keeps the prefix that scanners know it by."""
    chance = random.Random(serial)
    known = next((pattern for pattern in KNOWN.values() if pattern.fullmatch(secret)), None)
    label = _LABEL(secret)
    for kept in range(label.end() if label else 0, _LONGEST_PREFIX):
        fake = secret[:kept] + _scrambled(secret[kept:], chance)
        if known is None or known.fullmatch(fake):
            return fake
    return _scrambled(secret, chance)


def is_jwt(token: str) -> bool:
    return token.count(".") == 2 and all(jwt_parts(token))


def fake_jwt(token: str, serial: int, fake_claim: Callable[[str, str], str]) -> str | None:
    """A token that still decodes, with `fake_claim(name, value)` for each claim that may say whose it is."""

    def faked(value: str, name: str) -> str:
        return fake_claim(name, value) if value and name not in _PUBLIC_CLAIMS else value

    if not is_jwt(token):
        return None
    parts = jsontext.map_strings(jwt_parts(token), faked)
    encoded = [base64.urlsafe_b64encode(jsontext.dumps(part)).decode().rstrip("=") for part in parts]
    return ".".join([*encoded, _scrambled(token.rpartition(".")[2].ljust(16, "x"), random.Random(serial))])


def originals(recorded: Sequence[str], live: Sequence[str]) -> dict[str, str] | None:
    """What each fake in a scrubbed recording stands for, or None if more than the fakes differs."""
    if len(recorded) != len(live):
        return None
    found: dict[str, str] = {}
    for old, new in zip(recorded, live, strict=True):
        if old != new:
            unmarked = {value for text in recorded for value in _unmarked(text) if value in old and value not in new}
            parts = _finder(unmarked).split(old) if unmarked or FAKE_MARK in old.lower() else [old]
            fakes = parts[1::2]
            gaps = (f"(.{{{len(fake)}}})" if fake in unmarked else r"([\w.+@%=-]+)" for fake in fakes)
            pattern = "".join(re.escape(text) + next(gaps, "") for text in parts[::2]) if fakes else ""
            match = re.fullmatch(pattern, new, re.DOTALL) if fakes else None
            if match is None or not all(map(_is_lookalike, unmarked.intersection(fakes))):
                return None
            for fake, original in zip(fakes, match.groups(), strict=True):
                if found.setdefault(fake, original) != original or ("@" in fake and "@" not in original):
                    return None
    return found


@lru_cache(maxsize=8192)
def _unmarked(text: str) -> frozenset[str]:
    """What may be a fake that had no room for the mark, as a short or a hexadecimal one has not."""
    return frozenset(value for value, _ in private_values(text) if not _FAKE.fullmatch(value))


@lru_cache(maxsize=1024)
def _is_lookalike(value: str) -> bool:
    """A fake depends only on its form and its serial, so it is its own fake."""
    return any(lookalike(value, serial) == value for serial in range(_SERIALS_TRIED))


def _finder(unmarked: Collection[str]) -> re.Pattern[str]:
    """Its one group is a fake."""
    literals = map(re.escape, sorted(unmarked, key=len, reverse=True))
    return re.compile(f"({'|'.join([*literals, _MARKED])})")


def marked(text: str) -> str:
    """With one mark in the place of every fake."""
    return _FAKE.sub(f"<{FAKE_MARK}>", text)


def restored(text: str, found: Mapping[str, str]) -> str:
    """With what `originals` found in the place of each fake."""
    if not (present := [fake for fake in found if fake in text]):
        return text
    unmarked = [fake for fake in present if not _FAKE.fullmatch(fake)]
    return _finder(unmarked).sub(lambda match: found.get(match[0], match[0]), text)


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

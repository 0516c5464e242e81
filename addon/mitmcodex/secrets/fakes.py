"""Stand-ins for secrets. A token's fake keeps its form, and any other fake is only a number."""

import base64
import random
import re
import string
from collections.abc import Callable

from mitmcodex.protocol import jsontext
from mitmcodex.protocol.credentials import jwt_parts
from mitmcodex.secrets.patterns import FORMS

FAKE_MARK = "scrubbed"
"""`mitmcodex scrub` puts this word in its fakes, so that each can stand for whatever a live run has there."""

NUMBERED_SECRET = re.compile(rf"{FAKE_MARK}-(\d{{1,9}})-(secret|words|lines)")
"""A numbered fake. Its last word says what it may stand for."""
STANDS_FOR = {"secret": r"\S+?", "words": r"[^\n]+?", "lines": r".+?"}
_LABEL = re.compile(r"sk-(?:proj-|svcacct-|admin-)?|rt_|user-|org-|proj_|").match
_IS_HEX = re.compile(r"[0-9a-f-]+").fullmatch
_CHARACTER = re.compile(r"(-----[A-Z ]+-----|\\[nrt])|\\u[0-9a-fA-F]{4}|[^\W_]")
_LONGEST_PREFIX = 12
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
    extent = next(word for word, pattern in STANDS_FOR.items() if re.fullmatch(pattern, secret, re.DOTALL))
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

"""Stand-ins for secrets. A fake keeps the form of its secret, and nothing else about it."""

import base64
import random
import re
import string
from collections.abc import Callable

from mitmcodex.playback.matching import FAKE_MARK
from mitmcodex.protocol import jsontext
from mitmcodex.secrets.patterns import KNOWN, Scanner

_LABEL = re.compile(r"sk-(?:proj-|svcacct-|admin-)?|rt_|user-|org-|proj_|").match
_IS_HEX = re.compile(r"[0-9a-f-]+").fullmatch
_CHARACTER = re.compile(r"(-----[A-Z ]+-----|\\[nrt])|\\u[0-9a-fA-F]{4}|[^\W_]")
_LONGEST_PREFIX = 12
_PUBLIC_CLAIMS = frozenset({"alg", "typ", "iss", "aud", "scp", "client_id", "chatgpt_plan_type", "role"})


def masked(text: str) -> str:
    """For reports, which end up in CI logs."""
    return Scanner(KNOWN).redact(text, [])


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


def claims_of(token: str) -> list[dict[str, object]] | None:
    """The header and the claims, if this is a JWT."""
    try:
        parts = [jsontext.peek(base64.urlsafe_b64decode(part + "==")) for part in token.split(".")[:2]]
    except ValueError:
        return None
    return parts if token.count(".") == 2 and all(parts) else None


def fake_jwt(token: str, serial: int, fake_claim: Callable[[str, str], str]) -> str | None:
    """A token that still decodes, with `fake_claim(name, value)` for each claim that may say whose it is."""

    def walk(value: object, name: str = "") -> object:
        if isinstance(value, dict):
            return {key: walk(member, key) for key, member in value.items()}
        if isinstance(value, list):
            return [walk(element, name) for element in value]
        return fake_claim(name, value) if isinstance(value, str) and value and name not in _PUBLIC_CLAIMS else value

    if (parts := claims_of(token)) is None:
        return None
    encoded = [base64.urlsafe_b64encode(jsontext.dumps(walk(part))).decode().rstrip("=") for part in parts]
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

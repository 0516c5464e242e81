"""Find the values that a text shows to be private: by their form, or by the name that they are given under."""

import re
from collections.abc import Iterator
from typing import Literal

from mitmcodex.secrets.patterns import TOKENS

_SECRET_NAME = r"(?:token|api[_-]?key|secret(?:[_-]?key)?|private[_-]?key|passw(?:or)?d)"
_IS_GIVEN = r"""(?:(?:\\*["'])?\s*[:=]\s*\\*["']|=)"""
_OPAQUE = r"((?=[\w.+/~=-]*[\d-])[\w.+/~=-]{8,})(?![\w.+/~=(\[-])"
_PASSWORD = r"((?=[\w.+/~=!@#$%^*-]*\d)\w[\w.+/~=!@#$%^*-]{7,}+)(?![(\[])"
# As in YAML, an INI file or a header. Source code has names and types there, such as sha256_sum and Uint8Array.
_BARE_TO_LINE_END = (
    r"(?: ?: | = )(?!(?-i:[A-Z][a-z]+\d+[A-Z][a-z]+)\b)(?=[a-z\d+/=-]*\d)(?=[\d+/=-]*[a-z])"
    r"""([a-z\d+/=-]{8,}+)(?=[\r\n"']|\\+[rn"]|\Z)"""
)
_SECRETS = [
    re.compile(pattern, re.IGNORECASE | re.ASCII)
    for pattern in (
        rf"(?:(?:_token|api_?key|secret(?:_key)?|password){_IS_GIVEN}|bearer (?=\S*\d)){_OPAQUE}",
        rf"{_SECRET_NAME}(?:{_IS_GIVEN}{_PASSWORD}|{_BARE_TO_LINE_END})",
        rf"(?:authorization[\\\"': ]+basic (?=\S*[\d=])|--password (?=\S*\d)){_OPAQUE}",
        r"""://[^\s/:@"\\]*+:((?=[^\s/@"\\]*\d)[^\s/@"\\]{8,}+)@""",
    )
]
_ACCOUNT_ID = re.compile(
    rf"(?:(?:account|user|installation|organization|workspace)[_-]id|safety_identifier){_IS_GIVEN}{_OPAQUE}", re.ASCII
)


def private_values(text: str) -> Iterator[tuple[str, Literal["secrets", "account ids"]]]:
    yield from ((text[start:end], "secrets") for start, end, _ in TOKENS.spans(text))
    for pattern in _SECRETS:
        yield from ((match[match.lastindex or 0], "secrets") for match in pattern.finditer(text))
    yield from ((value, "account ids") for value in _ACCOUNT_ID.findall(text))

"""Find the fakes that carry no mark. They have their secret's form, so only their place gives them away.

Stored cassettes have such fakes wherever these patterns match, so the patterns must stay as they are.
"""

import re
from collections.abc import Iterator

from mitmcodex.secrets.patterns import FORMS, Scanner

_SECRET_NAME = r"(?:token|api[_-]?key|secret(?:[_-]?key)?|private[_-]?key|passw(?:or)?d)"
_ASSIGNS = r"""(?:(?:\\*["'])?\s*[:=]\s*\\*["']|=)"""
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
        rf"(?:(?:_token|api_?key|secret(?:_key)?|password){_ASSIGNS}|bearer (?=\S*\d)){_OPAQUE}",
        rf"{_SECRET_NAME}(?:{_ASSIGNS}{_PASSWORD}|{_BARE_TO_LINE_END})",
        rf"(?:authorization[\\\"': ]+basic (?=\S*[\d=])|--password (?=\S*\d)){_OPAQUE}",
        r"""://[^\s/:@"\\]*+:((?=[^\s/@"\\]*\d)[^\s/@"\\]{8,}+)@""",
    )
]
ACCOUNT_ID = re.compile(
    rf"(?:(?:account|user|installation|organization|workspace)[_-]id|safety_identifier){_ASSIGNS}{_OPAQUE}", re.ASCII
)
UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_FORMS = Scanner(FORMS)


def candidates(text: str) -> Iterator[str]:
    yield from (text[start:end] for start, end, _ in _FORMS.spans(text))
    for pattern in (*_SECRETS, ACCOUNT_ID, UUID):
        yield from (match[match.lastindex or 0] for match in pattern.finditer(text))

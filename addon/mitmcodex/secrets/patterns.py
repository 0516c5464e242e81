"""Find keys and tokens by their published prefixes."""

import re
from collections.abc import Collection, Iterator, Mapping

import attrs


def _token(prefix: str, rest: str) -> re.Pattern[str]:
    """The boundary is checked behind the literal, because a pattern that starts with `\\b` scans 50 times slower.

    A JSON escape, a URL escape and a colour code all end in a letter or digit, and count as boundaries too.
    """
    behind = (r"?<![A-Za-z0-9]", r"?<=\\[nrt]", r"?<=\\u[0-9a-fA-F]{4}", r"?<=%[0-9a-fA-F]{2}", r"?<=[\[\d][mK]")
    literal = re.escape(prefix)
    return re.compile(f"{literal}(?:{'|'.join(f'({check}{literal})' for check in behind)}){rest}", re.ASCII)


def _value_of(name: str, value: str) -> re.Pattern[str]:
    """For a secret without a prefix. Codex often prints a result as JSON, so its quotes may come escaped."""
    return re.compile(rf"""{name}[\\"'\s:=]{{1,16}}(?P<secret>{value})""", re.ASCII)


_AWS_SECRET = r"[A-Za-z0-9/+]{40}(?![\w/+])"
_BREAK = r"(?:[\r\n]|\\++[rn])"
_PRIVATE_KEY = (
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?=[\s\S]{0,300}?[A-Za-z0-9+/]{40})"
    r"(?:(?:(?!-----[BE])[\s\S]){40,16000}+-----END [A-Z ]{0,40}-----"
    # An output may be cut before the END line, and diff, grep or nl may put something before each line.
    rf"""|(?:{_BREAK}++(?:(?!{_BREAK}).){{0,200}}?[A-Za-z0-9+/=]{{40,}}+(?={_BREAK}|\\*"|\Z)"""
    rf"|(?:\s|{_BREAK})++[A-Za-z0-9+/=]{{16,}}+)+)"
)
# Where two match the same text, the first one names it.
KNOWN: Mapping[str, re.Pattern[str]] = {
    "anthropic-key": _token("sk-ant-", r"[\w-]{20,}"),
    "openai-key": _token("sk-", r"(?=[\w-]{0,60}?[A-Za-z0-9]{16})[\w-]{20,}"),
    "github-token": _token("gh", r"[pousr]_[A-Za-z0-9]{36,}"),
    "github-pat": _token("github_pat_", r"\w{22,}"),
    "gitlab-token": _token("glpat-", r"[\w-]{20,}"),
    "aws-key-id": _token("AKIA", r"[A-Z0-9]{16}\b"),
    "aws-session-key-id": _token("ASIA", r"[A-Z0-9]{16}\b"),
    "aws-secret": _value_of("_secret_access_key", _AWS_SECRET),
    "aws-secret-field": _value_of("ecretAccessKey", _AWS_SECRET),
    "aws-secret-variable": _value_of("_SECRET_ACCESS_KEY", _AWS_SECRET),
    "google-key": _token("AIza", r"[\w-]{35}"),
    "slack-token": _token("xox", r"[abeprs]-\d[A-Za-z0-9-]{10,}"),
    "stripe-key": _token("sk_live_", r"[A-Za-z0-9]{16,}"),
    "stripe-restricted-key": _token("rk_live_", r"[A-Za-z0-9]{16,}"),
    "npm-token": _token("npm_", r"[A-Za-z0-9]{36}\b"),
    "pypi-token": _token("pypi-AgE", r"[\w-]{50,}"),
    "huggingface-token": _token("hf_", r"[A-Za-z0-9]{34,}"),
    "jwt": _token("eyJ", r"[\w-]{8,2000}+\.eyJ[\w-]{8,}+\.[\w-]*"),
    # As in Codex's auth.json. The quote and the digit tell it from a variable in source code.
    "refresh-token": _value_of(
        "refresh_token", r"""(?<=["'])(?=[\w./-]{0,60}?[A-Za-z0-9]{16})(?=[\w./-]{0,60}?\d)[\w.~+/=-]{20,}"""
    ),
    "private-key": re.compile(_PRIVATE_KEY),
}


@attrs.frozen(repr=False)
class Scanner:
    patterns: Mapping[str, re.Pattern[str]]
    """If a pattern has a group named `secret`, only that group is the secret."""
    allowed: Collection[str] = ()
    exact: Collection[str] = ()

    def redact(self, text: str, kinds: list[str]) -> str:
        """Replace each secret, and append its kind to `kinds`. Secrets that overlap are covered together."""
        pieces, done = [], 0
        for start, end, kind in sorted(self.spans(text), key=lambda span: (span[0], -span[1])):
            if start >= done:
                pieces += [text[done:start], f"[REDACTED:{kind}]"]
                kinds.append(kind)
            done = max(done, end)
        return "".join(pieces) + text[done:]

    def spans(self, text: str) -> Iterator[tuple[int, int, str]]:
        for kind, pattern in self.patterns.items():
            for match in pattern.finditer(text):
                start, end = match.span("secret" if "secret" in pattern.groupindex else 0)
                if start < end and text[start:end] not in self.allowed:
                    yield start, end, kind
        for secret in self.exact:
            end = 0
            while (start := text.find(secret, end)) >= 0:
                end = start + len(secret)
                yield start, end, "pool-token"


TOKENS = Scanner(KNOWN)


def masked(text: str) -> str:
    """For reports, which end up in CI logs."""
    return TOKENS.redact(text, [])

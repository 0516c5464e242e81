"""The secrets that cannot be mistaken for code: tokens with a published prefix, and random values in a telling place.

leak-guard takes these out of what the model sees. Scrubbing finds them too, along with those of `spellings`.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping

import attrs


def _token(prefix: str, rest: str) -> re.Pattern[str]:
    """Compile the pattern of a token that starts with `prefix`, at a word's start.

    The boundary is checked behind the literal, because a pattern that starts with `\\b` scans 50 times slower. A JSON
    escape, a URL escape and a colour code all end in a letter or digit, and count as boundaries too.
    """
    behind = (r"?<![A-Za-z0-9]", r"?<=\\[nrt]", r"?<=\\u[0-9a-fA-F]{4}", r"?<=%[0-9a-fA-F]{2}", r"?<=[\[\d][mK]")
    literal = re.escape(prefix)
    return re.compile(f"{literal}(?:{'|'.join(f'({check}{literal})' for check in behind)}){rest}", re.ASCII)


def _value_of(name: str, value: str) -> re.Pattern[str]:
    """Compile the pattern of a secret that follows `name`. Quotes may be escaped, as in a result printed as JSON."""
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
FORMS: Mapping[str, re.Pattern[str]] = {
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
    "stripe-webhook-secret": _token("whsec_", r"[A-Za-z0-9]{24,}"),
    "google-access-token": _token("ya29.", r"[\w-]{30,}"),
    "google-client-secret": _token("GOCSPX-", r"[\w-]{24,}"),
    "slack-app-token": _token("xapp-", r"\d-[A-Za-z0-9-]{20,}"),
    "gitlab-runner-token": _token("glrt-", r"[\w-]{20,}"),
    "sendgrid-key": _token("SG.", r"[\w-]{22}\.[\w-]{43}"),
    "digitalocean-token": _token("dop_v1_", r"[a-z0-9]{64}"),
    "docker-token": _token("dckr_pat_", r"[\w-]{24,}"),
    "vault-token": _token("hvs.", r"(?=[\w-]{0,60}?\d)[\w-]{24,}"),
    "shopify-token": _token("shp", r"(?:at|ss|ca)_[a-z0-9]{32}"),
    "groq-key": _token("gsk_", r"[A-Za-z0-9]{48,}"),
    "xai-key": _token("xai-", r"[A-Za-z0-9]{60,}"),
    "jwt": _token("eyJ", r"[\w-]{8,2000}+\.eyJ[\w-]{8,}+\.[\w-]*"),
    # As in Codex's auth.json. The quote and the digit tell it from a variable in source code.
    "refresh-token": _value_of(
        "refresh_token", r"""(?<=["'])(?=[\w./-]{0,60}?[A-Za-z0-9]{16})(?=[\w./-]{0,60}?\d)[\w.~+/=-]{20,}"""
    ),
    "private-key": re.compile(_PRIVATE_KEY),
}
"""The patterns of the secrets whose fakes keep their form."""

_MIXED = r"(?=[\w.+/~%-]{0,60}?\d[A-Za-z])(?=[\w.+/~%-]{0,60}?[A-Za-z]\d)"
_RANDOM = rf"(?=[\w.+/~-]{{0,60}}?[A-Za-z0-9]{{16}}){_MIXED}[\w.+/~-]{{20,}}+=*+(?![(\[])"
_CREDENTIAL = rf"[\\\"':=,\[b ]{{1,12}}(?:[Bb]earer|[Bb]asic|[Tt]oken) (?P<secret>{_RANDOM})"
# How "PRIVATE KEY-----" reads in base64 after "-----BEGIN " and each name of a key type.
_BASE64_KEY = r"(?:QUklWQVRFIEtF|SU0EgUFJJVkFU|FQyBQUklWQVRF|PUEVOU1NIIFBS|FTkNSWVBURUQg|EU0EgUFJJVkFU)"
KNOWN: Mapping[str, re.Pattern[str]] = {
    **FORMS,
    **{
        kind: re.compile(pattern, re.ASCII)
        for kind, pattern in {
            "base64-private-key": rf"LS0tLS1CRUdJTiB{_BASE64_KEY}[A-Za-z0-9+/]++"
            rf"(?:(?<=[A-Za-z0-9+/]{{60}}){_BREAK}{{1,2}}+[A-Za-z0-9+/]++(?=={{0,2}}(?:{_BREAK}|\\*\"|\Z)))*+={{0,2}}",
            "age-key": r"AGE-SECRET-KEY-1[A-Z0-9]{58}",
            "azure-key": r"Key=(?:(?<=AccountKey=)|(?<=SharedAccessKey=))(?P<secret>[A-Za-z0-9+/]{40,}+=*)",
            "slack-webhook": r"hooks\.slack\.com/(?:services|workflows|triggers)/(?P<secret>[A-Z0-9/]{3,60}/\w{16,})",
            "discord-webhook": r"/api/webhooks/\d{6,30}/(?P<secret>[\w-]{30,})",
            "teams-webhook": r"\.office\.com/webhook(?:b2)?/(?P<secret>[\w@/-]{60,})",
            "telegram-token": r"/bot(?P<secret>\d{6,12}:[\w-]{30,})",
            "authorization": f"uthorization{_CREDENTIAL}",
            "authorization-variable": f"UTHORIZATION{_CREDENTIAL}",
            "url-password": rf"://[\w.%-]{{0,100}}+:(?P<secret>{_MIXED}[\w.+~%-]{{12,200}}+)@",
            "secret-variable": r"=(?:(?<=PASSWORD=)|(?<=SECRET=)|(?<=TOKEN=)|(?<=API_KEY=)|(?<=SECRET_KEY=))"
            rf"(?:\\*+[\"'])?(?P<secret>{_RANDOM})",
        }.items()
    },
}


@attrs.frozen(repr=False)
class Scanner:
    patterns: Mapping[str, re.Pattern[str]]
    """If a pattern has a group named `secret`, only that group is the secret."""
    allowed: Collection[str] = ()
    exact: Collection[str] = ()

    def redact(self, text: str, kinds: list[str]) -> str:
        """Replace each secret, and append its kind to `kinds`. Secrets that overlap are covered together."""
        return covered(text, self.spans(text), "REDACTED", kinds)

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
FORM_TOKENS = Scanner(FORMS)


def covered(text: str, spans: Iterable[tuple[int, int, str]], label: str, kinds: list[str]) -> str:
    """Put `[label:kind]` in the place of each span, and append the kind to `kinds`."""
    pieces, done = [], 0
    for start, end, kind in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= done:
            pieces += [text[done:start], f"[{label}:{kind}]"]
            kinds.append(kind)
        done = max(done, end)
    return "".join(pieces) + text[done:]


def masked(text: str) -> str:
    """Hide the tokens in a text that is only shown, as in a report or a log. `REDACTED` would mean not sent."""
    return covered(text, TOKENS.spans(text), "hidden", [])

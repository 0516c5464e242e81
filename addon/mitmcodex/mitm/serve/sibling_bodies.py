"""Codex's other business, such as enrolling for remote control, has credentials in its bodies, as realtime has.

The backend and the client get them as they are. The flow's copy is masked before any addon sees it.
"""

import re
from collections import defaultdict

from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.routes import Route
from mitmcodex.secrets.patterns import KNOWN, Scanner, covered

_MASKS = re.compile(rb"\[(?:masked|hidden:[\w -]+)\]")
_JSON_VALUE = r'"\s*:\s*(?:\{[^{}]{0,200}?"value"\s*:\s*)?"(?P<secret>(?:[^"\\]++|\\.)++)'
_NAME_ENDS = {
    "token": "oken",
    "secret": "ecret",
    "password": "assword",
    "credential": "redential",
    "api-key": "api_key",
    "pairing-code": "pairing_code",
}
"""Without a first letter that may be of either case, since a pattern that starts with a literal scans far faster."""
_SCANNER = Scanner(
    {
        **{kind: re.compile(end + _JSON_VALUE) for kind, end in _NAME_ENDS.items()},
        "form-token": re.compile(r"_token=(?P<secret>[\w.~%+/=-]+)"),
        "url-signature": re.compile(r"sig(?:nature)?=(?P<secret>[\w%+/=-]{16,})"),
        "realtime-key": re.compile(r"ek_\w{20,}"),
        **KNOWN,
    }
)


def may_bring_a_credential(route: Route) -> bool:
    return not (route.is_pooled or route.carries_text) or route.is_under("codex/realtime")


def masked(body: bytes, own: Credentials) -> bytes:
    """Hide the credentials in a body of any format, even a cut one, and leave every other byte as it is."""
    text = own.mask(body).decode("latin-1")
    return covered(text, _SCANNER.spans(text), "hidden", []).encode("latin-1")


def unmasked(edited: bytes, body: bytes, own: Credentials) -> bytes:
    """Put the credentials of `body` back into an edit of its masked copy, each after the name that it had."""
    shown = masked(body, own)
    between = _MASKS.split(shown)
    if not (found := re.fullmatch(b"(.+?)".join(map(re.escape, between)), body, re.DOTALL)):
        return edited
    values: dict[bytes, list[bytes]] = defaultdict(list)
    for before, value in zip(between, found.groups(), strict=False):
        values[_last_word(before)].append(value)
    pieces, masks = _MASKS.split(edited), _MASKS.findall(edited)
    filled = [(values[_last_word(before)] or [mask]).pop(0) for before, mask in zip(pieces, masks, strict=False)]
    return b"".join(piece + value for piece, value in zip(pieces, [*filled, b""], strict=True))


def _last_word(text: bytes) -> bytes:
    return b"".join(re.findall(rb"\w+", text[-200:])[-1:])

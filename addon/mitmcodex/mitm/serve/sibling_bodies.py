"""Codex's other business, such as enrolling for remote control, has credentials in its bodies, as realtime has.

The backend and the client get them as they are. The flow's copy is masked.
"""

import re

from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.routes import Route
from mitmcodex.secrets.patterns import KNOWN, Scanner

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
    """Any other byte stays, whatever the body's format, and even if it is cut."""
    return _SCANNER.redact(own.mask(body).decode("latin-1"), []).encode("latin-1")

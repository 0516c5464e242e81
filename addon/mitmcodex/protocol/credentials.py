"""Who pays for a request."""

import base64
import contextlib
from functools import cached_property
from typing import Any

import attrs

from mitmcodex.protocol.headers import SECRETS, Headers
from mitmcodex.protocol.jsontext import peek

MASK = b"[masked]"


@attrs.frozen(slots=False)
class Credentials:
    headers: Headers = attrs.field(factory=dict, repr=False)
    is_api_key: bool = False
    account: str | None = None
    """The pool account's name, or None for the client's own login."""

    @classmethod
    def of_client(cls, headers: Headers, *, on_api_path: bool) -> "Credentials":
        """The token says which backend it is for. When it does not, the client's base URL decides."""
        token = bearer_token(headers)
        is_login = "chatgpt-account-id" in headers or token.count(".") == 2
        return cls(headers, is_api_key=not is_login and (token.startswith("sk-") or on_api_path))

    @cached_property
    def secrets(self) -> list[bytes]:
        """Longest first. A shorter value than these is most likely just a word."""
        values = {name: value for name, value in self.headers.items() if name in SECRETS}
        cookies = (cookie.partition("=")[2] for cookie in values.get("cookie", "").split(";"))
        tokens = (value.rpartition(" ")[2] if "authorization" in name else value for name, value in values.items())
        return sorted({text.encode(errors="replace") for text in (*tokens, *cookies) if len(text) >= 8}, key=len)[::-1]

    def mask(self, text: bytes) -> bytes:
        """Backends and gateways quote the token that they refuse."""
        for secret in self.secrets:
            text = text.replace(secret, MASK)
        return text


def bearer_token(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def jwt_parts(token: str) -> list[dict[str, Any]]:
    """The header and the claims, unchecked. A part that cannot be read is empty."""
    parts: list[dict[str, Any]] = [{}, {}]
    for index, part in enumerate(token.split(".")[:2]):
        with contextlib.suppress(ValueError):
            parts[index] = peek(base64.urlsafe_b64decode(part + "=="))
    return parts

"""Who pays for a request."""

import base64
import contextlib
from typing import Any

import attrs

from mitmcodex.protocol.events import ERROR, FAILED, Event
from mitmcodex.protocol.headers import CLIENT_TOKEN, Headers
from mitmcodex.protocol.jsontext import peek

_SECRET = ("authorization", "cookie", "api-key", "x-api-key", CLIENT_TOKEN)


@attrs.frozen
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

    def mask(self, text: bytes) -> bytes:
        """Backends quote the token that they refuse."""
        for name in _SECRET:
            value = self.headers.get(name, "")
            secret = value.rpartition(" ")[2] if name == "authorization" else value
            if len(secret) >= 8:
                text = text.replace(secret.encode(errors="replace"), b"[masked]")
        return text

    def mask_error(self, event: Event) -> Event:
        return Event(event.type, self.mask(event.data)) if event.type in (ERROR, FAILED) else event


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

"""The credentials of a request, and how to keep them out of everything else."""

import base64
import contextlib
import re
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

import attrs

from mitmcodex.protocol import jsontext
from mitmcodex.protocol.headers import SECRETS, Headers
from mitmcodex.protocol.jsontext import peek

MASK = b"[masked]"
_STAND_IN = b"masked-login-"
_IN_QUERY = re.compile(r"[?&](?:(?:access|refresh|id|auth)[_-]?token|api[_-]?key|authorization)=([^&]{8,})", re.I)


@attrs.frozen(slots=False)
class Credentials:
    headers: Headers = attrs.field(factory=dict, repr=False)
    is_api_key: bool = False
    account: str | None = None
    """The pool account's name, or None for the client's own login."""
    quoted: tuple[bytes, ...] = attrs.field(default=(), repr=False)
    """Other secrets that go with the request, outside these headers."""

    @classmethod
    def of_client(cls, headers: Headers, *, on_api_path: bool) -> "Credentials":
        """Wrap the client's own headers. The token tells a login from an API key, or else the base URL does."""
        token = bearer_token(headers)
        is_login = "chatgpt-account-id" in headers or token.count(".") == 2
        return cls(headers, is_api_key=not is_login and (token.startswith("sk-") or on_api_path))

    @cached_property
    def secrets(self) -> list[bytes]:
        """The secret values, longest first. One under 8 characters is left out, as most likely just a word."""
        values = {name: value for name, value in self.headers.items() if name in SECRETS}
        cookies = (cookie.partition("=")[2] for cookie in values.get("cookie", "").split(";"))
        tokens = (value.rpartition(" ")[2] if "authorization" in name else value for name, value in values.items())
        found = {text.encode(errors="replace") for text in (*tokens, *cookies) if len(text) >= 8}
        return sorted({*found, *self.quoted}, key=lambda secret: (-len(secret), secret))

    def with_query(self, target: str) -> "Credentials":
        """Add the tokens in a request's query, as they are spelled there."""
        if "?" not in target:
            return self
        spellings = [*_IN_QUERY.findall(target), *(quote(secret, safe="") for secret in self.secrets)]
        spellings += [value for value in re.split("[?&=]", target) if unquote(value).encode() in self.secrets]
        return attrs.evolve(self, quoted=tuple(text.encode(errors="replace") for text in spellings if text in target))

    def hide(self, data: bytes) -> bytes:
        """Put a stand-in in each secret's place, which `restore` takes out again."""
        for number, secret in enumerate(self.secrets):
            data = data.replace(secret, b"%b%d-" % (_STAND_IN, number))
        return data

    def restore(self, data: bytes) -> bytes:
        for number, secret in enumerate(self.secrets if _STAND_IN in data else ()):
            data = data.replace(b"%b%d-" % (_STAND_IN, number), secret)
        return data

    def hide_in_metadata(self, body: bytes) -> bytes:
        """Hide the secrets in the `client_metadata` of a body or a frame. The rest of it is the conversation."""
        if not any(secret in body for secret in self.secrets):
            return body
        try:
            metadata = jsontext.members(body).get("client_metadata", b"")
        except jsontext.Malformed:
            return body if b"client_metadata" not in body else self.hide(body)
        return body.replace(metadata, self.hide(metadata)) if metadata else body

    def mask(self, text: bytes) -> bytes:
        """Replace each secret by `MASK`, since backends and gateways quote the token that they refuse."""
        for secret in self.secrets:
            text = text.replace(secret, MASK)
        return text


def bearer_token(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def jwt_parts(token: str) -> list[dict[str, Any]]:
    """Decode a JWT's header and claims, without verifying them. A part that cannot be read is empty."""
    parts: list[dict[str, Any]] = [{}, {}]
    for index, part in enumerate(token.split(".")[:2]):
        with contextlib.suppress(ValueError):
            parts[index] = peek(base64.urlsafe_b64decode(part + "=="))
    return parts

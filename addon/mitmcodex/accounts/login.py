"""A login: the contents of Codex's auth.json."""

import hashlib
import json
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import attrs

from mitmcodex.protocol.credentials import jwt_parts
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.protocol.quota import number
from mitmcodex.protocol.text import decode_saved
from mitmcodex.protocol.workspaces import constraint

_TOKENS = ("id_token", "access_token", "refresh_token")
_CODEX_CLIENT = "app_EMoamEEZ73f0CkXaXp7hrann"  # Codex's public OAuth client
_PERSONAL_PLANS = ("", "free", "go", "plus", "pro", "prolite", "promax")
_OPENAI_CLAIMS = "https://api.openai.com/auth"


class BadLogin(Exception):
    """A login cannot be used. The message names the cause and the way out, and quotes no token."""


@attrs.frozen(slots=False)
class Login:
    document: Mapping[str, Any] = attrs.field(repr=False)
    """All of auth.json, unknown keys included."""

    @classmethod
    def of_api_key(cls, key: str) -> "Login":
        return cls({"auth_mode": "apikey", "OPENAI_API_KEY": key}).checked()

    @classmethod
    def from_file(cls, path: Path) -> "Login":
        try:
            return cls(as_object(json.loads(decode_saved(path.read_bytes())))).checked()
        except OSError as error:
            raise BadLogin(f"Cannot read {path}: {error.strerror}.") from None
        except json.JSONDecodeError as error:
            reason = f"it is not valid JSON (line {error.lineno}, column {error.colno})"
        except (ValueError, RecursionError):
            reason = "it is not JSON text in UTF-8 or UTF-16"
        except BadLogin as error:
            reason = str(error)
        raise BadLogin(f"{path} is not a Codex login: {reason}. `mitmcodex accounts login NAME` makes a new one.")

    def checked(self) -> "Login":
        if not self.api_key:
            for name in ("access_token", "refresh_token"):
                if not self._token(name):
                    raise BadLogin(f"it has neither tokens.{name} nor OPENAI_API_KEY")
        for value in (self.bearer, self.workspace):
            if not (value.isascii() and value.isprintable()) or " " in value:
                raise BadLogin("its token or key has spaces or other characters that no token has")
        return self

    @cached_property
    def api_key(self) -> str:
        """The API key, or "" for a ChatGPT login. Where auth.json has both, the login wins unless `auth_mode` says."""
        mode = as_text(self.document.get("auth_mode")).lower()
        if mode == "apikey" or not self._token("access_token"):
            return as_text(self.document.get("OPENAI_API_KEY")).strip()
        return ""

    @property
    def bearer(self) -> str:
        return self.api_key or self._token("access_token")

    @property
    def refresh_token(self) -> str:
        return self._token("refresh_token")

    @property
    def secrets(self) -> list[str]:
        return [secret for secret in (self.api_key, *map(self._token, _TOKENS)) if secret]

    @property
    def workspace(self) -> str:
        return "" if self.api_key else self._token("account_id") or self._claim("chatgpt_account_id")

    @property
    def email(self) -> str:
        return self._claim("email")

    @cached_property
    def plan(self) -> str:
        return "api key" if self.api_key else self._claim("chatgpt_plan_type")

    @property
    def identity(self) -> str:
        """The user and workspace together, since teammates share a workspace and one user can be in several."""
        user = self._claim("chatgpt_user_id", "user_id", "sub", "email")
        return f"{user or digest(self.api_key or self.refresh_token)}/{self.workspace}"

    @cached_property
    def expires_at(self) -> float | None:
        """When the access token expires, if it says. The id token's expiry does not matter."""
        return None if self.api_key else number(jwt_parts(self._token("access_token"))[1].get("exp"))

    def has_expired(self, within: float = 0.0) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time() + within

    @property
    def client_id(self) -> str:
        """The OAuth client that its tokens were issued to, which alone can refresh them."""
        provenance = as_object(as_object(self.document.get("tokens")).get("oauth_provenance"))
        return as_text(provenance.get("client_id")) or _CODEX_CLIENT

    @property
    def residency(self) -> str:
        claims = (constraint(self._claim(f"chatgpt_{kind}_residency")) for kind in ("compute", "data"))
        return next(filter(None, claims), "")

    @cached_property
    def is_managed(self) -> bool:
        """Whether the login's workspace may set routing or a spend limit, which only a separate look-up shows."""
        return not self.api_key and (bool(self.residency) or self.plan not in _PERSONAL_PLANS)

    @cached_property
    def headers(self) -> dict[str, str]:
        """The request headers that authenticate this login and name its workspace."""
        headers = {
            "authorization": f"Bearer {self.bearer}",
            "chatgpt-account-id": self.workspace,
            "x-openai-fedramp": "true" if self._claims.get("chatgpt_account_is_fedramp") is True else "",
            "x-openai-internal-codex-residency": self.residency,
        }
        return {name: value for name, value in headers.items() if value}

    def refreshed(self, reply: Mapping[str, Any]) -> "Login":
        """Return this login with the tokens in the token server's reply. A token that the reply lacks is kept."""
        new = {name: reply[name] for name in _TOKENS if as_text(reply.get(name))}
        tokens = {**self.document["tokens"], **new}
        return Login({**self.document, "tokens": tokens, "last_refresh": datetime.now(UTC).isoformat()})

    def _token(self, name: str) -> str:
        return as_text(as_object(self.document.get("tokens")).get(name)).strip()

    def _claim(self, *names: str) -> str:
        return next(filter(None, (as_text(self._claims.get(name)) for name in names)), "")

    @cached_property
    def _claims(self) -> dict[str, Any]:
        """What the tokens say. An API key has no claims, even with tokens beside it."""
        merged: dict[str, Any] = {}
        for name in () if self.api_key else ("access_token", "id_token"):
            claims = jwt_parts(self._token(name))[1]
            merged |= claims | as_object(claims.get(_OPENAI_CLAIMS))
        return merged


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()[:32]

"""Accounts at the fake backend."""

import base64
import json
import secrets
import time
from pathlib import Path
from typing import Any

import attrs


@attrs.define(eq=False)
class FakeAccount:
    """Made by `FakeBackend.account`. Change its fields at any time to change what the backend says."""

    name: str
    api_key: bool = False
    workspace: str = attrs.field(default=attrs.Factory(lambda self: f"workspace-{self.name}", takes_self=True))
    plan: str = "pro"
    used_percent: float = 10.0
    """Of its five-hour window. At 100 it is refused, unless it has credits."""
    resets_at: int = attrs.field(factory=lambda: int(time.time()) + 3600)
    turns_left: int | None = None
    """It runs out, with no warning, after this many more turns."""
    has_credits: bool = False
    lacks_models: tuple[str, ...] = ()
    token_lifetime: float = 86400.0
    """Of its first access token. Later ones last a day."""
    revoked: bool = False
    refreshes: int = attrs.field(default=0, init=False)
    access_token: str = attrs.field(init=False, repr=False)
    refresh_token: str = attrs.field(init=False, repr=False)
    issued: list[str] = attrs.field(factory=list, init=False, repr=False)
    """Every secret that it ever had."""
    _expires_at: float = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.issue_tokens(self.token_lifetime)

    def issue_tokens(self, lifetime: float = 86400.0) -> dict[str, str]:
        self._expires_at = time.time() + lifetime
        self.access_token = f"sk-fake-{secrets.token_hex(16)}" if self.api_key else self._jwt()
        self.refresh_token = f"rt_{secrets.token_hex(16)}"
        self.issued += [self.access_token, self.refresh_token]
        return {"id_token": self._jwt(), "access_token": self.access_token, "refresh_token": self.refresh_token}

    def expire(self) -> None:
        """Refuse the access token from now on, though it looks valid."""
        self._expires_at = 0

    def accepts(self, token: str, workspace: str | None) -> bool:
        is_mine = token == self.access_token and workspace == (None if self.api_key else self.workspace)
        return is_mine and not self.revoked and time.time() < self._expires_at

    @property
    def is_spent(self) -> bool:
        return self.turns_left == 0 or (self.used_percent >= 100 and not self.has_credits)

    @property
    def headers(self) -> dict[str, str]:
        """What a client sends to be this account."""
        workspace = {} if self.api_key else {"chatgpt-account-id": self.workspace}
        return {"authorization": f"Bearer {self.access_token}", **workspace}

    def auth_json(self) -> dict[str, Any]:
        if self.api_key:
            return {"auth_mode": "apikey", "OPENAI_API_KEY": self.access_token}
        tokens = {"id_token": self._jwt(), "access_token": self.access_token, "refresh_token": self.refresh_token}
        return {
            "auth_mode": "chatgpt",
            "OPENAI_API_KEY": None,
            "tokens": {**tokens, "account_id": self.workspace},
            "last_refresh": "2099-01-01T00:00:00Z",
        }

    def write_auth(self, path: Path) -> Path:
        path.write_text(json.dumps(self.auth_json(), indent=2), encoding="utf-8")
        return path

    def quota_headers(self) -> dict[str, str]:
        if self.api_key:
            return {}
        return {
            "x-codex-primary-used-percent": str(self._shown_percent),
            "x-codex-primary-window-minutes": "300",
            "x-codex-primary-reset-at": str(self.resets_at),
            "x-codex-credits-has-credits": str(self.has_credits),
            "x-codex-credits-unlimited": "False",
        }

    def usage(self) -> dict[str, Any]:
        window = {
            "used_percent": round(self._shown_percent),
            "limit_window_seconds": 18000,
            "reset_after_seconds": int(self.resets_at - time.time()),
            "reset_at": self.resets_at,
        }
        is_full = self._shown_percent >= 100  # credits do not change these two flags
        limit = {"allowed": not is_full, "limit_reached": is_full, "primary_window": window}
        credits = {"has_credits": self.has_credits, "unlimited": False}
        return {"plan_type": self.plan, "rate_limit": {**limit, "secondary_window": None}, "credits": credits}

    @property
    def _shown_percent(self) -> float:
        return 100.0 if self.turns_left == 0 else self.used_percent

    def _jwt(self) -> str:
        auth = {
            "chatgpt_account_id": self.workspace,
            "chatgpt_user_id": f"user-{self.name}",
            "chatgpt_plan_type": self.plan,
        }
        claims = {
            "exp": int(self._expires_at),
            "email": f"{self.name}@example.com",
            "https://api.openai.com/auth": auth,
        }
        parts = (b'{"alg":"none"}', json.dumps(claims).encode(), secrets.token_bytes(16))
        return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)

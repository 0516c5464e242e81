"""Accounts at the fake backend."""

import base64
import json
import re
import secrets
import time
from pathlib import Path
from typing import Any

import attrs

_DAY = 86400
_LIMIT_IDS = {"gpt-5.3-codex-spark": "codex_bengalfox", "gpt-reserve": "base_model_inference"}


def _limit_id(model: str) -> str:
    return _LIMIT_IDS.get(model) or f"codex_{re.sub(r'\W', '_', model)}"


@attrs.define(eq=False)
class FakeAccount:
    """An account from `FakeBackend.account`. Change its fields at any time to change what the backend says."""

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
    weekly_percent: float = 0.0
    model_limits: dict[str, float] = attrs.field(factory=lambda: {"gpt-5.3-codex-spark": 0.0})
    """The percentage used, for each model that is metered on its own. The reserve model is `gpt-reserve`."""
    spend_percent: float | None = None
    """Of a workspace's spend limit."""
    reset_credits: int = 0
    residency: str | None = None
    """A region, without whose header it is refused."""
    routing: str = "NO_CONSTRAINT"
    client_id: str | None = None
    """The OAuth client of its tokens, if that is not Codex's usual one."""
    usage_based: bool = False
    """A seat with no windows, which only `has_credits` keeps working."""
    models: tuple[str, ...] = ()
    """Those in its model list."""
    files: list[str] = attrs.field(factory=list, init=False)
    """The ids of its uploads, which no other account can read."""
    billed: int = attrs.field(default=0, init=False)
    """How many of its responses cost money."""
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

    def is_spent_for(self, model: str) -> bool:
        if self.turns_left == 0 and model not in self.model_limits:
            return True
        return (self.spend_percent or 0) >= 100 or (self.is_full_for(model) and not self.has_credits)

    def is_full_for(self, model: str) -> bool:
        return self.usage_based or self.model_limits.get(model, max(self._shown_percent, self.weekly_percent)) >= 100

    def charge(self, model: str) -> None:
        """Count a response that it has begun."""
        self.billed += self.api_key or self.is_full_for(model)
        if self.turns_left:
            self.turns_left -= 1

    @property
    def headers(self) -> dict[str, str]:
        """What a client sends to be this account."""
        workspace = {} if self.api_key else {"chatgpt-account-id": self.workspace}
        residency = {"x-openai-internal-codex-residency": self.residency} if self.residency else {}
        return {"authorization": f"Bearer {self.access_token}", **workspace, **residency}

    def auth_json(self) -> dict[str, Any]:
        if self.api_key:
            return {"auth_mode": "apikey", "OPENAI_API_KEY": self.access_token}
        tokens = {"id_token": self._jwt(), "access_token": self.access_token, "refresh_token": self.refresh_token}
        provenance = {"oauth_provenance": {"client_id": self.client_id}} if self.client_id else {}
        return {
            "auth_mode": "chatgpt",
            "OPENAI_API_KEY": None,
            "tokens": {**tokens, "account_id": self.workspace, **provenance},
            "last_refresh": "2099-01-01T00:00:00Z",
        }

    def write_auth(self, path: Path) -> Path:
        path.write_text(json.dumps(self.auth_json(), indent=2), encoding="utf-8")
        return path

    def quota_headers(self, model: str = "") -> dict[str, str]:
        """Return the usage headers. Those without a limit's name repeat the figures of the active limit."""
        if self.api_key:
            return {}
        headers = {
            "x-codex-active-limit": _limit_id(model) if model in self.model_limits else "premium",
            "x-codex-plan-type": self.plan,
            "x-codex-credits-has-credits": str(self.has_credits),
            "x-codex-credits-unlimited": "False",
        }
        families = {f"x-{_limit_id(own).replace('_', '-')}": own for own in self.model_limits}
        headers |= {f"{family}-limit-name": own for family, own in families.items()}
        for family, own in {"x-codex": model, **families}.items():
            for slot, (percent, minutes, reset_at) in self._windows(own).items():
                figures = {"used-percent": percent, "window-minutes": minutes, "reset-at": reset_at}
                headers |= {f"{family}-{slot}-{key}": str(value) for key, value in figures.items()}
        return headers

    def usage(self) -> dict[str, Any]:
        spend = {"used_percent": self.spend_percent, "reset_at": self.resets_at + 20 * _DAY}
        return {
            "plan_type": self.plan,
            "rate_limit": self._rate_limit(""),
            "additional_rate_limits": [
                {"limit_name": model, "metered_feature": _limit_id(model), "rate_limit": self._rate_limit(model)}
                for model in self.model_limits
            ],
            "credits": {"has_credits": self.has_credits, "unlimited": False},
            "spend_control": {
                "reached": (self.spend_percent or 0) >= 100,
                "individual_limit": None if self.spend_percent is None else spend,
            },
            "rate_limit_reset_credits": {"available_count": self.reset_credits},
        }

    def _rate_limit(self, model: str) -> dict[str, Any] | None:
        if self.usage_based:
            return None
        is_full = self.is_full_for(model)  # credits do not change these two flags
        limit: dict[str, Any] = {"allowed": not is_full, "limit_reached": is_full, "secondary_window": None}
        for slot, (percent, minutes, reset_at) in self._windows(model).items():
            limit[f"{slot}_window"] = {
                "used_percent": round(percent),
                "limit_window_seconds": 60 * minutes,
                "reset_after_seconds": int(reset_at - time.time()),
                "reset_at": reset_at,
            }
        return limit

    def _windows(self, model: str) -> dict[str, tuple[float, int, int]]:
        if self.usage_based:
            return {}
        if model in self.model_limits:
            return {"primary": (self.model_limits[model], 300, self.resets_at)}
        weekly = (self.weekly_percent, 10080, self.resets_at + 3 * _DAY)
        return {"primary": (self._shown_percent, 300, self.resets_at), "secondary": weekly}

    @property
    def _shown_percent(self) -> float:
        return 100.0 if self.turns_left == 0 else self.used_percent

    def _jwt(self) -> str:
        auth = {
            "chatgpt_account_id": self.workspace,
            "chatgpt_user_id": f"user-{self.name}",
            "chatgpt_plan_type": self.plan,
            "chatgpt_compute_residency": self.residency or "no_constraint",
        }
        claims = {
            "exp": int(self._expires_at),
            "email": f"{self.name}@example.com",
            "https://api.openai.com/auth": auth,
        }
        parts = (b'{"alg":"none"}', json.dumps(claims).encode(), secrets.token_bytes(16))
        return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)

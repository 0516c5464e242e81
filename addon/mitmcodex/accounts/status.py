"""An account's state as plain values, safe to show: no token is among them."""

from typing import Any

from mitmcodex.accounts import choosing, exhaustion
from mitmcodex.accounts.account import Account
from mitmcodex.protocol.text import one_line


def status_of(account: Account, now: float) -> dict[str, Any]:
    state = choosing.availability_of(account, now)
    quota = account.state.quota
    return {
        "name": account.name,
        "kind": "api_key" if account.is_api_key else "chatgpt",
        "email": one_line(account.login.email) or None,
        "workspace": account.login.workspace or None,
        "plan": one_line((quota and quota.plan) or account.login.plan) or None,
        "state": state.value,
        "detail": one_line(exhaustion.describe(account, now)),
        "back_at": choosing.back_at(account, now) if state in choosing.LIMITED else None,
        "enabled": account.enabled,
        "priority": account.priority,
        "ceiling": account.ceiling,
        "allow_paid": account.allow_paid,
        "has_credits": account.has_credits,
        "windows": [
            {"label": w.label, "minutes": w.minutes, "used_percent": w.used_percent, "reset_at": w.reset_at}
            for w in sorted(account.windows(now), key=lambda window: window.minutes or 0)
        ],
        "benched_models": [
            one_line(m) for m, cooldown in account.state.model_cooldowns.items() if now < cooldown.until
        ],
        "checked_at": account.state.checked_at or None,
    }

"""Accounts' states in words: for a listing, and for a client that none of them can serve."""

from datetime import datetime
from typing import Any

from mitmcodex.accounts import choosing, refusals
from mitmcodex.accounts.account import Account
from mitmcodex.accounts.choosing import Availability
from mitmcodex.protocol import errors
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.text import one_line


def exhausted(accounts: list[Account], now: float, model: str, unrefreshed: dict[str, str]) -> Failure:
    """`unrefreshed` holds the accounts whose refresh failed in passing, and why."""
    if unrefreshed:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in unrefreshed.items())
        return errors.failure(503, "refresh_failed", f"could not refresh a login ({reasons}).")
    states = [(account, choosing.availability_of(account, now, model)) for account in accounts]
    summary = "; ".join(f"{account.name} {describe(account, now, model)}" for account in accounts)
    if limited := [account for account, state in states if state in choosing.LIMITED + choosing.USABLE]:
        message = f"mitmcodex: every account is at its limit: {summary}."
        resets_at = min(filter(None, (choosing.back_at(account, now, model) for account in limited)), default=None)
        known = {"resets_at": resets_at} if resets_at else {}
        return errors.ProxyFailure(
            429, {"type": errors.USAGE_LIMIT, "code": errors.USAGE_LIMIT, "message": message, **known}
        )
    if any(state is Availability.LACKS_MODEL for _, state in states):
        return errors.failure(404, "model_not_found", f"no account has the model {model}: {summary}.")
    return errors.stop(f"no account can be used: {summary}.")


def describe(account: Account, now: float, model: str = "") -> str:
    """The account's state, with the way out."""
    state = choosing.availability_of(account, now, model)
    if state is Availability.DEAD:
        return f"needs a new login ({account.dead}): run `{account.mending}`"
    if state is Availability.DISABLED:
        return f"is disabled: run `mitmcodex accounts enable {account.name}`"
    if state is Availability.NOT_ALLOWED:
        return f"costs money: run `mitmcodex accounts set {account.name} --allow-paid`"
    cooldown = account.cooldown(now, model)
    why = f" ({cooldown.reason})" if cooldown and cooldown.reason != refusals.USAGE_LIMIT else ""
    if state is Availability.LACKS_MODEL:
        return f"lacks the model{why}"
    if state is Availability.BENCHED and cooldown:
        return f"is benched until {local_time(cooldown.until)}{why}"
    if state in choosing.LIMITED:
        reset = choosing.back_at(account, now, model)
        return f"is {state} until {local_time(reset)}{why}" if reset else f"is {state}{why}"
    return f"is {state}"


def local_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).strftime("%Y-%m-%d %H:%M")


def status_of(account: Account, now: float) -> dict[str, Any]:
    """Plain values, safe to show: no token is among them."""
    state = choosing.availability_of(account, now)
    quota = account.state.quota
    return {
        "name": account.name,
        "kind": "api_key" if account.is_api_key else "chatgpt",
        "email": one_line(account.login.email) or None,
        "workspace": account.login.workspace or None,
        "plan": one_line((quota and quota.plan) or account.login.plan) or None,
        "state": state.value,
        "detail": one_line(describe(account, now)),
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

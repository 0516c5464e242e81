"""Describe the state of accounts, in words and as plain values for a listing."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from mitmcodex.accounts import choosing
from mitmcodex.accounts.account import Account
from mitmcodex.accounts.choosing import Availability
from mitmcodex.accounts.quota import refusals
from mitmcodex.accounts.quota.limits import ACCESS, CREDITS, Limit
from mitmcodex.accounts.scope import Scope
from mitmcodex.protocol.quota import GENERAL
from mitmcodex.protocol.text import counted, one_line


def summary(accounts: list[Account], now: float, model: str) -> str:
    return "; ".join(f"{account.name} {describe(account, now, model)}" for account in accounts) + "." * bool(accounts)


def describe(account: Account, now: float, model: str = "") -> str:
    """Say what state the account is in and how to mend it, in words that follow its name."""
    state = choosing.availability_of(account, now, model)
    if state is Availability.DEAD:
        return f"needs a new login ({account.dead}): run `{account.login_command}`"
    if account.dead and state in choosing.USABLE:
        until = local_time(account.serves_until)
        return f"needs a new login ({account.dead}), and serves until {until} at most: run `{account.login_command}`"
    if state is Availability.DISABLED:
        return f"is disabled: run `mitmcodex accounts enable {account.name}`"
    if state is Availability.NOT_ALLOWED:
        return f"costs money: run `mitmcodex accounts set {account.name} --allow-paid`"
    cooldown = account.cooldown(now, model)
    if cooldown and cooldown.reason != refusals.USAGE_LIMIT:
        why = f" ({cooldown.reason})"
    else:
        limits = account.state.governing(model).items()
        names = [_name(key, limit) for key, limit in limits if key != GENERAL and _blocks(account, limit, now)]
        why = f" (the limit of {', '.join(names)})" if names else ""
    if state is Availability.LACKS_MODEL:
        return f"lacks the model{why}"
    if state is Availability.BENCHED and cooldown:
        return f"is benched until {local_time(cooldown.until)}{why}"
    if state in choosing.LIMITED:
        reset = choosing.back_at(account, now, model)
        return f"is {state} until {local_time(reset)}{why}" if reset else f"is {state}{why}"
    return f"is {state}"


def explain(accounts: list[Account], scope: Scope, now: float, model: str) -> tuple[Account | None, dict[str, str]]:
    """Return the account that would serve a new conversation, and the reason against each of the others."""
    chosen, excluded = choosing.next_up(scope.admitted(accounts), now, model), scope.excluded(accounts)

    def why_not(account: Account) -> str:
        state = describe(account, now, model)
        if chosen is None or choosing.availability_of(account, now, model) not in choosing.USABLE:
            return state
        if choosing.costs_money(account, now, model) and not choosing.costs_money(chosen, now, model):
            return "costs money, and included quota goes first"
        if account.priority < chosen.priority:
            return f"{state}, with a lower priority"
        is_tie = choosing.choose([account, chosen], now, model) is account
        return f"{state}, and was added later" if is_tie else f"{state}, and the quota of {chosen.name} resets sooner"

    others = (account for account in accounts if chosen is None or account.name != chosen.name)
    return chosen, {account.name: excluded.get(account.name) or why_not(account) for account in others}


def local_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).strftime("%Y-%m-%d %H:%M")


def percentages(account: Account, now: float) -> dict[str, float]:
    """Return the used percentage of each of the account's windows, by its title."""
    return {window["title"]: window["used_percent"] for limit in _limits(account, now) for window in limit["windows"]}


def status_of(account: Account, now: float) -> dict[str, Any]:
    """Return the account as `accounts list --json` shows it. No token is among the values."""
    state, limits = choosing.availability_of(account, now), _limits(account, now)
    benched = [model for limit in limits if limit["blocks"] for model in limit["models"]]
    exceptions = f", except for {', '.join(benched)}" if benched and state in choosing.USABLE else ""
    credits = account.state.limits.get(CREDITS)
    return {
        "name": account.name,
        "kind": "api_key" if account.is_api_key else "chatgpt",
        "email": one_line(account.login.email) or None,
        "workspace": account.login.workspace or None,
        "plan": one_line(account.state.plan or account.login.plan) or None,
        "state": (Availability.DEAD if account.dead and account.enabled else state).value,
        "detail": one_line(describe(account, now) + exceptions),
        "back_at": choosing.back_at(account, now) if state in choosing.LIMITED else None,
        "enabled": account.enabled,
        "priority": account.priority,
        "ceiling": account.ceiling,
        "allow_paid": account.allow_paid,
        "folders": list(account.folders),
        "has_credits": account.has_credits,
        "credit_balance": one_line(credits.label) or None if credits else None,
        "reset_credits": account.state.reset_credits,
        "windows": next((limit["windows"] for limit in limits if limit["id"] == GENERAL), []),
        "limits": limits,
        "benched_models": benched,
        "checked_at": account.state.checked_at or None,
    }


def notes(status: Mapping[str, Any]) -> list[str]:
    """Return lines for the credits, and for the limits without windows, in a result of `status_of`."""
    unmeasured = (limit for limit in status["limits"] if not limit["windows"] and limit["id"] != GENERAL)
    lines = [f"{limit['name']}: {'blocked' if limit['blocks'] else 'has room'}" for limit in unmeasured]
    if status["has_credits"]:
        lines.append(f"credits: {status['credit_balance'] or 'yes'}")
    if status["reset_credits"] is not None:
        lines.append(counted(status["reset_credits"], "reset credit"))
    return lines


def _limits(account: Account, now: float) -> list[dict[str, Any]]:
    """Return the account's limits as plain values, the general one first."""
    return [
        {
            "id": one_line(key),
            "name": _name(key, limit),
            "models": sorted(map(one_line, limit.models or filter(None, [limit.label.lower()]))),
            "blocks": _blocks(account, limit, now),
            "windows": [
                {
                    "title": w.label if key == GENERAL else f"{_name(key, limit)} {w.label}".removesuffix(" quota"),
                    "label": w.label,
                    "minutes": w.minutes,
                    "used_percent": w.used_percent,
                    "reset_at": w.reset_at,
                }
                for w in sorted(limit.open_windows(now), key=lambda window: window.minutes or 0)
            ],
        }
        for key, limit in sorted(account.state.limits.items(), key=lambda pair: pair[0] != GENERAL)
        if key not in (ACCESS, CREDITS) and (limit.open_windows(now) or limit.label or _blocks(account, limit, now))
    ]


def _name(key: str, limit: Limit) -> str:
    return one_line(limit.label or ", ".join(sorted(limit.models)) or key, 60)


def _blocks(account: Account, limit: Limit, now: float) -> bool:
    return bool(limit.cooling(now)) or limit.used(now) >= account.ceiling

"""Accounts' states in words: for a listing, and for a client that none of them can serve."""

import shlex
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from mitmcodex.accounts import choosing
from mitmcodex.accounts.account import Account
from mitmcodex.accounts.choosing import Availability
from mitmcodex.accounts.quota import refusals
from mitmcodex.accounts.quota.limits import ACCESS, CREDITS, Limit
from mitmcodex.accounts.scope import Move, Scope
from mitmcodex.protocol import errors
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.quota import GENERAL
from mitmcodex.protocol.text import counted, one_line


def exhausted(accounts: list[Account], now: float, model: str, note: str = "") -> Failure:
    """Why no account serves. A limit is the reason only if waiting for it is known to help, or nothing else is."""
    states = [(account, choosing.availability_of(account, now, model)) for account in accounts]
    limited = [account for account, state in states if state in choosing.LIMITED + choosing.USABLE]
    lacking = [account for account, state in states if state is Availability.LACKS_MODEL]
    if lacking and not any(model in account.state.models for account in limited):
        reasons = summary(lacking + [account for account in accounts if account not in lacking], now, model)
        message = f"no account {'with room ' if limited else ''}has the model {model}: {reasons}{note}"
        return errors.failure(404, "model_not_found", message)
    if limited:
        which = "that can serve this " if lacking or note else ""
        message = f"mitmcodex: every account {which}is at its limit: {summary(accounts, now, model)}{note}"
        resets_at = min(filter(None, (choosing.back_at(account, now, model) for account in limited)), default=None)
        known = {"resets_at": resets_at} if resets_at else {}
        return errors.ProxyFailure(
            429, {"type": errors.USAGE_LIMIT, "code": errors.USAGE_LIMIT, "message": message, **known}
        )
    return errors.stop(f"no account can be used: {summary(accounts, now, model)}{note}")


def in_the_backends_words(refused: Mapping[str, Failure], is_turn: bool) -> Failure:
    """A 401 is reworded, since Codex would take it for its own login's."""
    if other := next((failure for failure in refused.values() if failure.status != 401), None):
        return other
    said = "; ".join(f"{name}: {one_line(failure.message)}" for name, failure in refused.items())
    message = f"the backend answered 401 ({said})."
    return errors.stop(message) if is_turn else errors.failure(403, "route_refused", message)


def unrefreshed(name: str, cause: Exception) -> Failure:
    return errors.failure(503, "refresh_failed", f"could not refresh the login of {name}: {cause}.")


def unreadable(names: list[str], accounts: list[Account], now: float, model: str) -> Failure:
    others = summary([account for account in accounts if account.name not in names], now, model)
    return errors.stop(
        f"this thread holds encrypted content, such as a compaction or a subagent's task, that {' and '.join(names)} "
        f"cannot read. Wait for the account that made it, or start a new thread. {others}".strip()
    )


def none_admitted(scope: Scope, accounts: list[Account]) -> Failure:
    reasons = [f"{name} {reason}" for name, reason in scope.excluded(accounts).items()]
    reasons += [f"{name} is not in the pool" for name in scope.only if all(a.name != name for a in accounts)]
    place = f" in {', '.join(sorted(scope.folders))}" if scope.folders else ""
    return errors.stop(one_line(f"no account may serve this conversation{place}: {'; '.join(reasons)}.", 1000))


def held_by(names: list[str]) -> str:
    return f" This thread names a file or a stored response that only {' and '.join(names)} can read."


def folder_moved(move: Move) -> str:
    name, others = move.account.name, [folder for folder in move.account.folders if folder != move.old]
    options = " ".join(f"--folder {shlex.quote(folder)}" for folder in (*others, move.new))
    return one_line(
        f"{move.old}, which is bound to {name}, seems to have moved to {move.new}, so nothing is sent from there. "
        f"If it has, run `mitmcodex accounts set {name} --no-folders {options}`. If not, give the right folders there.",
        2000,
    )


def folder_missing(account: Account, folder: str) -> str:
    return one_line(
        f"{folder}, which is bound to {account.name}, is missing. If it has moved, bind the new place: "
        f"mitmcodex accounts set {account.name} --folder DIR",
        1000,
    )


def of_unknown_conversation(route: str) -> Failure:
    return errors.stop(
        f"cannot tell which folder this call to {one_line(route)} comes from, and so which account may have it. "
        "Send a message first, and give conversations in differently bound folders a proxy each, as `run` does."
    )


def not_for_own_login(route: str, is_lookup: bool) -> Failure:
    message = (
        f"the accounts that --account, codex_accounts or --folder allow cannot serve {one_line(route)} here, "
        "and the client's own login is not used in their place."
    )
    return errors.failure(404, "route_refused", message) if is_lookup else errors.stop(message)


def summary(accounts: list[Account], now: float, model: str) -> str:
    return "; ".join(f"{account.name} {describe(account, now, model)}" for account in accounts) + "." * bool(accounts)


def describe(account: Account, now: float, model: str = "") -> str:
    """The account's state, with the way out."""
    state = choosing.availability_of(account, now, model)
    if state is Availability.DEAD:
        return f"needs a new login ({account.dead}): run `{account.mending}`"
    if account.dead and state in choosing.USABLE:
        until = local_time(account.serves_until)
        return f"needs a new login ({account.dead}), and serves until {until} at most: run `{account.mending}`"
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
    """Who would serve a new conversation, and why not each of the others."""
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
    """Of every window, by a name for it."""
    return {window["title"]: window["used_percent"] for limit in _limits(account, now) for window in limit["windows"]}


def status_of(account: Account, now: float) -> dict[str, Any]:
    """Plain values, safe to show: no token is among them."""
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


def notes(row: Mapping[str, Any]) -> list[str]:
    """What a row of `status_of` has to tell beside its windows."""
    unmeasured = (limit for limit in row["limits"] if not limit["windows"] and limit["id"] != GENERAL)
    lines = [f"{limit['name']}: {'blocked' if limit['blocks'] else 'has room'}" for limit in unmeasured]
    if row["has_credits"]:
        lines.append(f"credits: {row['credit_balance'] or 'yes'}")
    if row["reset_credits"] is not None:
        lines.append(counted(row["reset_credits"], "reset credit"))
    return lines


def _limits(account: Account, now: float) -> list[dict[str, Any]]:
    """The general one first."""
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

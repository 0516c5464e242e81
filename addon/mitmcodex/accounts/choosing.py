"""Which account serves a request. Pure functions of the accounts and the time."""

import enum
import math
from collections.abc import Collection, Iterable

from mitmcodex.accounts.account import Account


class State(enum.StrEnum):
    READY = "ready"
    PAYING = "paying"
    """It serves, and that costs money."""
    SPENT = "spent"
    AT_CEILING = "at ceiling"
    LACKS_MODEL = "lacks model"
    BENCHED = "benched"
    NOT_ALLOWED = "paid use not allowed"
    DEAD = "dead"
    DISABLED = "disabled"


USABLE = (State.READY, State.PAYING)
LIMITED = (State.SPENT, State.AT_CEILING)


def state_of(account: Account, now: float, model: str = "") -> State:
    if not account.enabled:
        return State.DISABLED
    if account.dead:
        return State.DEAD
    if account.is_api_key and not account.allow_paid:
        return State.NOT_ALLOWED
    if bench := account.bench(now, model):
        if bench.is_limit:
            return State.SPENT
        return State.BENCHED if bench is account.standing.bench else State.LACKS_MODEL
    if account.is_api_key:
        return State.PAYING
    used = max((window.used_percent for window in account.windows(now)), default=0.0)
    if used < account.ceiling:
        return State.READY
    if account.ceiling < 100:
        return State.AT_CEILING
    return State.PAYING if account.allow_paid and account.has_credits else State.SPENT


def choose(
    accounts: Iterable[Account], now: float, model: str = "", pinned: str | None = None, tried: Collection[str] = ()
) -> Account | None:
    """The pinned account while it can serve. Else by priority, free before paid, then the soonest reset.

    Ties go to the account that comes first.
    """
    usable = [(a, state) for a in accounts if a.name not in tried and (state := state_of(a, now, model)) in USABLE]

    def rank(candidate: tuple[Account, State]) -> tuple[bool, int, bool, float]:
        account, state = candidate
        return account.name != pinned, -account.priority, state is State.PAYING, _quota_expires_at(account, now)

    return min(usable, key=rank)[0] if usable else None


def back_at(account: Account, now: float, model: str = "") -> int | None:
    """When a limited account has room again, if that is known."""
    resets = [window.reset_at for window in account.windows(now) if window.used_percent >= account.ceiling]
    if bench := account.bench(now, model):
        resets.append(bench.resets_at)
    return max(filter(None, resets), default=None)


def is_free_to_probe(account: Account, now: float, model: str) -> bool:
    """Whether a request may be sent just to see if a benched or limited account is back."""
    state = state_of(account, now, model)
    if state not in (*LIMITED, State.BENCHED, State.LACKS_MODEL):
        return False
    if state_of(account, now) in USABLE or not account.could_overspend:
        return True
    bench = account.bench(now)  # an account that was refused had no credits to spend
    return bench is not None and bench.by_refusal and account.ceiling >= 100 and not account.has_credits


def _quota_expires_at(account: Account, now: float) -> float:
    """The fullest window governs; of two as full, the longer."""
    fullest = max(account.windows(now), key=lambda w: (w.used_percent, w.minutes or 0), default=None)
    return (fullest and fullest.reset_at) or math.inf

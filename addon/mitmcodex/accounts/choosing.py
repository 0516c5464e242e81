"""Which account serves a request. Pure functions of the accounts and the time."""

import enum
import math
from collections.abc import Collection, Iterable

from mitmcodex.accounts.account import Account


class Availability(enum.StrEnum):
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


USABLE = (Availability.READY, Availability.PAYING)
LIMITED = (Availability.SPENT, Availability.AT_CEILING)


def availability_of(account: Account, now: float, model: str = "") -> Availability:
    if not account.enabled:
        return Availability.DISABLED
    if account.dead:
        return Availability.DEAD
    if account.is_api_key and not account.allow_paid:
        return Availability.NOT_ALLOWED
    if cooldown := account.cooldown(now, model):
        if cooldown.is_limit:
            return Availability.SPENT
        return Availability.BENCHED if cooldown is account.state.cooldown else Availability.LACKS_MODEL
    if account.is_api_key:
        return Availability.PAYING
    used = max((window.used_percent for window in account.windows(now)), default=0.0)
    if used < account.ceiling:
        return Availability.READY
    if account.ceiling < 100:
        return Availability.AT_CEILING
    return Availability.PAYING if account.allow_paid and account.has_credits else Availability.SPENT


def choose(
    accounts: Iterable[Account], now: float, model: str = "", pinned: str | None = None, tried: Collection[str] = ()
) -> Account | None:
    """The pinned account while it can serve. Else by priority, free before paid, then the soonest reset.

    Ties go to the account that comes first.
    """
    usable = [
        (a, state) for a in accounts if a.name not in tried and (state := availability_of(a, now, model)) in USABLE
    ]

    def rank(candidate: tuple[Account, Availability]) -> tuple[bool, int, bool, float]:
        account, state = candidate
        return account.name != pinned, -account.priority, state is Availability.PAYING, _quota_expires_at(account, now)

    return min(usable, key=rank)[0] if usable else None


def back_at(account: Account, now: float, model: str = "") -> int | None:
    """When a limited account has room again, if that is known."""
    resets = [window.reset_at for window in account.windows(now) if window.used_percent >= account.ceiling]
    if cooldown := account.cooldown(now, model):
        resets.append(cooldown.resets_at)
    return max(filter(None, resets), default=None)


def is_free_to_probe(account: Account, now: float, model: str) -> bool:
    """Whether a request may be sent just to see if an account that sits out is back."""
    state = availability_of(account, now, model)
    if state not in (*LIMITED, Availability.BENCHED, Availability.LACKS_MODEL):
        return False
    if availability_of(account, now) in USABLE or not account.could_overspend:
        return True
    cooldown = account.cooldown(now)  # an account that was refused had no credits to spend
    return cooldown is not None and cooldown.by_refusal and account.ceiling >= 100 and not account.has_credits


def _quota_expires_at(account: Account, now: float) -> float:
    """The fullest window governs; of two as full, the longer."""
    fullest = max(account.windows(now), key=lambda w: (w.used_percent, w.minutes or 0), default=None)
    return (fullest and fullest.reset_at) or math.inf

"""Which account serves a request. Pure functions of the accounts and the time."""

import enum
import math
from collections.abc import Collection, Iterable

from mitmcodex.accounts.account import Account
from mitmcodex.protocol.quota import SPEND


class Availability(enum.StrEnum):
    READY = "ready"
    PAYING = "paying"
    """The account can serve, and that costs money."""
    SPENT = "spent"
    AT_CEILING = "at ceiling"
    LACKS_MODEL = "lacks model"
    BENCHED = "benched"
    NOT_ALLOWED = "paid use not allowed"
    DEAD = "dead"
    DISABLED = "disabled"


USABLE = (Availability.READY, Availability.PAYING)
LIMITED = (Availability.SPENT, Availability.AT_CEILING)
REFUSED = (Availability.BENCHED, Availability.LACKS_MODEL)


def availability_of(account: Account, now: float, model: str = "") -> Availability:
    if not account.enabled:
        return Availability.DISABLED
    if account.is_locked_out(now):
        return Availability.DEAD
    if account.always_pays and not account.allow_paid:
        return Availability.NOT_ALLOWED
    if cooldown := account.cooldown(now, model):
        if cooldown.is_limit:
            return Availability.SPENT
        is_general = cooldown.is_doubt or cooldown is account.cooldown(now)
        return Availability.BENCHED if is_general else Availability.LACKS_MODEL
    if account.is_api_key:
        return Availability.PAYING
    full = [key for key, limit in account.state.governing(model).items() if limit.used(now) >= account.ceiling]
    if not full:
        return Availability.PAYING if account.always_pays else Availability.READY
    if account.ceiling < 100:
        return Availability.AT_CEILING
    can_pay = account.allow_paid and not account.state.lacks_credits and SPEND not in full
    return Availability.PAYING if can_pay else Availability.SPENT


def choose(
    accounts: Iterable[Account], now: float, model: str = "", pinned: str | None = None, tried: Collection[str] = ()
) -> Account | None:
    """Pick the best usable account that has not been tried.

    Included quota goes before money. Then come the pinned account, the highest priority, the soonest reset, and the
    order of `accounts`.
    """
    usable = [
        (a, state) for a in accounts if a.name not in tried and (state := availability_of(a, now, model)) in USABLE
    ]

    def rank(candidate: tuple[Account, Availability]) -> tuple[bool, bool, int, float]:
        account, state = candidate
        return state is Availability.PAYING, account.name != pinned, -account.priority, _expiry(account, now, model)

    return min(usable, key=rank)[0] if usable else None


def next_up(accounts: list[Account], now: float, model: str = "", pinned: str | None = None) -> Account | None:
    """Return the account that a turn would try first. One in doubt goes before any that costs money."""
    trusted = [account for account in accounts if not costs_money(account, now, model)]
    return choose(trusted, now, model, pinned) or choose(map(Account.undoubted, accounts), now, model, pinned)


def costs_money(account: Account, now: float, model: str) -> bool:
    """Whether a request that this account served would be billed, whatever its cooldowns."""
    return account.always_pays or availability_of(account.without_cooldowns(), now, model) is Availability.PAYING


def back_at(account: Account, now: float, model: str = "") -> int | None:
    """Return when a limited account has room again, if that is known."""
    resets = [window.reset_at for window in account.windows(now, model) if window.used_percent >= account.ceiling]
    if cooldown := account.cooldown(now, model):
        resets.append(cooldown.resets_at)
    return max(filter(None, resets), default=None)


def may_probe(account: Account, now: float, model: str) -> bool:
    """Whether a request may be sent just to see if an account that sits out is back."""
    state = availability_of(account, now, model)
    if state in REFUSED:
        return availability_of(account.without_cooldowns(), now, model) in USABLE
    return state in LIMITED and (
        not account.could_overspend or (account.ceiling >= 100 and is_free(account, now, model))
    )


def is_free(account: Account, now: float, model: str) -> bool:
    """Whether a request past the account's limit would be refused and not billed: it has no credits, or was refused."""
    was_refused = account.cooldown(now, model) is not None and not account.state.shows_credits
    return not account.always_pays and (account.state.lacks_credits or was_refused)


def spare(accounts: Iterable[Account], now: float, model: str = "") -> float:
    """Return the included quota that these accounts have left, in percent of one account's."""
    ready = (account for account in accounts if availability_of(account, now, model) is Availability.READY)
    return sum(account.ceiling - account.used(now, model) for account in ready)


def _expiry(account: Account, now: float, model: str) -> float:
    """Return when the account's fullest window resets, and its unused quota is lost. Of two as full, the longer."""
    fullest = max(account.windows(now, model), key=lambda w: (w.used_percent, w.minutes or 0), default=None)
    return (fullest and fullest.reset_at) or math.inf

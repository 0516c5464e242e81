"""The errors and warnings for a request that the pool cannot serve."""

from collections.abc import Mapping

from mitmcodex.accounts import choosing
from mitmcodex.accounts.account import Account
from mitmcodex.accounts.choosing import Availability
from mitmcodex.accounts.scope import Move, Scope
from mitmcodex.accounts.status import summary
from mitmcodex.protocol import errors
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.quoting import command_line
from mitmcodex.protocol.text import one_line


def exhausted(accounts: list[Account], now: float, model: str, note: str = "") -> Failure:
    """Build the error for when no account can serve: a missing model, a usage limit, or else each one's state.

    A missing model goes before a limit, unless a limited account is known to have the model.
    """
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
    """Pass on a refusal of the backend's. A 401 is reworded, since Codex would take it for its own login's."""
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
    options = " ".join(command_line(["--folder", folder]) for folder in (*others, move.new))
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

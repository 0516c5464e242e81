"""Classify a backend's refusal: is the request at fault, or the account?

A refusal is blamed on the request only if it is plainly about the request. Any other may be the account's, so the next
account is tried. Only a recognised one cools the account down at once and allows a move to paid use.
"""

import email.utils
import enum
import re

from mitmcodex.accounts.quota.limits import Cooldown
from mitmcodex.protocol import errors
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.quota import number
from mitmcodex.protocol.text import one_line

USAGE_LIMIT = "usage limit"
_UNKNOWN_RESET = 15 * 60
_PLAN_COOLDOWN = 3600
_DOUBT = 60

_NO_PLAN = ("usage_not_included", "deactivated_workspace", "account_deactivated", "codex_workspace_access_denied")
_THROTTLES = ("rate_limit_exceeded", "rate_limit_error", "slow_down")
_MALFORMED = (400, 405, 411, 413, 414, 415, 422, 431)
_BROKE_BEHIND_A_GATEWAY = (502, 504, 520, 524)
# Envoy's 503 for a connection that it had made, and lost before the answer.
_LOST_BEHIND_A_GATEWAY = re.compile(r"reset reason: (connection termination|remote reset|local reset|protocol error)")
# A policy's verdict is on the request, whatever its status. It is not taken to another account for a second opinion.
_OF_THE_REQUEST = re.compile(
    rf"_policy|policy_(violation|denied)|content_filter|moderation|inference_hook_denied|context_length|{errors.STOP}"
    rf"|{errors.UNKNOWN_PARENT}|budget_reached|^invalid_(value|type|image|audio|argument)\S* "
)
_OF_AN_ACCOUNT = re.compile(
    r"(?<![a-z])(accounts?|workspaces?|organi[sz]ations?|org|subscriptions?|plans?|seats?|member(ship)?|billing|payment"
    r"|quota|credits?|funds|balance|spend(ing)?|(usage|rate)[ _]limits?|entitle[a-z]+|region|residency|country"
    r"|suspended|deactivated|banned|unauthori[sz]ed|forbidden)(?![a-z])"
)
# A tool may well be called 'get_account'. And every account of the kind would refuse what is said of the kind.
_OF_NO_ACCOUNT = re.compile(r"(?<!\w)'[^']*'|`[^`]*`|\w*_\w*|a chatgpt account")
_NOT_THE_TOKEN = re.compile(r"region|residency|\bIP\b", re.IGNORECASE)
_NO_SUCH_MODEL = re.compile(
    r"model(?: \S+)? (is not supported|does not exist|is not available)(?! with)", re.IGNORECASE
)
_UNREADABLE_SEAL = re.compile(r"encrypted.{0,200}(could not be|unable to be) (decrypted|verified)", re.I | re.DOTALL)
_MISSING = re.compile(r"file|not.found|no such|does not exist|access", re.IGNORECASE)
_TRY_AGAIN = re.compile(r"try again in ([\d.]+) ?(ms|s)", re.IGNORECASE)


class Kind(enum.Enum):
    REQUEST = enum.auto()
    """No other account would do better, or the request may have been billed."""
    LIMIT = enum.auto()
    PLAN = enum.auto()
    MODEL = enum.auto()
    SEALS = enum.auto()
    """The account cannot read encrypted content that another account made."""
    FAULT = enum.auto()
    UNKNOWN = enum.auto()


def classify(failure: Failure) -> Kind:
    if isinstance(failure, errors.ProxyFailure) or may_have_run(failure):
        return Kind.REQUEST
    names = f"{failure.error.get('code') or '-'} {failure.error['type']}".lower()
    if errors.OUT_OF_FUNDS.search(names):
        return Kind.LIMIT
    if failure.is_a(*_NO_PLAN) or failure.status == 402:
        return Kind.PLAN
    blames_model = failure.status < 500 and failure.error.get("param") in (None, "model")
    if failure.is_a("model_not_found") or (blames_model and _NO_SUCH_MODEL.search(failure.message)):
        return Kind.MODEL
    if failure.is_a("invalid_encrypted_content") or _UNREADABLE_SEAL.search(failure.message):  # the code is often null
        return Kind.SEALS
    if failure.status != 401 and failure.status < 500 and _OF_THE_REQUEST.search(names):
        return Kind.REQUEST
    if failure.status in _MALFORMED and (failure.has_status or names.startswith("invalid_request")):
        said = _OF_NO_ACCOUNT.sub("", failure.message[:2000].lower())
        return Kind.UNKNOWN if _OF_AN_ACCOUNT.search(f"{names} {said}") else Kind.REQUEST
    if not failure.has_status:
        return Kind.UNKNOWN
    return Kind.FAULT if failure.status >= 500 or failure.is_a(*_THROTTLES) else Kind.UNKNOWN


def may_have_run(failure: Failure) -> bool:
    """Whether the backend may have worked on the request and billed it, so that only the client may send it again."""
    if isinstance(failure, errors.ProxyFailure):
        return failure.is_a("upstream_error", "upstream_timeout")
    has_broken = failure.has_status and failure.status in _BROKE_BEHIND_A_GATEWAY
    is_lost = bool(_LOST_BEHIND_A_GATEWAY.search(failure.message))
    return has_broken or (failure.status >= 500 and (is_lost or _forbids_retry(failure)))


def is_passing(failure: Failure) -> bool:
    """Whether the same request may soon succeed on the same account."""
    is_busy = failure.status == 429 or failure.status >= 500
    return is_busy and classify(failure) in (Kind.FAULT, Kind.UNKNOWN) and not _forbids_retry(failure)


def _forbids_retry(failure: Failure) -> bool:
    return failure.headers.get("x-should-retry", "").lower() == "false"


def misses_stored_thing(failure: Failure) -> bool:
    """Whether the backend's words fit a file or a stored response that this account does not have."""
    return not isinstance(failure, errors.ProxyFailure) and bool(_MISSING.search(f"{failure.code} {failure.message}"))


def blames_token(failure: Failure) -> bool:
    return failure.status == 401 and not _NOT_THE_TOKEN.search(f"{failure.code} {failure.message}")


def rules_out_key(failure: Failure) -> bool:
    """Whether the refusal shows that an API key is dead. A missing scope does not, since the user can add it."""
    return blames_token(failure) and "scope" not in f"{failure.code} {failure.message}".lower()


def cooldown_for(failure: Failure, now: float) -> Cooldown:
    match classify(failure):
        case Kind.LIMIT:
            wait = number(failure.error.get("resets_in_seconds"))
            resets_at = failure.error.get("resets_at") or (int(now + wait) if wait else None)
            reason = USAGE_LIMIT if failure.is_a(errors.USAGE_LIMIT) else one_line(failure.code)
            return Cooldown(resets_at or now + _UNKNOWN_RESET, reason, resets_at=resets_at)
        case Kind.PLAN:
            return Cooldown(now + _PLAN_COOLDOWN, one_line(failure.code), is_limit=False)
        case Kind.MODEL:
            return Cooldown(now + _PLAN_COOLDOWN, one_line(failure.message), is_limit=False)
        case _:
            wait = min(max(_DOUBT, retry_after(failure, now) or 0), _PLAN_COOLDOWN)
            return Cooldown(now + wait, one_line(failure.message), is_limit=False, is_doubt=True)


def retry_after(failure: Failure, now: float) -> float | None:
    """Return the seconds that the backend asked to wait, in a header or in its message, or None."""
    if (milliseconds := number(failure.headers.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    if header := failure.headers.get("retry-after"):
        if (seconds := number(header)) is not None:
            return seconds
        if date := email.utils.parsedate_tz(header):
            return max(0.0, email.utils.mktime_tz(date) - now)
    if (match := _TRY_AGAIN.search(failure.message)) and (amount := number(match[1])):
        return amount / 1000 if match[2].lower() == "ms" else amount
    return None

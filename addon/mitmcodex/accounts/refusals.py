"""What a backend's refusal says about the account."""

import email.utils
import re

from mitmcodex.accounts.account import Cooldown
from mitmcodex.protocol import errors
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.quota import GENERAL, number
from mitmcodex.protocol.text import one_line

USAGE_LIMIT = "usage limit"
_UNKNOWN_RESET = 15 * 60
_PLAN_COOLDOWN = 3600
_OUT_OF_FUNDS = ("usage_not_included", "insufficient_quota", "deactivated_workspace")
_NO_SUCH_MODEL = re.compile(
    r"model(?: \S+)? (is not supported|does not exist|is not available)(?! with)", re.IGNORECASE
)
_UNREADABLE_SEAL = re.compile(r"encrypted.{0,200}(could not be|unable to be) (decrypted|verified)", re.I | re.DOTALL)
_TRY_AGAIN = re.compile(r"try again in ([\d.]+) ?(ms|s)", re.IGNORECASE)


def cooldown_for(failure: Failure, now: float) -> tuple[Cooldown, bool] | None:
    """The cooldown that this refusal earns, and whether it holds for the requested model alone."""
    if failure.is_a(errors.USAGE_LIMIT):
        wait = number(failure.error.get("resets_in_seconds"))
        resets_at = failure.error.get("resets_at") or (int(now + wait) if wait else None)
        limit = failure.headers.get("x-codex-active-limit") or GENERAL
        return Cooldown(resets_at or now + _UNKNOWN_RESET, USAGE_LIMIT, resets_at=resets_at), limit != GENERAL
    if failure.is_a(*_OUT_OF_FUNDS) or failure.status == 402:
        return Cooldown(
            now + _PLAN_COOLDOWN, one_line(failure.code), is_limit=failure.is_a("insufficient_quota")
        ), False
    blames_model = failure.status < 500 and failure.error.get("param") in (None, "model")
    if failure.is_a("model_not_found") or (blames_model and _NO_SUCH_MODEL.search(failure.message)):
        return Cooldown(now + _PLAN_COOLDOWN, one_line(failure.message), is_limit=False), True
    return None


def is_about_seals(failure: Failure) -> bool:
    """The code is often null, so the message counts too."""
    return failure.is_a("invalid_encrypted_content") or bool(_UNREADABLE_SEAL.search(failure.message))


def is_passing(failure: Failure) -> bool:
    """Whether the same request may soon succeed on the same account."""
    if isinstance(
        failure, errors.ProxyFailure
    ):  # a hang-up or a time-out may come after the backend began to work, and to bill
        return failure.is_a(errors.UNREACHABLE)
    if failure.is_a(errors.USAGE_LIMIT, *_OUT_OF_FUNDS) or is_about_seals(failure):
        return False
    return failure.status == 429 or failure.status >= 500


def retry_after(failure: Failure, now: float) -> float | None:
    """Seconds, if the backend named a wait."""
    if header := failure.headers.get("retry-after"):
        if (seconds := number(header)) is not None:
            return seconds
        if date := email.utils.parsedate_tz(header):
            return max(0.0, email.utils.mktime_tz(date) - now)
    if (match := _TRY_AGAIN.search(failure.message)) and (amount := number(match[1])):
        return amount / 1000 if match[2].lower() == "ms" else amount
    return None

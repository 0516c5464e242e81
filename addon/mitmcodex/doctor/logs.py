"""Count the retries and rejections in Codex's log database.

The log may quote a conversation or a token, so each line is only sorted into one of our own causes.
"""

import contextlib
import re
import sqlite3
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import attrs

from mitmcodex.doctor import Note

HIDDEN_RETRY, RETRY, FALLBACK, REJECTION = "hidden retry", "shown retry", "fallback to HTTPS", "rejection"

_QUERY = """
    SELECT date(ts, 'unixepoch', 'localtime'), target, CAST(feedback_log_body AS BLOB) FROM logs
    WHERE target IN ('codex_core::responses_retry', 'codex_core::client', 'codex_core::session::turn')
    AND level IN ('INFO', 'WARN', 'ERROR') AND feedback_log_body IS NOT NULL
"""
_NEWEST = "SELECT datetime(max(ts), 'unixepoch', 'localtime') FROM logs"
# Codex 0.169 goes on with `sampling_error=TEXT`. 0.177 has `error_kind` and `http_status_code`, and no text.
_RETRY = re.compile(r"\bretries=(\d+) max_retries=\d+(.*)", re.DOTALL).search
_STATUS = re.compile(r"(?:http_status_code=(?:Some\()?|\bstatus\"?:? ?)([1-5]\d\d)\b").search
_KIND = re.compile(r'error_kind="?([a-z_]{1,40})\b').search
_HISTORY_CAUSES = {
    "tool output without its call": r"no tool call found",
    "tool call without its output": r"no tool output found",
    "doubled item": r"duplicate item",
    "previous response not found": r"previous.response.*not.found|does not hold that response",
}
_CAUSES = {
    **_HISTORY_CAUSES,
    "unreadable sealed content": r"encrypted.content",
    "context window full": r"context.(window|length)",
    "usage limit": r"usage.limit|at its limit|quota",
    "rate limit": r"rate.limit",
    "overloaded": r"overloaded|at capacity|high demand",
    "login refused": r"unauthorized|refresh.token|token.expired|sign in again",
    "socket's age limit": r"connection.limit",
    "silence until the idle timeout": r"idle timeout",
    "cannot connect": r"connection refused|error sending request|failed to connect|connection.failed",
}


@attrs.frozen(order=True)
class Count:
    day: str
    """In local time."""
    event: str
    cause: str
    count: int


def check(path: Path) -> tuple[list[Note], list[Count]]:
    if not path.exists():
        return [Note("ok", f"There is no {path} yet.")], []
    try:
        with contextlib.closing(_open(path)) as database:
            counts = sorted(Count(*key, count) for key, count in Counter(_events(database)).items())
            [newest] = database.execute(_NEWEST).fetchone()
    except (sqlite3.Error, OSError) as error:
        return [Note("warning", f"Cannot read {path}: {error}. Close Codex and try again.")], []
    if newest is None and not counts:
        reason = "Codex writes it every few seconds, and `codex exec` not at all"
        return [Note("warning", f"{path} is empty, so retries cannot be counted. {reason}.")], []
    if not counts:
        return [Note("ok", f"{path} has no retries and no rejections, up to its last line at {newest}.")], []
    totals: Counter[str] = Counter()
    for row in counts:
        totals[row.event] += row.count
    summary = (
        f"Retries: {totals[HIDDEN_RETRY] + totals[RETRY]}, of which hidden: {totals[HIDDEN_RETRY]}. "
        f"Rejections: {totals[REJECTION]}. Fallbacks to HTTPS: {totals[FALLBACK]}."
    )
    notes = [Note("warning", summary)]
    if days := [row.day for row in counts if row.cause in _HISTORY_CAUSES]:
        advice = "Capture the traffic behind it, and run `mitmcodex lint`."
        notes.append(Note("warning", f"A proxy may be losing history, last on {max(days)}. {advice}"))
    return notes, counts


def cause_of(text: str) -> str:
    if known := next((cause for cause, pattern in _CAUSES.items() if re.search(pattern, text, re.IGNORECASE)), None):
        return known
    if status := _STATUS(text):
        return f"HTTP {status[1]}"
    kind = match[1] if (match := _KIND(text)) else ""
    if kind == "stream":
        return "stream closed, or previous response not found"
    return kind.replace("_", " ") or ("stream closed" if "stream disconnected" in text else "other")


def _open(path: Path) -> sqlite3.Connection:
    # Even a reader makes a WAL database's side files. With none there, no Codex is writing, and none are needed.
    mode = "mode=ro" if path.with_name(f"{path.name}-wal").exists() else "immutable=1"
    return sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True)


def _events(database: sqlite3.Connection) -> Iterator[tuple[str, str, str]]:
    for day, target, stored in database.execute(_QUERY):
        if event := _event_of(target, stored.decode(errors="replace")):
            yield day or "unknown", *event


def _event_of(target: str, body: str) -> tuple[str, str] | None:
    """Return the event and cause in a log line. Only its end is searched, since its start names folders."""
    if target == "codex_core::client":
        return (FALLBACK, "-") if "falling back to HTTP" in body else None
    _, is_rejection, reason = body.partition("Turn error: ")
    if is_rejection and target == "codex_core::session::turn":
        return REJECTION, cause_of(reason[:2000])
    if retry := _RETRY(body):
        return HIDDEN_RETRY if retry[1] == "1" else RETRY, cause_of(retry[2][:2000])
    return None

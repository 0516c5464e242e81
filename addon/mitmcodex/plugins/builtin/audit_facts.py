"""The facts of an audit trail, as `inference-parser` and `otel` both give them.

Commands, outputs, messages, errors and the quoting part of a reason are conversation text, and need `with_text`.
"""

from typing import Any

from mitmcodex.plugins import Action, Attempt, Response, Ruling, Turn

type Facts = dict[str, Any]

_LONGEST_TEXT = 4000
_LONGEST_NAME = 200
_WITHHELD = "…"


def text(value: str, most: int = _LONGEST_TEXT) -> str:
    """Return the start of a text, in characters that UTF-8 can encode."""
    return value[:most].encode(errors="replace").decode() + "…" * (len(value) > most)


def name(value: object) -> str:
    return text(value, _LONGEST_NAME) if isinstance(value, str) else ""


def of_verdict(verdict: Ruling, with_text: bool) -> Facts:
    reason = verdict.reason if with_text else verdict.rule or _WITHHELD * bool(verdict.reason)
    return {
        "plugin": verdict.plugin,
        "phase": verdict.phase,
        "action": verdict.action,
        "enforced": verdict.enforced,
        "rule": verdict.rule or None,
        "reason": None if verdict.action == "allow" else text(reason) or None,
        "call_id": name(verdict.call_id) or None,
    }


def of_attempt(attempt: Attempt) -> Facts:
    return {
        "account": attempt.account,
        "status": attempt.status,
        "code": _code(attempt.code) or None,
        "seconds": round(attempt.seconds, 3),
    }


def of_action(action: Action, with_text: bool) -> Facts:
    facts: Facts = {
        "call_id": name(action.call_id),
        "kind": action.kind,
        "tool": name(action.tool) or "exec",
        "status": action.status,
        "exit_code": action.exit_code,
    }
    if with_text:
        facts |= {"text": text(action.text), "folder": text(action.folder), "files": list(map(name, action.files[:50]))}
    return facts


def error_of(response: Response) -> str:
    """Name the kind of error that ended a turn, or return ""."""
    if response.outcome == "failed":
        return _code(response.error_code) or "failed"
    return "denied" if response.outcome == "denied" else ""


def has_denied_calls(response: Response) -> bool:
    """Whether a plugin kept the response's calls from the client. If it denies one, none is run."""
    judged = (verdict for verdict in response.verdicts if verdict.phase == "tool_call" and verdict.enforced)
    return any(verdict.action in ("deny", "error") for verdict in judged)


def of_denied_calls(response: Response, with_text: bool) -> list[Facts]:
    calls = response.tool_calls if has_denied_calls(response) else ()
    return [
        of_action(action, with_text) | {"call_id": name(call.call_id), "status": "denied"}
        for call in calls
        for action in call.actions or [Action("tool", call.arguments, call.name)]
    ]


def thread_kind(turn: Turn) -> str:
    """Return Codex's word for what the thread is for, such as `user`, `subagent`, `review` or `thread_title`."""
    kind = turn.metadata.get("subagent_kind")
    return _code(name(kind if kind in ("review", "guardian") else turn.metadata.get("thread_source")))


def _code(value: str) -> str:
    """Return a code, unless it is a sentence, as some gateways put there."""
    return value if value.replace("_", "").replace("-", "").isalnum() and value.isascii() and len(value) < 64 else ""

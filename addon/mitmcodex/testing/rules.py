"""What the real backend refuses and reports. This shares no code with the proxy, so they cannot share a mistake."""

import json
import re
import time

from mitmcodex.testing.accounts import FakeAccount
from mitmcodex.testing.replies import Json, Reply

_SOCKET_ONLY_METADATA = ("x-codex-ws-", "ws_request_header_", "x-codex-turn-state")
_API_ONLY_FIELDS = ("previous_response_id", "max_output_tokens", "temperature")
_CHATGPT_ONLY_MODELS = ("codex-auto-review", "gpt-reserve")
_CALLS = ("function_call", "custom_tool_call")
_SEAL = re.compile(r"sealed-by-(.+)-\d+")


def seal(account: FakeAccount | None, number: int) -> str:
    return f"sealed-by-{account.name if account else 'anyone'}-{number}"


def malformed(body: Json, account: FakeAccount | None, over_https: bool, is_lenient: bool = False) -> str | None:
    """Return the backend's message for a request that no correct client sends, or None."""
    is_chatgpt = account is None or not account.api_key
    unsupported = ("type", "generate", *(_API_ONLY_FIELDS if is_chatgpt else ()))
    if field := next((name for name in unsupported if name in body), None):
        return f"Unsupported parameter: {field}"
    metadata = body.get("client_metadata") or {}
    if over_https and not is_lenient and any(key.startswith(_SOCKET_ONLY_METADATA) for key in metadata):
        return "client_metadata has a key that belongs on the socket."
    if not body.get("model"):
        return "Missing required parameter: model"
    streams = body.get("stream", not over_https)  # a socket always streams
    if is_chatgpt and (streams is not True or body.get("store") is not False):
        return "Stream must be set to true, and store to false."
    if not isinstance(body.get("input"), list) or not all(isinstance(item, dict) for item in body["input"]):
        return "Input must be a list of items."
    return None if body.get("previous_response_id") else _broken_history(body["input"])


def _broken_history(items: list[Json]) -> str | None:
    waiting: set[str] = set()
    called: set[str] = set()
    ids: set[str] = set()
    for index, item in enumerate(items):
        kind, call_id = item.get("type", ""), item.get("call_id", "")
        if item.get("id") in ids:
            return f"Duplicate item found with id {item['id']}."
        ids.update(filter(None, [item.get("id")]))
        if kind in _CALLS:
            waiting.add(call_id)
            called.add(call_id)
        elif kind == "custom_tool_call_output" and "name" in item and call_id in called:
            continue  # a running script's notice, of which there can be many
        elif kind.removesuffix("_output") in _CALLS and call_id:
            if call_id not in waiting:
                return f"No tool call found for function call output with call_id {call_id}."
            waiting.remove(call_id)
        elif kind == "reasoning" and "status" in item:
            return f"Unknown parameter: 'input[{index}].status'."
        elif kind == "compaction_trigger" and index < len(items) - 1:
            return "The compaction trigger must be the last item."
    return f"No tool output found for function call {min(waiting)}." if waiting else None


def wrong_region(headers: dict[str, str], account: FakeAccount) -> Reply | None:
    if account.residency and headers.get("x-openai-internal-codex-residency") != account.residency:
        return Reply(status=401, body={"detail": "Workspace is not authorized in this region."})
    return None


def over_limit(account: FakeAccount, model: str) -> Reply | None:
    if model in account.lacks_models:
        detail = f"The '{model}' model is not supported when using Codex with a ChatGPT account."
        return Reply(status=400, body={"detail": detail})
    if account.api_key and model in _CHATGPT_ONLY_MODELS:
        return Reply.error(404, f"The model `{model}` does not exist.", code="model_not_found")
    if not account.is_spent_for(model):
        return None
    if account.api_key:
        return Reply.error(
            429, "You exceeded your current quota.", type="insufficient_quota", code="insufficient_quota"
        )
    return Reply.error(
        429,
        "The usage limit has been reached",
        account.quota_headers(model),
        type="usage_limit_reached",
        plan_type=account.plan,
        resets_at=account.resets_at,
        resets_in_seconds=int(account.resets_at - time.time()),
    )


def quota_event(headers: dict[str, str]) -> Json:
    """Return the event that brings a socket the figures of the usage headers."""
    limits = {
        slot: {
            "used_percent": float(headers[f"x-codex-{slot}-used-percent"]),
            "window_minutes": int(headers[f"x-codex-{slot}-window-minutes"]),
            "reset_at": int(headers[f"x-codex-{slot}-reset-at"]),
        }
        for slot in ("primary", "secondary")
        if f"x-codex-{slot}-reset-at" in headers
    }
    has_credits, balance = headers["x-codex-credits-has-credits"] == "True", headers.get("x-codex-credits-balance")
    credits = {"has_credits": has_credits, "unlimited": False, "balance": balance}
    named = {} if (active := headers["x-codex-active-limit"]) == "premium" else {"metered_limit_name": active}
    return {"type": "codex.rate_limits", "rate_limits": limits, "credits": credits, **named}


def foreign_file(body: Json, account: FakeAccount, accounts: list[FakeAccount]) -> Reply | None:
    for file_id in (file_id for other in accounts if other is not account for file_id in other.files):
        if f'"file_id": "{file_id}"' in json.dumps(body["input"]):
            return Reply.error(400, f"Files [{file_id}] were not found.")
    return None


def foreign_seal(body: Json, account: FakeAccount) -> Reply | None:
    for item in body["input"]:
        parts = item["content"] if isinstance(item.get("content"), list) else []
        for holder in (item, *parts):
            match = _SEAL.fullmatch(holder.get("encrypted_content") or "")
            if match and match[1] != account.name:
                return Reply.error(400, f"The encrypted content for item {item.get('id')} could not be verified.")
    return None

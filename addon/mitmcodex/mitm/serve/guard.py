"""Who may use Codex's routes, and so spend the pool."""

import hmac
from collections.abc import Collection

from mitmcodex.protocol.addresses import host_of, is_loopback
from mitmcodex.protocol.credentials import bearer_token
from mitmcodex.protocol.headers import CLIENT_TOKEN, Headers


def refusal(headers: Headers, is_stranger: bool, host_header: str, hosts: Collection[str], token: str | None) -> str:
    """Return why the request is refused, or "". A stranger is a client on another machine, or of another user."""
    if "origin" in headers or "sec-fetch-site" in headers:
        return "requests from a browser are not served."
    if token is not None:
        if is_token(bearer_token(headers), token) or is_token(headers.get(CLIENT_TOKEN, ""), token):
            return ""
        return f"send codex_client_token as the bearer token or in {CLIENT_TOKEN}."
    if is_stranger:
        return "other users and clients from other machines are served only when codex_client_token is set."
    host = host_of(host_header)
    if not (is_loopback(host) or host in hosts):
        return "this Host is neither loopback nor in codex_hosts."
    return ""


def is_token(offered: str, token: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="replace"), token.encode(errors="replace"))

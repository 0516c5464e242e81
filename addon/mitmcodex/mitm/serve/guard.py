"""Who may use Codex's routes, and so spend the pool."""

import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from mitmcodex.protocol.credentials import bearer_token
from mitmcodex.protocol.headers import CLIENT_TOKEN, Headers


def refusal(headers: Headers, peer: str | None, host_header: str, hosts: Collection[str], token: str | None) -> str:
    """Why the request is refused, or "". `peer` is None for a client that came through another connection."""
    if "origin" in headers or "sec-fetch-site" in headers:
        return "requests from a browser are not served."
    if token is not None:
        if is_token(bearer_token(headers), token) or is_token(headers.get(CLIENT_TOKEN, ""), token):
            return ""
        return f"send codex_client_token as the bearer token or in {CLIENT_TOKEN}."
    if peer is None or not is_loopback(peer):
        return "clients from other machines are served only when codex_client_token is set."
    host = host_of(host_header)
    if not (is_loopback(host) or host in hosts):
        return "this Host is neither loopback nor in codex_hosts."
    return ""


def is_token(given: str, token: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), token.encode(errors="replace"))


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def host_of(authority: str) -> str:
    try:
        return (urlsplit(f"//{authority}").hostname or "").removesuffix(".")
    except ValueError:
        return ""

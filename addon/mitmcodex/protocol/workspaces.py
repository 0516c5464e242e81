"""Codex's check of its workspace, which comes before its first turn."""

import re
from urllib.parse import urlsplit

from yarl import URL

from mitmcodex.protocol import jsontext

ROUTE = "wham/accounts/check"
_NO_ORIGIN = re.compile(rb'("workspace_backend_origin"\s*:\s*)"NO_CONSTRAINT"')


def listing(workspace: str) -> bytes:
    """Build the smallest reply that passes Codex's check of this workspace."""
    routing = dict.fromkeys(("workspace_backend_origin", "account_routing_override"), "NO_CONSTRAINT")
    return jsontext.dumps({"accounts": [{"id": workspace, **routing}]})


def with_origin(reply: bytes, upstream: str) -> bytes:
    """Name the origin that Codex would assume if it asked the upstream itself.

    For a workspace with none, Codex takes that of `chatgpt_base_url`, and fails every turn unless it is HTTPS.
    """
    origin = jsontext.dumps(f"https://{urlsplit(upstream).netloc}")
    return _NO_ORIGIN.sub(lambda match: match[1] + origin, reply)


def origins_in(reply: bytes) -> set[str]:
    """Return the workspaces' origins in a reply. Codex sends its turns to its own, which may be a regional one."""
    accounts = map(jsontext.as_object, jsontext.as_list(jsontext.peek(reply).get("accounts")))
    return {origin_of(jsontext.as_text(account.get("workspace_backend_origin"))) for account in accounts} - {""}


def routing_of(reply: bytes, workspace: str) -> str:
    """Return the routing override that Codex would send as this workspace, or "" for none."""
    accounts = map(jsontext.as_object, jsontext.as_list(jsontext.peek(reply).get("accounts")))
    overrides = (
        jsontext.as_text(entry.get("account_routing_override")) for entry in accounts if entry.get("id") == workspace
    )
    return constraint(next(overrides, ""))


def constraint(region: str) -> str:
    """Return the region's name if it names one and can go in a header, or else ""."""
    return region if re.fullmatch(r"[\w-]+", region, re.ASCII) and region.lower() != "no_constraint" else ""


def origin_of(url: str) -> str:
    """Return the URL's origin in a normal form, or "" for what is not a URL."""
    try:
        return str(URL(url).origin()).removesuffix(".")
    except ValueError:
        return ""

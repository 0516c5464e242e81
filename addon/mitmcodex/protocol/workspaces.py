"""Codex's check of its workspace, which comes before its first turn."""

import re
from urllib.parse import urlsplit

from mitmcodex.protocol import jsontext

ROUTE = "wham/accounts/check"
_NO_ORIGIN = re.compile(rb'("workspace_backend_origin"\s*:\s*)"NO_CONSTRAINT"')


def listing(workspace: str) -> bytes:
    """The least that passes the check."""
    routing = dict.fromkeys(("workspace_backend_origin", "account_routing_override"), "NO_CONSTRAINT")
    return jsontext.dumps({"accounts": [{"id": workspace, **routing}]})


def with_origin(reply: bytes, upstream: str) -> bytes:
    """Name the origin that Codex would assume if it asked the upstream itself.

    For a workspace with none, Codex takes that of `chatgpt_base_url`, and fails every turn unless it is HTTPS.
    """
    origin = jsontext.dumps(f"https://{urlsplit(upstream).netloc}")
    return _NO_ORIGIN.sub(lambda match: match[1] + origin, reply)

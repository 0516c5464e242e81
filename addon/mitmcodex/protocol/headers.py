"""Which headers travel on. Names are lower-case everywhere."""

import re
from collections.abc import Iterable, Mapping

type Headers = Mapping[str, str]

TURN_STATE = "x-codex-turn-state"
TURN_METADATA = "x-codex-turn-metadata"
WINDOW_ID = "x-codex-window-id"
ROUTING_HINT = "x-codex-routing-hint"
LITE = "x-openai-internal-codex-responses-lite"
REASONING_INCLUDED = "x-reasoning-included"
CLIENT_TOKEN = "x-mitmcodex-token"
JSON = {"content-type": "application/json"}

SECRETS = frozenset(
    {
        "api-key",
        "authorization",
        "cookie",
        "x-api-key",
        "x-oai-attestation",
        "x-openai-actor-authorization",
        CLIENT_TOKEN,
    }
)
# Whatever says who pays. These come off a request on arrival and return only on the wire.
CREDENTIALS = SECRETS | {
    "chatgpt-account-id",
    "openai-organization",
    "openai-project",
    "x-openai-account-routing-override",
    "x-openai-fedramp",
    "x-openai-internal-codex-residency",
}
# These describe one connection or one encoding of the body, and the next hop has its own.
_ONE_HOP = frozenset(
    {
        "accept-encoding",
        "alt-svc",
        "connection",
        "content-encoding",
        "content-length",
        "expect",
        "host",
        "keep-alive",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
_DROPPED = _ONE_HOP | CREDENTIALS | {"set-cookie"}
_NAME = re.compile(r"[a-z0-9!#$%&'*+.^_`|~-]+").fullmatch


def forwardable(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return the headers that the next hop gets, in either direction. Repeated ones are joined."""
    kept: dict[str, str] = {}
    for raw_name, value in headers:
        name = raw_name.lower()
        if name not in _DROPPED and not name.startswith("sec-websocket-"):
            kept[name] = f"{kept[name]}, {value}" if name in kept else value
    return kept


def is_from_codex(names: Iterable[str]) -> bool:
    """Whether the header names include one that Codex sends and other clients, such as OpenAI's SDKs, do not."""
    return not {"originator", "session-id", "thread-id"}.isdisjoint(names)


def is_valid(name: str, value: str) -> bool:
    return bool(_NAME(name)) and (value.isprintable() or value.replace("\t", " ").isprintable())

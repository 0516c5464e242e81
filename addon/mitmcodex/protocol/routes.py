"""Codex's routes: which are ours, whose credentials they get, and where they lead."""

import posixpath
from functools import cached_property
from urllib.parse import unquote, urlsplit

import attrs

RESPONSES = "codex/responses"
COMPACT = "codex/responses/compact"
MODELS = "codex/models"
USAGE = "wham/usage"

# These carry conversation text, so plugins see them.
WITH_TEXT = frozenset(
    {
        RESPONSES,
        COMPACT,
        "codex/alpha/search",
        "codex/images/edits",
        "codex/images/generations",
        "codex/memories/trace_summarize",
    }
)
# Pool credentials go by this allow-list. Every other route keeps the client's own.
_POOLED = {("POST", name) for name in WITH_TEXT} | {("GET", MODELS), ("GET", USAGE)}
_BASES = {"/backend-api/": "", "/v1/": "codex/"}


@attrs.frozen(slots=False)
class Route:
    method: str = "POST"
    target: str = "/backend-api/codex/responses"
    """The path and query, as the client wrote them."""

    @cached_property
    def name(self) -> str:
        """The path below `/backend-api/`, or "" for a path that is not Codex's.

        It is normalized, so that another spelling of a route cannot slip past the plugins.
        """
        path = posixpath.normpath("/" + unquote(self.target.partition("?")[0]).lstrip("/")).lower()
        for base, prefix in _BASES.items():
            if path.startswith(base):
                return prefix + path.removeprefix(base)
        return ""

    @property
    def is_turn(self) -> bool:
        return self.method == "POST" and self.name == RESPONSES

    @property
    def is_pooled(self) -> bool:
        return (self.method, self.name) in _POOLED

    @property
    def carries_text(self) -> bool:
        return self.method == "POST" and self.name in WITH_TEXT

    @property
    def on_api_path(self) -> bool:
        return self.target.startswith("/v1/")


@attrs.frozen
class Backends:
    """The configured upstreams: the only places that credentials go."""

    chatgpt: str = "https://chatgpt.com/backend-api/codex"
    api: str = "https://api.openai.com/v1"

    def url(self, route: Route, *, is_api_key: bool) -> str:
        path, mark, query = route.target.partition("?")
        if route.is_pooled:
            path = f"/backend-api/{route.name}"
        base = self.api if is_api_key else self.chatgpt
        for prefix in ("/backend-api/codex/", "/v1/"):
            if path.startswith(prefix):
                return f"{base}/{path.removeprefix(prefix)}{mark}{query}"
        if path.startswith("/backend-api/") and self.chatgpt.endswith("/codex"):
            return self.chatgpt.removesuffix("/codex") + path.removeprefix("/backend-api") + mark + query
        origin = urlsplit(self.chatgpt if path.startswith("/backend-api/") else base)
        return f"{origin.scheme}://{origin.netloc}{path}{mark}{query}"

    def route_to(self, method: str, url: str) -> Route | None:
        """The route that `url` stands for, or None when it leads away from the configured upstreams."""
        bases = {self.chatgpt: "/backend-api/codex", self.api: "/v1"}
        if self.chatgpt.endswith("/codex"):
            bases[self.chatgpt.removesuffix("/codex")] = "/backend-api"
        for base, prefix in bases.items():
            if url.startswith(base + "/"):
                return Route(method, prefix + url.removeprefix(base))
        return None

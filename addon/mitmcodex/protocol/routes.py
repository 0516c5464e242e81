"""Codex's routes: which are ours, whose credentials they get, and where they lead."""

import enum
import posixpath
from functools import cached_property
from urllib.parse import quote, unquote, urlsplit

import attrs

BASE_PATH = "/backend-api/codex"
"""What ends the base URL that Codex is given."""
RESPONSES = "codex/responses"
COMPACT = "codex/responses/compact"
MODELS = "codex/models"
USAGE = "wham/usage"
FILES = "files"
DICTATION = "transcribe"
RESET_CREDITS = "wham/rate-limit-reset-credits"


class Owner(enum.Enum):
    """Whose credentials a route gets while there is a pool."""

    ANY = enum.auto()
    """The route spends quota and keeps no state, so it may fail over."""
    NEXT = enum.auto()
    """The route describes the account that would serve the next turn."""
    CONVERSATION = enum.auto()
    """The route's state is with the conversation's account, and no other will do."""
    SHOWN = enum.auto()
    """The route acts on the account whose usage the client was shown."""
    CLIENT = enum.auto()


_SPENDING = (
    RESPONSES,
    COMPACT,
    "codex/alpha/search",
    "codex/images/edits",
    "codex/images/generations",
    "codex/memories/trace_summarize",
)
# Pool credentials go by these two allow-lists: single routes, and routes with all that is below them.
_OWNERS = {("POST", name): Owner.ANY for name in _SPENDING} | {("GET", name): Owner.NEXT for name in (MODELS, USAGE)}
_TREES = {
    "codex/alpha/history": Owner.CONVERSATION,
    "codex/alpha/notes": Owner.CONVERSATION,
    FILES: Owner.CONVERSATION,
    DICTATION: Owner.CONVERSATION,
    USAGE: Owner.CONVERSATION,
    RESET_CREDITS: Owner.SHOWN,
}
_BASES = {"/backend-api/": "", "/v1/": "codex/"}


@attrs.frozen(slots=False)
class Route:
    method: str = "POST"
    target: str = "/backend-api/codex/responses"
    """The path and query, as the client wrote them."""

    @cached_property
    def path(self) -> str:
        """The path below `/backend-api/`, or "" for a path that is not Codex's.

        It is normalized, so that another spelling of a route cannot slip past the plugins.
        """
        path = posixpath.normpath("/" + unquote(self.target.partition("?")[0]).lstrip("/"))
        for base, prefix in _BASES.items():
            if path.lower().startswith(base):
                return prefix + path[len(base) :]
        return ""

    @cached_property
    def name(self) -> str:
        return self.path.lower()

    @cached_property
    def owner(self) -> Owner:
        below = (owner for tree, owner in _TREES.items() if self.is_under(tree))
        return _OWNERS.get((self.method, self.name)) or next(below, Owner.CLIENT)

    def is_under(self, *trees: str) -> bool:
        return any(f"{self.name}/".startswith(f"{tree}/") for tree in trees)

    @cached_property
    def is_turn(self) -> bool:
        return self.method == "POST" and self.name == RESPONSES

    @property
    def is_pooled(self) -> bool:
        return self.owner is not Owner.CLIENT

    @cached_property
    def carries_text(self) -> bool:
        """Whether plugins see the request. All that is sent to the model's API counts, so a new route is screened."""
        is_for_the_model = self.is_under("codex", "wham/tasks") and not self.is_under("codex/analytics-events")
        return self.method in ("POST", "PUT", "PATCH") and is_for_the_model

    @property
    def is_upload(self) -> bool:
        """Whether the request starts to upload a file or dictated audio."""
        return self.method == "POST" and self.name in (FILES, DICTATION)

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
            is_fixed = (route.method, route.name) in _OWNERS  # the others hold ids, whose case matters
            path = f"/backend-api/{route.name if is_fixed else quote(route.path)}"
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

"""Find the gateways that a command would have used, so that `run` sends its requests there and not to OpenAI."""

import contextlib
import os

import httpx
import msgspec
from yarl import URL

from mitmcodex.accounts.login import BadLogin, Login
from mitmcodex.launch import knocking
from mitmcodex.launch.route import BASE_URLS, BadConfig, CodexRoute, unless_openai
from mitmcodex.protocol.addresses import is_loopback
from mitmcodex.protocol.routes import BASE_PATH

_SERVE_PORT = 8080
NO_GATEWAY = "which is taken for mitmcodex itself, so requests do not pass it. If it is a gateway, start it first."


class BaseUrls(msgspec.Struct, frozen=True):
    """The base URLs that a command's clients are set up with. Each is None where the client would go to OpenAI."""

    codex: str | None = None
    side: str | None = None
    """For Codex's usage and workspace checks."""
    sdk: str | None = None
    """For any other client."""
    has_chatgpt_login: bool = False

    @classmethod
    def of(cls, route: CodexRoute, *, is_codex: bool) -> "BaseUrls":
        """Find a command's base URLs. One that is not Codex may start Codex, and use an SDK too. Raises `BadConfig`."""
        sdk = None if is_codex else unless_openai("OPENAI_BASE_URL", route.environment.get("OPENAI_BASE_URL"))
        codex = _plain("openai_base_url", route.base_url if route.provider == "openai" else None)
        side = _plain("chatgpt_base_url", route.side_url and route.side_url / "codex")
        return cls(codex, side, codex if is_codex else _plain("OPENAI_BASE_URL", sdk), _has_chatgpt_login(route))

    @classmethod
    def from_environment(cls) -> "BaseUrls":
        return msgspec.json.decode(os.environ.get(BASE_URLS, "{}"), type=cls)

    @property
    def variables(self) -> dict[str, str]:
        """What to add to the proxy's environment."""
        return {BASE_URLS: msgspec.json.encode(self).decode()}

    def is_gateway(self, url: str) -> bool:
        """Whether a base URL is anything but our own proxy. One that wants a token counts: the key is for it."""
        target = URL(url)
        if not is_loopback(target.host or ""):
            return True
        try:
            status, message = knocking.knock(target)
        except httpx.ConnectError:
            # Either `serve` is stopped, or a gateway is. A ChatGPT login came from OpenAI, so it may go there anyway.
            return not (target.path == BASE_PATH and (target.port == _SERVE_PORT or self.has_chatgpt_login))
        except knocking.FAILURES:
            return True
        return not message or status == httpx.codes.FORBIDDEN


def _plain(setting: str, url: URL | None) -> str | None:
    if url and (url.user or url.query_string):
        raise BadConfig(
            f"{setting} has a user or a query, which would be written into captures. Use a URL without them, "
            "and give the gateway's key as the API key."
        )
    return str(url) if url else None


def _has_chatgpt_login(route: CodexRoute) -> bool:
    with contextlib.suppress(BadLogin):
        return not (route.environment.get("CODEX_API_KEY") or Login.from_file(route.home / "auth.json").api_key)
    return False

"""The bridge's options. Plugins, replay and inspection add their own, each in its addon."""

import contextlib
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, Optional
from urllib.parse import urlsplit

import attrs
from mitmproxy import ctx
from mitmproxy.addonmanager import Loader
from mitmproxy.exceptions import OptionsError
from mitmproxy.utils import human

from mitmcodex.accounts.refresh import TOKEN_URL
from mitmcodex.protocol.limits import Limits
from mitmcodex.protocol.routes import Backends
from mitmcodex.upstream.network import Network

logger = logging.getLogger(__name__)

_MODES = ("bridge", "relay", "decline")
_OPTIONS: dict[str, tuple[Any, Any, str]] = {
    "codex_upstream": (str, Backends().chatgpt, "Where ChatGPT logins go. Sibling routes derive from it."),
    "codex_api_upstream": (str, Backends().api, "Where API keys go."),
    "codex_token_url": (str, TOKEN_URL, "Where the pool's tokens are refreshed."),
    "codex_hosts": (Sequence[str], ["chatgpt.com", "api.openai.com"], "Hosts taken over in forward-proxy use."),
    "codex_websockets": (str, "bridge", "What Codex's WebSocket gets: bridge, relay or decline."),
    "codex_pool": (bool, True, "Use the account pool. If false, or if it is empty, the client's own login is used."),
    "codex_client_token": (Optional[str], None, "Clients must send this as a bearer token or in x-mitmcodex-token."),
    "codex_upstream_proxy": (Optional[str], None, "An HTTP proxy for reaching the upstreams and the token server."),
    "codex_upstream_ca": (Optional[str], None, "A file of extra CA certificates to trust upstream."),
    "codex_max_body": (str, "128m", "The largest frame or request, after decompression and after rebuilding."),
    "codex_max_event": (str, "64m", "The largest event from the backend. A response may be four times that."),
    "codex_max_transcripts": (str, "1g", "The most history that all open sockets may hold together."),
    "codex_keepalive": (int, 10, "Seconds of silence in a turn before the client gets a keepalive event."),
    "codex_timeout": (int, 300, "Seconds of silence from the backend before a turn fails."),
    "codex_delta_hooks": (bool, False, "Run the websocket_message hook for delta events too. This is slow."),
}
NAMES = frozenset(_OPTIONS)


@attrs.frozen
class Settings:
    backends: Backends
    token_url: str
    hosts: frozenset[str]
    websockets: Literal["bridge", "relay", "decline"]
    pool: bool
    client_token: str | None = attrs.field(repr=False)
    network: Network
    limits: Limits
    keepalive: int
    timeout: int
    delta_hooks: bool

    @classmethod
    def read(cls) -> "Settings":
        """Raises `OptionsError`."""
        given = ctx.options
        if given.codex_websockets not in _MODES:
            raise OptionsError(f"codex_websockets is {given.codex_websockets!r}. Use one of: {', '.join(_MODES)}.")
        if given.codex_client_token == "":  # as from an unset shell variable, which must not open the door
            raise OptionsError("codex_client_token is empty. Give a token, or leave the option out.")
        return cls(
            backends=Backends(_url("codex_upstream"), _url("codex_api_upstream")),
            token_url=_url("codex_token_url"),
            hosts=frozenset(map(_host, comma_separated(given.codex_hosts))),
            websockets=given.codex_websockets,
            pool=given.codex_pool,
            client_token=given.codex_client_token,
            network=Network(given.codex_upstream_proxy and _url("codex_upstream_proxy"), given.codex_upstream_ca),
            limits=Limits(size("codex_max_body"), size("codex_max_event"), size("codex_max_transcripts")),
            keepalive=_seconds("codex_keepalive"),
            timeout=_seconds("codex_timeout"),
            delta_hooks=given.codex_delta_hooks,
        )


def declare(loader: Loader) -> None:
    for name, (kind, default, text) in _OPTIONS.items():
        loader.add_option(name, kind, default, text, choices=_MODES if name == "codex_websockets" else None)


@contextlib.contextmanager
def explained(updated: Collection[str]) -> Iterator[None]:
    """Wrap the body of a `configure` hook in this.

    While a script loads, mitmproxy prints a traceback for an `OptionsError`. A logged error stops start-up
    just as well, in one line.
    """
    try:
        yield
    except OptionsError as error:
        if len(updated) < len(ctx.options.keys()):
            raise
        logger.error(f"mitmcodex: {error}")


def comma_separated(values: Iterable[str]) -> list[str]:
    """A list option may be repeated, or given once with commas."""
    return [part.strip() for value in values for part in value.split(",") if part.strip()]


def size(name: str) -> int:
    text = getattr(ctx.options, name)
    try:
        parsed = human.parse_size(text.strip().lower().removesuffix("b"))
    except ValueError:
        parsed = None
    if not parsed or parsed < 0:
        raise OptionsError(f"{name} is {text!r}. Give a size such as 500k, 128m or 1g.")
    return parsed


def _seconds(name: str) -> int:
    seconds: int = getattr(ctx.options, name)
    if seconds < 1:
        raise OptionsError(f"{name} is {seconds}. Give a number of seconds, 1 or more.")
    return seconds


def _host(given: str) -> str:
    with contextlib.suppress(ValueError):
        if host := urlsplit(given if "//" in given else f"//{given}").hostname:
            return host
    raise OptionsError(f"codex_hosts has {given!r}. Give host names, such as chatgpt.com.")


def _url(name: str) -> str:
    """The value is not quoted back, since a proxy's URL may hold a password."""
    text: str = getattr(ctx.options, name).strip().rstrip("/")
    with contextlib.suppress(ValueError):
        url = urlsplit(text)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and text.isascii():
            if name == "codex_upstream_proxy" or not (url.username or url.query):
                return text
    raise OptionsError(f"{name} is not a plain http:// or https:// URL. Give one such as http://127.0.0.1:3128.")
